"""On a GPU, a `topk` of short rows and what surrounds it, as in a router, become one launch.

A block has one row, and runs the operators' own loops in turn on tensors in shared memory.
"""

from .callees import is_short_top
from .regions import fuse_routers

__all__ = ["fuse_routers", "is_short_top"]
