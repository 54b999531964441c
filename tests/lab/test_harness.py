"""lm-eval gets the same through our model class as through its own for transformers."""

import json
from types import SimpleNamespace

import pytest

from qwlab import Ablate, RequestError
from tests.server.test_lm_eval import QUESTIONS, lm_eval
from tests.support.engines import MINIATURE, open_engine

harness = pytest.importorskip("qwlab.lab.harness")

TASKS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "answer", "description": "Answer briefly. " * 6},
    "loglikelihood_rolling": {"doc_to_target": "text"},
    "generate_until": {"doc_to_target": "text", "generation_kwargs": {"until": ["."], "max_gen_toks": 6}},
}


@pytest.fixture(scope="module")
def engine(smollm2):
    with open_engine(smollm2, max_num_seqs=8) as engine:
        yield engine


@pytest.mark.parametrize(("max_length", "chat"), [(2048, False), (8, False), (2048, True)])
def test_the_same_scores_and_replies_as_transformers(engine, tmp_path, monkeypatch, max_length, chat):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # or it reports each load to its makers
    (tmp_path / "task.json").write_text(json.dumps(QUESTIONS))
    data = {"data_files": {"test": str(tmp_path / "task.json")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    tasks = {"multiple_choice": TASKS["multiple_choice"]} if chat else TASKS

    def evaluate(model, /, **arguments):
        configs = [{"task": kind, "output_type": kind, **common, **more} for kind, more in tasks.items()]
        options = {"device": "cpu", "bootstrap_iters": 0, "apply_chat_template": chat}
        samples = lm_eval.simple_evaluate(model, arguments or None, configs, **options)["samples"]
        return [[each for sample in samples[kind] for (each,) in sample["resps"]] for kind in tasks]

    ours = evaluate(harness.QwlabLM(engine, max_length=max_length, progress=False))
    theirs = evaluate("hf", pretrained=str(engine.folder), dtype="float32", max_length=max_length)
    (values, greedy), (true_values, true_greedy) = zip(*ours[0], strict=True), zip(*theirs[0], strict=True)
    assert len(values) == 12 and values == pytest.approx(true_values, abs=1e-4) and greedy == true_greedy
    if not chat:
        assert ours[1] == pytest.approx(theirs[1], abs=1e-4) and ours[2] == theirs[2]


def test_an_edit_reaches_every_request_and_a_task_that_cannot_fit_is_refused():
    with open_engine(MINIATURE) as engine:
        steer, pair = Ablate("ffn", 1), ("def read(self", "):")
        model = harness.QwlabLM(engine, steer=steer, max_length=20, progress=False)
        ((logprob, _),) = model.loglikelihood([SimpleNamespace(args=pair)])
        edited, plain = (engine.loglikelihood([pair], steer=each)[0].logprob for each in (steer, None))
        assert logprob == pytest.approx(edited, abs=1e-4) and abs(edited - plain) > 0.01
        (text,) = model.generate_until([SimpleNamespace(args=(pair[0], {"max_gen_toks": 9}))])
        assert text == engine.complete(pair[0], max_new_tokens=9, temperature=0, steer=steer).text
        with pytest.raises(RequestError, match="needs 256 tokens after a context, and max_length is 20"):
            model.generate_until([SimpleNamespace(args=(pair[0], {}))])
