"""Tests of an index out of range. On a GPU that ends the CUDA context, and so the process."""

import contextlib
import os
import subprocess
import sys

import pytest

_IS_ALONE = "RELAX_BLAS_TEST_RUNS_ALONE"
_STOPPED = "The GPU stopped."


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
    assert done.returncode == 0 and _STOPPED in done.stdout, done.stdout
    assert "an index is out of range" in done.stdout
    return True


@contextlib.contextmanager
def raises_index_error(target):
    """The block must read its results. On a GPU the test ends with it."""
    if target.kind.name != "cuda":
        with pytest.raises(IndexError, match="out of range"):
            yield
        return
    assert _IS_ALONE in os.environ, "the test needs the marker index_error"
    with pytest.raises(RuntimeError, match=r"(?i)assert") as _frames_keep_their_tensors:
        yield
    print(_STOPPED, flush=True)
    os._exit(0)  # TVM cannot free its tensors any more.
