"""Tuning records: one JSON file for each problem and GPU. docs/tuning.md specifies them."""

from __future__ import annotations

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import tvm

from ..host.cache import publish

FORMAT = 2


@dataclass(frozen=True)
class Timing:
    max_m: int
    tactic: str
    microseconds: float


@dataclass(frozen=True)
class Result:
    """One backend's way to run the problem: its launches, and the time with what TVM then runs."""

    backend: str
    launches: list[list[Timing]]
    microseconds: float


@dataclass(frozen=True)
class Record:
    # The description, the architecture and the versions of the libraries.
    key: dict[str, Any]
    gpu: str
    # Fastest first.
    results: list[Result]


def read(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
        if version > FORMAT:
            raise ValueError(f"it has format {version}, so upgrade relax_blas")
        results = [
            Result(
                str(result["backend"]),
                [
                    [
                        Timing(
                            int(t["max_m"]), _current_name(t["tactic"]), float(t["microseconds"])
                        )
                        for t in launch
                    ]
                    for launch in result["launches"]
                ],
                float(result["microseconds"]),
            )
            for result in content["results"]
        ]
        key = _key_from_format_1(content["key"]) if version == 1 else content["key"]
        return Record(key, str(content["gpu"]), results)
    except (ValueError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read the tuning record {path}: {cause}") from None


def _current_name(tactic: object) -> str:
    """Older records call the sm80 kernels portable."""
    return re.sub("^portable ", "sm80 ", str(tactic))


def _key_from_format_1(key: dict[str, Any]) -> dict[str, Any]:
    """Its description is in format 2 of the payload, whose reader is the runtime's."""
    (kind,) = key.keys() - {"architecture", "libraries"}
    upgrade = tvm.get_global_func("relax_blas.upgrade_operation")
    return {**key, kind: json.loads(upgrade(kind, json.dumps(key[kind])))}


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, key: dict[str, Any], gpu: str | None) -> Path | None:
        """Without a GPU, a record from any of the architecture will do."""
        name = _file_name(key, gpu)
        if own := min(self.path.glob(name), default=None):
            return own
        return next((path for path, now in self._renamed.items() if fnmatchcase(now, name)), None)

    @cached_property
    def _renamed(self) -> dict[Path, str]:
        """The name that each file would have today, as an older format's key has another hash."""
        names = {}
        for path in sorted(self.path.glob("*.json")):
            with suppress(ValueError):  # Without a key, it cannot be the record that is wanted.
                record = read(path)
                names[path] = _file_name(record.key, record.gpu)
        return names

    def write(self, record: Record) -> None:
        content = {
            "format": FORMAT,
            "gpu": record.gpu,
            "results": record.results,
            "key": record.key,
        }
        text = json.dumps(content, indent=1, default=vars) + "\n"
        publish(self.path / _file_name(record.key, record.gpu), text.encode())


def _file_name(key: dict[str, Any], gpu: str | None) -> str:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:24]
    return f"{digest}-{re.sub('[^0-9A-Za-z]+', '_', gpu) if gpu else '*'}.json"
