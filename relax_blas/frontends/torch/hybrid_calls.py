"""Traces the recurrences of `transformers`' hybrid models as one operator each.

Those models call a few global functions that have the interfaces of flash-linear-attention,
mamba-ssm and causal-conv1d. Without these packages they are Python loops, which a trace unrolls.
Each gets a wrapper that calls it as before, except while a graph is being traced for us.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator

from .recurrent_states import DenseStates

_STATES: ContextVar[DenseStates | None] = ContextVar("states", default=None)
_DENSE = DenseStates()
# With any of these a call means more than the functions below compute.
_DECLINED = ("cu_seqlens", "seq_idx", "scale")
_wrapped: set[ModuleType] = set()


def _delta_rule(
    states: DenseStates,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_ignored: Any,
) -> Any:
    options = int(query.shape[-1]) ** -0.5, True, use_qk_l2norm_in_kernel
    output, state = states.scan((query, key, value, g, beta, None, initial_state), *options)
    return output.to(query.dtype), state if output_final_state else None


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _mamba2_scan(
    states: DenseStates,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Any = (0.0, float("inf")),
    return_final_states: bool = False,
    **_ignored: Any,
) -> Any:
    if z is not None:
        return NotImplemented
    dt = _time_step(dt, dt_bias, dt_softplus).clamp(dt_limit[0], dt_limit[1]).float()
    operands = C, B, x, A.float() * dt, dt, None, initial_states
    output, state = states.scan(operands, transposed=True)
    output = output.float() if D is None else output + D[..., None] * x.float()
    return (output, state) if return_final_states else output


def _mamba2_step(
    states: DenseStates,
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **_ignored: Any,
) -> Any:
    """Its callers expand what has one value for each head. Any other call has no loop to avoid."""
    strides = [A.stride(1), A.stride(2), dt.stride(2), 0 if dt_bias is None else dt_bias.stride(1)]
    if z is not None or any(stride != 0 for stride in strides):
        return NotImplemented
    dt = _time_step(dt[..., 0], None if dt_bias is None else dt_bias[:, 0], dt_softplus).float()
    tokens = [each[:, None] for each in (C, B, x, A[:, 0, 0].float() * dt, dt)]
    output, last = states.scan((*tokens, None, state), transposed=True)
    state.copy_(last)
    return (output[:, 0] if D is None else output[:, 0] + x * D).to(x.dtype)


def _mamba_scan(
    states: DenseStates,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_ignored: Any,
) -> Any:
    """Each channel is a head with one column."""
    dt = _time_step(dt.mT, delta_bias, delta_softplus)
    operands = C.mT[:, :, None], B.mT[:, :, None], x.mT[..., None], dt, dt, A, None
    output, state = states.scan(operands)
    output = output[..., 0].mT.to(x.dtype)
    output = output if D is None else output + x * D[:, None]
    output = output if z is None else output * F.silu(z)
    return (output, state[..., 0]) if return_last_state else output


def _causal_convolution(
    states: DenseStates,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_ignored: Any,
) -> Any:
    return states.convolve(x, weight, bias, activation, dilation)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_selective_state_update": _mamba2_step,
    "mamba_selective_scan": _mamba_scan,
    "causal_conv1d_fn": _causal_convolution,
}


@torch.compiler.assume_constant_result
def _is_compiling_for_us() -> bool:
    """Dynamo calls this as it traces, and keeps the graphs of each backend apart."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
    for wrapped in ("_torchdynamo_orig_backend", "compiler_fn"):
        while hasattr(backend, wrapped):
            backend = getattr(backend, wrapped)
    return getattr(backend, "__module__", "").startswith("relax_blas.")


def _can_replace(arguments: list[Any], options: dict[str, Any]) -> bool:
    tensors = [x for x in [*arguments, *options.values()] if isinstance(x, Tensor)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    return all(options.get(name) is None for name in _DECLINED)


def _wrap(module: ModuleType, name: str) -> None:
    """With the `kernels` package the function is a torch module, of a class of its own."""
    is_module = isinstance(getattr(module, name), torch.nn.Module)
    owner, attribute = (type(getattr(module, name)), "forward") if is_module else (module, name)
    original, replacement = getattr(owner, attribute), _REPLACEMENTS[name]

    @functools.wraps(original)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            states = _DENSE if _is_compiling_for_us() else None
        else:
            states = _STATES.get()
        if states is not None and _can_replace(list(arguments), options):
            result = replacement(states, *arguments[1 if is_module else 0 :], **options)
            if result is not NotImplemented:
                return result
        return original(*arguments, **options)

    setattr(owner, attribute, dispatch)


def wrap_recurrences() -> list[str]:
    """Wraps the functions of the models imported since the last call, and lists their files."""
    files = []
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name:
            found = vars(module).keys() & _REPLACEMENTS.keys()
            if found and module not in _wrapped:
                _wrapped.add(module)
                files.append(str(module.__file__))
                for function in found:
                    _wrap(module, function)
    return files


@contextlib.contextmanager
def tracing_recurrences(states: DenseStates | None = None) -> Iterator[None]:
    """For an export. Without `states`, it keeps those of an enclosing context."""
    wrap_recurrences()
    token = _STATES.set(states or _STATES.get() or _DENSE)
    try:
        yield
    finally:
        _STATES.reset(token)


def retrace_if_unrolled(graph: fx.GraphModule) -> None:
    """Has Dynamo trace again, if the model was imported after our backend was."""
    if files := wrap_recurrences():
        traces = (node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        if any(file in trace for trace in traces for file in files):
            InstructionTranslator.current_tx().speculation_log.clear()
            raise TensorifyScalarRestartAnalysis  # The one restart that a backend may ask for.
