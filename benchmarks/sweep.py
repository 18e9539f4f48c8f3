"""Measures many torch programs that compile quickly, in a few processes that last.

The rows go in waves. All workers compile and check rows at once, and then fall silent while each
row is timed. A worker that crashes or hangs is replaced, and the other rows that it held go again.
"""

import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from programs import Program
from remote import Failure, Remote
from worker import Worker

_MOST_HELD, _SECONDS_TO_START = 4, 300


@dataclass(frozen=True)
class Settings:
    device: str
    left_out: Sequence[str] = ()
    # The seconds that one row may take to compile, or to be timed.
    patience: float | None = None
    workers: int | None = None
    profile: bool = False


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

    def prepare(self, program: Program) -> Failure | None:
        names = [name for name in program.contenders if name not in self._settings.left_out]
        try:
            cause = self._call("prepare", program, names)
            self.has_room = self._call("has_room") and len(self.held) + 1 < _MOST_HELD
        except Failure as failure:
            cause = str(failure)
        if cause:
            return Failure(f"{program}: {cause}")
        self.held.append(program)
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
    seats: list[_Seat], waiting: deque[Program], threads: ThreadPoolExecutor
) -> Iterator[Failure]:
    busy = {}
    while True:
        for seat in seats:
            if waiting and seat.has_room and seat not in busy.values():
                busy[threads.submit(seat.prepare, waiting.popleft())] = seat
        if not busy:
            return
        for done in wait(busy, return_when=FIRST_COMPLETED).done:
            del busy[done]
            if failure := done.result():
                yield failure


def rows(programs: Sequence[Program], settings: Settings) -> Iterator[dict | Failure]:
    """With `profile`, each row comes a second time, with its kernels."""
    if not programs:
        return
    cores, waiting = len(os.sched_getaffinity(0)), deque(programs)
    count = min(settings.workers or cores, len(programs))
    with ExitStack() as cleanup:
        threads = cleanup.enter_context(ThreadPoolExecutor(count))
        lock = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "gpu")
        seats = [_Seat(waiting, settings, lock, max(1, cores // count)) for _ in range(count)]
        for seat in seats:
            cleanup.callback(seat.stop)
        while waiting:
            yield from _prepare_wave(seats, waiting, threads)
            measured = {}
            for row in (row for seat in seats for row in seat.measure()):
                yield row
                if isinstance(row, dict):
                    measured[f"{row['workload']} ({row['size']})"] = row
            for kernels in threads.map(_Seat.finish_wave, seats):
                yield from (measured[label] | {"kernels": own} for label, own in kernels.items())
