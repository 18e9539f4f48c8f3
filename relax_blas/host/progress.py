"""Shows on a terminal what the user is waiting for."""

import contextlib
import threading
from collections.abc import Iterator

from tqdm import tqdm

_REFRESH_SECONDS = 0.5


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """One line on stderr with a running clock, erased at the end. Print nothing meanwhile."""
    # tqdm would show nothing on a terminal that does not know its size.
    layout = {"bar_format": "{desc}... {elapsed}", "ncols": 80, "nrows": 24}
    with tqdm(desc=name, leave=False, disable=None, **layout) as line:
        done = threading.Event()

        def tick() -> None:
            while not done.wait(_REFRESH_SECONDS):
                line.refresh()

        clock = threading.Thread(target=tick, daemon=True)
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
