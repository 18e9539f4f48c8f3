"""Measures many torch programs that compile quickly, in a few processes that last.

The rows go in waves. All workers compile and check rows at once, and then fall silent while each
row is timed. A worker that crashes or hangs is replaced, and the other rows that it held go again.
"""

import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from programs import Program
from remote import Failure, Remote, Unfit
from worker import Worker
from workloads import OURS

_MOST_HELD, _SECONDS_TO_START = 4, 300


@dataclass(frozen=True)
class Settings:
    device: str
    left_out: Sequence[str] = ()
    # The seconds that a row's peers may take to compile, and so may we.
    patience: float | None = None
    workers: int | None = None
    profile: bool = False
    # Every first call starts from empty caches.
    cold: bool = False
    # What takes the place of a row that torch itself cannot run. Without it, that is a failure.
    instead_of: Callable[[Program], Program | None] | None = None


class _Seat:
    """A worker, started when it is needed, and the rows that it holds."""

    def __init__(self, waiting: deque[Program], settings: Settings, *arguments: object) -> None:
        self._waiting, self._settings, self._arguments = waiting, settings, arguments
        self._remote: Remote | None = None
        self.held: deque[Program] = deque()
        self.has_room = True

    def _call(self, method: str, *arguments: object):
        try:
            if not self._remote:
                self._remote = Remote(Worker, self._settings.device, *self._arguments)
                self._remote.answer(_SECONDS_TO_START)
            return self._remote(method, *arguments, patience=self._settings.patience)
        except Failure:
            self._waiting.extendleft(self.held)
            self.stop()
            raise

    def _attempt(self, *step: object) -> Failure | None:
        try:
            return next(iter(self._call("attempt", *step)), None)
        except Failure as failure:
            return failure

    def prepare(self, program: Program) -> Failure | None:
        peers = [x for x in program.contenders if x not in (*OURS, *self._settings.left_out)]
        if failure := self._attempt("compile_peers", program, peers):
            return Unfit(f"{program}: {failure}")
        if failure := self._attempt("compile_ours"):
            return type(failure)(f"{program}: {failure}")
        self.held.append(program)
        with suppress(Failure):
            self.has_room = len(self.held) < _MOST_HELD and self._call("has_room")
        return None

    def measure(self) -> Iterator[dict | Failure]:
        while self.held:
            program = self.held.popleft()
            try:
                yield self._call("measure", str(program))
            except Failure as failure:
                yield Failure(f"{program}: {failure}")

    def finish_wave(self) -> dict[str, dict]:
        """The kernels of each row, if they are asked for."""
        self.has_room = True
        with suppress(Failure):
            if self._remote and self._settings.profile:
                kernels = self._call("kernels")
                self.stop()  # A profiler slows what runs after it.
                return kernels
            if self._remote and self._waiting:
                self._call("release")
        return {}

    def stop(self) -> None:
        if remote := self._remote:
            remote.stop()
        self._remote, self.held, self.has_room = None, deque(), True


def _prepare_wave(
    seats: list[_Seat], waiting: deque[Program], threads: ThreadPoolExecutor, settings: Settings
) -> Iterator[Failure]:
    busy = {}
    while True:
        for seat in seats:
            if waiting and seat.has_room and all(seat is not other for other, _ in busy.values()):
                program = waiting.popleft()
                busy[threads.submit(seat.prepare, program)] = seat, program
        if not busy:
            return
        for done in wait(busy, return_when=FIRST_COMPLETED).done:
            (_, program), failure = busy.pop(done), done.result()
            if isinstance(failure, Unfit) and settings.instead_of:
                cause = str(failure).strip().splitlines()[-1].removeprefix(f"{program}: ")
                print(f"Passed over {program}: {cause[:100]}", file=sys.stderr, flush=True)
                waiting.extend(filter(None, [settings.instead_of(program)]))
            elif failure:
                yield failure


def rows(programs: Sequence[Program], settings: Settings) -> Iterator[dict | Failure]:
    """With `profile`, each row comes a second time, with its kernels."""
    if not programs:
        return
    cores, waiting = sorted(os.sched_getaffinity(0)), deque(programs)
    count = min(settings.workers or len(cores), len(programs))
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(count))
        lock = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "gpu")
        shares = (cores[i::count] or cores for i in range(count))
        seats = [_Seat(waiting, settings, lock, share, settings.cold) for share in shares]
        for seat in seats:
            cleanup.callback(seat.stop)
        while waiting:
            yield from _prepare_wave(seats, waiting, threads, settings)
            measured = {}
            for row in (row for seat in seats for row in seat.measure()):
                yield row
                if isinstance(row, dict):
                    measured[f"{row['workload']} ({row['size']})"] = row
            for kernels in threads.map(_Seat.finish_wave, seats):
                yield from (measured[label] | {"kernels": own} for label, own in kernels.items())
