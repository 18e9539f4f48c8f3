"""Tests of an index out of range. On a GPU that ends the CUDA context, and so the process."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

_IS_ALONE = "RELAX_BLAS_TEST_RUNS_ALONE"
_ENTERED, _STOPPED = "The bad call starts.", "The GPU stopped."


def run_alone(item):
    """Runs a test in a new process, which must reach `raises_index_error`. None in that process."""
    if _IS_ALONE in os.environ:
        return None
    command = [sys.executable, "-m", "pytest", "-qs", "-p", "no:cacheprovider", item.nodeid]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    done = subprocess.run(
        command,
        cwd=item.config.rootpath,
        env=environment | {_IS_ALONE: "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    after = done.stdout.partition(_ENTERED)[2]
    # If the error unwinds past a tensor that TVM allocated, freeing that aborts with it.
    aborted = done.returncode == -signal.SIGABRT and "cudaErrorAssert" in after
    assert aborted or (done.returncode == 0 and _STOPPED in after), done.stdout
    assert "an index is out of range" in after
    return True


@contextlib.contextmanager
def raises_index_error(target):
    """The block must read its results. On a GPU the test ends with it."""
    if target.kind.name != "cuda":
        with pytest.raises(IndexError, match="out of range"):
            yield
        return
    assert _IS_ALONE in os.environ, "the test needs the marker index_error"
    print(_ENTERED, flush=True)
    with pytest.raises(RuntimeError, match=r"(?i)assert") as _frames_keep_their_tensors:
        yield
    print(_STOPPED, flush=True)
    os._exit(0)  # TVM cannot free its tensors any more.
