"""Which GPUs the settings mean, on a pretended machine with four cards."""

from dataclasses import replace
from types import SimpleNamespace

import pynvml
import pytest
import torch

from qwlab import Config, ConfigError
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.loader.metadata import parse_metadata
from qwlab.report import GIB
from qwlab.worker.device import smi_name
from qwlab.worker.ranks.placement import place
from qwlab.worker.settle import plan_ahead

HEADLINE = parse_metadata(PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"], {}, {})


@pytest.fixture
def cards(monkeypatch):
    """The nvidia-smi numbers that the ranks get, if torch sees those in `seen`."""

    def cards(seen=(0, 1, 2, 3), shell=None, free_gib=48, metadata=HEADLINE, **settings):
        def properties(device):
            return SimpleNamespace(uuid=f"card-{seen[device.index]}", total_memory=48 * GIB)

        pretended = {
            torch.cuda: {
                "is_available": lambda: bool(seen),
                "current_device": lambda: 0,
                "device_count": lambda: len(seen),
                "get_device_properties": properties,
                "get_device_name": lambda device: "L40S",
            },
            pynvml: {
                "nvmlInit": lambda: None,
                "nvmlShutdown": lambda: None,
                "nvmlDeviceGetCount": lambda: 4,
                "nvmlDeviceGetHandleByIndex": int,
                "nvmlDeviceGetUUID": "GPU-card-{}".format,
                "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(free=free_gib * GIB),
            },
        }
        for module, functions in pretended.items():
            for name, function in functions.items():
                monkeypatch.setattr(module, name, function)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", shell or "")
        devices, cards.config = place(Config(env_file=False, **settings), metadata)
        assert [smi_name(device) for device in devices] == [f"GPU {seen[device.index]} (L40S)" for device in devices]
        return [seen[device.index] for device in devices]

    return cards


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"cuda_visible_devices": "2,3", "tensor_parallel_size": 2}, [2, 3]),
        ({"cuda_visible_devices": "2,3", "seen": (3, 2, 1, 0)}, [2, 3]),
        ({"cuda_visible_devices": "3", "seen": (2, 3), "shell": "2,3"}, [3]),
        ({"cuda_visible_devices": "1,2,3"}, [1, 2]),
        ({"cuda_visible_devices": "2,3", "tensor_parallel_size": 1}, [2]),
        ({"shell": "2,3", "seen": (2, 3)}, [2]),
        ({"shell": "2,3", "tensor_parallel_size": 2}, [2, 3]),  # set after torch had read it
        ({"shell": "GPU-card-1,GPU-card-3", "seen": (1, 3), "tensor_parallel_size": 2}, [1, 3]),
        ({}, [0]),
        ({"free_gib": 20}, [0, 1]),
        ({"max_gpu_memory_gb": 12}, [0, 1, 2, 3]),
    ],
)
def test_numbers_are_those_of_nvidia_smi(cards, settings, wanted):
    assert cards(**settings) == wanted


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cuda_visible_devices": "3,4"}, "GPU 4, but this machine's are 0 to 3"),
        ({"shell": "3,4", "seen": (3,)}, "GPU 4, but"),
        ({"shell": "4", "seen": ()}, "finds none"),
        ({"cuda_visible_devices": "0", "seen": (2, 3), "shell": "2,3"}, "GPU 0 is hidden"),
        ({"cuda_visible_devices": "2", "tensor_parallel_size": 2}, "only 1 GPU"),
        ({"tensor_parallel_size": 3}, "16 query heads cannot be split over 3 devices. These would work: 1, 2, 4, 8"),
        ({"device": "cpu", "tensor_parallel_size": 2, "collectives": "nccl"}, "needs GPUs"),
    ],
)
def test_what_is_not_there_is_an_error(cards, settings, message):
    with pytest.raises(ConfigError, match=message):
        cards(**settings)


@pytest.mark.parametrize(("speculation", "wanted"), [("auto", [0]), ("mtp", [0, 1])])
def test_a_draft_head_that_was_asked_for_counts_towards_the_cards(cards, speculation, wanted):
    metadata = replace(HEADLINE, has_draft_head=True)
    assert cards(metadata=metadata, speculation=speculation, max_gpu_memory_gb=24) == wanted


def test_a_shared_card_keeps_its_limit(cards):
    assert cards(seen=(1,), tensor_parallel_size=2, collectives="gloo", max_gpu_memory_gb=48) == [1, 1]
    assert 2 * plan_ahead(cards.config, HEADLINE, 2).budget_bytes == 46 * GIB


def test_act_order_stays_on_one_card_and_says_so(cards, caplog):
    metadata = replace(HEADLINE, scheme=replace(HEADLINE.scheme, desc_act=True))
    assert cards(cuda_visible_devices="2,3", metadata=metadata) == [2] and "desc_act" in caplog.text
    with pytest.raises(ConfigError, match="desc_act"):
        cards(tensor_parallel_size=2, metadata=metadata)


def test_two_cards_of_48_gib_hold_all_120_000_pages():
    config = Config(env_file=False, max_gpu_memory_gb=48, num_gpu_blocks=120_000, max_sequence_length=250_000)
    one, two = (plan_ahead(config, HEADLINE, ranks) for ranks in (1, 2))
    assert one.pages < two.pages and two.fits and two.total_bytes <= 46 * GIB
    assert two.parts["pages"] == two.pages * 16 * 10 * 1024
