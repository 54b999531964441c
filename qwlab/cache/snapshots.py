"""Where in a prompt a recurrent state is worth keeping."""

from collections.abc import Iterable, Sequence

SNAPSHOT_EVERY = 16_384
# A question usually follows its document, so a long prompt also gets snapshots this far before its end.
BEFORE_THE_END = (256, 2048)
LARGEST_PAGE = 256


def snapshot_lengths(prompt_length: int, marks: Iterable[int], page_size: int) -> list[int]:
    """Page boundaries that a later request is likely to return to. A repeat must leave one token to run."""
    lengths = [prompt_length - 1, *marks, *range(SNAPSHOT_EVERY, prompt_length, SNAPSHOT_EVERY)]
    lengths += [prompt_length - back for back in BEFORE_THE_END if prompt_length >= 4 * back]
    return sorted({length // page_size * page_size for length in lengths if page_size <= length < prompt_length})


def saved_lengths(prompt_length: int, marks: Sequence[int], page_size: int) -> list[int]:
    """The same for a file, the most useful first. The last few lie on a boundary of every page size."""
    long_parts = [mark for mark in marks if mark >= prompt_length // 2][:1]
    lengths = [*long_parts, prompt_length - 1]
    anywhere = [length // LARGEST_PAGE * LARGEST_PAGE for length in lengths]
    lengths += [*(prompt_length - back for back in BEFORE_THE_END if prompt_length >= 4 * back), *marks, *anywhere]
    aligned = (length // page_size * page_size for length in lengths if length < prompt_length)
    return list(dict.fromkeys(length for length in aligned if length > 1))
