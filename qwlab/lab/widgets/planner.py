"""The planner: `qwlab.plan` behind sliders. It needs no GPU and no weights."""

import html
from typing import Any

import traitlets

from qwlab.config import Config
from qwlab.engine.planning import plan, plan_for
from qwlab.errors import QwlabError
from qwlab.lab.plots.canvas import memory_parts
from qwlab.lab.synthetic.presets import PRESETS, preset_metadata
from qwlab.lab.widgets.base import Widget, static
from qwlab.memory import MemoryPlan
from qwlab.report import GIB

STOPS = {
    "tensor_parallel_size": [1, 2, 4, 8],
    "max_gpu_memory_gb": [8, 12, 16, 24, 32, 40, 48, 80, 96, 141],
    "max_sequence_length": [1_024, 2_048, 4_096, 8_192, 16_384, 32_768, 65_536, 100_000, 131_072, 200_000, 250_000],
    "max_num_seqs": [1, 2, 4, 8, 16, 32, 64, 128, 256],
}
START = {"tensor_parallel_size": 1, "max_gpu_memory_gb": 48, "max_sequence_length": 200_000, "max_num_seqs": 8}
_PRESETS = {f"Qwen/{name}": name for name in PRESETS}  # by hub id


class Planner(Widget):
    """Plans for a GPU. `config` gives the other settings and, if it names a model, one more to choose from.

    `choices` holds the settings that the controls stand at, and `plan` their MemoryPlan, or None if there is none.
    """

    _esm = static("dom.js", "chart.js", "planner.js")
    stops: Any = traitlets.Dict().tag(sync=True)
    choices: Any = traitlets.Dict().tag(sync=True)
    verdict: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, config: Config | None = None) -> None:
        config = Config() if config is None else config
        self._config = config.replace(device="cuda")
        own = [] if config.model_is_default else [config.model_path]
        models = list(dict.fromkeys([*own, *_PRESETS]))
        choices = {name: getattr(config, name) or start for name, start in START.items()}
        stops = {name: sorted({*values, choices[name]}) for name, values in STOPS.items()}
        self.plan: MemoryPlan | None = None
        super().__init__(stops=stops | {"model_path": models, "quantize": ["none", "int8", "int4"]})
        self.choices = {"model_path": models[0], "quantize": config.quantize or "none"} | choices

    @traitlets.observe("choices")
    def _plan(self, _change: object) -> None:
        try:
            config = self._config.replace(**self.choices)
            preset = _PRESETS.get(config.model_path)
            self.plan = result = plan_for(config, preset_metadata(preset, config.quantize)) if preset else plan(config)
        except QwlabError as error:
            self.plan, self.verdict = None, {"fits": False, "headline": str(error)}
            return
        headline, full = result.headline(), result.pages * result.page_size // max(result.max_sequence_length, 1)
        if result.fits and full < result.seats:
            headline += f"\nThat is room for {full} of the {result.seats} at full length; the others would wait."
        self.verdict = {
            "fits": result.fits,
            "headline": headline,
            "parts": memory_parts(result.parts),
            "budget_bytes": result.budget_bytes,
            "margin_bytes": config.safety_margin_gb * GIB,
        }

    def _static(self) -> tuple[str, str]:
        settings = ", ".join(f"{name.upper()}={value}" for name, value in self.choices.items())
        if self.plan is None:
            return (text := f"{settings}\n{self.verdict['headline']}"), f"<p>{html.escape(text)}</p>"
        return f"{settings}\n{self.plan!r}", f"<p>{html.escape(settings)}</p>{self.plan._repr_html_()}"
