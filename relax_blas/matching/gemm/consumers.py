"""Follows a matmul's result through its elementwise consumers.

They are cut into links at each value on which all the rest depends. So the epilogue may stop after
any link, and a backend takes as many as it can.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tvm import relax

from ...descriptions.dtypes import BYTES, FLOAT, FP8, HALF, is_exact_upcast
from ...descriptions.expressions import INPUT, Expr
from ...descriptions.sizes import ZERO, volume
from ...ir import fp8_codes
from ...ir.queries import dtype_of, op_name
from ..graph import Graph
from ..integers import holds_codes
from ..view import Shape, View
from ..view_operators import view_change
from .activations import as_activation
from .elementwise import OPERATORS
from .reader import QUANTIZATIONS, LinkReader, Readings

# These keep matching fast: the links that compute something, and the bindings in one link.
_MAX_STEPS, _MAX_BINDINGS = 20, 64
# The longest path through the calls of `encode_fp8`.
_MAX_ENCODING = 12


@dataclass(frozen=True)
class Link:
    """Absorbed consumers, of whose results only `end` is used by anything else."""

    end: relax.Var
    bindings: tuple[relax.Var, ...]
    # What it computes from the previous link's result.
    function: Expr[Readings] = INPUT
    # Bindings that compute its constants and operands; others may use them too.
    shared: tuple[relax.Var, ...] = ()

    def then(self, other: Link) -> Link:
        bindings, shared = self.bindings + other.bindings, self.shared + other.shared
        return Link(other.end, bindings, other.function.of(self.function), shared)


def follow(graph: Graph, matmul: relax.Var, frame: Shape, accumulator: str) -> list[Link]:
    """The matmul and every consumer that can be absorbed. `frame` is (*batch, M, N)."""
    chain = [Link(matmul, (matmul,))]
    while sum(bool(link.function.args) for link in chain) < _MAX_STEPS:
        is_exact = accumulator == "int32" and all(
            dtype_of(x) not in HALF for x in bindings_in(chain)
        )
        link = _requantizing(graph, chain[-1].end) if is_exact else None
        if link is None and op_name(graph.values[matmul]) == "matmul":
            link = _integer_sum(graph, chain[-1].end, frame)
        link = link or _next(graph, chain[-1].end, frame, accumulator)
        if link is None or not graph.claimed.isdisjoint(link.bindings):
            break
        chain.append(link)
    return list(_with_activations(chain))


def prefixes(graph: Graph, chain: Sequence[Link], least: int = 1) -> list[tuple[Link, ...]]:
    """Those that can be fused and have at least so many links, the longest first."""
    every = (tuple(chain[:length]) for length in range(len(chain), least - 1, -1))
    return [x for x in every if keeps_casts(graph, bindings_in(x), x[-1].end)]


def bindings_in(chain: Iterable[Link]) -> tuple[relax.Var, ...]:
    return tuple(var for link in chain for var in link.bindings)


def keeps_casts(graph: Graph, bindings: Iterable[relax.Var], end: relax.Var) -> bool:
    """Whether the rounding of `end` is at least as coarse as each cast among `bindings`."""
    casts = (graph.values[var] for var in bindings if op_name(graph.values[var]) == "astype")
    return all(
        any(is_exact_upcast(dtype_of(x), dtype_of(cast)) for x in (cast.args[0], end))
        or (dtype_of(cast) == "float32" and dtype_of(end) in BYTES)
        for cast in casts
        if dtype_of(cast) in FLOAT
    )


def _with_activations(chain: list[Link]) -> Iterator[Link]:
    """Gives a spelled-out activation its name. Its last factor may be in a later link."""
    done = 0
    while done < len(chain):
        link, count = chain[done], 1
        joined = () if link.function.is_chain else accumulate(chain[done:], Link.then)
        for length, each in enumerate(joined, 1):
            if function := as_activation(each.function, map(dtype_of, each.bindings)):
                link, count = Link(each.end, each.bindings, function, each.shared), length
                break
        yield link
        done += count


def _integer_sum(graph: Graph, start: relax.Var, frame: Shape) -> Link | None:
    """int32 accumulators plus or minus other integers, such as the term of a zero point."""
    user, call = graph.sole_user(start), graph.consumer(start)
    if user is None or call is None or op_name(call) not in ("add", "subtract"):
        return None
    if dtype_of(user) != "int32" or graph.shape(user) != graph.shape(start):
        return None
    reader = LinkReader(graph, start, [user], frame, "int32")
    function = reader.read_integer_sum(user)
    return Link(user, (user,), function, tuple(reader.shared)) if function else None


def _requantizing(graph: Graph, start: relax.Var) -> Link | None:
    """A rounding to whole numbers, or a cast of those to bytes or back.

    It follows only exact sums, since an error in a last bit could move a result by a whole step.
    """
    user = graph.sole_user(start)
    name = op_name(graph.values.get(user))
    if user is None or not graph.is_internal(start):
        return None
    if name == "round" and dtype_of(start) == "float32":
        return Link(user, (user,), INPUT.then("round"))
    is_stored = dtype_of(user) in BYTES and holds_codes(graph, start, dtype_of(user))
    is_read = dtype_of(start) in BYTES and dtype_of(user) == "float32"
    return Link(user, (user,)) if name == "astype" and (is_stored or is_read) else None


def _next(graph: Graph, start: relax.Var, frame: Shape, accumulator: str) -> Link | None:
    if op_name(graph.consumer(start)) == "memory.view":
        return _encoded(graph, start) if dtype_of(start) in FLOAT else None
    if not (region := _region(graph, start, frame, accumulator)):
        return None
    reader = LinkReader(graph, start, region, frame, accumulator)
    function = reader.read(region[-1])
    return Link(region[-1], tuple(region), function, tuple(reader.shared)) if function else None


def _region(graph: Graph, start: relax.Var, frame: Shape, accumulator: str) -> list[relax.Var]:
    """What depends on `start`, in order, up to the first value that can be the only output."""
    region: list[relax.Var] = []
    pending: set[relax.Var] = set()
    var = start
    while len(region) < _MAX_BINDINGS and graph.is_internal(var) and graph.users[var]:
        if not all(_is_elementwise(graph, var, user, frame) for user in graph.users[var]):
            break
        pending.update(graph.users[var])
        pending.remove(var := min(pending, key=graph.position.__getitem__))
        region.append(var)
        is_storable = dtype_of(var) != "bool" and not dtype_of(var) == "float64" != accumulator
        if is_storable and not pending:
            return region
    return []


def _is_elementwise(graph: Graph, var: relax.Var, user: relax.Var, frame: Shape) -> bool:
    """Whether each element of `user` is computed from the same element of `var`."""
    call, shape, before = graph.values.get(user), graph.shape(user), graph.shape(var)
    if call is None or shape is None or before is None or volume(shape) != volume(frame):
        return False
    if ZERO in shape and shape != before:
        return False  # Equal volumes prove nothing about empty tensors.
    if call.same_as(var):
        return True
    if change := view_change(graph, call):
        return change(View.contiguous(before)) == View.contiguous(shape)
    name, source, result = op_name(call), dtype_of(var), dtype_of(user)
    if name in ("astype", *QUANTIZATIONS):
        return source in (*FLOAT, "int32", "bool") and result in FLOAT + FP8
    return name in OPERATORS and {source, result} <= {*FLOAT, "bool"}


def _encoded(graph: Graph, var: relax.Var) -> Link | None:
    """`encode_fp8(var)`, whose last call is the next view of the bits as FP8."""
    hole, end = relax.Var("value"), graph.users[var][0]
    for _ in range(_MAX_ENCODING):
        if dtype_of(end) in FP8:
            found = graph.unify(end, fp8_codes.encode(hole, dtype_of(end)), hole)
            if not found or not found[0].same_as(var):
                return None
            region = set(found[1])
            closed = all(
                graph.is_internal(inner) and region.issuperset(graph.users[inner])
                for inner in region - {end}
            )
            return Link(end, tuple(region)) if closed else None
        if not graph.users[end]:
            break
        end = graph.users[end][0]
    return None
