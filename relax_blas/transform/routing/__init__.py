"""Rewrites layers of experts so that each row names its expert, which is what the kernels take.

A model may sort its rows by expert, and restore their order afterwards: `sorts` drops both steps.
It may gather a weight for each row: `gathers` drops that copy. `masks` then drops the guards
against routes that no expert has, where they change nothing.
"""

import tvm
from tvm import relax

from .gathers import BIAS_GATHERS, WEIGHT_GATHERS
from .masks import COVERED_MASKS, IDLE_GUARDS
from .sorts import without_sorts


def route_rows(mod: tvm.IRModule) -> tvm.IRModule:
    target = tvm.target.Target("llvm")  # No rule depends on it.
    routed = WEIGHT_GATHERS.apply(without_sorts(mod, target), target)
    if routed.same_as(mod):
        return mod
    for rules in (IDLE_GUARDS, BIAS_GATHERS, COVERED_MASKS):
        routed = rules.apply(relax.transform.CanonicalizeBindings()(routed), target)
    return relax.transform.CanonicalizeBindings()(routed)
