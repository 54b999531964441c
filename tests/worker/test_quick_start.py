"""What start-up leaves out to be quick must not be missed."""

import gc

import pytest

from qwlab import CheckpointError, Config, InferenceEngine
from qwlab.lab.tiny import make_tiny, read_tensors, write_tensors
from qwlab.ops import TORCH
from qwlab.ops.weights import form_of


@pytest.mark.parametrize(("offload", "blocks"), [("off", 3), ("on", 8)])  # blocks 0, 1 and 5, or all
def test_an_abridged_step_calls_every_op_on_every_form_of_weights(tmp_path, offload, blocks):
    layers = {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4}
    tensors = read_tensors(make_tiny(tmp_path, **layers))
    name = next(name for name in tensors if name.endswith("layers.5.self_attn.o_proj.weight"))
    write_tensors(tmp_path, tensors | {name.replace("weight", "bias"): tensors[name][:, 0].clone()})

    def calls():
        made = []

        def record(name, op, *args, **options):
            made.append((name, form_of(args)))
            return op(*args, **options)

        with engine.eager(ops=TORCH.wrapped(record)):
            engine.complete([1, 2, 3], max_new_tokens=1)
        return made

    config = Config(model_path=str(tmp_path), device="cpu", prefix_cache=False, expert_offload=offload, env_file=False)
    with InferenceEngine(config) as engine:
        whole = calls()
        with engine.model.abridged():
            abridged = calls()
        assert calls() == whole
    assert set(abridged) == set(whole)
    assert [name for name, _ in abridged].count("moe") == blocks


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_found(tmp_path, enabled):
    config = Config(model_path=str(make_tiny(tmp_path)), device="cpu", env_file=False)
    (gc.enable if enabled else gc.disable)()
    try:
        with InferenceEngine(config):
            assert gc.isenabled() == enabled
        write_tensors(tmp_path, dict(list(read_tensors(tmp_path).items())[1:]))
        with pytest.raises(CheckpointError, match="lacks"):
            InferenceEngine(config).initialize()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
