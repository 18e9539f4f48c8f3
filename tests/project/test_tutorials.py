"""Executes the notebooks as Jupyter would. Their own assertions check offloading and results."""

import pytest

from support.processes import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

FOLDER = ROOT / "tutorials"


@pytest.mark.parametrize(
    "name",
    [
        "1_offload_a_model",
        "2_fp8_and_mxfp8",
        "3_cutlass_kernels",
        "4_export_and_deploy",
        pytest.param("5_generate_text", marks=[pytest.mark.pretrained, pytest.mark.exhaustive]),
    ],
)
def test_notebook_runs_and_plots(name, tmp_path, monkeypatch):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "store it without outputs"

    monkeypatch.delenv("MPLBACKEND", raising=False)
    # OpenBLAS's threads spin, which is very slow on cores that other test workers use.
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = {kind for output in outputs for kind in output.get("data", ())}
    assert "image/png" in shown
    # This is `explain`, rendered as a table.
    assert ("text/html" in shown) == (name[0] in "134")
