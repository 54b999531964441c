"""What the model needs of the other ranks. `qwlab.worker.ranks.comm` does it with gloo and NCCL."""

from torch import Tensor


class Comm:
    """A rank that is alone. With several, all must make the same calls in the same order."""

    rank, ranks = 0, 1
    capturable = True  # its collectives may go into a CUDA graph

    def sum(self, x: Tensor) -> Tensor:
        """Add up the ranks' contiguous x, in place. Every rank gets the same bits."""
        return x

    def gather(self, lines: Tensor) -> None:
        """Rank r has written lines[r] of a contiguous [ranks, n]; fill in the others."""

    def most(self, number: int) -> int:
        """The largest of the ranks' numbers. This waits on the host, so it is not for steps."""
        return number


ALONE = Comm()
