"""lm-eval scores a task through the server and through transformers. It is large, so it is not a dependency."""

import json

import pytest

from tests.support.engines import open_engine

lm_eval = pytest.importorskip("lm_eval", reason='needs lm-eval: pip install "lm-eval[api]" accelerate')

QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "a small island", "Zürich"], "answer": 0},
    {"text": "One, two, three, four,", "choices": ["seven", "five", "five, six"], "answer": 1},
    {"text": "Water is made of hydrogen and", "choices": ["iron", "社会 🦙", "oxygen"], "answer": 2},
    {"text": "Q: What is the opposite of hot?\nA:", "choices": ["cold", "The opposite of", "loud"], "answer": 0},
]


def test_lm_eval_gets_the_same_from_the_server_as_from_transformers(smollm2, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load to its makers
    (tmp_path / "task.json").write_text(json.dumps(QUESTIONS))
    data = {"data_files": {"test": str(tmp_path / "task.json")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    tasks = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}},
    }

    def evaluate(model, /, **arguments):
        configs = [{"task": kind, "output_type": kind, **common, **more} for kind, more in tasks.items()]
        samples = lm_eval.simple_evaluate(model, arguments, configs, device="cpu", bootstrap_iters=0)["samples"]
        return [[each for sample in samples[kind] for (each,) in sample["resps"]] for kind in tasks]

    with open_engine(smollm2, max_num_seqs=4) as engine, engine.serve(port=0) as server:
        url = f"{server.base_url}/completions"
        choices, rolling, texts = evaluate("local-completions", model=str(smollm2), base_url=url, batch_size=4)
    true_choices, true_rolling, true_texts = evaluate("hf", pretrained=str(smollm2), dtype="float32")

    (values, greedy), (true_values, true_greedy) = zip(*choices, strict=True), zip(*true_choices, strict=True)
    assert len(values) == 12 and values == pytest.approx(true_values, abs=1e-4)
    assert greedy == true_greedy and set(greedy) == {True, False}
    assert rolling == pytest.approx(true_rolling, abs=1e-4)
    assert texts == true_texts
