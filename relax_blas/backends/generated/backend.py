"""The backend, and the tools that it needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ...descriptions.attention import Attention
from ...descriptions.conv import Conv
from ...descriptions.gemm import Gemm
from ...descriptions.paged_attention import PagedAttention
from ...descriptions.rows import Rows
from ...host import libraries, run_as
from ..base import Backend, Job, Lowered
from . import compiler
from .attention.generator import AttentionGenerator
from .attention.paged import PagedAttentionGenerator
from .depthwise import DepthwiseGenerator
from .gemm.generator import GemmGenerator
from .generator import Generator, built
from .rows.generator import RowsGenerator


class Cutlass(Backend):
    name = "cutlass"
    target_kind = "cuda"
    library = "cuda"
    remedy = libraries.CUDA_EXTRA
    compiles = True
    implementations: ClassVar[Mapping[str, Generator[Any]]] = {
        Gemm.kind: GemmGenerator(),
        Attention.kind: AttentionGenerator(),
        PagedAttention.kind: PagedAttentionGenerator(),
        Conv.kind: DepthwiseGenerator(),
        Rows.kind: RowsGenerator(),
    }

    def lower(self, jobs: Sequence[Job[Any]]) -> list[Lowered]:
        return built([self.implementations[job.description.kind].generate(job) for job in jobs])

    def missing_tool(self) -> str | None:
        try:
            compiler.find_toolchain()
        except compiler.MissingToolError as error:
            return str(error)
        return None

    def version(self) -> str | None:
        if self.missing_tool():
            return None
        # The version keys cached libraries and tuning records, which a real such GPU must not get.
        suffix = f", run as sm_{number}" if (number := run_as.requested()) else ""
        return compiler.find_toolchain().version + suffix
