"""The patching sweep and the comparison of two models, against transformers."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

from qwlab import Config, RequestError
from qwlab.lab import compare, compare_models, plots
from qwlab.lab.inside import Patching, sweep_patching
from qwlab.lab.tiny import make_tiny
from tests.support.engines import HYBRID, MINIATURE, ids, true_logprobs
from tests.worker.inspect.hooks import hooked

CLEAN = ids(20)
CORRUPTED = [*CLEAN[:17], 7, *CLEAN[18:]]


@pytest.mark.parametrize(
    ("kind", "over", "cells"),
    [("hidden", "positions", 12), ("mixer", "positions", 12), ("recurrent", "positions", 9), ("heads", "heads", 16)],
)
def test_each_cell_of_a_sweep_is_that_patch_in_transformers(start, tmp_path, kind, over, cells):
    engine = start(HYBRID)
    sweep = sweep_patching(engine, CLEAN, CORRUPTED, "a", 98, kind=kind, over=over)
    (seen, high), low = hooked(engine.folder, CLEAN), hooked(engine.folder, CORRUPTED)[1]
    answer = engine.tokenizer.encode("a")[0]
    best, worst = (each[-1, answer] - each[-1, 98] for each in (high, low))
    assert (sweep.clean, sweep.corrupted) == pytest.approx((best, worst), abs=1e-4) and len(sweep.patches) == cells
    for row in sweep.patches:

        def patch(x, layer, position, row=row):
            head = row.get("head", ...)
            x[head] = (seen["rule"][layer][1](position) if kind == "recurrent" else seen[kind][layer][position])[head]
            return x

        edit = kind, [row["layer"]], [17, 18, 19] if over == "heads" else [row["position"]], patch
        line = hooked(engine.folder, CORRUPTED, edits=[edit])[1][-1]
        assert row["difference"] == pytest.approx(line[answer] - line[98], abs=1e-4)
        assert row["recovered"] == pytest.approx(
            (row["difference"] - sweep.corrupted) / (sweep.clean - sweep.corrupted)
        )
    sweep.save(tmp_path / "sweep.json")
    ax = plots.plot_patching(Patching.load(tmp_path / "sweep.json"))
    ax.figure.canvas.draw()
    np.testing.assert_allclose(ax.images[0].get_array().ravel(), sweep.to_frame().recovered)
    plt.close(ax.figure)


def test_a_sweep_of_40_layers_and_16_positions_takes_few_steps(start, tmp_path):
    sizes = {"num_hidden_layers": 40, "hidden_size": 32, "intermediate_size": 32, "linear_num_value_heads": 2}
    engine = start(make_tiny(tmp_path, HYBRID, **sizes), max_num_seqs=256, max_num_batched_tokens=8192)
    rows = sweep_patching(engine, ids(32), ids(16) + ids(16, 1)).to_frame()
    assert len(rows) == 640 and engine.trace.count("step") == 1 + 3
    assert rows.recovered.iloc[-16:].tolist() == pytest.approx([0] * 15 + [1], abs=1e-4)


def test_a_sweep_that_cannot_work_is_refused(start):
    engine = start(HYBRID)
    for arguments, options, message in [
        ((CLEAN, CLEAN[:5]), {}, "they have 20 and 5 tokens"),
        ((CLEAN, CLEAN), {}, "must differ"),
        ((CLEAN, CORRUPTED, "ab"), {}, r"one token, and 'ab' is \['a', 'b'\]"),
        ((CLEAN, CORRUPTED), {"over": "heads", "kind": "ffn"}, "of the kinds heads and recurrent"),
        ((CLEAN, CORRUPTED), {"positions": [20]}, "from 0 to 19"),
    ]:
        with pytest.raises(RequestError, match=message):
            sweep_patching(engine, *arguments, **options)
    assert not engine.trace.steps


def config_of(folder, **settings):
    return Config(model_path=str(folder), device="cpu", dtype="float32", env_file=False, **settings)


def test_the_comparison_is_the_exact_kl_of_transformers_logits(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(compare, "WINDOW_BYTES", 1)
    folders, texts = (tiny(HYBRID), make_tiny(tmp_path, HYBRID, seed=1)), [ids(150), ids(2, 1)]
    result = compare_models(*map(config_of, folders), texts, progress=False)
    a, b = (np.concatenate([true_logprobs(folder, text)[:-1] for text in texts]) for folder in folders)
    kl, following = (np.exp(a) * (a - b)).sum(-1), texts[0][1:] + texts[1][1:]
    assert result.kl == pytest.approx(kl.mean(), abs=1e-4) and result.kl > 0.1
    assert result.top1_agreement == pytest.approx((a.argmax(-1) == b.argmax(-1)).mean())
    losses = [-each[range(150), following].mean() for each in (a, b)]
    assert np.log([result.perplexity_a, result.perplexity_b]) == pytest.approx(losses, abs=1e-4)
    assert result.to_frame().largest_kl.tolist() == pytest.approx([kl[:149].max(), kl[149]], abs=1e-4)
    same = compare_models(config_of(folders[0]), config_of(folders[0], prefix_cache=False), "Some text", progress=False)
    assert (same.kl, same.top1_agreement) == (0, 1) and "PREFIX_CACHE=False.\nKL(a || b) is 0 nats" in repr(same)


def test_models_or_texts_that_cannot_be_compared_are_refused_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(compare, "InferenceEngine", None)
    config = config_of(tiny(HYBRID))
    with pytest.raises(RequestError, match="vocabularies have 320 and 1,024 ids"):
        compare_models(config, config_of(MINIATURE), ["Some text"])
    with pytest.raises(RequestError, match="texts of 2 to 2,048 tokens"):
        compare_models(config, config, ["a"])
    monkeypatch.setattr(compare, "GIB", 2**20)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: type("Usage", (), {"free": 2**20}))
    with pytest.raises(RequestError, match=r"1,999 tokens take 2\.4"):
        compare_models(config, config, [ids(2000)])
