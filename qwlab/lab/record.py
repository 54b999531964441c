"""Record the traces that the notebooks show: context.json, watermarks.json and footprint.json.

python -m qwlab.lab.record MODEL OUT_DIR [--lengths 8192 200000]
"""

import argparse
import sys
import time
from pathlib import Path

from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError, QwlabError
from qwlab.lab.context import NEW_TOKENS, profile_context
from qwlab.lab.stored import Stored
from qwlab.lab.watermarks import Gauge, Recording, crowd

LENGTHS = [2_048, 8_192, 32_768, 100_000, 200_000]
# The pool has room for the longest prompt and little more, so that a crowd fills it in seconds.
SETTINGS = {"max_gpu_memory_gb": 48, "max_num_seqs": 64, "block_size": 16, "speculation": "off"}


def record(config: Config, folder: Path, lengths: list[int]) -> None:
    """Loads the model once. Each result is printed and saved as soon as it is measured."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    longest, started = max(lengths) + NEW_TOKENS, time.perf_counter()
    pages = longest * 21 // 20 // config.block_size + 1
    engine = InferenceEngine(config.replace(max_sequence_length=longest, num_gpu_blocks=pages))

    results: dict[Path, Stored] = {}

    def keep(result: Stored, name: str) -> None:
        print(f"{name}, after {time.perf_counter() - started:.1f} s\n{result!r}\n", flush=True)
        results[folder / name] = result
        result.save_so_far(folder / name)

    gauge = Gauge(engine)
    with engine:
        gauge.note("loaded")
        print(f"Loaded after {time.perf_counter() - started:.1f} s", flush=True)
        engine.batch(crowd(engine, seed=0), progress=False, seed=0)
        gauge.note("pool overfilled")
        keep(Recording.of(engine), "watermarks.json")
        keep(profile_context(engine, lengths), "context.json")
        gauge.note(f"{max(lengths):,} tokens profiled")
    gauge.note("closed")
    keep(gauge.footprint(), "footprint.json")
    for path, result in results.items():
        result.save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, whose name is recorded as the model's, or a hub id")
    parser.add_argument("out", type=Path, metavar="out_dir")
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, metavar="N", help="of the prompts")
    args = parser.parse_args()
    try:
        record(Config(env_file=False, model_path=args.model, **SETTINGS), args.out, args.lengths)
    except QwlabError as error:
        sys.exit(f"qwlab: {error}")


if __name__ == "__main__":
    main()
