"""Finding a vision tower, in safetensors or beside a GGUF file, and whether the plan has room for it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from qwlab import Config, ConfigError, RequestError
from qwlab.engine.planning import plan_for
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.lab.tiny import read_tensors, write_tensors
from qwlab.loader.metadata import read_metadata
from qwlab.memory import tower_activation_bytes
from qwlab.model.tower import Tower
from tests.loader.formats.llama_cpp import FIXTURES
from tests.loader.formats.record import make_seeing_source
from tests.support.engines import EXACT, ids
from tests.support.pictures import ask, assert_exact, picture

HEADLINE = preset_metadata("Qwen3.5-35B-A3B-GPTQ-Int4")
CHAT = [ask(picture(352, 224), "?")]


def test_the_published_configs(real_configs):
    spec = read_metadata(real_configs / "Qwen3.5-35B-A3B-GPTQ-Int4").tower.spec
    assert spec == HEADLINE.tower.spec and spec.axes == (0, 1, 2) * 10 + (0, 1)
    assert (len(spec.shapes()), round(sum(map(np.prod, spec.shapes().values())), -5)) == (333, 446_600_000)


def test_an_mmproj_from_llama_cpps_converter(start, tmp_path):
    source, folder = make_seeing_source(tmp_path / "source"), shutil.copytree(FIXTURES / "images", tmp_path / "gguf")
    engine = start(folder / "qwen35.gguf")
    assert_exact(source, CHAT, exact := engine.chat(CHAT, max_new_tokens=4, prompt_logprobs=True, **EXACT))
    engine.save_cache(CHAT, tmp_path / "cache")

    (folder / "mmproj-f32.gguf").unlink()
    engine = start(folder / "qwen35.gguf")
    rounded = engine.chat(CHAT, max_new_tokens=0, prompt_logprobs=True).prompt_logprobs
    assert 0 < np.abs(np.subtract(rounded, exact.prompt_logprobs)).mean() < 0.02
    with pytest.raises(RequestError, match="the vision tower that read them"):
        engine.load_cache(tmp_path / "cache")

    (path := folder / "mmproj-q8_0.gguf").write_bytes(path.read_bytes()[:5000])
    assert "cut off" in read_metadata(folder / "qwen35.gguf").tower.absent
    path.unlink()
    with pytest.raises(RequestError, match="Put the model's mmproj"):
        start(folder / "qwen35.gguf").chat(CHAT)


@pytest.mark.parametrize("fault", ["saved without", "lacks the tensor", "does not use", "deepstack", "image_std"])
def test_a_fault_in_the_tower_stops_only_images(start, seeing, tmp_path, fault):
    folder = shutil.copytree(seeing, tmp_path / "model")
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_text())
    gone = {"saved without": "visual.", "lacks the tensor": "patch_embed.proj.bias"}.get(fault, "?")
    extra = {"model.visual.merger.scale": torch.ones(1)} if fault == "does not use" else {}
    write_tensors(folder, {name: tensor for name, tensor in tensors.items() if gone not in name} | extra)
    config["vision_config"]["deepstack_visual_indexes"] = [1] * (fault == "deepstack")
    (folder / "config.json").write_text(json.dumps(config))
    if fault == "image_std":
        (folder / "preprocessor_config.json").write_text('{"image_std": [0, 0, 0]}')
    engine = start(folder)
    assert engine.complete(ids(5), max_new_tokens=1).tokens
    with pytest.raises(RequestError, match=fault):
        engine.chat(CHAT)
    with pytest.raises(ConfigError, match=fault):
        start(folder, image_input="on")


@pytest.mark.parametrize("length", [None, 100_000])
def test_auto_loads_it_only_where_text_keeps_its_length_and_speed(length):
    loaded = []
    for gib in (16, 24, 27, 28, 29, 30, 32, 34, 48, 80):
        config = Config(env_file=False, device="cuda", max_gpu_memory_gb=gib, max_sequence_length=length)
        auto, off = plan_for(config, HEADLINE), plan_for(config.replace(image_input="off"), HEADLINE)
        for name in ("fits", "max_sequence_length", "step_tokens", "graph_tokens", "speculation", "defers", "host"):
            assert getattr(auto, name) == getattr(off, name)
        assert auto.total_bytes <= auto.budget_bytes and auto.seats >= 0.9 * off.seats
        loaded += [gib] * ("vision tower" in auto.parts)
    assert loaded[0] > 24 and loaded[-2:] == [48, 80]
    assert plan_for(config.replace(max_gpu_memory_gb=24, image_input="on"), HEADLINE).parts["vision tower"] > 893e6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("mlp_width", [64, 538])
def test_the_workspace_holds_the_largest_image(dtype, mlp_width):
    """With the proportions of the 35B model's tower, and with a narrow MLP, as torch's allocator counts it."""
    spec = replace(HEADLINE.tower.spec, depth=2, width=144, heads=2, mlp_width=mlp_width, patch=4, most_tokens=512)
    spec = replace(spec, out_width=256)
    tower = Tower({name: torch.zeros(shape, dtype=dtype) for name, shape in spec.shapes().items()}, spec)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        tower(torch.zeros(128, 256, 3, dtype=torch.uint8))
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    assert 0.3 < peak / tower_activation_bytes(spec, dtype.itemsize) < 0.8
