"""A PEFT LoRA folder to checked pairs of matrices. Every setting and every tensor is honoured, or refused by name."""

import hashlib
import json
import logging
import os
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape
from qwlab.loader.fields import Fields
from qwlab.loader.files import PICKLES, no_weights_error, read_json, refuse_lfs_pointer
from qwlab.loader.formats.peft import MERGE, rank_of, refuse_settings, scale_of, targeted
from qwlab.loader.hub import find_folder
from qwlab.loader.layout import model_layout
from qwlab.spec import ModelSpec

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIXES = ("model.language_model.", "model.")
_KEY = re.compile(r"base_model\.model\.((?:model\.|language_model\.)*)(layers\.\d+\..+)\.lora_([AB])\.weight")
_VISION = re.compile(r"base_model\.model\.(model\.)?visual\.")
_OUT_OF_REACH = {
    r"\.experts\.": "routed experts",
    r"\.mlp\.gate\.": "the router",
    r"\.lm_head\.": "lm_head",
    r"\.embed_tokens\.": "embeddings",
    r"\.bias$": "biases",
}


class Pair(NamedTuple):
    """A module's output gains b a x. Both are on the host, in the model's dtype."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank], already scaled


Pairs = dict[str, Pair]  # by module, named from `layers.` on


def adaptable(spec: ModelSpec) -> dict[str, Shape]:
    """The modules that an adapter may touch, as [out, in]."""
    linears = model_layout(spec).linears.items()
    return {name: shape for name, shape in linears if name.startswith("layers.") and not name.endswith(".mlp.gate")}


def read_adapter(path: str | os.PathLike[str], spec: ModelSpec, dtype_name: str) -> Pairs:
    folder, dtype = find_folder(os.fspath(path), partial(_choose, os.fspath(path))), getattr(torch, dtype_name)
    config = Fields(read_json(folder / CONFIG), str(folder / CONFIG))
    refuse_settings(config)
    refuse_lfs_pointer(folder / WEIGHTS)
    try:  # not mapped, since training may write the file again
        tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{folder / WEIGHTS} is cut off or damaged: {error}.") from None
    return _pairs(folder, config, tensors, spec, dtype)


def copy_adapter(model: Any, spec: ModelSpec, dtype_name: str) -> Pairs:
    """A `PeftModel`'s active adapter, as it would be saved now."""
    from peft import get_peft_model_state_dict

    if len(names := model.active_adapters) != 1:
        raise CheckpointError(f"The PeftModel has {len(names)} active adapters. Choose one with its set_adapter().")
    saved = json.dumps(model.peft_config[names[0]].to_dict(), default=lambda v: [*v] if isinstance(v, set) else str(v))
    refuse_settings(config := Fields(json.loads(saved), "The PeftModel's config"))
    live = get_peft_model_state_dict(model, adapter_name=names[0], save_embedding_layers=False)
    if any(tensor.is_meta for tensor in live.values()):
        raise CheckpointError(
            "Some of the PeftModel's weights are offloaded or not loaded. Save it, and give the folder."
        )
    tensors = {key: tensor.detach().to("cpu", copy=True) for key, tensor in live.items()}
    return _pairs(Path("The PeftModel"), config, tensors, spec, getattr(torch, dtype_name))


def _pairs(folder: Path, config: Fields, tensors: dict[str, Tensor], spec: ModelSpec, dtype: torch.dtype) -> Pairs:
    pairs = {}
    for module, (stem, scale) in _match(folder, config, tensors, adaptable(spec)).items():
        a, b = (tensors[f"{stem}.lora_{kind}.weight"] for kind in "AB")
        pairs[module] = Pair(a.to(dtype), (b.double() * scale).to(dtype))
        # Adapters share a product, in which zero times NaN would spoil every other adapter's rows.
        if not all(matrix.isfinite().all() for matrix in pairs[module]):
            kind = str(dtype).removeprefix("torch.")
            raise CheckpointError(f"{folder}: the weights of {module} are not finite in {kind}. Did training diverge?")
    return pairs


def identity(pairs: Pairs) -> bytes:
    """Equal for adapters that compute the same, whatever their names."""
    digest = hashlib.blake2b(digest_size=16)
    for module in sorted(pairs):
        for matrix in pairs[module]:
            digest.update(f"{module}{list(matrix.shape)}".encode())
            digest.update(matrix.flatten().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def _choose(path: str, folder: Path, names: list[str]) -> list[str]:
    if CONFIG not in names:
        raise CheckpointError(f"{path} has no {CONFIG}, so it is not a PEFT adapter's folder.")
    if WEIGHTS not in names:
        pickles = [name for name in names if name.startswith("adapter") and name.endswith(PICKLES)]
        raise no_weights_error(path, pickles) if pickles else CheckpointError(f"{path} has no {WEIGHTS}.")
    return [CONFIG, WEIGHTS]


def _match(
    folder: Path, config: Fields, entries: dict[str, Tensor], shapes: dict[str, Shape]
) -> dict[str, tuple[str, float]]:
    """For each adapted module, how its keys begin and its scale."""
    found: dict[str, tuple[str, float]] = {}
    prefix = ""
    if vision := [key for key in entries if _VISION.match(key)]:
        logging.getLogger("qwlab").warning(
            "Skipping %d vision tensors of %s: the tower runs without adapters.", len(vision), folder
        )
    for key in sorted(entries.keys() - vision):
        for pattern, what in _OUT_OF_REACH.items():
            if re.search(pattern, key):
                raise CheckpointError(f"{folder} holds {key}, but qwlab does not adapt {what}. {MERGE}.")
        if not (match := _KEY.fullmatch(key)) or match[2] not in shapes:
            raise CheckpointError(f"{folder} holds {key}, which matches nothing in this model. {_other_model(config)}")
        prefix, module, kind = match.groups()
        stem, (outputs, inputs) = f"base_model.model.{prefix}{module}", shapes[module]
        rank = rank_of(config, prefix + module)
        shape, entry = (rank, inputs) if kind == "A" else (outputs, rank), entries[key]
        if entry.shape != shape:
            raise CheckpointError(
                f"{folder}: {key} has shape {list(entry.shape)}, but this model and a rank of {rank} imply "
                f"{list(shape)}. {_other_model(config)}"
            )
        if not entry.is_floating_point() or entry.itemsize == 1:
            raise CheckpointError(f"{folder}: {key} is stored as {entry.dtype}, not as floats of 16 bits or more.")
        if (other := f"{stem}.lora_{'B' if kind == 'A' else 'A'}.weight") not in entries:
            raise CheckpointError(f"{folder} lacks the tensor {other}.")
        if found.setdefault(module, (stem, scale_of(config, prefix + module)))[0] != stem:
            raise CheckpointError(f"{folder} holds {module} twice, under different prefixes.")
    if not found:
        raise CheckpointError(f"{folder / WEIGHTS} holds no LoRA weights for a text model.")
    for module in shapes if config.values.get("target_modules") != "all-linear" else ():
        if module in found and not any(targeted(config, start + module) for start in (prefix, *PREFIXES)):
            raise CheckpointError(f"{folder} holds weights for {module}, which {CONFIG} does not target.")
        if module not in found and targeted(config, prefix + module):
            raise CheckpointError(f"{folder} targets {module}, but has no weights for it. {_other_model(config)}")
    return found


def _other_model(config: Fields) -> str:
    base = config.values.get("base_model_name_or_path")
    return "Is it for another model?" + (f" It was trained on {base!r:.200}." if base else "")
