"""The bookkeeping of a paged KV cache: which pages are in use, and which hold a known prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Identifies a full page by its tokens and all before them.

    The hash is cryptographic, since a collision would give one request the context of another.
    """
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Up to `limit` reference-counted pages.

    A page that has a hash stays findable after its last user has left, until it is evicted.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._users: list[int] = []
        self._free: list[int] = []
        # The pages with a hash and no user, least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        """How many pages need memory: all that were ever allocated are below this number."""
        return len(self._users)

    @property
    def available(self) -> int:
        return self.limit - len(self._users) + len(self._free) + len(self._idle)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif (page := len(self._users)) < self.limit:
            self._users.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def has(self, digest: bytes) -> bool:
        return digest in self._page_of

    def share(self, digest: bytes) -> int:
        page = self._page_of[digest]
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Makes a full page findable, unless another has the same content."""
        if digest not in self._page_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._hash_of:
            self._idle[page] = None
        else:
            self._free.append(page)
