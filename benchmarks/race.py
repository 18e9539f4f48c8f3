"""Measures torch programs. Compiling takes minutes, so each contestant does it in its own process.

When all have compiled, their CUDA graphs are checked, take turns on the GPU, and are profiled.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from contestant import Contestant, check
from layers import ROWS
from programs import Program
from remote import Failure, Remote
from timing import take_turns
from workloads import OURS

_MOST_TURNS, _FEWEST_TURNS, _MICROSECONDS_OF_TURNS = 41, 9, 50_000


def _measure(program: Program, remotes: dict[str, Remote]) -> dict:
    peers = [name for name in remotes if name not in OURS]
    if "untuned" not in remotes or not peers:
        raise Failure("it needs a contender of ours and a peer")
    with tempfile.NamedTemporaryFile() as exact:
        remotes[peers[0]]("save_exact", exact.name)
        measured = {name: remote("errors", name, exact.name) for name, remote in remotes.items()}
    check(measured)
    timers = {name: partial(remote, "microseconds", name) for name, remote in remotes.items()}
    turns = int(_MICROSECONDS_OF_TURNS / timers[peers[0]]())
    times = take_turns(timers, min(max(turns, _FEWEST_TURNS), _MOST_TURNS))
    row = {
        "workload": program.name,
        "size": program.size,
        "microseconds": {name: round(time, 2) for name, time in times.items()},
        "relative_error": {name: float(f"{pair[0]:.3g}") for name, pair in measured.items()},
    }
    for name, remote in remotes.items():
        for fact, value in remote("facts", name).items():
            row.setdefault(fact, {})[name] = value
    row["moved_bytes"] = row["moved_bytes"]["untuned"]
    if program in ROWS:
        row["bytes_per_microsecond"] = round(remotes["untuned"]("bandwidth"))
    return row


def _profiled(row: dict) -> list[str]:
    """Ours, and the fastest peer."""
    times = row["microseconds"]
    peer = min((name for name in times if name not in OURS), key=times.get)
    return [name for name in times if name in (*OURS, peer)]


def _heat(
    programs: Sequence[Program], left_out: Sequence[str], patience: float | None, make: type
) -> Iterator[dict | Failure]:
    with ExitStack() as cleanup:
        lock = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "gpu")
        started, deadline = [], patience and time.monotonic() + patience
        for program in programs:
            for listed in program.processes:
                if names := tuple(name for name in listed if name not in left_out):
                    started.append((program, names, Remote(make, program, names, lock)))
                    cleanup.callback(started[-1][-1].stop)
        ready: dict[Program, dict[str, Remote]] = {program: {} for program in programs}
        for program, names, remote in started:
            try:
                remote.answer(deadline and max(0, deadline - time.monotonic()))
                ready[program] |= dict.fromkeys(names, remote)
            except Failure as failure:
                remote.stop()
                print(
                    f"{program} has no {', '.join(names)}: {failure}", file=sys.stderr, flush=True
                )

        rows = {}
        for program, remotes in ready.items():
            try:
                rows[program] = _measure(program, remotes)
            except Failure as failure:
                yield Failure(f"{program}: {failure}")
        # Last, as a profiler slows what runs after it.
        profiled = {
            ready[program][name] for program, row in rows.items() for name in _profiled(row)
        }
        for remote in profiled:
            remote.ask("start_profiler")
        for remote in profiled:
            remote.answer()
        for program, row in rows.items():
            yield row | {
                "kernels": {name: ready[program][name]("kernels", name) for name in _profiled(row)}
            }


def rows(
    programs: Sequence[Program],
    left_out: Sequence[str] = (),
    patience: float | None = None,
    make: type = Contestant,
) -> Iterator[dict | Failure]:
    """A row lacks the peers that are `left_out`, that fail, or that outlast `patience` seconds."""
    if programs:
        at_once = max(1, 2 * len(os.sched_getaffinity(0)) // len(programs[0].processes))
        for start in range(0, len(programs), at_once):
            yield from _heat(programs[start : start + at_once], left_out, patience, make)
