"""The pass after offloading, which replaces operators that TVM computes wrongly or slowly."""

import tvm

from .layers import LAYERS
from .primitives import PRIMITIVES
from .routers import fuse_routers
from .sorts import SORTS


def lower(mod: tvm.IRModule, target: tvm.target.Target) -> tvm.IRModule:
    # A layer may be lowered to primitives that need lowering in turn.
    mod = PRIMITIVES.apply(LAYERS.apply(mod, target), target)
    return SORTS.apply(fuse_routers(mod, target), target)
