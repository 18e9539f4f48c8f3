"""Outputs are replaced whole, and a killed writer leaves nothing behind."""

import contextlib
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from relax_blas.generation import folder
from relax_blas.host.staging import replacing_file

WRITER = """
import pathlib, sys
from relax_blas.generation.folder import replacing
from relax_blas.host.staging import replacing_file

path = pathlib.Path(sys.argv[1])
with (replacing_file if path.suffix else replacing)(path) as new:
    (new if path.suffix else new / "weights.safetensors").write_text("half")
    print(flush=True)
    input()
"""


def contents(root):
    return {str(x.relative_to(root)): x.is_file() and x.read_text() for x in root.rglob("*")}


def write(path, text):
    if path.suffix:
        with replacing_file(path) as new:
            new.write_text(text)
    else:
        with folder.replacing(path) as new:
            for name in folder.FILES:
                (new / name).write_text(text)


@pytest.mark.parametrize("name", ["model.so", "model", "absent"])
@pytest.mark.parametrize("with_children", [False, True])
def test_a_killed_writer_leaves_no_copy(tmp_path, name, with_children):
    write(tmp_path / "model.so", "old")
    write(tmp_path / "model", "old")
    before, command = contents(tmp_path), [sys.executable, "-c", WRITER, tmp_path / name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (shell,) = psutil.Process(writer.pid).children()
        write(tmp_path / "model.so", "old")
        write(tmp_path / "model", "old")
        assert "half" in contents(tmp_path).values()
        if with_children:
            shell.kill()
        writer.kill()
    assert writer.returncode == -signal.SIGKILL
    if with_children:
        assert "half" in contents(tmp_path).values()
        write(tmp_path / "model", "old")
    else:
        with contextlib.suppress(psutil.NoSuchProcess):
            while shell.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
    assert contents(tmp_path) == before


def test_permissions_and_the_working_directory_stay(tmp_path, monkeypatch):
    library, model = tmp_path / "model.so", tmp_path / "model"
    modes = {library: 0o600, model: 0o700, model / folder.WEIGHTS: 0o640}
    write(library, "old")
    model.mkdir()
    monkeypatch.chdir(model)
    write(here := Path("."), "old")
    (model / "notes.txt").write_text("mine")
    for path, mode in modes.items():
        path.chmod(mode)
    write(library, "new")
    write(here, "new")
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    assert contents(here) == dict.fromkeys(folder.FILES, "new") | {"notes.txt": "mine"}


@pytest.mark.parametrize("moved", range(len(folder.FILES)))
def test_a_reader_finishes_a_replacement_that_was_cut_short(tmp_path, monkeypatch, moved):
    write(model := tmp_path / "model", "old")
    replace, moves = Path.replace, iter(range(moved))

    def interrupted(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        write(model, '{"format": 99}')
    with pytest.raises(ValueError, match="format 99"):
        folder.read_manifest(model)
    assert contents(model) == dict.fromkeys(folder.FILES, '{"format": 99}')


def test_a_folder_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="not replaced"), folder.replacing(tmp_path / "out") as new:
        (new / folder.TOKENIZER).write_text("ours")
        os.mkdir(tmp_path / "out")
        (tmp_path / "out" / folder.TOKENIZER).write_text("mine")
    assert contents(tmp_path) == {"out": False, f"out/{folder.TOKENIZER}": "mine"}
