"""Scores continuations. The pairs form a tree: each node is read once, and its children are forks of it."""

import math
from array import array
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as AbstractSequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from qwlab.checks import is_list
from qwlab.engine.reply.prefix_tree import Node, build_tree, with_own_leaves
from qwlab.engine.request.options import Options
from qwlab.engine.request.parser import PROMPT_OPTIONS, RequestParser, is_chat, listed, reusable
from qwlab.engine.runtime import Runtime
from qwlab.engine.sequence import Run, Sequence
from qwlab.errors import QwlabError, RequestError
from qwlab.progress import Bar
from qwlab.report import Report
from qwlab.step import ProbeSpec

SHOWN = 20


@dataclass(frozen=True)
class Loglikelihood:
    logprob: float  # the sum of `logprobs`
    is_greedy: bool  # each token was the likeliest
    cached_tokens: int  # of the context: those that were in the cache, or read for an earlier pair
    logprobs: list[float] = field(repr=False)
    tokens: list[int] = field(repr=False)  # the continuation's


class Loglikelihoods(Report, AbstractSequence[Loglikelihood]):
    def __init__(self, results: list[Loglikelihood]) -> None:
        self._results = results

    def __getitem__(self, index: Any) -> Any:
        return Loglikelihoods(self._results[index]) if isinstance(index, slice) else self._results[index]

    def __len__(self) -> int:
        return len(self._results)

    def headline(self) -> str:
        return f"Log-likelihoods of {len(self):,} continuations" + (f"; the first {SHOWN}:" if self[SHOWN:] else ":")

    def records(self) -> list[dict[str, Any]]:
        return [
            {"logprob": r.logprob, "is_greedy": r.is_greedy, "tokens": len(r.tokens), "cached_tokens": r.cached_tokens}
            for r in self._results
        ]

    def shown(self) -> list[dict[str, Any]]:
        return [{"pair": index, **record} for index, record in enumerate(self[:SHOWN].records())]


class Pair(NamedTuple):
    context: list[int]
    continuation: list[int]
    options: Options

    @property
    def length(self) -> int:
        """The last token is scored, but never run."""
        return len(self.context) + len(self.continuation) - 1

    def scored(self, node: Node) -> Iterator[tuple[int, int]]:
        """Within a node: each position whose logits it needs, and the token that follows there."""
        first, end = len(self.context) - 1, 0 if node.warms_only else min(node.end, self.length)
        return ((at, self.continuation[at - first]) for at in range(max(first, node.start), end))


def run_loglikelihood(runtime: Runtime, given: Any, options: Mapping[str, Any], progress: bool) -> Loglikelihoods:
    pairs = _read_pairs(runtime.parser, given, reusable(options))
    roots = build_tree(list(_keys(pairs)), [len(pair.context) for pair in pairs])
    if runtime.plan.invariant:  # each pair then runs as it would alone, but for the prefix cache
        with_own_leaves(roots, [pair.length for pair in pairs])
    scores: list[list[tuple[float, bool]]] = [[] for _ in pairs]
    computed = [0] * len(pairs)
    walk = _Walk(runtime, pairs, roots)
    try:
        with Bar(desc="Scoring", total=len(pairs), unit="pair", miniters=0, disable=not progress) as bar:
            for node, run in walk:
                found, done = _scores_of(run), node.end if run.admitted_at is None else run.cached_tokens
                for index in sorted(node.members):
                    scores[index] += map(found.__getitem__, pairs[index].scored(node))
                    end = max(min(node.end, pairs[index].length), done)
                    computed[index], done = computed[index] + end - done, end
                bar.update(0 if node.children else len(node.members))
    finally:
        walk.close()
    results = []
    for pair, each, count in zip(pairs, scores, computed, strict=True):
        logprobs, cached = [logprob for logprob, _ in each], min(max(pair.length - count, 0), len(pair.context))
        greedy = all(likeliest for _, likeliest in each)
        results.append(Loglikelihood(math.fsum(logprobs), greedy, cached, logprobs, pair.continuation))
    return Loglikelihoods(results)


class _Walk:
    """Runs a tree in waves, deepest nodes first, and yields each node after its parent.

    A node that is running, or that children have yet to fork from, holds a slot. So that none is evicted, the walk
    keeps to the seats' slots and half of the others. Parents may have only some, to leave room for their children.
    """

    def __init__(self, runtime: Runtime, pairs: list[Pair], roots: list[Node]) -> None:
        self._runtime, self._pairs, self._ready = runtime, pairs, list(roots)
        self._held: dict[Node, Sequence] = {}
        self._unstarted: dict[Node, int] = {}  # for each parent that is held, its children
        self._one_root, plan = len(roots) == 1, runtime.plan
        spare = (plan.slots - plan.seats) // 2 if plan.slots else plan.seats
        self._most_held, self._most_parents = plan.seats + spare, max(plan.seats // 4 + spare, 1)

    def __iter__(self) -> Iterator[tuple[Node, Run]]:
        runtime = self._runtime
        while self._ready:
            wave: dict[Node, Run] = {}
            with runtime.guard.hold():
                while self._ready and len(wave) < runtime.plan.seats and (not wave or self._has_room(self._ready[-1])):
                    node = self._ready.pop()
                    wave[node] = self._start(node)
            runtime.driver.wait(lambda wave=wave: all(run.finish_reason for run in wave.values()))  # type: ignore[misc]
            with runtime.guard.hold():
                for node, run in wave.items():
                    if run.error:
                        raise run.error
                    if not node.children:
                        runtime.free(self._held.pop(node))
                    self._ready += sorted(node.children, key=lambda child: not child.children)  # leaves go first
            yield from wave.items()

    def close(self) -> None:
        with self._runtime.guard.hold():
            while self._held:
                self._runtime.free(self._held.popitem()[1])

    def _has_room(self, node: Node) -> bool:
        inherits = 1 if node.parent and self._unstarted[node.parent] == 1 else 0
        crowded = bool(node.children) and len(self._unstarted) - inherits >= self._most_parents
        return len(self._held) - inherits < self._most_held and not crowded

    def _start(self, node: Node) -> Run:
        runtime, parent, pair = self._runtime, node.parent, self._pairs[node.members[0]]
        if parent is None:
            sequence = runtime.new_sequence([])
        elif self._unstarted[parent] > 1:
            self._unstarted[parent] -= 1
            sequence = runtime.fork(self._held[parent])
        else:  # the last child takes its parent's place
            del self._unstarted[parent]
            sequence = self._held.pop(parent)
        self._held[node], sequence.cache.awaited = sequence, True
        if node.children:
            self._unstarted[node] = len(node.children)
        runtime.cache.truncate(sequence.cache, node.start)
        runtime.extend(sequence, (pair.context + pair.continuation)[node.start : node.end])
        probed = None
        if wanted := sorted({each for index in node.members for each in self._pairs[index].scored(node)}):
            positions, targets = zip(*wanted, strict=True)
            probed = {ProbeSpec("scores", (len(runtime.spec.blocks) - 1,), "scores", ids=targets): positions}
        run = runtime.new_run(sequence, replace(pair.options, probed=probed, max_new_tokens=0))
        # A snapshot after the first could evict a parent. But BATCH_INVARIANT resumes from nothing else.
        run.takes_snapshots = bool(node.children) if runtime.plan.invariant else self._one_root and parent is None
        runtime.start(run)
        return run


def _scores_of(run: Run) -> dict[tuple[int, int], tuple[float, bool]]:
    """By position and target: its log-probability, and whether it is the likeliest."""
    if not (run.recorder and run.options.probed):
        return {}
    (probe,), reading = run.options.probed, run.recorder.readings(run.sequence.tokens)["scores"]
    assert reading.ids is not None
    lines = zip(
        reading.positions, probe.ids, reading.values.ravel().tolist(), reading.ids.ravel().tolist(), strict=True
    )
    return {(position, target): (logprob, target == best) for position, target, logprob, best in lines}


def _keys(pairs: list[Pair]) -> Iterator[bytes]:
    """The tokens that each pair runs. Where an edit or an image begins, a number stands for it and the token."""
    marked: dict[tuple[int, bytes], int] = {}
    context, packed = None, array("i")
    for pair in pairs:
        if pair.context is not context:
            context, packed = pair.context, array("i", pair.context)
        key = packed + array("i", pair.continuation[:-1])
        for position, digest in pair.options.changes:
            key[position] = marked.setdefault((key[position], digest), -1 - len(marked))
        yield key.tobytes()


def _read_pairs(parser: RequestParser, given: Any, options: Mapping[str, Any]) -> list[Pair]:
    if not is_list(given):
        raise RequestError("loglikelihood takes a list of (context, continuation) pairs.")
    if unknown := options.keys() - {"adapter", "steer", *PROMPT_OPTIONS}:
        raise RequestError(f"loglikelihood takes adapter, steer and a chat template's options, but not {min(unknown)}.")
    common = parser.options({name: options.get(name) for name in ("adapter", "steer")}, 0)
    for_chat = {name: value for name, value in options.items() if name in PROMPT_OPTIONS} | {"max_new_tokens": 0}
    pairs: list[Pair] = []
    previous: Any = None
    own = common  # with the context's images
    for index, item in enumerate(given):
        try:
            if not isinstance(item, list | tuple) or len(item) != 2:
                raise RequestError(f"It must be (context, continuation); got {item!r:.80}.")
            context, continuation = listed(item[0]), item[1]
            if pairs and _same(context, previous):
                tokens = pairs[-1].context
            else:
                request = parser.read(context, for_chat if is_chat(context) else {"max_new_tokens": 0})
                tokens, own = request.tokens, replace(common, images=parser.images_of(request.tokens, request.tokens))
                previous = _copy(context) if is_chat(context) else context.copy() if type(context) is list else context
            pair = Pair(tokens, _continuation(parser, tokens, continuation), own)
            parser.check_length(pair.length, 0)
            if common.steer:
                placed = parser.placed(replace(own, max_new_tokens=len(pair.continuation)), len(tokens))
                pair = pair._replace(options=placed)
        except QwlabError as error:
            raise type(error)(f"Pair {index}: {error}") from None
        pairs.append(pair)
    return pairs


def _same(context: Any, previous: Any) -> bool:
    """A question's choices usually come together, and a long context takes a while to tokenise or check."""
    return type(context) in (str, list, tuple) and type(context) is type(previous) and context == previous


def _copy(chat: Any) -> Any:
    """Of its lists and dicts, which a generator may change between pairs. Its images are not copied."""
    if isinstance(chat, Mapping):
        return {key: _copy(value) for key, value in chat.items()}
    return (list if isinstance(chat, list) else tuple)(map(_copy, chat)) if isinstance(chat, list | tuple) else chat


def _continuation(parser: RequestParser, context: list[int], given: Any) -> list[int]:
    if isinstance(given, str):
        # Alone, a SentencePiece tokenizer would start it with a space, so it is encoded after the context's end.
        tail = parser.tokenizer.decode(context[-4:])
        before, both = (parser.tokenizer.encode(text, add_special_tokens=False) for text in (tail, tail + given))
        joined = both[: len(before)] != before  # a token would span the two
        given = parser.tokenizer.encode(given, add_special_tokens=False) if joined else both[len(before) :]
    if not (tokens := parser.defaults.token_ids(given, "The continuation")):
        raise RequestError("The continuation is empty.")
    return tokens
