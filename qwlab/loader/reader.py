"""Bytes from shards to a device, quickly.

Threads scatter runs of neighbouring tensors into one of two staging buffers, so that the next piece is read while
the last is uploaded and repacked. Nothing here waits for the device, except to reuse a buffer.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from operator import itemgetter
from typing import BinaryIO, TypeVar

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import DTYPES, TensorInfo

PIECE_BYTES = 64 << 20  # of a staging buffer; repacking a piece takes about four times this on the device
TASK_BYTES = 4 << 20
MAX_GAP_BYTES = 16 << 10  # reading through a gap this small costs less than another system call
MAX_BUFFERS = 1000  # a call takes at most 1,024
ALIGNMENT = 16

Key = TypeVar("Key", bound=Hashable)
Span = tuple[int, int, memoryview]  # shard, offset, destination
Run = tuple[int, int, list[memoryview]]  # the same for consecutive bytes of a file


class Reader:
    def __init__(
        self, files: Sequence[BinaryIO], device: torch.device, pool: Executor, advance: Callable[[int], object]
    ) -> None:
        self.files, self.device, self.pool, self.advance = files, device, pool, advance
        self.piece_bytes = PIECE_BYTES
        cuda = device.type == "cuda"
        self._staging = [torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=cuda) for _ in range(2)]
        self._uploads = [torch.cuda.Event() for _ in range(2)] if cuda else []
        self._turn = 0
        self._discard = memoryview(bytearray(MAX_GAP_BYTES))

    def host_tensor(self, entry: TensorInfo) -> Tensor:
        return self.stacks({}, {0: [entry]})[0][0]

    def stacks(
        self, on_device: Mapping[Key, Sequence[TensorInfo]], on_host: Mapping[Key, Sequence[TensorInfo]]
    ) -> dict[Key, Tensor]:
        """Each list of like entries as one tensor [entries, ...]. Those on the device share one allocation."""
        result: dict[Key, Tensor] = {}
        spans: list[Span] = []
        for key, entries in on_host.items():
            size = entries[0].size
            data = torch.empty(len(entries) * size, dtype=torch.uint8, device="cpu")
            view = data.numpy().data
            spans += [(e.shard, e.offset, view[i * size : (i + 1) * size]) for i, e in enumerate(entries)]
            result[key] = _typed(data, entries)

        sizes = [len(entries) * entries[0].size for entries in on_device.values()]
        flat = torch.empty(sum(size + -size % ALIGNMENT for size in sizes), dtype=torch.uint8, device=self.device)
        placed: list[tuple[int, TensorInfo]] = []
        start = 0
        for (key, entries), size in zip(on_device.items(), sizes, strict=True):
            placed += zip(range(start, start + size, entries[0].size), entries, strict=True)
            result[key] = _typed(flat[start : start + size], entries)
            start += size + -size % ALIGNMENT

        for start in range(0, len(flat), self.piece_bytes):
            self._upload(flat[start : start + self.piece_bytes], start, placed, spans)
            spans = []
        self._fill(spans)
        return result

    def _upload(self, piece: Tensor, start: int, placed: list[tuple[int, TensorInfo]], others: list[Span]) -> None:
        """Fill `piece`, which begins at byte `start` of the buffer that the entries are placed in."""
        self._turn ^= 1
        if self._uploads:
            self._uploads[self._turn].synchronize()
        staging = self._staging[self._turn][: len(piece)]
        view, length, spans = staging.numpy().data, len(piece), list(others)
        for position, (shard, offset, size, _, _) in placed:
            position -= start
            low, stop = max(position, 0), min(position + size, length)
            while low < stop:
                high = min(low + TASK_BYTES, stop)
                spans.append((shard, offset + low - position, view[low:high]))
                low = high
        self._fill(spans)
        piece.copy_(staging, non_blocking=bool(self._uploads))
        if self._uploads:
            self._uploads[self._turn].record(torch.cuda.current_stream(self.device))

    def _fill(self, spans: list[Span]) -> None:
        tasks = list(self._tasks(spans))
        list((self.pool.map if len(tasks) > 1 else map)(self._read, tasks))
        self.advance(sum(len(span[2]) for span in spans))

    def _tasks(self, spans: list[Span]) -> Iterator[list[Run]]:
        """Few and large system calls: each one gives up the interpreter's lock and has to win it back."""
        task: list[Run] = []
        task_bytes = end = 0
        for shard, offset, view in sorted(spans, key=itemgetter(0, 1)):
            if task and shard == task[-1][0] and 0 <= offset - end <= MAX_GAP_BYTES and len(task[-1][2]) < MAX_BUFFERS:
                if offset > end:
                    task[-1][2].append(self._discard[: offset - end])
                task[-1][2].append(view)
            else:
                task.append((shard, offset, [view]))
            end = offset + len(view)
            task_bytes += len(view)
            if task_bytes >= TASK_BYTES:
                yield task
                task, task_bytes = [], 0
        if task:
            yield task

    def _read(self, task: list[Run]) -> None:
        for shard, offset, views in task:
            file, left = self.files[shard], sum(map(len, views))
            while True:
                try:
                    count = os.preadv(file.fileno(), views, offset)
                except OSError as error:
                    raise CheckpointError(f"Cannot read {file.name}: {error.strerror}.") from error
                if count == left:
                    break
                if count == 0:
                    raise CheckpointError(f"{file.name} was cut off while it was being read.")
                # Network file systems may return less than was asked for.
                offset, left = offset + count, left - count
                while count >= len(views[0]):
                    count -= len(views.pop(0))
                views[0] = views[0][count:]


def _typed(data: Tensor, entries: Sequence[TensorInfo]) -> Tensor:
    return data.view(DTYPES[entries[0].dtype]).view(len(entries), *entries[0].shape)
