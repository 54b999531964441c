"""RoPE settings, in the old or the new spelling, to frequencies.

The arithmetic is fp32, in the order that transformers uses: at position 200,000 the last bit of a frequency is
worth a hundredth of a radian.
"""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from qwlab.errors import ConfigError
from qwlab.loader.fields import Fields
from qwlab.spec import ModelSpec, RopeSpec

Floats = NDArray[np.floating]
_SHARED_KEYS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


def read_rope(config: Fields, head_dim: int, *, fraction: float, adjacent: bool) -> tuple[RopeSpec, int]:
    """The rotation and the number of positions it covers. `fraction` of a head turns unless the config says more."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    shared = {key: config.values.get(key) for key in _SHARED_KEYS}
    rope = Fields(shared | new.values | old.values, old.where if old.values else config.where)
    # Model cards tell users to paste a `rope_scaling` with `type`, which then overrides `rope_parameters`.
    pasted = old.has("type") and not old.has("rope_type")
    kind = rope.choice("rope_type" if rope.has("rope_type") and not pasted else "type", ("default", "yarn", "llama3"))

    dims = int(head_dim * rope.number("partial_rotary_factor", fraction))
    rope.require(0 < dims <= head_dim and dims % 2 == 0, "partial_rotary_factor", f"{dims} dims cannot turn in pairs")
    theta = rope.number("rope_theta", 10_000.0)
    rope.require(theta > 1, "rope_theta", "it must exceed 1")
    periods = _periods(theta, dims)

    positions = config.size("max_position_embeddings")
    original = rope.size("original_max_position_embeddings", positions)
    frequencies: Floats = 1 / periods
    amplitude = 1.0
    if kind == "yarn":
        factor = rope.number("factor", positions / original if rope.has("original_max_position_embeddings") else None)
        frequencies, amplitude = _yarn(rope, periods, theta, factor, original), _yarn_amplitude(rope, factor)
        positions = max(positions, int(factor * original))
    elif kind == "llama3":
        frequencies = _llama3(rope, frequencies, original)
    trained = 0 if kind == "llama3" else original
    return RopeSpec(dims, tuple(frequencies.tolist()), amplitude, adjacent, theta, trained), positions


def stretch(spec: ModelSpec, factor: float) -> ModelSpec:
    """With YaRN at its default settings, in place of any that the config has."""
    rope, defaults = spec.attention.rope, Fields({})
    if not rope.trained_positions:
        raise ConfigError("YARN_FACTOR is set, but this model's positions are already stretched, by Llama 3's method.")
    # Qwen3's config adds 8,192 positions for a prompt to the 32,768 that its model card stretches.
    trained = 32_768 if spec.family.startswith("qwen3") and rope.trained_positions == 40_960 else rope.trained_positions
    frequencies = _yarn(defaults, _periods(rope.theta, rope.dims), rope.theta, factor, trained)
    rope = replace(rope, frequencies=tuple(frequencies.tolist()), amplitude=_yarn_amplitude(defaults, factor))
    positions = max(rope.trained_positions, int(factor * trained))
    return replace(spec, attention=replace(spec.attention, rope=rope), max_positions=positions)


def _periods(theta: float, dims: int) -> Floats:
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    return (float(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32)


def _yarn(rope: Fields, periods: Floats, theta: float, factor: float, original: int) -> Floats:
    dims = 2 * len(periods)
    low, high = (
        dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))
        for turns in (rope.number("beta_fast", 32.0), rope.number("beta_slow", 1.0))
    )
    if rope.get("truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    kept *= np.float32(rope.get("extrapolation_factor", float, 1.0))  # vLLM's
    return 1 / (factor * periods) * (1 - kept) + 1 / periods * kept


def _yarn_amplitude(rope: Fields, factor: float) -> float:
    def gain(scale: float) -> float:
        return 0.1 * scale * math.log(max(factor, 1)) + 1

    above, below = rope.get("mscale", float, 0.0), rope.get("mscale_all_dim", float, 0.0)
    usual = gain(above) / gain(below) if above and below else gain(1)
    # transformers reads only the first of these keys, and vLLM only the other two.
    by_vllm = (usual if rope.get("apply_yarn_scaling", bool, True) else 1.0) * rope.number("attn_factor", 1.0)
    amplitude = rope.number("attention_factor", by_vllm)
    agreed = by_vllm == usual or math.isclose(amplitude, by_vllm, rel_tol=1e-3)
    rope.require(agreed, "attention_factor", f"`attn_factor` and `apply_yarn_scaling` make it {by_vllm:.4g}. Keep one")
    return amplitude


def _llama3(rope: Fields, frequencies: Floats, original: int) -> Floats:
    factor, low, high = (rope.number(key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    rope.require(high > low, "high_freq_factor", "it must exceed `low_freq_factor`")
    wavelengths = 1 / frequencies * (2 * math.pi)
    kept = np.clip((1 / wavelengths * original - low) / (high - low), 0, 1)
    return (1 - kept) * frequencies / factor + kept * frequencies
