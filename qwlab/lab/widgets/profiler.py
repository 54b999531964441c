"""The long-context profiler's widget: `profile_context`, watched as it goes."""

import html
from collections.abc import Iterable
from typing import Any, Self

import traitlets

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.context import NEW_TOKENS, ContextProfile, check_lengths, profile_context
from qwlab.lab.plots.canvas import LAYERS
from qwlab.lab.stored import Conditions
from qwlab.lab.widgets.base import Task, explain, static

LENGTHS = [512, 2_048, 8_192, 32_768, 100_000, 200_000, 250_000]


class Profiler(Task):
    """`lengths` are those ticked at first. After a run `profile` is its ContextProfile, as far as it got."""

    _esm = static("dom.js", "chart.js", "profiler.js")
    source = traitlets.Unicode().tag(sync=True)
    offered: Any = traitlets.List().tag(sync=True)  # (length, whether it fits)
    lengths: Any = traitlets.List().tag(sync=True)
    progress: Any = traitlets.Dict().tag(sync=True)
    result: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, engine: InferenceEngine, lengths: Iterable[int] | None = None) -> None:
        source, longest = Conditions.of(engine).line, engine.status().max_sequence_length - NEW_TOKENS
        ticked = [n for n in LENGTHS[:2] if n <= longest] if lengths is None else check_lengths(engine, lengths)
        self.engine = engine
        self.profile: ContextProfile | None = None
        offered = [(length, length <= longest) for length in sorted({*LENGTHS, *ticked})]
        super().__init__(source=source, offered=offered, lengths=ticked)

    def run(self) -> Self:
        """As the Run button. Returns at once: `wait()` for the profile."""
        self._refuse_if_busy()
        self._start(self._profile)
        return self

    def _receive(self, message: dict[str, Any]) -> None:
        if message["type"] == "stop":
            self.stop()
        elif message["type"] == "run" and not self.progress.get("busy"):
            self.wait().run()

    def _profile(self) -> None:
        self.profile, self.result, self.progress = None, {}, {"busy": True, "status": "Starting"}
        chunks: dict[int, list[float]] = {}
        latest = ""

        def tell(stage: str, done: int, length: int) -> None:
            nonlocal latest
            if self._stopping.is_set():
                raise KeyboardInterrupt
            if stage != latest:
                chunks.clear()
            latest = stage
            for step in list(self.engine.trace.steps)[-1:]:
                if step.prompt_tokens:
                    chunks[step.context] = [step.context, step.prompt_tokens, step.step_ms]
            status = f"{stage}: {done:,} read"
            self.progress = {"busy": True, "status": status, "done": done, "of": length, "chunks": [*chunks.values()]}

        outcome: dict[str, Any] = {"status": "Done."}
        try:
            self.profile = profile_context(self.engine, self.lengths, progress=tell)
            if not self.profile.ops:
                outcome["status"] += " Times by layer and op need TENSOR_PARALLEL_SIZE=1."
        except KeyboardInterrupt as interrupt:
            self.profile, outcome = getattr(interrupt, "profile", None), {"status": "Stopped."}
        except Exception as error:  # nobody is on this thread to catch it, so it goes on the page
            outcome = {"status": explain(error), "failed": True}
        self.result, self.progress = _drawable(self.profile) if self.profile else {}, outcome

    def _static(self) -> tuple[str, str]:
        if self.profile:
            return repr(self.profile), self.profile._repr_html_()
        text = f"{self.source}. {self.progress.get('status', 'Nothing was run.')}"
        return text, f"<p>{html.escape(text)}</p>"


def _drawable(profile: ContextProfile) -> dict[str, Any]:
    if not profile.ops:
        return {"lengths": profile.lengths}
    layers = profile.by_layer()
    return {
        "lengths": profile.lengths,
        "edges": [0, *layers.index.tolist()],
        "layers": [(kind, colour, layers[kind].tolist()) for kind, colour in LAYERS.items() if kind in layers],
        "limit": layers.limit.tolist(),
        "ops": profile.by_op().reset_index().to_dict("records"),
        "rates": [profile.bytes_per_s, profile.flops],
    }
