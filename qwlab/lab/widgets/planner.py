"""The planner: `qwlab.plan` behind sliders. It needs no GPU and no weights."""

import html
from typing import Any

import traitlets

from qwlab.config import Config
from qwlab.engine.planning import plan, plan_for, require_config
from qwlab.errors import QwlabError
from qwlab.lab.plots.canvas import memory_parts
from qwlab.lab.synthetic.presets import PRESETS, preset_metadata
from qwlab.lab.widgets.base import Widget, static
from qwlab.memory import MemoryPlan
from qwlab.report import GIB

# The settings that have a control, and its stops. None leaves the choice to the plan.
STOPS: dict[str, list[Any]] = {
    "tensor_parallel_size": [1, 2, 4, 8],
    "max_gpu_memory_gb": [8, 12, 16, 24, 32, 40, 48, 80, 96, 141, None],
    "max_sequence_length": [*(2**n for n in range(10, 18)), 100_000, 200_000, 250_000, None],
    "max_num_seqs": [*(2**n for n in range(9)), None],
    "safety_margin_gb": [0.5, 1, 2, 4],
}
MENUS = {
    "quantize": ["none", "int8", "int4"],
    "speculation": ["auto", "off", "mtp", "ngram"],
    "expert_offload": ["auto", "on", "off"],
    "kv_cache_dtype": ["auto", "fp8"],
}
# A plan's advice names these only if they are set, so only then do they get a control.
STOPS_IF_SET: dict[str, list[Any]] = {
    "num_gpu_blocks": [*(4**n for n in range(4, 10)), None],
    "max_num_batched_tokens": [*(2**n for n in range(8, 15)), None],
    "max_snapshots": [4, 8, 16, 32, 64, None],
}
EXAMPLE_CARD_GB = 48  # when neither a model nor a limit is named
_PRESETS = {f"Qwen/{name}": name for name in PRESETS}  # by hub id


class Planner(Widget):
    """Plans for a GPU. If `config` names a model, it opens on `qwlab.plan(config)`; otherwise on the 35B model.

    `choices` holds the settings that the controls stand at, and `plan` their MemoryPlan, or None if there is none.
    """

    _esm = static("dom.js", "chart.js", "planner.js")
    stops: Any = traitlets.Dict().tag(sync=True)
    choices: Any = traitlets.Dict().tag(sync=True)
    verdict: Any = traitlets.Dict().tag(sync=True)

    def __init__(self, config: Config | None = None) -> None:
        config = Config() if config is None else config
        require_config(config)
        self._config = config.replace(device="cuda")
        own = [] if config.model_is_default else [config.model_path]
        models = list(dict.fromkeys([*own, *_PRESETS]))
        numbers = STOPS | {name: values for name, values in STOPS_IF_SET.items() if getattr(config, name)}
        choices = {name: getattr(config, name) for name in numbers}
        if config.model_is_default:
            choices["max_gpu_memory_gb"] = config.max_gpu_memory_gb or EXAMPLE_CARD_GB
        choices |= {"model_path": models[0]} | {name: getattr(config, name) or "none" for name in MENUS}
        self.plan: MemoryPlan | None = None
        super().__init__()
        self.choices = choices  # its plan says how many cards are meant, if no number is set
        ranks = self.plan.ranks if self.plan else config.tensor_parallel_size or 1
        self.choices = choices = choices | {"tensor_parallel_size": ranks}
        stops = {name: sorted({*numbers[name], choices[name]}, key=lambda n: (n is None, n)) for name in numbers}
        self.stops = stops | MENUS | {"model_path": models}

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
        if result.fits and config.max_num_seqs and full < result.seats:
            headline += f"\nThat is room for {full} of the {result.seats} at full length; the others would wait."
        self.verdict = {
            "fits": result.fits,
            "headline": headline,
            "parts": memory_parts(result.parts),
            "budget_bytes": result.budget_bytes,
            "margin_bytes": config.safety_margin_gb * GIB,
        }

    def _static(self) -> tuple[str, str]:
        settings = ", ".join(f"{name.upper()}={value}" for name, value in self.choices.items() if value is not None)
        if self.plan is None:
            return (text := f"{settings}\n{self.verdict['headline']}"), f"<p>{html.escape(text)}</p>"
        return f"{settings}\n{self.plan!r}", f"<p>{html.escape(settings)}</p>{self.plan._repr_html_()}"
