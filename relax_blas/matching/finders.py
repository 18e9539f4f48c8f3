"""The finder of each kind, in the order in which they claim operators."""

from .attention.finder import AttentionFinder
from .conv import ConvFinder
from .gemm.finder import GemmFinder
from .match import Finder
from .rows.finder import RowsFinder

FINDERS: dict[str, type[Finder]] = {
    finder.kind: finder for finder in (AttentionFinder, ConvFinder, GemmFinder, RowsFinder)
}
