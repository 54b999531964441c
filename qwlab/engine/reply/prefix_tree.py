"""Token sequences as a tree of the stretches that they share, so that each stretch can be read once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

WORTH_SHARING = 16  # tokens. A fork copies a recurrent state and waits a step, which costs more than reading fewer.


@dataclass(eq=False)
class Node:
    start: int
    end: int
    members: list[int]  # the sequences that go through it. The first has all its tokens; others may end sooner.
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)
    warms_only: bool = False


def build_tree(keys: Sequence[bytes], joints: Sequence[int]) -> list[Node]:
    """The roots. A key has four bytes for each token. What comes before a sequence's joint is shared, however short."""
    import numpy

    # A sequence that another one begins with needs no leaf of its own.
    leaves: list[list[int]] = []
    for index in sorted(range(len(keys)), key=keys.__getitem__, reverse=True):
        if not (leaves and keys[leaves[-1][0]].startswith(keys[index])):
            leaves.append([])
        leaves[-1].append(index)
    lines = [numpy.frombuffer(keys[leaf[0]], numpy.int32) for leaf in leaves]
    shared = [int((a[: len(b)] != b[: len(a)]).argmax()) for a, b in zip(lines, lines[1:], strict=False)]

    roots: list[Node] = []
    todo: list[tuple[int, int, Node | None]] = [(0, len(leaves), None)] if leaves else []
    while todo:
        first, last, parent = todo.pop()  # a run of leaves
        start, members = parent.end if parent else 0, [index for leaf in leaves[first:last] for index in leaf]
        alone = last - first == 1
        end = len(lines[first]) if alone else min(shared[first : last - 1])
        if alone or end - start >= WORTH_SHARING or any(start < joints[index] <= end for index in members):
            node = Node(start, end, members, parent)
            (parent.children if parent else roots).append(node)
            parent = node
        if not alone:
            cuts = [first, *(at + 1 for at in range(first, last - 1) if shared[at] == end), last]
            todo += [(a, b, parent) for a, b in zip(cuts, cuts[1:], strict=False)]
    return roots


def with_own_leaves(roots: list[Node], lengths: Sequence[int]) -> None:
    """Give each sequence a leaf that is the whole of it. The nodes above then serve only to warm a cache."""
    todo = list(roots)
    while todo:
        node = todo.pop()
        todo += node.children
        if len(node.members) == 1:
            node.start = 0
            continue
        node.warms_only = True
        node.children = node.children or [Node(0, lengths[index], [index], node) for index in node.members]
