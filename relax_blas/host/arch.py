"""NVIDIA architectures and how nvcc names them. CMake runs this file too, so it stands alone."""

import re
from collections.abc import Iterable
from typing import NamedTuple

Version = tuple[int, int]


class Architecture(NamedTuple):
    # The earliest CUDA release for each suffix; the first suffix is the default. "a" code runs on
    # exactly this architecture, "f" code on its family.
    since: dict[str, Version]
    # The most shared memory that a block may opt in to.
    shared_kib: int
    # The number that it had before CUDA 13.
    former: int | None = None


ARCHITECTURES = {
    75: Architecture({"": (10, 0)}, 64),
    80: Architecture({"": (11, 0)}, 163),
    86: Architecture({"": (11, 1)}, 99),
    87: Architecture({"": (11, 4)}, 163),
    89: Architecture({"": (11, 8)}, 99),
    90: Architecture({"a": (12, 0)}, 227),
    100: Architecture({"a": (12, 8), "f": (12, 9)}, 227),
    103: Architecture({"a": (12, 9), "f": (12, 9)}, 227),
    110: Architecture({"a": (12, 8), "f": (12, 9)}, 227, former=101),
    120: Architecture({"a": (12, 8), "f": (12, 9)}, 99),
    121: Architecture({"a": (12, 9), "f": (12, 9)}, 99),
}


def parse(name: str | int) -> tuple[int, str]:
    """The capability and suffix of "sm_90a", "compute_90", "9.0" or 90."""
    found = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)", str(name).strip())
    if not found:
        raise ValueError(f'"{name}" is not a CUDA architecture; write one as "sm_90"')
    number = int(found[1] + found[2])
    renamed = (now for now, entry in ARCHITECTURES.items() if entry.former == number)
    return next(renamed, number), found[3]


def shared_memory_bytes(name: str | int) -> int:
    """The most that one block may have. An SM has 1 KiB more, as CUDA takes 1 for each block."""
    return ARCHITECTURES[parse(name)[0]].shared_kib << 10


def split(names: str | int | Iterable[str | int]) -> list[str]:
    """A list of architectures, or one string of them separated by commas, semicolons or spaces."""
    listed = [names] if isinstance(names, str | int) else names
    return [part for name in listed for part in re.split(r"[,;\s]+", str(name)) if part]


def gencode_flags(
    arch: str | int | Iterable[str | int], cuda_version: str | Version = (13, 0)
) -> list[str]:
    """nvcc's flags for one architecture or several, as `cuda_version` spells them."""
    parts = cuda_version.split(".") if isinstance(cuda_version, str) else cuda_version
    major, minor, *_ = *map(int, parts), 0
    flags = []
    for name in split(arch):
        number, suffix = parse(name)
        if number not in ARCHITECTURES:
            known = ", ".join(f"sm_{number}" for number in ARCHITECTURES)
            raise ValueError(f"{name} is not supported; the known architectures are {known}")
        since, _, former = ARCHITECTURES[number]
        suffix = suffix or next(iter(since))
        if suffix not in since:
            raise ValueError(f'sm_{number} has no "{suffix}" variant')
        if (major, minor) < since[suffix]:
            first = ".".join(map(str, since[suffix]))
            raise ValueError(
                f"sm_{number}{suffix} needs CUDA {first} or later, not {major}.{minor}"
            )
        code = f"{former if former and major < 13 else number}{suffix}"
        flags.append(f"-gencode=arch=compute_{code},code=sm_{code}")
    return list(dict.fromkeys(flags))


def all_gencode_flags() -> list[str]:
    """The flags for every known architecture, and for PTX that later ones can compile."""
    oldest = min(ARCHITECTURES)
    return [*gencode_flags(ARCHITECTURES), f"-gencode=arch=compute_{oldest},code=compute_{oldest}"]
