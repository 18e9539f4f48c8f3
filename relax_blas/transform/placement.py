"""Places each operator that offers of several kinds contest, where it costs least.

A residual sum may be a matmul's epilogue or a norm's prologue, and a cast may be either, or a
kernel of its own. Within one kind, its finder and the graph's order decide. An offer never gives up
a cast that it only reads through, because that sets the precision, and so the speed, of its kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import relax

from ..descriptions.signature import Description
from ..matching.match import Match
from .costs import CostModel
from .offers import Declined, Offer


def reservations(
    offers: Sequence[Offer | Declined], costs: CostModel, accepts: Callable[[Description], bool]
) -> dict[str, set[relax.Var]]:
    """For each kind, the bindings that are cheaper with it than with a kind that precedes it.

    `offers` are in order of precedence, and the first to want a binding keeps it at equal cost.
    """
    bids = [_most(offer) for offer in offers]
    # The indexes of the offers that compute or inline each binding, and of the first to compute it.
    bidders: dict[relax.Var, list[int]] = defaultdict(list)
    first: dict[relax.Var, int] = {}
    for index, bid in enumerate(bids):
        for var in bid.bindings if bid else ():
            bidders[var].append(index)
        for var in bid.computed if bid else ():
            first.setdefault(var, index)
    reserved: dict[str, set[relax.Var]] = defaultdict(set)
    taken: set[relax.Var] = set()
    for index, (offer, most) in enumerate(zip(offers, bids, strict=True)):
        if isinstance(offer, Declined) or offer.var in taken or most is None:
            continue
        contested = (x for x in most.computed if bidders[x][-1] > index and not costs.is_free(x))
        rivals = {
            i: bid
            for i in sorted({i for var in contested for i in bidders[var] if i > index})
            if (bid := bids[i]) and offers[i].kind != offer.kind and offers[i].var not in taken
        }
        region = set(most.bindings)
        for i, bid in rivals.items():
            # What a third offer computes is weighed in its turn, unless the rival replaces it.
            holders = ((var, first.get(var, i)) for var in bid.bindings)
            region.update(x for x, j in holders if j in rivals or offers[j].var in bid.computed)
        kept = _cheapest(offer, most, [*rivals.values()], region, costs, accepts)
        ceded = set(most.computed).difference(*(match.bindings for match in kept))
        for i, bid in rivals.items():
            reserved[offers[i].kind] |= ceded & bid.bindings
            ceded -= bid.bindings
        taken.update(*(match.computed for match in kept))
    return reserved


def _most(offer: Offer | Declined) -> Match | None:
    if isinstance(offer, Offer):
        return max((launch.match for launch in offer.launches), key=lambda x: len(x.computed))
    if offer.match is None:
        return None
    # TVM's kernel for a declined operator fuses the views and casts before it, too.
    bindings = offer.match.bindings.difference(offer.match.computed) | {offer.var}
    return replace(offer.match, computed=(offer.var,), bindings=bindings)


def _cheapest(
    offer: Offer,
    most: Match,
    rivals: list[Match],
    region: set[relax.Var],
    costs: CostModel,
    accepts: Callable[[Description], bool],
) -> list[Match]:
    """The match with which the offer and its rivals cost least; none if a rival replaces it."""
    if not rivals:
        return [most]
    options = [[most], *([x] for x in offer.matches if set(x.computed) < set(most.computed))]
    if any(offer.var in rival.computed for rival in rivals):
        options.append([])
    options.sort(key=lambda option: costs.estimate(region, option, rivals))
    return next(x for x in options if all(y is most or accepts(y.description) for y in x))
