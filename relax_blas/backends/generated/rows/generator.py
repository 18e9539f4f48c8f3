"""What the row kernel accepts, and the source that configures it for one `Rows`."""

from __future__ import annotations

from ....descriptions.expressions import ARITHMETIC, INPUT
from ....descriptions.rows import Rows
from ....descriptions.sizes import ONE, ZERO, ceil_div
from ....host.arch import ARCHITECTURES
from ....host.devices import Device
from ...base import Support, Verified
from .. import printing
from ..compiler import Source
from ..generator import Generator, Parameters
from ..text import ELEMENTS, constant_members
from .form import chunk_width, form, inner_size, slots
from .spans import as_spans
from .stages import stages_of

_MAX_THREADS = 1024
_MAX_TENSORS = 10
# A tactic says how many elements of a row each thread holds.
_TACTICS = {f"{count} per thread": count for count in (8, 16, 24, 32)}

_TEMPLATE = """\
#ifdef __CUDACC__
#include "kernels/rows/interleaved.cuh"
#else
#include "kernels/rows/launch.h"
#endif

using namespace relax_blas;
using namespace relax_blas::rows;

struct Config {{
{constants}

  static constexpr Slot GetSlot(int index) {{
{slots}    return {{}};
  }}

#ifdef __CUDACC__
  __device__ static float Before(const float* in) {{
{before}  }}

  __device__ static float After(float x, const float* in) {{
{after}  }}

  __device__ static float Paired(float x, float partner, const float* in) {{
{paired}  }}
#endif
}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__({bounds})
    relax_blas_rows(const __grid_constant__ Params<Config> params) {{
  {run}(params);
}}
#else
RELAX_BLAS_ENTRY(const abi::Call& call) {{ return Launch<Config>(call); }}
#endif
"""


def _support(capability: int) -> Support:
    fp8 = ("e4m3", "e5m2") if capability >= 89 else ()
    verified = Verified.HARDWARE if capability == 90 else Verified.COMPILED
    return Support(("f16", "bf16", "f32", *fp8), verified)


class RowsGenerator(Generator[Rows]):
    support = {f"sm_{number}": _support(number) for number in ARCHITECTURES if number >= 80}

    def check_description(self, rows: Rows, device: Device) -> str | None:
        if not device.architectures:
            return "it needs to know the architecture; run RunCodegen inside `with target:`"
        first, *others = rows.branches
        stages = stages_of(first)
        if reason := printing.check(stages.expressions):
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
        if (spans := as_spans(rows)).members:
            # Narrow chunks take as many registers for their addresses as wide ones.
            ideal = (2 if _has_producers(spans.rows) else 4) * chunk_width(spans.rows)[0]
            return sorted(_TACTICS, key=lambda name: abs(_TACTICS[name] - ideal))
        length, width = rows.length.static, chunk_width(rows)[0]
        multiple = width * (2 if stages_of(rows.branches[0]).paired else 1)
        # More elements spread a thread's fixed work, which is greatest in a layer norm and in a
        # row that several blocks share. Fewer shorten the wait for a row.
        is_busy = not length or m * length > 8 * _MAX_THREADS * sm_count
        has_room = multiple <= 8 and not _has_producers(rows)
        # With 16, two blocks of so long a row would fill an SM, and leave its memory idle in turn.
        has_fixed_work = (rows.norm and rows.norm.op == "layer_norm") or (length or 0) >= 8192
        ideal = 32 if is_busy and has_room and has_fixed_work else 16

        def cost(count: int) -> tuple[bool, float]:
            held = _team_size(ceil_div(length, count)) * count / length if length else 1
            return _is_long(rows, count), held + abs(count - ideal) / 32

        usable = (name for name, count in _TACTICS.items() if count % multiple == 0)
        return sorted(usable, key=lambda name: cost(_TACTICS[name]))

    def source(self, rows: Rows, architecture: str, tactic: str) -> Source:
        rows, members = as_spans(rows)
        branch, elements = rows.branches[0], _TACTICS[tactic]
        is_nested = any(slot.nest == "Nested" for _, slot in slots(rows, branch))
        width, may_be_unaligned = chunk_width(rows)
        rotation, signs = "None", (0, 0)
        stages = stages_of(branch)
        if stages.pairing:
            rotation = "Pairs" if stages.pairing.interleaved else "Halves"
            signs = stages.pairing.signs
        norm, epsilon = (rows.norm.op, rows.norm.value or 0.0) if rows.norm else ("none", 0.0)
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
            "kInputsAfter": len(stages.after.operands),
            "kKeeps": stages.kept is not None,
            "kElements": elements,
            "kWidth": width,
            "kMayBeUnaligned": may_be_unaligned,
            "kLong": _is_long(rows, elements) or members > 0,
            "kClusters": _is_long(rows, elements) and architecture == "sm_90" and not members,
            "kInner": inner_size(rows).static or 0 if is_nested or members else 0,
            "kMembers": members,
        }
        listed = (
            f"    if (index == {index}) return {{Element::k{ELEMENTS[slot.dtype]}, "
            f"Access::k{slot.access}, Nest::k{slot.nest}}};\n"
            for index, (_, slot) in enumerate(slots(rows, branch))
        )
        text = _TEMPLATE.format(
            constants=constant_members(constants),
            slots="".join(listed),
            bounds="kSpanThreads, kSpanBlocks" if members else "kMaxThreads",
            run="RunSpans" if members else "Run",
            before=printing.body(stages.before, "float32"),
            after=printing.body(stages.after, dtype, first_load=inputs_before),
            paired=printing.body(stages.paired or INPUT, dtype, ("x", "partner")),
        )
        return Source(text, architecture, memory_bytes=256 << 20, embeds_cubin=True)

    def parameters(self, rows: Rows) -> Parameters:
        """src/kernels/rows/launch.h specifies the order."""
        rows = as_spans(rows).rows
        parameters = Parameters(sizes=[rows.length, inner_size(rows)])
        for branch in rows.branches:
            padding = _axis_count(rows) - len(branch.rows)
            parameters.sizes += [*[ONE] * padding, *branch.rows]
            for operand in stages_of(branch).operands:
                parameters.buffers.append(operand.argument)
                parameters.sizes += [operand.offset, *[ZERO] * padding, *operand.strides]
        return parameters


def _axis_count(rows: Rows) -> int:
    return max(1, *(len(branch.rows) for branch in rows.branches))


def _team_size(wanted: int) -> int:
    return ceil_div(wanted, 32) * 32 if wanted > 32 else 1 << (wanted - 1).bit_length()


def _is_long(rows: Rows, elements: int) -> bool:
    return rows.length.static is None or rows.length.static > _MAX_THREADS * elements


def _has_producers(rows: Rows) -> bool:
    return stages_of(rows.branches[0]).before.find(*ARITHMETIC) is not None
