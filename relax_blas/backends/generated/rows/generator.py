"""What the row kernel accepts, and the source that configures it for one `Rows`."""

from __future__ import annotations

from ....descriptions.dtypes import itemsize
from ....descriptions.expressions import ARITHMETIC, INPUT
from ....descriptions.rows import Rows
from ....descriptions.sizes import ceil_div, next_power_of_two
from ....host.arch import ARCHITECTURES
from ....host.devices import Device
from ...base import Support, verified_on
from .. import printing
from ..arguments import Fields
from ..compiler import Source
from ..frame import Kernel, slot_function
from ..generator import Generator
from .form import chunk_width, form, inner_size, slots
from .group_norm import as_slabs
from .stages import stages_of

_MAX_THREADS = 1024
_MAX_TENSORS = 10
# A tactic says how many elements of a row each thread holds.
_TACTICS = {f"{count} per thread": count for count in (8, 16, 24, 32)}
_PACKED_TACTICS = {f"{count} packed per thread": count for count in (16, 32, 48, 64)}
# So few that each has the registers for that.
_PACKED_THREADS = 768

_ROWS = Kernel("rows", "kMaxThreads")
_GROUP_NORM = Kernel(
    "rows", "kGroupNormThreads, kGroupNormBlocks", "group_norm.cuh", "RunGroupNorm"
)
_QUANTIZATION = Kernel("rows", str(_PACKED_THREADS), "quantize.cuh", "RunQuantization")
_MEMBERS = """
{slots}
#ifdef __CUDACC__
  __device__ static float Before(const float* in) {{
{before}  }}

  __device__ static float After(float x, const float* in) {{
{after}  }}

  __device__ static float Paired(float x, float partner, const float* in) {{
{paired}  }}

  template <typename Divisions>
  __device__ static float Quantize(float x, float amax, const float* in, float* stored,
                                   Divisions& DivideByScale) {{
{codes}  }}
#endif
"""


def _support(capability: int) -> Support:
    fp8 = ("e4m3", "e5m2") if capability >= 89 else ()
    return Support(("f16", "bf16", "f32", "int8", "uint8", *fp8), verified_on(capability))


class RowsGenerator(Generator[Rows]):
    support = {f"sm_{number}": _support(number) for number in ARCHITECTURES if number >= 80}

    def check_description(self, rows: Rows, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        first, *others = rows.branches
        stages = stages_of(first)
        reason = printing.check(stages.expressions, ("round", "store"))
        if reason := reason or _check_quantization(rows):
            return reason
        if stages.paired and len(stages.paired.operands) != 2:
            return "it reads two tables with a partner column"
        if len(stages.operands) > _MAX_TENSORS:
            return f"it takes at most {_MAX_TENSORS} tensors"
        if rows.length.factor >= 2**31:
            return "a row must have fewer than 2^31 elements"
        if others and _is_long(rows, min(_TACTICS.values())):
            return "only short rows can share a launch"
        if any(form(rows, other) != form(rows, first) for other in others):
            return "tensors that share a launch must have the same expression and dtypes"
        return None

    def tactics(
        self, rows: Rows, architecture: str, m: int, batch: int, sm_count: int
    ) -> list[str]:
        if (slabs := as_slabs(rows)).group_size:
            # Each chunk costs registers for its address, so the count of chunks is what to limit.
            ideal = (2 if _has_producers(slabs.rows) else 4) * chunk_width(slabs.rows)[0]
            return sorted(_TACTICS, key=lambda name: abs(_TACTICS[name] - ideal))
        length, width = rows.length.static, chunk_width(rows)[0]
        multiple = width * (2 if stages_of(rows.branches[0]).paired else 1)
        # More elements amortize a thread's fixed cost, which is greatest in a layer norm and in a
        # split row. Fewer lower the latency of a row.
        is_busy = not length or m * length > 8 * _MAX_THREADS * sm_count
        has_room = multiple <= 8 and not _has_producers(rows)
        # With 16, only two CTAs of such a row fit on an SM, too few to keep loads in flight.
        has_fixed_work = (rows.norm and rows.norm.op == "layer_norm") or (length or 0) >= 8192
        ideal = 32 if is_busy and has_room and has_fixed_work else 16

        if _is_plain_quantization(rows):
            fitting = (x for x, count in _PACKED_TACTICS.items() if _holds_packed(rows, count))
            # With few threads on each row, a warp's load would touch many cache lines.
            packed = min(64, rows.length.factor // 16) if is_busy else 16
            return sorted(fitting, key=lambda x: abs(_PACKED_TACTICS[x] - packed))

        def cost(count: int) -> tuple[bool, float]:
            held = _team_size(ceil_div(length, count)) * count / length if length else 1
            return _is_long(rows, count), held + abs(count - ideal) / 32

        usable = (name for name, count in _TACTICS.items() if count % multiple == 0)
        usable = (name for name in usable if _can_quantize(rows, _TACTICS[name]))
        return sorted(usable, key=lambda name: cost(_TACTICS[name]))

    def source(self, rows: Rows, architecture: str, tactic: str) -> Source:
        kernel = _GROUP_NORM if as_slabs(rows).group_size else _ROWS
        kernel = _QUANTIZATION if tactic in _PACKED_TACTICS else kernel
        text = kernel.text(tactic, *self.config(rows, architecture, tactic), self.arguments(rows))
        return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)

    def config(self, rows: Rows, architecture: str, tactic: str) -> tuple[dict[str, object], str]:
        """The constants of the kernel's `Config`, and the C++ of its other members."""
        rows, group_size = as_slabs(rows)
        branch, elements = rows.branches[0], (_TACTICS | _PACKED_TACTICS)[tactic]
        is_nested = any(slot.nest == "Nested" for _, slot in slots(rows, branch))
        width, may_be_unaligned = chunk_width(rows)
        rotation, signs = "None", (0, 0)
        stages = stages_of(branch)
        if stages.pairing:
            rotation = "Pairs" if stages.pairing.interleaved else "Halves"
            signs = stages.pairing.signs
        norm, epsilon = (rows.norm.op, rows.norm.value or 0.0) if rows.norm else ("none", 0.0)
        quantization = stages.quantization
        norm = "abs_max" if quantization and not rows.norm else norm
        inputs_after = len(stages.operands_of("load")) - len(stages.before.operands)
        inputs_before, dtype = len(stages.before.operands), stages.output.dtype
        constants = {
            "kReduction": f"Reduction::k{printing.camel_case(norm)}",
            "kEpsilon": f"float({epsilon!r})",
            "kRotation": f"Rotation::k{rotation}",
            "kFirstSign": signs[0],
            "kSecondSign": signs[1],
            "kBranches": len(rows.branches),
            "kAxes": _axis_count(rows),
            "kInputsBefore": inputs_before,
            "kInputsAfter": inputs_after - 2 * bool(stages.paired),
            "kKeeps": stages.kept is not None,
            "kQuantizes": quantization is not None,
            "kKeepsUnquantized": bool(quantization and quantization.kept),
            "kScales": len(stages.operands_of("store")),
            "kScaleBlock": quantization.block if quantization else 0,
            "kElements": elements,
            "kWidth": width,
            "kMayBeUnaligned": may_be_unaligned,
            "kLongRows": _is_long(rows, elements) or group_size > 0,
            "kClusters": _is_long(rows, elements) and architecture == "sm_90" and not group_size,
            "kInner": inner_size(rows).static or 0 if is_nested or group_size else 0,
            "kGroupSize": group_size,
        }
        members = _MEMBERS.format(
            slots=slot_function(slot for _, slot in slots(rows, branch)),
            before=printing.body(stages.before, "float32"),
            after=printing.body(stages.after, dtype, first_load=inputs_before),
            paired=printing.body(stages.paired or INPUT, dtype, ("x", "partner")),
            codes=printing.body(
                printing.before_packing(quantization.codes, dtype) if quantization else INPUT,
                dtype,
                ("x", "amax"),
                inputs_before + len(stages.after.operands),
            ),
        )
        return constants, members

    def arguments(self, rows: Rows) -> Fields:
        return _fields(as_slabs(rows).rows)


def _check_quantization(rows: Rows) -> str | None:
    stages = stages_of(rows.branches[0])
    if any(x.find("store") for x in (stages.before, stages.after, stages.paired) if x):
        return "it stores only what a norm or a quantization reads, and the scales"
    if not any(_can_quantize(rows, count) for count in _TACTICS.values()):
        return "after a norm it quantizes only a short row, whole or in aligned blocks"
    return None


def _holds_packed(rows: Rows, elements: int) -> bool:
    return rows.length.static is not None and rows.length.static <= _PACKED_THREADS * elements


def _is_plain_quantization(rows: Rows) -> bool:
    """Whether it is one that src/kernels/rows/quantize.cuh takes."""
    stages = stages_of(rows.branches[0])
    if not stages.quantization or rows.norm or not _holds_packed(rows, 64):
        return False
    (source, slot), *_ = slots(rows, rows.branches[0])
    return (
        stages.before.op == "load"
        and stages.after.op == "input"
        and (len(stages.operands_of("load")), chunk_width(rows)) == (1, (8, False))
        and (itemsize(source.dtype), slot.access) == (2, "Contiguous")
        and not (stages.kept or stages.quantization.kept or stages.quantization.block)
    )


def _can_quantize(rows: Rows, elements: int) -> bool:
    """After a norm, the threads that share a scale must hold all its columns at once."""
    quantization = stages_of(rows.branches[0]).quantization
    if not quantization or not rows.norm:
        return True
    if _is_long(rows, elements) or not quantization.block:
        return not _is_long(rows, elements)
    (width, may_be_unaligned), team = (
        chunk_width(rows),
        _team_size(ceil_div(rows.length.factor, elements)),
    )
    lanes = (width * count for count in (1, 2, 4, 8, 16, 32) if count <= team)
    return not may_be_unaligned and quantization.block in lanes


def _fields(rows: Rows) -> Fields:
    branches = [{"rows": x.rows, "tensors": stages_of(x).operands} for x in rows.branches]
    return {"columns": rows.length, "inner": inner_size(rows), "branches": branches}


def _axis_count(rows: Rows) -> int:
    return max(1, *(len(branch.rows) for branch in rows.branches))


def _team_size(wanted: int) -> int:
    return ceil_div(wanted, 32) * 32 if wanted > 32 else next_power_of_two(wanted)


def _is_long(rows: Rows, elements: int) -> bool:
    return rows.length.static is None or rows.length.static > _MAX_THREADS * elements


def _has_producers(rows: Rows) -> bool:
    return stages_of(rows.branches[0]).before.find(*ARITHMETIC) is not None
