import json
import threading

import matplotlib.pyplot as plt
import pytest

from qwlab import Config, InferenceEngine
from qwlab.lab.stored import MARKER
from qwlab.lab.tiny import make_tiny

HOSTILE, HOSTILE_ID = "<b>bold</b> <script>window.hacked = 1</script> $5 and $10 ", 261


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A hybrid model with a name that matplotlib would take for maths, and one token that a page would obey."""
    from tokenizers import Tokenizer

    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = make_tiny(tmp_path_factory.mktemp("models") / "a$$b", max_position_embeddings=2**17, head_dim=32, **layers)
    (folder / MARKER).write_text(json.dumps({}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([HOSTILE])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def engine(tiny):
    settings = {"device": "cpu", "num_gpu_blocks": 64, "max_num_seqs": 12, "max_num_batched_tokens": 128}
    with InferenceEngine(Config(env_file=False, model_path=tiny, **settings)) as engine:
        yield engine
        assert engine.memory().devices[0].running_pages == engine.status().sequences == 0
    plt.close("all")


@pytest.fixture
def widgets():
    pytest.importorskip("anywidget")
    from qwlab.lab import widgets

    yield widgets
    widgets.close_all()
    assert not [thread for thread in threading.enumerate() if thread.name == "qwlab-widget"]
