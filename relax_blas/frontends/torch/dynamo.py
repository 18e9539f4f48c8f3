"""The `torch.compile` backend named "relax_blas"."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.output_code import OutputCode
from torch.utils._pytree import tree_leaves

from ...backends import BACKENDS, select
from ...host import arch
from ...host.cache import cache_folder
from ...transform.build_keys import build_key
from ...transform.passes import Offload
from ..errors import ModelError
from .aten import decompositions
from .aten.ordering import SortStays
from .attention_calls import prepare_attention
from .compiled import FROZEN, STAYS, CompiledGraph, Settings, cause_of, target_for
from .constants import fix_floats, release_floats
from .fallback import warn, with_fallback
from .frozen import is_weight, weight_positions
from .hybrid_calls import retrace_if_unrolled, wrap_recurrences
from .partitions import partitioned
from .recurrent_calls import keep_recurrence
from .resizing_calls import keep_resizing
from .strides import keep_eager_strides
from .tf32 import follow_switches
from .updates import updates_of

# `torch.compile` imports this module before it traces the model.
wrap_recurrences()


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile one graph that Dynamo captured. `options` are `freeze`, and those of `Offload`."""
    options = {"tune": (mode or "").startswith("max-autotune"), **(options or {})}
    freezes = options.pop("freeze", options.pop("freezing", inductor_config.freezing))
    _check_spelling(options)
    if "tf32" not in options and _gpus_of(graph):
        options |= follow_switches()
    settings = Settings(options, replays=mode == "reduce-overhead", freezes=bool(freezes))
    try:
        compiled = _compile(graph, example_inputs, settings)
    except RestartAnalysis:  # Not a failure: Dynamo traces again, knowing more.
        raise
    except Exception as error:  # noqa: BLE001
        warn(cause_of(error, "TVM cannot compile it"))
        return graph.forward
    return with_fallback(compiled, graph.forward)


def _check_spelling(options: Mapping[str, Any]) -> None:
    """A misspelt option is an error, whatever becomes of the graph."""
    Offload(**options)
    names = options.get("backends") or ()
    for name in [names] if isinstance(names, str) else names:
        select(name, BACKENDS[name].target_kind if name in BACKENDS else "llvm")
    for name in arch.split(options.get("architectures", ())):
        arch.parse(name)


def _gpus_of(graph: fx.GraphModule) -> list[torch.device]:
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return sorted({x.device for x in values if isinstance(x, torch.Tensor) and x.is_cuda}, key=str)


def _compile(
    graph: fx.GraphModule, example_inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
    outputs = graph.graph.output_node().all_input_nodes
    results = tree_leaves([node.meta.get("example_value") for node in outputs])
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in results):
        raise ModelError("it needs gradients (for inference, call it under torch.no_grad())")
    retrace_if_unrolled(graph)
    fix_floats(graph)
    keep_eager_strides(graph)
    prepare_attention(graph)
    keep_resizing(graph)
    keep_recurrence(graph)
    weights = weight_positions(graph) if settings.freezes else None
    with contextlib.ExitStack() as scope:

        def compile_aten(aten: fx.GraphModule, _inputs: Any) -> Any:
            compiled = _compile_aten(aten, settings, weights)
            if not isinstance(compiled, CompiledGraph) or not compiled.can_be_pickled:
                return make_boxed_func(lambda *arguments: compiled(arguments))
            scope.enter_context(aot_config.patch(bundled_autograd_cache=True))
            return _Kept(compiled)

        tag = _cache_tag(graph, settings, weights)
        scope.enter_context(torch.compiler.config.patch(cache_key_tag=tag))
        scope.enter_context(aot_config.patch(bundled_autograd_cache=False))
        # This turns the graph into ATen operators without side effects. It applies the changes to
        # inputs after what we compile has returned, so a call that fails can be made again.
        compiled = aot_autograd(
            fw_compiler=SerializableAOTDispatchCompiler(_Kept, compile_aten),
            bw_compiler=lambda aten, _: make_boxed_func(aten.forward),
            decompositions=dict(decompositions()),
        )(graph, example_inputs)
    release_floats()
    return compiled


def _compile_aten(
    graph: fx.GraphModule, settings: Settings, weights: set[int] | None
) -> Callable[[Sequence[Any]], Any]:
    """`weights` are the frozen inputs of Dynamo's graph, or None without `freeze`."""
    staying = set(TracingContext.get().fw_metadata.static_input_indices)
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        node.meta[STAYS] = position in staying
        node.meta[FROZEN] = weights is not None and is_weight(node, weights)
    whole = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    try:
        return CompiledGraph(whole, updates_of(whole.graph), settings)
    except ModelError as error:
        sort_stays = isinstance(error, SortStays)
        if not (run := partitioned(graph, updates_of(graph.graph), settings, sort_stays)):
            raise
    return lambda arguments: run(*arguments)


def _cache_tag(graph: fx.GraphModule, settings: Settings, weights: set[int] | None) -> str:
    """What a compiled graph depends on that torch's own cache key leaves out."""
    targets = map(target_for, _gpus_of(graph) or [torch.device("cpu")])
    keys = [build_key(target, settings.options) for target in targets]
    dtypes = torch.get_default_dtype(), *map(torch.get_autocast_dtype, ("cpu", "cuda"))
    # The layout of torch's packed weights depends on the CPU's capability.
    keys.append(torch.backends.cpu.get_cpu_capability())
    own = "relax_blas", keys, dtypes, settings.replays, weights, cache_folder("graphs")
    return repr((torch.compiler.config.cache_key_tag, *own))


class _Kept(OutputCode):
    """What torch's own cache stores, with which a later process skips AOTAutograd too."""

    def __init__(self, compiled: CompiledGraph) -> None:
        super().__init__()
        self._compiled, self._boxed_call = compiled, True

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self._compiled(inputs)

    def prepare_for_serialization(self) -> None:
        """`CompiledGraph` leaves out what cannot be pickled."""

    def post_compile(self, *_context: Any) -> None:
        self._compiled.reopen()
