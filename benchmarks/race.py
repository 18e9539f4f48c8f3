"""Measures torch programs. Compiling takes minutes, so each contestant does it in its own process.

When all have compiled, their CUDA graphs are checked, take turns on the GPU, and are profiled.
"""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection

import numpy as np

from contestant import Contestant
from programs import Program
from timing import take_turns
from workloads import OURS

_MOST_TURNS, _FEWEST_TURNS, _MICROSECONDS_OF_TURNS = 41, 9, 50_000
# Children are forked from a process that has done the slow imports, and never touches CUDA.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch._inductor.compile_fx", "transformers.modeling_utils", "tvm"]
)


class Failure(Exception):
    """A contestant has no result, or a wrong one."""


def _serve(connection: Connection, make: type, *arguments: object) -> None:
    try:
        contestant = make(*arguments)
        connection.send(None)
        while True:
            method, *given = connection.recv()
            connection.send(getattr(contestant, method)(*given))
    except Exception:  # noqa: BLE001
        connection.send(Failure(traceback.format_exc()))


class Remote:
    """An object in another process. Its first answer says that it has been made."""

    def __init__(self, make: type, *arguments: object) -> None:
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, make, *arguments))
        self._process.start()
        theirs.close()

    def ask(self, method: str, *arguments: object) -> None:
        self._connection.send((method, *arguments))

    def answer(self, patience: float | None = None):
        if not self._connection.poll(patience):
            raise Failure("it did not compile in time")
        try:
            answer = self._connection.recv()
        except EOFError:
            raise Failure("its process ended") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def __call__(self, method: str, *arguments: object):
        self.ask(method, *arguments)
        return self.answer()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def check(measured: dict[str, tuple[float, float]]) -> None:
    """Ours may have twice the typical error of torch's worst, and three times its largest."""
    peers = [pair for name, pair in measured.items() if name not in OURS]
    if not np.max(peers, axis=0)[0] < 0.5:
        raise Failure(f"a peer computes something else: the errors are {measured}")
    # A GPU's fast exp and tanh are a few bits short of float32.
    allowed = np.maximum(np.max(peers, axis=0) * (2, 3), (1e-5, 1e-4))
    for name in OURS:
        if name in measured and not (measured[name] <= allowed).all():
            raise Failure(f"{name} is wrong: the typical and the largest errors are {measured}")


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
    if program.kind == "rows":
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
