"""The one wgmma instruction of a Hopper kernel, as a member function of its `Config`.

Inline PTX must spell out each accumulator, so a header needs a function for every shape and type.
Reading CuTe's would take over a third of nvcc's time for a kernel.
"""

from __future__ import annotations

from typing import NamedTuple

from ...descriptions.dtypes import HALF, SHORT_NAMES, itemsize

# PTX names the floats as we do.
_TYPES = SHORT_NAMES | {"int8": "s8"}
_FUNCTION = """\
  __device__ static void {name}({a_type} a, uint64_t b, {d_type}* d, bool add) {{
    asm volatile(
        "{{ .reg .pred add; setp.ne.b32 add, %{add}, 0; "
        "wgmma.mma_async.sync.aligned.{instruction} {operands}; }}"
        : {outputs}
        : {inputs}, "l"(b), "r"(int{{add}}));
  }}
"""


class Wgmma(NamedTuple):
    """D[64, n] = A B, plus D if `add`, over 32 bytes along K. B is a matrix descriptor."""

    n: int
    a_dtype: str
    b_dtype: str
    # Only a 16-bit operand in shared memory may be MN-major.
    a_k_major: bool = True
    b_k_major: bool = True
    # A is then four registers of each thread, and otherwise a descriptor too.
    a_in_registers: bool = False

    def function(self, name: str) -> str:
        count, is_integer = self.n // 2, self.a_dtype == "int8"
        d_type, constraint, total = (
            ("uint32_t", "r", "s32") if is_integer else ("float", "f", "f32")
        )
        inputs = [f'"r"(a[{i}])' for i in range(4)] if self.a_in_registers else ['"l"(a)']
        a, b = _vector(count, 4) if self.a_in_registers else f"%{count}", count + len(inputs)
        operands = [_vector(0, count), a, f"%{b}", "add"]
        if not is_integer:  # The signs of A and B.
            operands += ["1", "1"]
        if self.a_dtype in HALF:  # Whether each operand in shared memory is transposed.
            majors = [self.b_k_major] if self.a_in_registers else [self.a_k_major, self.b_k_major]
            operands += ["0" if is_k_major else "1" for is_k_major in majors]
        shape = f"m64n{self.n}k{32 // itemsize(self.a_dtype)}"
        return _FUNCTION.format(
            name=name,
            a_type="const uint32_t*" if self.a_in_registers else "uint64_t",
            d_type=d_type,
            add=b + 1,
            instruction=f"{shape}.{total}.{_TYPES[self.a_dtype]}.{_TYPES[self.b_dtype]}",
            operands=", ".join(operands),
            outputs=", ".join(f'"+{constraint}"(d[{i}])' for i in range(count)),
            inputs=", ".join(inputs),
        )


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + i}" for i in range(count)) + "}"
