"""The thread that runs a model's steps, for the requests of any number of callers.

Only this thread touches the scheduler and the device. So callers need no lock, and a
KeyboardInterrupt, which only the main thread gets, cannot leave either half-updated.
"""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from .requests import Request
from .sampling import Sampled
from .scheduler import Limits, Scheduler, Step


class CacheCannotGrowError(MemoryError):
    """The step did not start. The runner's `limits` are now those of the memory that it has."""


class Runner(Protocol):
    """A compiled model on its device."""

    limits: Limits

    def on_device(self) -> AbstractContextManager[None]:
        """Lets the calling thread launch steps."""

    def launch(self, step: Step[Request], scheduler: Scheduler[Request]) -> Callable[[], Sampled]:
        """Starts a step, and returns a function that waits for its tokens."""

    def can_run_ahead(self, step: Step[Request]) -> bool:
        """Whether the step after this one may be launched before its tokens have been read."""


_Launched = tuple[Step[Request], Callable[[], Sampled]]


class Engine:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.scheduler = runner, Scheduler[Request](runner.limits)
        self._inbox: queue.SimpleQueue[list[Request] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        # The steps whose tokens have not been read, in order.
        self._in_flight: list[_Launched] = []

    def submit(self, requests: list[Request]) -> None:
        with self._lock:
            if not (self._thread and self._thread.is_alive()):  # A fork keeps no threads.
                self._inbox = queue.SimpleQueue()
                self._thread = threading.Thread(target=self._serve, name="relax_blas", daemon=True)
                self._thread.start()
            self._inbox.put(requests)

    def close(self) -> None:
        """Waits for the thread, which must not be inside a kernel when the interpreter exits."""
        self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _serve(self) -> None:
        while (requests := self._inbox.get()) is not None:
            self.scheduler.add(requests)
            del requests
            try:
                with self.runner.on_device():
                    if not self._run_until_idle():
                        return self._fail(RuntimeError("the TextGenerator has been closed"))
            except BaseException as error:  # noqa: BLE001  (Each caller raises it.)
                self._fail(error)

    def _run_until_idle(self) -> bool:
        """Returns False if the engine is closed meanwhile."""
        in_flight = self._in_flight
        while in_flight or not self.scheduler.is_idle:
            while not self._inbox.empty():
                if (requests := self._inbox.get()) is None:
                    return False
                self.scheduler.add(requests)
            step = self._launch()
            # The device runs the newest step while the host delivers the one before it.
            ahead = int(step is not None and self.runner.can_run_ahead(step))
            while len(in_flight) > ahead:
                self._deliver(*in_flight[0])
                del in_flight[0]
        return True

    def _launch(self) -> Step[Request] | None:
        if (step := self.scheduler.schedule()) is None:
            return None
        try:
            self._in_flight.append((step, self.runner.launch(step, self.scheduler)))
        except CacheCannotGrowError:
            while self._in_flight:
                self._deliver(*self._in_flight.pop(0))
            requests = self.scheduler.unfinished
            for request in requests:
                request.length = len(request.tokens)
            self.scheduler = Scheduler(self.runner.limits)
            self.scheduler.add(requests)
            return None
        return step

    def _deliver(self, step: Step[Request], read: Callable[[], Sampled]) -> None:
        tokens, logprobs = read()
        calls = set()
        for row, request in enumerate(step.sequences):
            if request.is_done or row in step.partial:
                continue
            try:
                request.accept(tokens[row], logprobs.get(row))
                calls.add(request.call)
            except ValueError as error:
                request.call.fail(error)
        now = time.perf_counter()
        for call in calls:
            call.flush(now)

    def _fail(self, error: BaseException) -> None:
        """Ends every call, and forgets the cache, which a step may have written only in part."""
        launched = (request for step, _ in self._in_flight for request in step.sequences)
        for call in {x.call for x in (*launched, *self.scheduler.unfinished) if not x.is_done}:
            call.fail(error)
        self._in_flight.clear()
        self.scheduler = Scheduler(self.runner.limits)
