"""The folder of a compiled language model. docs/generation.md specifies it."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..frontends.errors import ModelError
from ..host.cache import MODEL_FILES
from ..host.checksums import file_checksum
from ..host.staging import PREFIX, prepare_to_replace, remove_abandoned, staging_folder

FORMAT = 2
MANIFEST, LIBRARY, WEIGHTS, TOKENIZER = FILES = MODEL_FILES
# The most sequences in a step.
MAX_SEQUENCES = 256
# The kernels of `short_step` are chosen for up to this many tokens and sequences.
SHORT_STEP = 64
# The subfolder that holds a complete new model while its files replace those of the old one.
_INCOMING = f"{PREFIX}new"


class DamagedFolderError(ModelError):
    """A file is missing or not as it was written. Compiling again mends that."""


@dataclass(frozen=True)
class Manifest:
    # TVM's name for the kind of device that the library runs on.
    device: str
    max_length: int
    vocabulary: int
    # (dtype, num_kv_heads, head_dim) of each layer's K cache and then its V cache.
    caches: list[tuple[str, int, int]]
    end_tokens: list[int]
    chat_template: str | None
    # The template's variables, such as `bos_token`.
    special_tokens: dict[str, str]
    # The sizes in bytes of the library and the weights, to detect a truncated file.
    sizes: dict[str, int]

    # Format 1 has none of the fields below.
    checksums: dict[str, str] = field(default_factory=dict)
    # The next four are settings of the tokenizer that `transformers` keeps outside tokenizer.json.
    split_special_tokens: bool = False
    clean_up_spaces: bool = False
    # With `sanitize_control_tokens`, the tokens that are plain text when a message holds them.
    control_tokens: list[str] | None = None
    # Code Llama's `fill_token`, and the lists of tokens `bos`, `prefix`, `suffix`, `middle`, `eos`.
    infilling: dict[str, Any] | None = None

    # The tokens of a page, or None for the contiguous cache of `prefill` and `decode`.
    page_size: int | None = None
    functions: list[str] = field(default_factory=lambda: ["prefill", "decode"])
    # For each of `caches`, its layer's sliding window. Those with the same one are adjacent.
    windows: list[int | None] = field(default_factory=list)
    # (dtype, shape) of each tensor of a sequence's recurrent state.
    states: list[tuple[str, list[int]]] = field(default_factory=list)
    # Beyond this length a sequence has other rotary frequencies, at every position.
    rope_switch: int | None = None
    fuses_attention: bool = True

    @property
    def distinct_windows(self) -> list[int | None]:
        """Each has a page table."""
        return list(dict.fromkeys(self.windows))


class StepShape(NamedTuple):
    tokens: Any
    sequences: Any
    # Of the page tables.
    width: Any


def step_inputs(manifest: Manifest, shape: StepShape) -> dict[str, tuple[Any, ...]]:
    """The shapes of the int32 tensors that `step` takes first. See `_PackedStep` in tracing.py."""
    tokens, sequences, width = shape
    shapes: dict[str, tuple[Any, ...]] = dict.fromkeys(("ids", "positions", "offsets"), (tokens,))
    shapes |= {"lengths": (sequences,), "query_starts": (sequences + 1,)}
    shapes |= {"logit_rows": (sequences,)}
    if manifest.rope_switch:
        shapes["beyond_switch"] = (tokens,)
    if manifest.states:
        shapes["seats"] = (sequences,)
    for group in range(len(manifest.distinct_windows)):
        shapes |= {f"slots_{group}": (tokens,), f"page_table_{group}": (sequences, width)}
    return shapes


def is_compiled(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, LIBRARY, _INCOMING))


def checksum_of(path: Path) -> str:
    """For the weights it covers only the header, as `load_weights` checks each tensor."""
    if path.name != WEIGHTS:
        return file_checksum(path)
    with path.open("rb") as file:
        return file_checksum(path, 8 + int.from_bytes(file.read(8), "little"))


def write_manifest(manifest: Manifest, folder: Path) -> None:
    content = json.dumps({"format": FORMAT, **asdict(manifest)}, indent=1)
    (folder / MANIFEST).write_text(content + "\n")


def read_manifest(folder: Path) -> Manifest:
    """Reads the manifest, and checks the sizes and checksums of the other files against it."""
    _finish_replacing(folder)
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        version = content.pop("format")
        manifest = Manifest(**content) if version <= FORMAT else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFolderError(f"cannot read {folder / MANIFEST}: {error}") from error
    if manifest is None:
        raise ModelError(f"{folder} has format {version}, so upgrade relax_blas")
    for path in (folder / name for name in FILES):
        if not path.is_file():
            raise DamagedFolderError(f"{path} is missing")
        if (size := path.stat().st_size) != (wanted := manifest.sizes.get(path.name, size)):
            raise DamagedFolderError(f"{path} is damaged: it has {size} bytes, not {wanted}")
        if path.name in manifest.checksums and checksum_of(path) != manifest.checksums[path.name]:
            raise DamagedFolderError(f"{path} is damaged: it does not match its checksum")
    return manifest


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files take the place of the model in `folder` if the block succeeds.

    An existing folder itself stays, with its permissions and the user's other files.
    """
    folder = folder.resolve()
    if not folder.parent.is_dir():
        raise ValueError(f"the folder {folder.parent} does not exist")
    remove_abandoned(folder.parent)
    _check_replaceable(folder)
    with staging_folder(folder if folder.exists() else folder.parent) as new:
        yield new
        _check_replaceable(folder)
        if not folder.exists():
            new.rename(folder)
            return
        written = os.listdir(new)
        for name in written:
            prepare_to_replace(new / name, folder / name)
        # This rename is the commit: after a crash, whoever opens the folder next finishes the move.
        new.rename(folder / _INCOMING)
        _finish_replacing(folder)
        for name in set(FILES).difference(written):
            (folder / name).unlink(missing_ok=True)


def _check_replaceable(folder: Path) -> None:
    _finish_replacing(folder)
    if not folder.exists() or (folder / MANIFEST).exists():
        return
    if not folder.is_dir() or any(not name.startswith(PREFIX) for name in os.listdir(folder)):
        raise ValueError(f"{folder} exists and is not a compiled model, so it is not replaced")


def _finish_replacing(folder: Path) -> None:
    incoming = folder / _INCOMING
    if not incoming.is_dir():
        return
    for name in FILES:
        with contextlib.suppress(FileNotFoundError):  # It has been moved already.
            (incoming / name).replace(folder / name)
    with contextlib.suppress(FileNotFoundError):
        incoming.rmdir()
