"""The finder of each kind. Their order here does not matter."""

from .attention.finder import AttentionFinder
from .attention.paged import PagedAttentionFinder
from .conv import ConvFinder
from .gemm.finder import GemmFinder
from .match import Finder
from .rows.finder import RowsFinder

FINDERS: dict[str, type[Finder]] = {
    finder.kind: finder
    for finder in (AttentionFinder, ConvFinder, GemmFinder, PagedAttentionFinder, RowsFinder)
}


def by_precedence() -> list[type[Finder]]:
    return sorted(FINDERS.values(), key=lambda finder: (-finder.precedence, finder.kind))
