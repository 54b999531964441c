"""A model's Metadata, from whichever files it has. No weight is loaded."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import TensorInfo
from qwlab.loader.configs import Metadata, parse_metadata
from qwlab.loader.files import QUANT_FILES, read_json
from qwlab.loader.formats.gguf.metadata import read_gguf_metadata
from qwlab.loader.inventory import SafetensorsInventory, Shards, read_shards
from qwlab.loader.tower import find_tower, tower_in_folder


def read_metadata(folder: Path | str, quantize: str | None = None) -> Metadata:
    """Of a model's folder or GGUF file. Where the weights are there, their headers correct what the config implies."""
    folder = Path(folder)
    if folder.is_file():
        return replace(read_gguf_metadata(folder), quantize=quantize)
    generation = read_json(path) if (path := folder / "generation_config.json").exists() else {}
    beside = next((folder / name for name in QUANT_FILES if (folder / name).exists()), None)
    quant = read_json(beside) if beside else {}
    metadata = parse_metadata(read_json(folder / "config.json"), generation, quant, beside.name if beside else "")
    metadata = replace(metadata, quantize=quantize)
    try:
        shards = read_shards(folder)
    except CheckpointError:  # A plan needs no weights, and a load says what is wrong with them.
        return metadata

    spec = replace(metadata.spec, tied_head=metadata.spec.tied_head and not _has_own_head(shards))
    # Re-saves and some quantisers drop the MTP head but keep its count.
    drafts = metadata.has_draft_head and shards.prefix_of("mtp.norm.weight") is not None
    tower = find_tower(tower_in_folder, metadata.tower, folder, shards.paths, shards.tensors)
    metadata = replace(metadata, spec=spec, has_draft_head=drafts, tower=tower, paths=tuple(shards.paths))
    with suppress(CheckpointError):  # a fault in the MTP head matters only to a load that uses it
        drafting = replace(metadata, spec=replace(spec, draft_vocab_size=int(drafts)))
        return replace(metadata, forms=SafetensorsInventory(shards, drafting, sample=True).forms)
    return replace(metadata, forms=SafetensorsInventory(shards, metadata, sample=True).forms)


def _has_own_head(shards: Shards) -> bool:
    """As in transformers, a stored head that differs from the embedding is used, although the config ties them."""
    head, prefix = shards.head, shards.prefix_of("embed_tokens.weight")
    if head is None or prefix is None:
        return False
    stored, embedding = shards.tensors.get(f"{head}.weight"), shards.tensors[f"{prefix}embed_tokens.weight"]
    if stored is None or (stored.dtype, stored.shape) != (embedding.dtype, embedding.shape):
        return True

    def piece(tensor: TensorInfo, start: int) -> np.ndarray:
        count = min(tensor.size - start, 2**24)
        return np.fromfile(shards.paths[tensor.shard], np.uint8, count, offset=tensor.offset + start)

    return any(not np.array_equal(piece(stored, at), piece(embedding, at)) for at in range(0, stored.size, 2**24))
