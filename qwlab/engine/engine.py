"""InferenceEngine: the public API."""

import copy
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qwlab.config import Config
from qwlab.engine.guard import Guard
from qwlab.engine.loop import Loop
from qwlab.engine.planning import find_model, require_config
from qwlab.engine.reply.batch import run_batch
from qwlab.engine.reply.beams import run_beams
from qwlab.engine.reply.completion import Completion
from qwlab.engine.reply.streams import PieceStream, TokenStream
from qwlab.engine.reports import Memory, Status, memory_of, status_of
from qwlab.engine.request.options import Defaults
from qwlab.engine.request.parser import Requests, is_chat
from qwlab.engine.sequence import Sequence
from qwlab.engine.trace import Trace
from qwlab.errors import EngineError, RequestError
from qwlab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy

    from qwlab.server.server import Server

Prompt = str | Iterable[int]
Messages = Iterable[Mapping[str, Any]]


class InferenceEngine:
    """One model on one device. Any thread may call it, and all callers' sequences run in the same steps."""

    def __init__(self, config: Config | None = None) -> None:
        self.config = Config() if config is None else config
        require_config(self.config)
        self.trace = Trace()
        self.folder: Path | None = None  # of the model, once it is loaded
        self._name, self._closed = self.config.model_path, False
        self._guard, self._loading = Guard(), threading.Lock()
        self._ids = itertools.count()  # never starts again, so an id from before close() stays unknown
        self._requests: Requests | None = None
        self._tokenizer: Tokenizer | None = None
        self._sequences: dict[int, Sequence] = {}
        self._servers: list[Server] = []

    def initialize(self) -> Self:
        """Load the model and set its memory aside. A ready engine does nothing; a closed one loads again."""
        with self._loading:
            if self._requests is None:
                self._load()
        return self

    def _load(self) -> None:
        config = copy.copy(self.config)
        require_config(config)
        self._name, self.folder = find_model(config, weights=True)

        from qwlab.loader.metadata import read_metadata

        metadata = read_metadata(self.folder, config.quantize)
        tokenizer = metadata.tokenizer(self.folder)
        tokenizer.load()
        stop_ids = {token for token in metadata.stop_ids + tokenizer.eos_ids if 0 <= token < metadata.spec.vocab_size}
        defaults = Defaults(metadata.spec.vocab_size, tuple(stop_ids), metadata.generation)

        from qwlab.worker.start import start_worker

        loop = Loop(start_worker(config, self.folder, metadata), config, self.trace, self._guard)
        self._tokenizer, self._closed = tokenizer, False
        self._requests = Requests(loop, tokenizer, defaults, self._ids)

    def close(self) -> None:
        """Give back all memory but the CUDA context. Completions, the trace and the tokenizer stay usable."""
        while self._servers:
            self._servers.pop().close(0)
        with self._guard.hold():
            requests, self._requests, self._closed = self._requests, None, True
            self._sequences.clear()
            if requests:
                requests.loop.close()
        if requests:
            requests.loop.pump.close()

    def __enter__(self) -> Self:
        return self.initialize()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<InferenceEngine {self._name}: {self._state}>"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer or self._ready().tokenizer

    @property
    def runtime(self) -> Requests:
        return self._ready()

    @property
    def model(self) -> Any:
        """The `nn.Module`. Its hooks fire inside `eager()`."""
        return self._ready().loop.worker.model

    def create_sequence(self, prompt_tokens: Iterable[int]) -> int:
        """An id for `generate`, `extend`, `fork` and `free`. Nothing runs yet."""
        requests = self._ready()
        tokens = requests.prompt_ids(requests.defaults.token_ids(prompt_tokens, "The prompt"))
        with self._inside() as requests:
            return self._register(requests.sequences.new(tokens))

    def generate(self, seq_id: int, max_new_tokens: int | None = None, **options: Any) -> TokenStream:
        """An iterator of ids; a stop id that ends the run is yielded too. Any earlier iterator of the sequence ends.

        Tokens that were computed ahead of an abandoned iterator come first, if they were sampled the same way.
        """
        with self._inside() as requests:
            sequence = self._find(seq_id)
            chosen = requests.options({**options, "max_new_tokens": max_new_tokens}, sequence.seed)
            if chosen.logprobs is not None or chosen.prompt_logprobs or chosen.probes:
                raise RequestError("generate yields only ids. For log-probabilities or probes use complete or stream.")
            requests.check_length(sequence.delivered, min(chosen.max_new_tokens, 1))
            chosen = requests.with_rules(chosen, sequence.tokens[max(sequence.delivered - 16, 0) : sequence.delivered])
            return TokenStream(requests.loop, requests.sequences.resume(sequence, chosen))

    def extend(self, seq_id: int, tokens: Iterable[int]) -> None:
        """Append ids after the last token that was yielded."""
        with self._inside() as requests:
            sequence, tokens = self._find(seq_id), requests.defaults.token_ids(tokens, "The extension")
            requests.check_length(sequence.delivered + len(tokens), 1)
            requests.sequences.extend(sequence, tokens)

    def fork(self, seq_id: int) -> int:
        """A new id with the same tokens, the same cache, and a seed of its own."""
        with self._inside() as requests:
            return self._register(requests.sequences.fork(self._find(seq_id)))

    def free(self, seq_id: int) -> None:
        with self._inside() as requests:
            sequence = self._find(seq_id)
            requests.sequences.free(sequence)
            del self._sequences[sequence.id]

    def complete(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a string or a list of ids."""
        return self._whole(prompt, options, chat=False)

    def chat(
        self,
        messages: Messages,
        tools: Any = None,
        thinking: bool | None = None,
        session_id: str | int | None = None,
        **options: Any,
    ) -> Completion:
        """The assistant's next turn. Messages and tools are in OpenAI's shape; always pass the whole conversation."""
        return self._whole(messages, dict(options, tools=tools, thinking=thinking, session_id=session_id), chat=True)

    def stream(self, prompt_or_messages: Prompt | Messages, **options: Any) -> PieceStream:
        """`complete` or `chat`, piece by piece. Afterwards the iterator's `completion` is the whole."""
        return self._stream(prompt_or_messages, options, chat=is_chat(prompt_or_messages), whole=False)

    def batch(self, prompts: Iterable[Any], *, progress: bool = True, **options: Any) -> list[Completion]:
        """Completions in order. An item is a string, ids, messages, or {"prompt" or "messages": ..., its options}.

        An item that is refused or fails has finish_reason "abort" and says why in `error`; the others go on.
        """
        return run_batch(self._ready(), prompts, options, progress)

    def score(self, text_or_ids: Prompt, adapter: str | None = None, steer: Any = None) -> "numpy.ndarray":
        """The log-probability of each token but the first."""
        import numpy

        reply = self.complete(text_or_ids, max_new_tokens=0, prompt_logprobs=True, adapter=adapter, steer=steer)
        return numpy.array(reply.prompt_logprobs, dtype=numpy.float32)

    def beam_search(
        self, prompt: Prompt | Messages, width: int = 4, max_new_tokens: int = 64, length_penalty: float = 1.0
    ) -> list[Completion]:
        """`width` completions, best first by their log-probability over length ** length_penalty."""
        return run_beams(self._ready(), prompt, width, max_new_tokens, length_penalty)

    def add_adapter(self, name: str, path: str | Path) -> None:
        """Load a PEFT LoRA folder or hub id, for the option `adapter=name`. It replaces an idle one of that name."""
        adapter = self._ready().adapters.read(name, path)
        with self._inside() as requests:
            requests.adapters.add(name, adapter)

    def remove_adapter(self, name: str) -> None:
        """Refused while a request is using it."""
        with self._inside() as requests:
            requests.adapters.remove(name)

    def list_adapters(self) -> list[str]:
        return list(self._ready().adapters.loaded)

    def serve(self, host: str = "127.0.0.1", port: int = 8000, **settings: Any) -> "Server":
        """Answer OpenAI's API in the background, until the result or the engine is closed. `Server` lists settings."""
        from qwlab.server.server import Server

        server = Server(self, host, port, **settings)
        self._servers.append(server)
        return server

    @contextmanager
    def eager(self, *, kernels: bool = True, ops: Any = None) -> Iterator[None]:
        """Inside, no graphs run, so hooks fire; and since they may edit, the prefix cache is neither read nor fed.

        With `kernels=False` the plain torch ops run instead of Triton's. Temporaries here are outside the budget.
        """
        with self._inside() as requests:
            ops = ops or requests.loop.worker.choose_ops(kernels)
        with self._eagerly(ops):
            yield

    @contextmanager
    def _eagerly(self, ops: Any) -> Iterator[None]:
        blocks = self._ready().loop.eager
        blocks.append(ops)
        try:
            yield
        finally:
            # Blocks of different threads may end in any order.
            with self._guard.hold():
                del blocks[max(index for index, each in enumerate(blocks) if each is ops)]

    def status(self) -> Status:
        if (requests := self._requests) is None:
            return Status(self._state, self._name)
        return status_of(self._name, requests, len(self._sequences))

    def memory(self) -> Memory:
        return memory_of(self._ready())

    @property
    def _state(self) -> str:
        return "ready" if self._requests else "closed" if self._closed else "new"

    def _ready(self) -> Requests:
        if (requests := self._requests) is None:
            state = (
                "is closed. Call initialize() to load it again" if self._closed else "is not ready. Call initialize()"
            )
            raise EngineError(f"The engine {state}.")
        return requests

    @contextmanager
    def _inside(self) -> Iterator[Requests]:
        with self._guard.hold():
            yield self._ready()

    def _register(self, sequence: Sequence) -> int:
        self._sequences[sequence.id] = sequence
        return sequence.id

    def _find(self, seq_id: Any) -> Sequence:
        try:
            return self._sequences[seq_id]
        except (KeyError, TypeError):
            raise RequestError(f"Unknown sequence {seq_id!r:.40}: it was freed, or never created.") from None

    def _stream(self, prompt: Any, options: Mapping[str, Any], *, chat: bool, whole: bool) -> PieceStream:
        request = self._ready().read(prompt, options, chat=chat)
        with self._inside() as requests:
            return PieceStream(requests.loop, requests.sequences.submit(request), whole=whole)

    def _whole(self, prompt: Any, options: Mapping[str, Any], *, chat: bool) -> Completion:
        with self._stream(prompt, options, chat=chat, whole=True) as stream:
            next(stream)
            return stream.completion
