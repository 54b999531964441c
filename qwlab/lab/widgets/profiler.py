"""The long-context profiler's widget: `profile_context`, watched as it goes."""

import html
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import traitlets

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import EngineError, RequestError
from qwlab.lab.context import NEW_TOKENS, SHORTEST, ContextProfile, check_lengths, profile_context, text_ids
from qwlab.lab.plots.canvas import LAYERS
from qwlab.lab.widgets.base import AS_TEXT, Task, explain, static
from qwlab.textfile import read_text

LENGTHS = [512, 2_048, 8_192, 32_768, 100_000, 200_000, 250_000]


class Profiler(Task):
    """`lengths` are those ticked at first. The prompts are random ids, or the start of `text` or of a `file`.

    After a run `profile` is its ContextProfile, as far as it got. `profiles` has every run, with those that this cell's
    earlier Profiler made and any given as `compare`.
    """

    _esm = static("dom.js", "chart.js", "profiler.js")
    _work = "profiles"
    offered: Any = traitlets.List().tag(sync=True)  # (length, why it cannot be run or "")
    lengths: Any = traitlets.List().tag(sync=True)
    prompt: Any = traitlets.Dict().tag(sync=True)  # its kind, name and number of tokens
    progress: Any = traitlets.Dict().tag(sync=True)
    runs: Any = traitlets.List().tag(**AS_TEXT)

    def __init__(
        self,
        engine: InferenceEngine,
        lengths: Iterable[int] | None = None,
        *,
        text: str | None = None,
        file: Path | str | None = None,
        compare: ContextProfile | None = None,
    ) -> None:
        if not isinstance(compare, ContextProfile | None):
            raise RequestError("compare takes a ContextProfile, such as ContextProfile.load(path).")
        self.profile: ContextProfile | None = None
        self.profiles: list[ContextProfile] = []
        super().__init__(engine)
        self.profiles += self._inherited or []
        if compare and compare not in self.profiles:
            self.profiles.append(compare)
        try:
            self.use(text, file=file)
            if lengths is not None:
                self.lengths = check_lengths(engine, lengths, self.prompt.get("tokens"))
                self._offer()
        except Exception:
            self.close()
            raise
        self.runs = [_drawable(profile) for profile in self.profiles]

    def use(self, text: str | None = None, *, file: Path | str | None = None) -> Self:
        """Take the prompts from a text or a file. With neither, they are random again."""
        if text is not None and file is not None:
            raise RequestError("Give text or file, not both.")
        if file is not None:
            if not str(file):
                raise RequestError("Name a file, or choose other prompts.")
            text = read_text(file, RequestError)
        longest = self.engine.runtime.plan.max_sequence_length - NEW_TOKENS
        if text is None:
            self.prompt = {"kind": "random"}
            self.lengths = self.lengths or [length for length in LENGTHS[:2] if length <= longest]
        else:
            tokens = len(text_ids(self.engine, text))
            kind, name = ("text", "your text") if file is None else ("file", Path(file).name)
            self.prompt = {"kind": kind, "name": name, "tokens": tokens}
            # Those that were ticked stay, so that the next run can be set beside the last.
            self.lengths = [length for length in self.lengths if length <= tokens] or [min(tokens, longest)]
        self._text = text
        self._offer()
        return self

    def run(self) -> Self:
        """As the Run button. Returns at once: `wait()` for the profile."""
        self._refuse_if_busy()
        self._start(self._profile)
        return self

    def latest(self) -> ContextProfile:
        """The profile of the run that is going on, or else of the last. If there has been none, it makes one."""
        self.wait()
        if not (self.profile and self.profile.lengths):
            self.run().wait()
        if not (self.profile and self.profile.lengths):
            raise EngineError(f"There is no profile. {self.progress['status']}")
        return self.profile

    def _offer(self) -> None:
        longest, tokens = self.engine.runtime.plan.max_sequence_length - NEW_TOKENS, self.prompt.get("tokens")

        def obstacle(length: int) -> str:
            if tokens and length > tokens:
                return "Longer than the text"
            return "Longer than this engine's longest sequence" if length > longest else ""

        own = [min(tokens, longest)] if tokens else []
        self.offered = [(n, obstacle(n)) for n in sorted({*LENGTHS, *own, *self.lengths}) if n >= SHORTEST]
        self.lengths = [length for length in self.lengths if not obstacle(length)]

    def _engine_changed(self) -> None:
        if self._text is not None:
            self.prompt = self.prompt | {"tokens": len(self.engine.tokenizer.encode(self._text))}
        self._offer()

    def _receive(self, message: dict[str, Any]) -> str | None:
        if message["type"] == "stop":
            self.stop()
        elif message["type"] == "run":
            self.run()
        elif message["type"] == "use":
            self.use(message.get("text"), file=message.get("file"))
        elif message["type"] == "trace":
            return self.profiles[message["run"]].trace_json()
        return None

    def _profile(self) -> None:
        engine, chunks, latest = self.engine, dict[int, list[float]](), ""
        self.profile, self.progress = None, {"busy": True, "status": "Starting"}

        def tell(stage: str, done: int, length: int) -> None:
            nonlocal latest
            if self._stopping.is_set():
                raise KeyboardInterrupt
            if stage != latest:
                chunks.clear()
            latest = stage
            for step in list(engine.trace.steps)[-1:]:
                if step.prompt_tokens:
                    chunks[step.context] = [step.context, step.prompt_tokens, step.step_ms]
            status = f"{stage}: {done:,} read"
            self.progress = {"busy": True, "status": status, "done": done, "of": length, "chunks": [*chunks.values()]}

        outcome: dict[str, Any] = {"status": "Done."}
        try:
            name = self.prompt.get("name")
            self.profile = profile_context(engine, self.lengths, text=self._text, name=name, progress=tell)
            if not self.profile.ops:
                outcome["status"] += " Times by layer and op need TENSOR_PARALLEL_SIZE=1 and WORKER_PROCESS=off."
        except KeyboardInterrupt as interrupt:
            self.profile, outcome = getattr(interrupt, "profile", None), {"status": "Stopped."}
        except Exception as error:  # nobody is on this thread to catch it, so it goes on the page
            self.profile, outcome = getattr(error, "profile", None), {"status": explain(error), "failed": True}
        if self.profile and self.profile.lengths:
            self.profiles.append(self.profile)
            self.runs = [*self.runs, _drawable(self.profile)]
            self._keep()
        self.progress = outcome

    def _static(self) -> tuple[str, str]:
        if self.profiles:
            return "\n\n".join(map(repr, self.profiles)), "".join(each._repr_html_() for each in self.profiles)
        text = f"{self.source}. {self.progress.get('status', 'Nothing was run.')}"
        return text, f"<p>{html.escape(text)}</p>"

    def _legacy(self) -> list[ContextProfile]:
        return self.profiles


def _drawable(profile: ContextProfile) -> dict[str, Any]:
    step = max(chunk["tokens"] for chunk in profile.chunks) if profile.chunks else 0
    run = {
        "name": f"{profile.prompt}, steps of {step:,}, {profile.conditions.model}",
        "source": profile.conditions.line,
        "lengths": profile.lengths,
    }
    if not profile.ops:
        return run
    layers = profile.by_layer()
    return run | {
        "edges": [0, *layers.index.tolist()],
        "layers": [(kind, colour, layers[kind].tolist()) for kind, colour in LAYERS.items() if kind in layers],
        "limit": layers.limit.tolist(),
        "ops": profile.by_op().reset_index().to_dict("records"),
        "rates": [profile.bytes_per_s, profile.flops],
    }
