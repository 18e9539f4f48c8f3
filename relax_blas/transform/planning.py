"""Plans a block: which operators each launch computes, and which backend runs it.

Every finder first makes its offers on the whole graph, and claims nothing. `placement` settles
what they contest. Each operation then gets the cheapest plan of what is left to it, or with a tuner
the fastest.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from tvm import relax

from ..backends.base import Backend, Priority
from ..descriptions.signature import Precision
from ..host.devices import Device
from ..matching.finders import by_precedence
from ..matching.graph import Graph
from ..matching.match import Finder
from ..tuning.plans import Launch, Plan
from ..tuning.vetting import is_untried
from .costs import Cost, CostModel
from .offers import Backends, Declined, Offer
from .placement import reservations

# Picks from plans that are in the order of the untuned preference. It picks none if all are wrong.
Chooser = Callable[[Graph, list[Plan]], Plan]


class Planner:
    def __init__(
        self,
        backends: Sequence[Backend],
        device: Device,
        precision: Precision,
        choose: Chooser | None = None,
    ) -> None:
        self.device, self.precision = device, precision
        self._backends, self._choose = Backends(backends, device, precision), choose

    def plan(self, graph: Graph) -> Iterator[Launch | Declined]:
        kinds = by_precedence()
        finders = [kind(graph) for kind in kinds]
        offers = [self._backends.offer(each, var) for each in finders for var in each.anchors()]
        self._offers = {(x.kind, x.var): x for x in offers if isinstance(x, Offer)}
        self._costs = CostModel(graph)
        reserved = reservations(offers, self._costs, self._backends.any_accepts)
        graph.claimed.update(*reserved.values())
        # An operator that was reserved for another kind comes back if that one leaves it.
        ceding = {offer.kind for offer in offers if offer.var in graph.claimed}
        declined: set[tuple[str, relax.Var]] = set()
        for kind in [*kinds, *(kind for kind in kinds if kind.kind in ceding)]:
            graph.claimed -= reserved.pop(kind.kind, set())
            finder = kind(graph)  # A finder may cache what it sees, so it must see the claims.
            for var in finder.anchors():
                if var in graph.claimed or (kind.kind, var) in declined:
                    continue
                if isinstance(plan := self._chosen(finder, var), Declined):
                    declined.add((kind.kind, var))
                    yield from [] if finder.is_optional(var) else [plan]
                    continue
                for launch in plan:
                    graph.claim(launch.match.computed, launch.match.inputs)
                    yield launch

    def _chosen(self, finder: Finder, var: relax.Var) -> Plan | Declined:
        if isinstance(plans := self._plans(finder, var), Declined):
            return plans
        if finder.is_better_in_a_fusion(plans[0][0].match, self.device.kind == "llvm"):
            return []
        if plan := self._choose(finder.graph, plans) if self._choose else plans[0]:
            return plan
        for launch in (launch for plan in plans for launch in plan):
            self._backends.reject(launch)
        self._offers.clear()
        return self._chosen(finder, var)

    def _offer(self, finder: Finder, var: relax.Var) -> Offer | Declined:
        """The first offer, or if a claim has touched that, one for what is left."""
        first = self._offers.get((finder.kind, var))
        is_valid = first is not None and first.holds_in(finder.graph)
        return first if first and is_valid else self._backends.offer(finder, var)

    def _plans(self, finder: Finder, var: relax.Var) -> list[Plan] | Declined:
        if isinstance(offer := self._offer(finder, var), Declined):
            return offer
        plans = [] if offer.is_fallback else self._with_siblings(finder, offer)
        plans = plans or [[launch] for launch in offer.launches]
        if len(plans) > 1:
            plans.sort(key=partial(self._rank, _region(plans)))
        return plans if self._with_tools(plans) else self._plans(finder, var)

    def _with_siblings(self, finder: Finder, offer: Offer) -> list[Plan]:
        """Each backend's plans for the operators that may share this one's launch, if that pays."""
        backends = self._backends
        shared = [
            [backends.launch(launch.backend, finder.graph, match)]
            for launch in offer.launches
            if (match := finder.together(offer.var, partial(backends.accept, launch.backend)))
        ]
        if not shared:
            return []
        widest = max((plan[0].match.parts for plan in shared), key=len)
        siblings = [part.var for part in widest[1:]]
        apart = {x.backend: self._one_by_one(finder, x, siblings) for x in offer.launches}
        cost = partial(self._cost, _region([*shared, *apart.values()]))
        shared = [plan for plan in shared if cost(plan) <= cost(apart[plan[0].backend])]
        return [*shared, *apart.values()] if shared else []

    def _one_by_one(self, finder: Finder, first: Launch, siblings: list[relax.Var]) -> Plan:
        plan = [first]
        with ExitStack() as trial:
            for var in siblings:
                last = plan[-1].match
                trial.enter_context(finder.graph.claiming(last.computed, last.inputs))
                offer = self._offer(finder, var)
                launches = (
                    [] if isinstance(offer, Declined) or offer.is_fallback else offer.launches
                )
                if not (own := [launch for launch in launches if launch.backend is first.backend]):
                    break
                plan += own
        return plan

    def _cost(self, region: set[relax.Var], plan: Plan) -> Cost:
        launches, moved = self._costs.estimate(region, [launch.match for launch in plan])
        launches += sum(x.implementation.epilogue_launches(x.match.description) for x in plan)
        return Cost(launches, moved)

    def _rank(self, region: set[relax.Var], plan: Plan) -> tuple[bool, int, int, int]:
        """Priority comes before bytes, as a faster kernel gains more than a narrower bias does."""
        priority = min(map(self._priority, plan))
        cost = self._cost(region, plan)
        return priority == Priority.LAST_RESORT, cost.launches, -priority, cost.bytes

    def _priority(self, launch: Launch) -> Priority:
        """Without the GPU, nothing shows that a kernel beats the library on a new architecture."""
        own = launch.implementation.priority(launch.match.description, self.device)
        is_unknown = not self.device.info and is_untried(launch, self.device)
        return min(own, Priority.IF_IT_FUSES_MORE) if is_unknown else own

    def _with_tools(self, plans: list[Plan]) -> bool:
        """False if a backend that would be used lacks its compiler, and so has been dropped."""
        for plan in plans if self._choose else plans[:1]:
            backend = plan[0].backend
            if missing := backend.missing_tool():
                self._backends.usable.remove(backend)
                self._offers.clear()
                if not self._backends.usable:
                    raise RuntimeError(f"the {backend.name} backend cannot compile: {missing}")
                rest = self._backends.serving(plan[0].match.description.kind)
                others = ", ".join(other.name for other in rest) or "TVM"
                warnings.warn(f"using {others} instead of {backend.name}: {missing}", stacklevel=2)
                return False
        return True


def _region(plans: list[Plan]) -> set[relax.Var]:
    return {var for plan in plans for launch in plan for var in launch.match.computed}
