"""InferenceEngine: the public API. Each call is parsed, handed to the `Runtime`, and waited for."""

import copy
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from qwlab.checks import flag
from qwlab.config import Config
from qwlab.engine.planning import require_config
from qwlab.engine.reply.batch import OnCompletion, run_batch, run_samples
from qwlab.engine.reply.beams import run_beams
from qwlab.engine.reply.completion import Completion
from qwlab.engine.reply.loglikelihood import Loglikelihoods, run_loglikelihood
from qwlab.engine.reply.streams import PieceStream, TokenStream
from qwlab.engine.reports import Memory, Status, memory_of, status_of
from qwlab.engine.runtime import Runtime
from qwlab.engine.saved import SavedCaches
from qwlab.engine.sequence import Sequence
from qwlab.engine.trace import Trace
from qwlab.errors import EngineError, RequestError
from qwlab.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy
    from peft import PeftModel

    from qwlab.server.server import Server

Prompt = str | Iterable[int]
Messages = Iterable[Mapping[str, Any]]


class InferenceEngine:
    """One model. Any thread may call it, and all callers' sequences run in the same steps."""

    def __init__(self, config: Config | None = None) -> None:
        self.config = Config() if config is None else config
        require_config(self.config)
        self.trace = Trace()
        self.folder: Path | None = None  # of the model, once it is loaded
        self._name, self._closes = self.config.model_path, 0
        self._loading = threading.RLock()  # a signal handler may call close() in the thread that holds it
        self._ids = itertools.count()  # never starts again, so an id from before close() stays unknown
        self._runtime: Runtime | None = None
        self._tokenizer: Tokenizer | None = None
        self._sequences: dict[int, Sequence] = {}
        self._servers: list[Server] = []

    def initialize(self) -> Self:
        """Load the model and set its memory aside. A ready engine does nothing; a closed one loads again."""
        closes = self._closes
        with self._loading:
            if self._runtime is None:
                require_config(self.config)
                runtime = Runtime(copy.copy(self.config), self.trace, self._ids)
                self._name, self.folder, self._tokenizer = runtime.name, runtime.folder, runtime.tokenizer
                self._runtime, self._sequences = runtime, {}
                if self._closes != closes:  # asked last, so that any later close() finds the runtime
                    self._runtime = None
                    runtime.close()
                    raise EngineError("The engine was closed while it was loading.")
        return self

    def close(self) -> None:
        """Give back all memory but the CUDA context. Completions, the trace and the tokenizer stay usable.

        From a hook or a signal handler that interrupts a step, it takes effect when the step has ended. If another
        thread is in `initialize`, it waits for the load to end, and that call raises.
        """
        self._closes += 1
        runtime, self._runtime = self._runtime, None
        if runtime is None:
            with self._loading:
                return

        def close_all() -> None:
            while self._servers:
                self._servers.pop().close(0)
            runtime.close()

        runtime.worker.abandon()  # this thread may be inside a step that is stuck
        runtime.guard.outside(close_all)

    def __enter__(self) -> Self:
        return self.initialize()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<InferenceEngine {self._name}: {self._state}>"

    @property
    def runtime(self) -> Runtime:
        """The loaded parts, for tools such as the server and `qwlab.lab`. Its members may change between releases."""
        if (runtime := self._runtime) is not None:
            return runtime
        if self._closes:
            raise EngineError("The engine is closed. Call initialize() to load it again.")
        raise EngineError("The engine is not ready. Call initialize().")

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer or self.runtime.tokenizer

    @property
    def model(self) -> Any:
        """The `nn.Module`, for hooks and for edits to its weights."""
        return self.runtime.worker.model

    def create_sequence(self, prompt_tokens: Iterable[int]) -> int:
        """An id for `generate`, `extend`, `fork` and `free`. Nothing runs yet."""
        runtime = self.runtime
        tokens = runtime.parser.prompt_ids(runtime.defaults.token_ids(prompt_tokens, "The prompt"))
        sequence = runtime.new_sequence(tokens)
        sequence.images = runtime.parser.images_of(prompt_tokens, tokens)
        return self._register(sequence)

    def generate(self, seq_id: int, max_new_tokens: int | None = None, **options: Any) -> TokenStream:
        """An iterator of ids; a stop id that ends the run is yielded too. Any earlier iterator of the sequence ends.

        Tokens that were computed ahead of an abandoned iterator come first, if they were sampled the same way.
        """
        parser = self.runtime.parser
        chosen = parser.options({**options, "max_new_tokens": max_new_tokens}, self._find(seq_id).seed)
        if chosen.logprobs is not None or chosen.prompt_logprobs or chosen.probes:
            raise RequestError("generate yields only ids. For log-probabilities or probes use complete or stream.")
        with self._guarded() as runtime:
            sequence = self._find(seq_id)
            parser.check_length(sequence.delivered, min(chosen.max_new_tokens, 1))
            chosen = replace(parser.placed(chosen, sequence.delivered), images=sequence.images)
            chosen = parser.with_rules(chosen, sequence.tokens[max(sequence.delivered - 16, 0) : sequence.delivered])
            return TokenStream(runtime, runtime.resume(sequence, chosen))

    def extend(self, seq_id: int, tokens: Iterable[int]) -> None:
        """Append ids after the last token that was yielded."""
        tokens = self.runtime.defaults.token_ids(tokens, "The extension")  # they may be another sequence's iterator
        self.runtime.parser.images_of(None, tokens)  # an extension can bring none
        with self._guarded() as runtime:
            sequence = self._find(seq_id)
            runtime.parser.check_length(sequence.delivered + len(tokens), 1)
            runtime.extend(sequence, tokens)

    def fork(self, seq_id: int) -> int:
        """A new id with the same tokens, the same cache, and a seed of its own."""
        with self._guarded() as runtime:
            return self._register(runtime.fork(self._find(seq_id)))

    def free(self, seq_id: int) -> None:
        with self._guarded() as runtime:
            sequence = self._find(seq_id)
            runtime.free(sequence)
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
        return self._stream(prompt_or_messages, options, chat=None, whole=False)

    def batch(
        self,
        prompts: Iterable[Any],
        *,
        progress: bool = True,
        on_completion: OnCompletion | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Completions in order. An item is a string, ids, messages, or {"prompt" or "messages": ..., its options}.

        An item that is refused or fails has finish_reason "abort" and says why in `error`; the others go on.
        `on_completion(index, completion)` hears of each as it ends.
        """
        return run_batch(self.runtime, prompts, options, progress, on_completion)

    def sample(self, prompt_or_messages: Prompt | Messages, n: int, **options: Any) -> list[Completion]:
        """`n` independent completions that read the prompt once. With a `seed` they differ, and the list repeats."""
        return run_samples(self.runtime, prompt_or_messages, n, options)

    def score(self, text_or_ids: Prompt, adapter: str | None = None, steer: Any = None) -> "numpy.ndarray":
        """The log-probability of each token but the first."""
        import numpy

        reply = self.complete(text_or_ids, max_new_tokens=0, prompt_logprobs=True, adapter=adapter, steer=steer)
        return numpy.array(reply.prompt_logprobs, dtype=numpy.float32)

    def loglikelihood(
        self,
        pairs: Iterable[tuple[Prompt | Messages, Prompt]],
        *,
        adapter: str | None = None,
        steer: Any = None,
        progress: bool = True,
        **chat_options: Any,
    ) -> Loglikelihoods:
        """Score each (context, continuation), in order. What several pairs begin with is read once.

        A context is a string, ids or messages, for which there are options such as `thinking`.
        """
        return run_loglikelihood(self.runtime, pairs, dict(chat_options, adapter=adapter, steer=steer), progress)

    def beam_search(
        self, prompt: Prompt | Messages, width: int = 4, max_new_tokens: int = 64, length_penalty: float = 1.0
    ) -> list[Completion]:
        """`width` completions, best first by their log-probability over length ** length_penalty."""
        return run_beams(self.runtime, prompt, width, max_new_tokens, length_penalty)

    def clear_cache(self) -> None:
        """Forget every cached prefix, snapshot and parked cache. Sequences keep their tokens."""
        with self._guarded() as runtime:
            runtime.loop.clear_cache()

    def save_cache(self, prompt_or_messages: Prompt | Messages, path: str | Path, **options: Any) -> None:
        """Write a prompt's cache to a file, after reading what is not cached.

        The options are `adapter`, and those that shape a chat's prompt, such as `tools` and `thinking`.
        """
        SavedCaches(self.runtime).save(prompt_or_messages, path, options)

    def load_cache(self, path: str | Path) -> list[int]:
        """Put a saved cache into the prefix cache, and return its prompt's ids."""
        return SavedCaches(self.runtime).load(path)

    def add_adapter(self, name: str, path: "str | Path | PeftModel") -> None:
        """Load a PEFT LoRA folder or hub id, or copy a `PeftModel`'s active adapter, for the option `adapter=name`.

        It replaces an idle one of that name.
        """
        adapter = self.runtime.adapters.read(name, path)
        self.runtime.driver.call(self.runtime.encoders.drop_idle)  # they share a part of the budget
        self.runtime.driver.call(lambda: self.runtime.adapters.add(name, adapter))

    def remove_adapter(self, name: str) -> None:
        """Refused while a request is using it."""
        self.runtime.driver.call(lambda: self.runtime.adapters.remove(name))

    def list_adapters(self) -> list[str]:
        return list(self.runtime.adapters.loaded)

    def serve(self, host: str = "127.0.0.1", port: int = 8000, **settings: Any) -> "Server":
        """Answer HTTP clients in the background, until the result or the engine is closed. `Server` lists settings."""
        from qwlab.server.server import Server

        server = Server(self, host, port, **settings)
        self._servers.append(server)
        return server

    @contextmanager
    def eager(self, *, kernels: bool = True, ops: Any = None) -> Iterator[None]:
        """Inside, steps run as they do while a hook is registered: no graphs, no drafts and no prefix cache.

        With `kernels=False` the plain torch ops run instead of Triton's; `ops` gives any other set. Temporaries here
        are outside the budget.
        """
        from qwlab.ops import TORCH

        with self._guarded() as runtime:
            blocks = runtime.loop.eager
            blocks.append(chosen := ops or (runtime.worker.ops if flag("kernels", kernels) else TORCH))
        try:
            yield
        finally:
            # Blocks of different threads may end in any order.
            with runtime.guard.hold():
                del blocks[max(index for index, each in enumerate(blocks) if each is chosen)]

    def status(self) -> Status:
        if (runtime := self._runtime) is None:
            return Status(self._state, self._name)
        return status_of(runtime, len(self._sequences))

    def memory(self) -> Memory:
        return memory_of(self.runtime)

    @property
    def _state(self) -> str:
        return "ready" if self._runtime else "closed" if self._closes else "new"

    @contextmanager
    def _guarded(self) -> Iterator[Runtime]:
        with self.runtime.guard.hold():
            yield self.runtime  # which may have closed meanwhile

    def _register(self, sequence: Sequence) -> int:
        self._sequences[sequence.id] = sequence
        return sequence.id

    def _find(self, seq_id: Any) -> Sequence:
        try:
            return self._sequences[seq_id]
        except (KeyError, TypeError):
            raise RequestError(f"Unknown sequence {seq_id!r:.40}: it was freed, or never created.") from None

    def _stream(self, prompt: Any, options: Mapping[str, Any], *, chat: bool | None, whole: bool) -> PieceStream:
        runtime = self.runtime
        return PieceStream(runtime, runtime.submit(runtime.parser.read(prompt, options, chat=chat)), whole=whole)

    def _whole(self, prompt: Any, options: Mapping[str, Any], *, chat: bool) -> Completion:
        with self._stream(prompt, options, chat=chat, whole=True) as stream:
            next(stream)  # the only piece, which comes at the end
            return stream.completion
