"""The cache's bound, and what trimming must leave alone."""

import hashlib
import os

import pytest

from relax_blas.host import cache
from relax_blas.host.staging import staging_folder

KIB = 1024


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path))
    monkeypatch.setenv("RELAX_BLAS_CACHE_SIZE", "0")
    return tmp_path


def entry(kind, used_at):
    """Of one KiB."""
    if kind == "models":
        path = cache.entry_path(kind, used_at, "")
        path.mkdir(parents=True)
        for name in cache.MODEL_FILES:
            (path / name).write_bytes(bytes(KIB // 4))
    else:
        path = cache.entry_path(kind, used_at)
        cache.publish(path, cache.sealed(bytes(KIB - 32)))
    os.utime(path, (used_at, used_at))
    return path


def kept(paths):
    cache.trim()
    return [index for index, path in enumerate(paths) if path.exists()]


def test_the_least_recently_used_go_first(monkeypatch):
    paths = [entry(kind, i) for i, kind in enumerate(["kernels", "models", "graphs"] * 2)]
    assert cache.read_sealed(paths[0])
    with cache.model_in_use(paths[1]):
        pass
    for size, expected in [("6K", [0, 1, 2, 3, 4, 5]), ("4K", [0, 1, 4, 5]), ("2K", [0, 1])]:
        monkeypatch.setenv("RELAX_BLAS_CACHE_SIZE", size)
        assert kept(paths) == expected


def test_the_newest_entry_may_exceed_the_limit():
    assert kept([entry("models", 1), entry("models", 2)]) == [1]


def test_a_model_that_is_being_loaded_or_built_stays():
    paths = [entry("models", i) for i in range(4)]
    with cache.model_in_use(paths[0]), cache.model_in_use(paths[0]), cache.entry_lock(paths[1]):
        os.utime(paths[0], (0, 0))
        assert kept(paths) == [0, 1, 3]
        assert paths[1].with_suffix(".lock").exists()
    assert kept(paths) == [3]
    assert os.listdir(paths[3].parent) == [paths[3].name]


def test_only_our_own_files_are_removed(root):
    old, _ = entry("models", 1), entry("graphs", 9)
    digest = hashlib.md5().hexdigest()
    others = [
        *(f"tuning/{digest[:24]}-NVIDIA_H100.json", f"tuning/{digest}.bin", f"{digest}.bin"),
        *(f"graphs/{digest}.bin", f"graphs/{digest}.lock", "graphs/notes.bin", "graphs/a.lock"),
        *(f"models/{digest}/model.so", "models/mine/relax_blas.json", f"models/{old.name}/notes"),
        *("models/.partial12345678/thesis", "models/.relax-blas-12345678/old/notes"),
    ]
    for path in (root / name for name in others):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"" if path.name == "a.lock" else b"theirs")
        os.utime(path, (0, 0))
        os.utime(path.parent, (0, 0))
    os.utime(root / "models/.relax-blas-12345678", (0, 0))
    (link := root / "models" / ("0" * 32)).symlink_to("mine")
    assert kept([root / name for name in others]) == list(range(len(others)))
    assert os.listdir(old) == ["notes"] and link.is_symlink()


def test_what_killed_processes_left_is_removed(root):
    kernel = entry("kernels", 1)
    left = [
        *("models/.relax-blas-aaaaaaaa/partial/weights", "models/.relax-blas-aaaaaaaa/lock"),
        *("models/.relax-blas-bbbbbbbb/new/weights", f"kernels/.partialcccccccc/{kernel.name}"),
        f"kernels/{kernel.stem}.lock",
    ]
    for path in (root / name for name in left):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with staging_folder(root / "models") as live:
        # Without a lock file, only its age shows that a folder's owner is gone.
        assert kept([root / name for name in left]) == [2, 3]
        for path in root.glob("*/.*"):
            os.utime(path, (0, 0))
        assert kept([*(root / name for name in left), live]) == [len(left)]
    assert sorted(root.glob("*/*")) == [kernel]


@pytest.mark.parametrize(
    ("text", "size"), [("", 32 << 30), ("900", 900), ("1.5k", 1536), (" 2 GiB", 2 << 30)]
)
def test_the_limit_takes_units(monkeypatch, text, size):
    monkeypatch.setenv("RELAX_BLAS_CACHE_SIZE", text)
    assert cache.cache_limit() == size


@pytest.mark.parametrize("text", ["-1", "lots", "1e9", "5X"])
def test_a_bad_limit_is_named_and_evicts_nothing(monkeypatch, text):
    paths = [entry("graphs", 1), entry("graphs", 2)]
    monkeypatch.setenv("RELAX_BLAS_CACHE_SIZE", text)
    with pytest.raises(ValueError, match="RELAX_BLAS_CACHE_SIZE must be a size"):
        cache.trim()
    assert all(path.exists() for path in paths)


@pytest.mark.parametrize(("fact", "value"), [("machine", "riscv64"), ("libc_ver", ("glibc", "1"))])
def test_another_kind_of_host_has_entries_of_its_own(monkeypatch, fact, value):
    here = cache.entry_path("graphs", "key")
    monkeypatch.setattr(cache.platform, fact, lambda: value)
    assert cache.entry_path("graphs", "key") != here
