"""The suites whose rows are listed, and so can be selected and resumed."""

import operators
from between import BETWEEN, CPU_BETWEEN
from decode import DECODE
from draw import UNSEEN
from experts import EXPERT_MODELS, EXPERTS
from forward import FORWARD
from layers import ATTENTION, ROWS
from other_models import OTHER_MODELS
from quantized import QUANTIZED
from vision import CONVOLUTIONS, VISION
from workloads import GEMM_SUITES

# Those of many rows, which share their processes.
SWEEPS = {
    "between": BETWEEN,
    "cpu-between": CPU_BETWEEN,
    "operators": list(operators.programs()),
    "unseen": UNSEEN,
}
PROGRAM_SUITES = {
    "forward": FORWARD,
    "decode": DECODE,
    "other-models": OTHER_MODELS,
    "vision": VISION,
    "expert-models": EXPERT_MODELS,
    "experts": EXPERTS,
    "int4": QUANTIZED,
    "attention": ATTENTION,
    "convolutions": CONVOLUTIONS,
    "rows": ROWS,
    **SWEEPS,
}
SUITES = {**PROGRAM_SUITES, **GEMM_SUITES}


def label(workload) -> str:
    return f"{workload.name} ({workload.size})"


def label_of_row(row: dict) -> str:
    return f"{row['workload']} ({row['size']})"


def lacking(suite: str, row: dict) -> list[str]:
    """The contenders that a row should have, and has not."""
    programs = (each for each in PROGRAM_SUITES.get(suite, ()) if label(each) == label_of_row(row))
    return [
        name for each in programs for name in each.contenders if name not in row["microseconds"]
    ]


def missing_from(suite: str, rows: list[dict]) -> list:
    """The workloads of a suite that have no complete row yet."""
    measured = {label_of_row(row) for row in rows if suite in SUITES and not lacking(suite, row)}
    return [each for each in SUITES.get(suite, []) if label(each) not in measured]
