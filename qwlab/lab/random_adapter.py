"""A LoRA adapter of random weights in PEFT's layout, for timing and for trying adapters out without training one."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from qwlab.checks import whole
from qwlab.errors import ConfigError
from qwlab.lab.synthetic.manifest import shrinkage
from qwlab.loader.hub import locate
from qwlab.loader.lora import CONFIG, WEIGHTS, adaptable
from qwlab.loader.metadata import read_metadata

GAIN = 0.25  # what a module's outputs gain, over the size of its inputs; it shrinks with a random model's branches


def write_random_adapter(folder: Path | str, model_folder: Path | str, rank: int = 16, *, seed: int = 0) -> Path:
    """On every module that an adapter may touch, which is the slowest case."""
    folder, rank = Path(folder).expanduser(), whole("rank", rank, 1)
    shapes = adaptable(spec := read_metadata(locate(str(model_folder), weights=False)).spec)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} is not an empty folder. Name a new one.")
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for module, (outputs, inputs) in shapes.items():
        for kind, shape, gain in (("A", (rank, inputs), 1.0), ("B", (outputs, rank), GAIN * shrinkage(module, spec))):
            noise = torch.randn(shape, generator=generator) * (gain / shape[1] ** 0.5)
            tensors[f"base_model.model.model.{module}.lora_{kind}.weight"] = noise.bfloat16()
    # A pattern, since peft takes a list that names `gate_proj` to mean the routed experts too.
    targets = "|".join(sorted({module.split(".", 2)[2] for module in shapes}))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": rf".*layers\.\d+\.({targets})"}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
    return folder
