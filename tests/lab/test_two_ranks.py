"""What the notebook on two GPUs relies on."""

from dataclasses import replace

import pytest
import torch

from qwlab import Config, ConfigError, InferenceEngine, RequestError, plan
from qwlab.lab import plots, ranks
from qwlab.lab.ranks import answer, compare_answers, plan_preset, two_ranks
from qwlab.lab.stored import Conditions
from tests.support.engines import loop_of

LARGE = "Qwen3.5-35B-A3B-GPTQ-Int4"


@pytest.mark.parametrize(
    ("cards", "device", "wanted"),
    [
        (0, "auto", ("cpu", "gloo")),
        (1, "auto", ("auto", "gloo")),
        (2, "auto", ("auto", "auto")),
        (2, "cpu", ("cpu", "gloo")),
    ],
)
def test_two_ranks_use_the_cards_that_there_are(monkeypatch, cards, device, wanted):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cards > 0)
    monkeypatch.setattr(ranks, "choose_devices", lambda config: [torch.device("cuda", i) for i in range(cards)])
    config = two_ranks(Config(env_file=False, device=device))
    assert (config.tensor_parallel_size, config.device, config.collectives) == (2, *wanted)


def test_a_preset_is_planned_as_the_published_config_is(real_configs):
    settings = {"tensor_parallel_size": 2, "max_gpu_memory_gb": 48}
    published = plan(Config(env_file=False, model_path=real_configs / LARGE, device="cuda", **settings))
    assert plan_preset(LARGE, **settings) == published


def test_two_small_cards_hold_what_one_does_not():
    plans = [plan_preset(LARGE, tensor_parallel_size=n, max_gpu_memory_gb=20) for n in (1, 2)]
    assert [(plan.fits, plan.expert_share == 1) for plan in plans] == [(True, False), (True, True)]
    with pytest.raises(ConfigError, match="These exist"):
        plan_preset("../other")


def test_two_ranks_are_drawn_and_agree_with_one_and_end_with_their_engine(engine):
    with InferenceEngine(two_ranks(engine.config)) as split:
        answers, ax, devices = answer(split, ["Hi"], 6), plots.plot_ranks(split), split.memory().devices
        processes = loop_of(split).worker.processes  # held, as a kept stream would, so that only closing can end them
    assert [child.poll() is not None for child in processes.children] == [True, True] and not processes.folder.exists()
    assert answers.conditions.machine == f"{Conditions.of(engine).machine}: 2 ranks over gloo"
    drawn = [sum(bar.get_width() for bar in ax.patches if round(bar.get_center()[1]) == rank) for rank in (0, 1)]
    assert drawn == pytest.approx([device.total_bytes / 2**20 for device in devices])
    [reply] = compare_answers(answers, engine).replies
    assert reply["first_changed"] is None and max(reply["differences"]) < 1e-4


def test_a_wrong_token_is_found_and_marked(engine):
    answers = answer(engine, ["Hi"], 6)
    tokens = [token ^ (index == 3) for index, token in enumerate(answers.replies[0]["tokens"])]
    agreement = compare_answers(replace(answers, replies=[answers.replies[0] | {"tokens": tokens}]), engine)
    differences = agreement.replies[0]["differences"]
    assert max(differences[:3]) < 1e-4 < differences[3] and "differ from 3" in repr(agreement)
    assert plots.plot_agreement(agreement).lines[1].get_xydata().tolist() == [[3, differences[3]]]
    with pytest.raises(RequestError, match="list of one or more"):
        answer(engine, "Hi")
