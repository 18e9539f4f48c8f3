"""A checkpoint is compiled into the cache once, and again whenever it or its entry changes."""

import json
import os

import pytest

from relax_blas.frontends.errors import ModelError
from relax_blas.generation import compiling, fingerprints, folder, model_cache
from relax_blas.host import cache

SIZE = 1 << 20
# Between two of the samples that a file's stamp holds.
UNSAMPLED = 5000


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Stands in for the compiler: a folder's library is the checkpoint's shard."""
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(model_cache, "locate", lambda source: tmp_path / source)
    sources = []

    def compile_checkpoint(source, output, **_options):
        sources.append(source)
        with folder.replacing(output) as new:
            for name in folder.FILES:
                (new / name).write_bytes(b"")
            (new / folder.LIBRARY).write_bytes((tmp_path / source / "in/shard").read_bytes())
            checksums = {folder.LIBRARY: folder.checksum_of(new / folder.LIBRARY)}
            folder.write_manifest(
                folder.Manifest("cpu", 4, 4, [], [], None, {}, {}, checksums), new
            )

    monkeypatch.setattr(compiling, "compile_checkpoint", compile_checkpoint)
    return sources


def checkpoint(path, mark=0):
    """Whatever the mark, with the same sizes and mtimes."""
    (path / "in").mkdir(parents=True, exist_ok=True)
    index, shard = path / "model.safetensors.index.json", path / "in/shard"
    index.write_text(json.dumps({"weight_map": {"w": "in/shard"}}))
    shard.write_bytes((bytes(UNSAMPLED) + bytes([mark])).ljust(SIZE))
    for each in (index, shard):
        os.utime(each, (1, 1))
    return path


def loaded_mark(path):
    marks = []

    def load(cached):
        folder.read_manifest(cached)
        marks.append((cached / folder.LIBRARY).read_bytes()[UNSAMPLED])

    model_cache.load_from_cache(str(path), load, "llvm")
    return marks[-1]


def test_the_same_sizes_and_mtimes_do_not_hide_a_change(compiled, tmp_path):
    path, other = checkpoint(tmp_path / "a", 1), checkpoint(tmp_path / "b", 2)
    assert loaded_mark(path) == 1
    path.rename(tmp_path / "gone"), other.rename(path)
    assert loaded_mark(path) == 2
    assert loaded_mark(checkpoint(path, 3)) == 3


def test_a_warm_start_hashes_nothing_and_a_touch_compiles_nothing(compiled, tmp_path, monkeypatch):
    loaded_mark(path := checkpoint(tmp_path / "a"))
    (path / "in/shard").touch()
    loaded_mark(path)
    (path / "optimizer.pt").write_text("not read")
    monkeypatch.setattr(fingerprints, "file_checksum", None)
    monkeypatch.setattr(model_cache, "trim", None)
    loaded_mark(path)
    assert len(compiled) == 1


def test_a_change_while_compiling_is_not_cached(compiled, tmp_path, monkeypatch):
    path, compile_ = checkpoint(tmp_path / "a", 1), compiling.compile_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="changed while"):
        patch.setattr(
            compiling, "compile_checkpoint", lambda *a, **_: checkpoint(path, 2) and compile_(*a)
        )
        loaded_mark(path)
    assert loaded_mark(checkpoint(path, 1)) == 1


@pytest.mark.parametrize("name", [folder.MANIFEST, folder.LIBRARY])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(bytes(SIZE))])
def test_a_damaged_entry_is_compiled_again(compiled, tmp_path, name, damage):
    loaded_mark(path := checkpoint(tmp_path / "a", 7))
    damage(*cache.cache_folder("models").glob(f"*/{name}"))
    assert [loaded_mark(path), loaded_mark(path), len(compiled)] == [7, 7, 2]


@pytest.mark.parametrize(("limit", "kept"), [("0.5M", 1), ("2.5M", 2)])
def test_older_models_make_room(compiled, tmp_path, monkeypatch, limit, kept):
    monkeypatch.setenv("RELAX_BLAS_CACHE_SIZE", limit)
    paths = [checkpoint(tmp_path / name, mark) for mark, name in enumerate("abc")]
    assert [*map(loaded_mark, [*paths, paths[-1]]), len(compiled)] == [0, 1, 2, 2, 3]
    assert len(list(cache.cache_folder("models").glob(f"*/{folder.LIBRARY}"))) == kept
