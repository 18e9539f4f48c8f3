"""Other processes, and what this one holds."""

import mmap
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def shared_folder(tmp_path_factory):
    """One temporary folder for all the workers of a run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def used_gpu_bytes():
    """What this process holds. The device's free memory would count other test workers' too."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    return dict(map(int, row.split(",")) for row in rows)[os.getpid()] << 20


def run_python(code, *arguments, env=None, timeout=300, under=(), python=sys.executable):
    """Runs `code` in a fresh process that can import the tests' modules, and expects success."""
    # Unless it is hidden, tvm-ffi imports torch, which takes longer than most of these programs.
    hidden = "" if "torch" in code else "sys.modules['torch'] = None; "
    prelude = f"import sys; {hidden}sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    command = [*under, python, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_without_extras(*arguments):
    """Runs the command in a Python that cannot import torch or ONNX, and expects success."""
    code = """
        sys.modules.update(torch=None, onnx=None, onnxruntime=None)
        from relax_blas.cli import main
        sys.exit(main())
    """
    # The extras hold back some of our dependencies, so a plain install gets other releases.
    python = os.environ.get("RELAX_BLAS_PLAIN_PYTHON", sys.executable)
    return run_python(code, *arguments, python=python)
