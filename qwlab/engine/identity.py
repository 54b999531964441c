"""What computed a saved cache: all that must be the same, besides the tokens, for another engine to go on from it."""

import os
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from qwlab.cache.key import digest_of
from qwlab.errors import RequestError

if TYPE_CHECKING:
    from qwlab.loader.metadata import Metadata
    from qwlab.worker.protocol import Worker

SAMPLES, SAMPLE_BYTES = 2048, 256  # of each file of weights: hashing them whole would take longer than a prefill


class Identity:
    """Of the model as it was loaded. Its files are not read until a cache is saved or loaded."""

    def __init__(self, name: str, folder: Path, metadata: "Metadata", worker: "Worker") -> None:
        self._name, self._quantize, self._spec, self._plan = name, metadata.quantize, worker.spec, worker.plan
        self.weight_edits = worker.weight_edits()
        self._weights = _times(metadata.paths)
        self._mmproj = _times(metadata.tower.paths if worker.spec.vision and folder.is_file() else ())

    def describe(self) -> dict[str, str]:
        spec, plan, rope, tower = self._spec, self._plan, self._spec.attention.rope, self._spec.vision
        routing = [spec.experts.picks, spec.experts.renormalize] if spec.experts else []
        numbers = array("d", [*rope.frequencies, rope.amplitude, rope.adjacent, spec.norm_eps, *routing])
        return {
            "model": self._name,
            "weights": _fingerprint(self._weights),
            "config": digest_of(numbers.tobytes()).hex(),
            "tower": f"{tower.axes} {tower.mean} {tower.std} {_fingerprint(self._mmproj)}" if tower else "",
            "DTYPE": plan.dtype,
            "KV_CACHE_DTYPE": plan.kv_dtype,
            "QUANTIZE": self._quantize or "none",
            "BATCH_INVARIANT": "on" if plan.invariant else "off",
        }

    def check(self, path: Path, theirs: Mapping[str, str], *, has_images: bool) -> None:
        """Refuses a file that was described otherwise. One from an invariant engine serves any other too."""
        ours = self.describe()
        if theirs.get("weights") != ours["weights"]:
            raise RequestError(f"{path} was saved from another model, {theirs.get('model')!r:.200}, or other weights.")
        if theirs.get("config") != ours["config"]:
            raise RequestError(f"{path} was saved with another YARN_FACTOR, or another config.json.")
        if has_images and theirs.get("tower") != ours["tower"]:
            raise RequestError(f"{path} has images, and this engine has not loaded the vision tower that read them.")
        for name in ["DTYPE", "KV_CACHE_DTYPE", "QUANTIZE"] + (["BATCH_INVARIANT"] if self._plan.invariant else []):
            if theirs.get(name) != ours[name]:
                raise RequestError(
                    f"{path} was saved with {name}={theirs.get(name)}, and this engine has {ours[name]}."
                )


def _times(paths: Iterable[Path]) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in paths}


def _fingerprint(files: Mapping[Path, int]) -> str:
    samples = []
    for path, written_at in files.items():
        if not path.is_file() or (status := path.stat()).st_mtime_ns != written_at:
            raise RequestError(f"{path} has changed since it was loaded, so it no longer identifies this model.")
        with open(path, "rb") as file:
            places = range(0, status.st_size, max(status.st_size // SAMPLES, SAMPLE_BYTES))
            samples += [os.pread(file.fileno(), SAMPLE_BYTES, place) for place in places]
    return digest_of(b"".join(samples)).hex()
