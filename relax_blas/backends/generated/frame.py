"""The source around the `Config` of an attention, row or depthwise kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .arguments import Fields, entry_source
from .text import ALL_ELEMENTS as ELEMENTS
from .text import constant_members

_SOURCE = """\
#ifdef __CUDACC__
#include "kernels/{folder}/{header}"
#else
#include "kernels/{folder}/launch.h"
#endif

namespace relax_blas::{namespace} {{

// {tactic}
struct Config {{
{constants}
{members}}};

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__({launch_bounds})
    relax_blas_{kind}(const __grid_constant__ Params<Config> params) {{
  {run}(params);
}}
#else
{entry}
#endif

}}  // namespace relax_blas::{namespace}
"""


class Kernel(NamedTuple):
    """A kernel in a folder of src/kernels, which also names its namespace."""

    folder: str
    launch_bounds: str
    header: str = "kernel.cuh"
    run: str = "Run"

    def text(
        self, tactic: str, constants: Mapping[str, object], members: str, fields: Fields
    ) -> str:
        """`members` is the C++ of the `Config` after its constants."""
        return _SOURCE.format(
            **self._asdict(),
            namespace=self.folder.replace("/", "::"),
            kind=self.folder.split("/")[0],
            tactic=tactic,
            constants=constant_members(constants),
            members=members,
            entry=entry_source("Arguments<Config>", "Launch", fields),
        )


class Slot(NamedTuple):
    """The `Slot` of src/kernels/rows/layout.h."""

    dtype: str
    access: str
    nest: str


def slot_function(slots: Iterable[Slot]) -> str:
    cases = (
        f"    if (index == {i}) return {{Element::k{ELEMENTS[dtype]}, "
        f"Access::k{access}, Nest::k{nest}}};\n"
        for i, (dtype, access, nest) in enumerate(slots)
    )
    return (
        f"  static constexpr Slot GetSlot(int index) {{\n{''.join(cases)}    return {{}};\n  }}\n"
    )
