"""Where in a prompt a recurrent state is worth keeping."""

from collections.abc import Iterable

SNAPSHOT_EVERY = 16_384
# A question usually follows its document, so a long prompt also gets snapshots this far before its end.
BEFORE_THE_END = (256, 2048)


def snapshot_lengths(prompt_length: int, marks: Iterable[int], page_size: int) -> list[int]:
    """Page boundaries that a later request is likely to return to. A repeat must leave one token to run."""
    lengths = [prompt_length - 1, *marks, *range(SNAPSHOT_EVERY, prompt_length, SNAPSHOT_EVERY)]
    lengths += [prompt_length - back for back in BEFORE_THE_END if prompt_length >= 4 * back]
    return sorted({length // page_size * page_size for length in lengths if page_size <= length < prompt_length})
