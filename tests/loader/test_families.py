import copy
import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from qwlab.cache.layout import CacheLayout
from qwlab.errors import CheckpointError
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.loader.families import read_biased, read_spec
from qwlab.spec import BlockSpec, DeltaSpec, ExpertSpec

HEADLINE = PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"]
HYBRID, QWEN3 = HEADLINE["text_config"], PRESETS["Qwen3-0.6B"]
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
QWEN3_MOE = QWEN3 | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def test_the_largest_model_has_its_published_shape():
    spec = read_spec(HEADLINE)
    assert spec.family == "qwen3_5_moe"
    assert spec.blocks == ((BlockSpec("delta", "experts"),) * 3 + (BlockSpec("attention", "experts"),)) * 10
    assert (spec.delta, spec.experts) == (DeltaSpec(16, 32, 128, 128), ExpertSpec(256, 8, 512, 512, True))
    assert (spec.attention.rope.dims, spec.attention.gated, spec.attention.qk_norm) == (64, True, True)
    assert (spec.norm_offset, spec.tied_head, CacheLayout.of(spec, 16, "bfloat16").token_bytes) == (
        1.0,
        False,
        20 * 1024,
    )
    assert read_spec(HYBRID) == spec


def test_every_published_config_is_read(real_configs):
    specs = {path.parent.name: read_spec(json.loads(path.read_bytes())) for path in real_configs.glob("*/config.json")}
    assert specs["Qwen3.6-35B-A3B"] == specs["Qwen3.5-35B-A3B"]
    assert specs["Qwen3.5-27B"].delta.value_heads == 48
    assert specs["Qwen3-30B-A3B"].experts == ExpertSpec(128, 8, 768, 0, True)
    assert (specs["QwQ-32B"].attention.head_dim, specs["QwQ-32B"].norm_eps) == (128, 1e-5)
    for name, preset in PRESETS.items():
        assert read_spec(preset) == specs[name]


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B-GPTQ-Int4", "Qwen3.5-0.8B"])
def test_a_preset_asks_other_engines_for_the_published_precision_of_the_state(name, real_configs):
    published = json.loads((real_configs / name / "config.json").read_bytes())
    assert PRESETS[name]["text_config"]["mamba_ssm_dtype"] == published["text_config"]["mamba_ssm_dtype"]


@pytest.mark.parametrize(
    "config",
    [
        HYBRID,
        HYBRID | {"rope_parameters": {"rope_theta": 1e7}},
        HYBRID | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0}},
        QWEN3,
        QWEN3 | {"rope_theta": 10_000_000},
        QWEN3 | {"rope_scaling": {"type": "yarn"} | YARN},
        QWEN3 | {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.5, "truncate": False} | YARN},
        QWEN3 | {"rope_scaling": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, "beta_fast": 16} | YARN},
        QWEN3 | {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3"} | LLAMA3},
        QWEN3 | {"model_type": "glm4", "rope_theta": 1e4},
    ],
)
def test_frequencies_are_those_of_transformers(config):
    theirs = AutoConfig.for_model(**copy.deepcopy(config) | {"num_hidden_layers": 1})
    with torch.device("meta"):
        rotary = AutoModelForCausalLM.from_config(theirs).model.rotary_emb
    expected, rope = type(rotary)(theirs), read_spec(config).attention.rope
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float64)
    assert torch.equal(frequencies, frequencies.float().double())
    # torch's vectorised pow is within one unit in the last place, and which one depends on the CPU.
    torch.testing.assert_close(frequencies.float(), expected.inv_freq, rtol=2**-22, atol=0)
    assert (frequencies == expected.inv_freq).float().mean() > 0.9
    assert rope.amplitude == pytest.approx(expected.attention_scaling, rel=1e-12)


def test_old_and_new_spellings_agree():
    old = QWEN3 | {"rope_theta": 1e7, "rope_scaling": {"type": "yarn"} | YARN, "dtype": None, "torch_dtype": "float16"}
    new = QWEN3 | {"rope_theta": None, "dtype": "float16"}
    new["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 1e7} | YARN
    assert read_spec(old) == read_spec(new)
    assert (read_spec(old).max_positions, read_spec(old).dtype) == (131072, "float16")


def test_yarn_pasted_beside_the_new_spelling_takes_effect():
    spec = read_spec(HYBRID | {"rope_scaling": {"type": "yarn", "factor": 4}})
    assert (spec.max_positions, spec.attention.rope.amplitude) == (4 * 262144, 0.1 * math.log(4) + 1)
    assert spec.attention.rope.frequencies[:15] == read_spec(HYBRID).attention.rope.frequencies[:15]


def test_vllms_yarn_settings_are_honoured():
    def rope(**settings):
        return read_spec(QWEN3 | {"rope_scaling": {"rope_type": "yarn"} | YARN | settings}).attention.rope

    assert rope(attn_factor=0.5).amplitude == pytest.approx(0.5 * (0.1 * math.log(4) + 1))
    assert (rope(apply_yarn_scaling=False).amplitude, rope(apply_yarn_scaling=False, attn_factor=2).amplitude) == (1, 2)
    plain = read_spec(QWEN3).attention.rope.frequencies
    assert rope(extrapolation_factor=0).frequencies == pytest.approx([frequency / 4 for frequency in plain])
    assert rope(extrapolation_factor=1, attn_factor=1, apply_yarn_scaling=True) == rope()
    assert rope(attention_factor=1, apply_yarn_scaling=False).amplitude == 1
    with pytest.raises(CheckpointError, match="`attention_factor` is 1.5, but `attn_factor`"):
        rope(attention_factor=1.5, attn_factor=2)


def test_qwen3_moe_may_have_dense_layers():
    spec = read_spec(QWEN3_MOE | {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]})
    assert [block.ffn for block in spec.blocks] == ["dense", "experts", "dense", "dense", "dense", "experts"]
    assert (spec.dense_width, spec.experts.renormalize) == (3072, False)


def test_glm_turns_half_a_head_in_adjacent_pairs():
    config = QWEN3 | {"model_type": "glm4", "attention_bias": True}
    spec = read_spec(config)
    assert (spec.attention.rope.dims, spec.attention.rope.adjacent, spec.post_norms) == (64, True, True)
    assert read_biased(config) == {"q_proj", "k_proj", "v_proj"}


def test_a_window_that_no_layer_uses_is_ignored():
    for window in ({"use_sliding_window": False}, {"use_sliding_window": True, "max_window_layers": 28}):
        assert read_spec(QWEN3 | {"sliding_window": 64} | window) == read_spec(QWEN3)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({}, "model_type"),
        (QWEN3 | {"model_type": "gpt2"}, "gpt2"),
        (QWEN3 | {"rope_scaling": {"type": "longrope"}}, "longrope"),
        (QWEN3 | {"rope_scaling": {"type": "yarn"}}, "factor"),
        (QWEN3 | {"rope_scaling": "yarn"}, "rope_scaling"),
        (QWEN3 | {"use_sliding_window": True, "max_window_layers": 2}, "sliding"),
        (QWEN3_MOE | {"use_sliding_window": True}, "sliding"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 28}, "sliding"),
        (QWEN3 | {"hidden_act": "gelu"}, "gelu"),
        (QWEN3 | {"hidden_size": None}, "hidden_size"),
        (QWEN3 | {"hidden_size": "1024"}, "hidden_size"),
        (QWEN3 | {"num_hidden_layers": True}, "num_hidden_layers"),
        (QWEN3 | {"vocab_size": 0}, "vocab_size"),
        (QWEN3 | {"rms_norm_eps": math.nan}, "rms_norm_eps"),
        (QWEN3 | {"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        (QWEN3 | {"num_key_value_heads": 3}, "num_key_value_heads"),
        (HYBRID | {"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim"),
        (HYBRID | {"layer_types": ["full_attention"]}, "layer_types"),
        (HYBRID | {"attn_output_gate": False}, "attn_output_gate"),
        (HYBRID | {"num_experts_per_tok": 300}, "num_experts_per_tok"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(config, named):
    with pytest.raises(CheckpointError, match=named):
        read_spec(config)
