"""The folder of a compiled language model. docs/generation.md specifies it."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import ModelError

FORMAT = 1
MANIFEST, LIBRARY = "relax_blas.json", "model.so"
WEIGHTS, TOKENIZER = "weights.safetensors", "tokenizer.json"
FILES = (MANIFEST, LIBRARY, WEIGHTS, TOKENIZER)
# In one batch. `decode` has its memory planned, and its kernels chosen, for so many.
MOST_SEQUENCES = 64


@dataclass(frozen=True)
class Manifest:
    # TVM's name for the kind of device that the library runs on.
    device: str
    max_length: int
    vocabulary: int
    # The dtype, the heads and their size, of each layer's keys and then its values.
    caches: list[tuple[str, int, int]]
    end_tokens: list[int]
    chat_template: str | None
    # The template's variables, such as `bos_token`.
    special_tokens: dict[str, str]
    # The bytes of each other file, which tell one that has been cut short.
    sizes: dict[str, int]


def is_compiled(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / LIBRARY).exists()


def write_manifest(manifest: Manifest, folder: Path) -> None:
    content = json.dumps({"format": FORMAT, **asdict(manifest)}, indent=1)
    (folder / MANIFEST).write_text(content + "\n")


def read_manifest(folder: Path) -> Manifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content.pop("format")
        manifest = Manifest(**content) if version <= FORMAT else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"cannot read {folder / MANIFEST}: {error}") from error
    if manifest is None:
        raise ModelError(f"{folder} has format {version}, so upgrade relax_blas")
    for path in (folder / name for name in FILES):
        if not path.is_file():
            raise ModelError(f"{path} is missing")
        if (size := path.stat().st_size) != (wanted := manifest.sizes.get(path.name, size)):
            raise ModelError(f"{path} is damaged: it has {size} bytes, not {wanted}")
    return manifest


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` if the block succeeds."""
    folder = folder.resolve()
    if not folder.parent.is_dir():
        raise ValueError(f"the folder {folder.parent} does not exist")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_free and not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} exists and is not a compiled model, so it is not replaced")
    scratch = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".relax-blas-"))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
    except BaseException:
        shutil.rmtree(scratch)
        raise
    # From here on nothing is deleted after a failure, as `scratch` may hold the user's files.
    if folder.exists():
        os.rename(folder, old)
    os.rename(new, folder)
    for path in old.glob("*"):
        if path.name not in FILES:
            path.rename(folder / path.name)
    shutil.rmtree(scratch)
