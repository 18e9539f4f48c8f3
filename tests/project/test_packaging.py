"""From an sdist to a wheel to an environment that has only the declared dependencies.

It downloads nothing, and leaves out the CUDA backend, which takes minutes to build.
"""

import os
import subprocess
import sys
import tarfile
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from relax_blas.host import libraries
from support.processes import ROOT

pytest.importorskip("build")
pytestmark = pytest.mark.skipif(not libraries.own_library("_cblas"), reason="needs OpenBLAS")


def run(*command, cwd):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    env["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For the cmake wheel.
    env["RELAX_BLAS_CUDA"] = "OFF"
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lend(environment, requirements):
    """Links these installed packages, and those that they require, into a virtual environment."""
    (packages,) = environment.glob("lib/python*/site-packages")
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        found = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(found.version, prereleases=True)
        for name in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(found.locate_file(name))
        lend(environment, found.requires or ())


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    venv.create(folder / "tools", symlinks=True)
    lend(folder / "tools", ["build", "scikit-build-core", "apache-tvm-ffi", "scipy-openblas32"])
    # This builds the wheel from the sdist. Optimization would only take time.
    options = ["--no-isolation", "-Ccmake.build-type=None", "--outdir", folder]
    run(folder / "tools/bin/python", "-m", "build", *options, ROOT, cwd=folder)
    return folder


def test_sdist_holds_every_source_and_nothing_built(dist):
    (path,) = dist.glob("*.tar.gz")
    with tarfile.open(path) as sdist:
        held = {name.partition("/")[2] for name in sdist.getnames()}
    sources = [*ROOT.glob("src/**/*.*"), *ROOT.glob("cmake/*"), *ROOT.glob("relax_blas/**/*.py")]
    assert {str(source.relative_to(ROOT)) for source in sources} <= held
    assert not [name for name in held if name.endswith((".so", ".pyc"))]
    assert path.stat().st_size < 1 << 20


def test_wheel_works_outside_the_checkout(dist, tmp_path):
    (wheel,) = dist.glob("*-py3-none-*.whl")
    venv.create(tmp_path, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    (info,) = tmp_path.glob("lib/python*/site-packages/relax_blas-*.dist-info")
    lend(tmp_path, metadata.Distribution.at(info).requires)

    backends = run(tmp_path / "bin/relax-blas", "info", cwd=tmp_path)
    assert "OpenBLAS" in backends
    assert "not built (RELAX_BLAS_CUDA was off)" in backends
    assert "not built (RELAX_BLAS_CUDNN was off)" in backends
    report = run(tmp_path / "bin/relax-blas", "run", "--no-stock", cwd=tmp_path)
    assert "8 of 8 matmuls offloaded" in report
    assert "Matches numpy in float64" in report
