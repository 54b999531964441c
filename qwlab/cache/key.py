"""What, besides its tokens, decides the contents of a sequence's cache."""

import hashlib
import sys
from array import array
from typing import NamedTuple


class CacheKey(NamedTuple):
    """Two sequences may share their cache as far as their tokens and their keys agree."""

    weights: int = 0  # their version in this process
    adapter: bytes = b""  # a digest of its contents, since a name may come to mean other weights
    # Whatever alters the computation from some position on, such as an edit: (that position, a digest of it), in order.
    changes: tuple[tuple[int, bytes], ...] = ()

    def agreement(self, other: "CacheKey") -> int:
        """For how many tokens both keys give the same cache."""
        if (self.weights, self.adapter) != (other.weights, other.adapter):
            return 0
        return min((position for position, _ in set(self.changes) ^ set(other.changes)), default=sys.maxsize)

    def extend_chain(self, digests: list[bytes], tokens: list[int], pages: int, page_size: int) -> None:
        """Grow `digests` to `pages` entries. Each stands for all that went into its page and the pages before it."""
        for index in range(len(digests), pages):
            start, end = index * page_size, (index + 1) * page_size
            content = digests[-1] if digests else self.weights.to_bytes(8) + self.adapter
            content += array("i", tokens[start:end]).tobytes()
            for position, change in self.changes:
                if start <= position < end:
                    content += position.to_bytes(4) + change
            digests.append(digest_of(content))


def digest_of(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=16).digest()
