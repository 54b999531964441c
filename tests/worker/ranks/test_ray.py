"""A real local Ray cluster."""

import os
import signal
import time
from collections import Counter

import pytest

from qwlab import Config, RequestError
from qwlab.lab import ray_data
from tests.support.engines import GREEDY, open_engine

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    """On loopback. Without a cluster file in its home, Ray asks cloud metadata servers even with its statistics off."""
    home = tmp_path_factory.getbasetemp() / "ray-home"  # one a process: Ray saves its token there only once
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # read on import, on Linux too
        ray = pytest.importorskip("ray", reason='needs Ray: pip install "qwlab[ray]"')
        ray.init("local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=2**28)
        yield ray
        ray.shutdown()


def test_every_prompt_is_answered_once_though_an_actor_is_killed(ray, hybrid, tmp_path, monkeypatch):
    class Mortal(ray_data._Actor):
        """Notes its batches. The first to have answered number 20 dies before it can hand the answers in."""

        def __call__(self, table):
            (tmp_path / f"actor-{os.getpid()}").touch()
            deadline = time.monotonic() + 60
            while len(list(tmp_path.glob("actor-*"))) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            answers = super().__call__(table)
            if 20 in table["number"].to_pylist() and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return answers

    monkeypatch.setattr(ray_data, "_Actor", Mortal)
    prompts = [""] * 5 + [f"Question {number}" for number in range(5, 48)]  # a whole batch is refused, and one more
    items = [{"number": number, "prompt": prompt} for number, prompt in enumerate(prompts)]
    dataset, options = ray.data.from_items(items, override_num_blocks=12), GREEDY | {"max_new_tokens": 3}
    config = Config(env_file=False, model_path=hybrid)
    rows = ray_data.generate(dataset, config, actors=2, batch_size=4, **options).take_all()

    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("actor-*"))) >= 2
    assert Counter(row["number"] for row in rows) == Counter(range(48))
    with open_engine(hybrid) as engine:
        wanted = engine.batch(prompts, progress=False, **options)
    for row in rows:
        reply = wanted[row["number"]]
        assert (list(row["tokens"]), row["text"], row["finish_reason"]) == (
            reply.tokens,
            reply.text,
            reply.finish_reason,
        )
        assert bool(row["error"]) == (row["number"] < 5)


@pytest.mark.parametrize(("item", "message"), [({"q": "a"}, "no column"), ({"prompt": "a", "text": "b"}, "overwrite")])
def test_unusable_columns_are_refused_before_any_work(ray, item, message):
    with pytest.raises(RequestError, match=message):
        ray_data.generate(ray.data.from_items([item]), Config(env_file=False))
