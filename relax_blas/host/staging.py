"""Replaces files atomically, so that a failure or a kill leaves nothing half written."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

PREFIX = ".relax-blas-"
_LOCK, _CONTENT = "lock", "partial"
# The names of a staging folder and its files, including release 0.1's, which have no lock.
_STAGING_NAME = re.compile(r"\.(relax-blas-|partial)[a-z0-9_]{8}")
_STAGED_NAME = re.compile(r"lock|partial|new|model\.so|weights|\.tmp\w{6}|[0-9a-f]{32}\.bin")
_DAY_SECONDS = 24 * 3600


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder below `parent`. It is removed however the block or process ends."""
    remove_abandoned(parent)
    with tempfile.TemporaryDirectory(dir=parent, prefix=PREFIX, ignore_cleanup_errors=True) as name:
        folder = Path(name).absolute()
        with _removed_if_killed(folder), FileLock(folder / _LOCK):
            (folder / _CONTENT).mkdir()
            yield folder / _CONTENT


@contextlib.contextmanager
def _removed_if_killed(folder: Path) -> Iterator[None]:
    """No handler runs after SIGKILL, so a child shell removes the folder if its pipe closes."""
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _ || rm -rf "$FOLDER"'],
        env={"FOLDER": str(folder), "PATH": os.environ.get("PATH", os.defpath)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.communicate(b"\n")


def remove_abandoned(parent: Path) -> None:
    """Removes the staging folders that outlived a power cut, or the kill of a whole container."""
    with contextlib.suppress(OSError):
        for name in filter(_STAGING_NAME.fullmatch, os.listdir(parent)):
            with contextlib.suppress(OSError):  # It is in use, gone, or another user's.
                if _is_abandoned(parent / name):
                    shutil.rmtree(parent / name)


def _is_abandoned(folder: Path) -> bool:
    names = set(os.listdir(folder))
    if folder.is_symlink() or not all(map(_STAGED_NAME.fullmatch, names)):
        return False
    if names == {_LOCK, _CONTENT}:
        with FileLock(folder / _LOCK, timeout=0):
            return True
    # Its owner may be about to take the lock, so only its age can tell.
    return time.time() - folder.stat().st_mtime > _DAY_SECONDS


def prepare_to_replace(new: Path, old: Path) -> None:
    """Gives `new` the permissions of `old`, and syncs it so that a power cut cannot lose both."""
    if not old.is_file():
        return
    with new.open("rb") as file:
        os.fsync(file.fileno())
    status = old.stat()
    with contextlib.suppress(OSError):  # We may not be in that group.
        os.chown(new, -1, status.st_gid)
    new.chmod(stat.S_IMODE(status.st_mode))


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """A path in a staging folder, whose file takes the place of `path` if the block succeeds."""
    with staging_folder(path.parent) as folder:
        new = folder / f"new{path.suffix}"
        yield new
        prepare_to_replace(new, path)
        new.replace(path)
