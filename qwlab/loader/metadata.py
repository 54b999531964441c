"""A model's Metadata, from whichever files it has. No weight is read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qwlab.loader.configs import Metadata, parse_metadata
from qwlab.loader.files import read_json
from qwlab.loader.formats.gguf.metadata import read_gguf_metadata


def read_metadata(folder: Path | str, quantize: str | None = None) -> Metadata:
    """Of a model's folder or GGUF file."""
    folder = Path(folder)
    if folder.is_file():
        return replace(read_gguf_metadata(folder), quantize=quantize)
    generation, gptq = (
        read_json(path) if path.exists() else {}
        for path in (folder / "generation_config.json", folder / "quantize_config.json")
    )
    metadata = parse_metadata(read_json(folder / "config.json"), generation, gptq)
    has_draft_head = metadata.has_draft_head and not _lacks_draft_head(folder)
    return replace(metadata, quantize=quantize, has_draft_head=has_draft_head)


def _lacks_draft_head(folder: Path) -> bool:
    """Re-saves and some quantisers drop it but keep its count. With no weights to look at, the config is believed."""
    paths = sorted(folder.glob("[!.]*.safetensors"))
    for path in paths:
        with suppress(OSError), open(path, "rb") as file:  # the loader reports a file that cannot be read
            if b'mtp.norm.weight"' in file.read(min(int.from_bytes(file.read(8), "little"), 2**27)):
                return False
    return bool(paths)
