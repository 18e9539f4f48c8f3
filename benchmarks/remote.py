"""Objects in other processes, which may fail, crash or hang without ending the benchmark."""

import multiprocessing
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import Connection

# Children are forked from a process that has done the slow imports, and never touches CUDA. That
# rules out the models of transformers, which import torchao, which asks for the GPU's properties.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch._inductor.compile_fx", "tvm"])


class Failure(Exception):
    """A contestant has no result, or a wrong one."""


class Unfit(Failure):
    """A row has failed through no fault of ours: torch itself cannot run it."""


def start_importing() -> None:
    """The children's parent does its imports while the caller does its own."""
    forkserver.ensure_running()


def _serve(connection: Connection, make: type, *arguments: object) -> None:
    try:
        served = make(*arguments)
        connection.send(None)
        while True:
            method, *given = connection.recv()
            connection.send(getattr(served, method)(*given))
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
        try:
            self._connection.send((method, *arguments))
        except ConnectionError:
            raise Failure("its process ended") from None

    def answer(self, patience: float | None = None):
        if not self._connection.poll(patience):
            raise Failure("it did not answer in time")
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Failure("its process ended") from None
        if isinstance(answer, Failure):
            raise answer
        return answer

    def __call__(self, method: str, *arguments: object, patience: float | None = None):
        self.ask(method, *arguments)
        return self.answer(patience)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
