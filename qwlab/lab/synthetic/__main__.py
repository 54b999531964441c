"""python -m qwlab.lab.synthetic Qwen3.5-35B-A3B-GPTQ-Int4 FOLDER [--layers 8] [--format fp8]"""

import argparse
import time
from pathlib import Path

from qwlab.errors import QwlabError
from qwlab.lab.synthetic import write_random_checkpoint
from qwlab.lab.synthetic.presets import FORMATS, PRESETS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m qwlab.lab.synthetic", description="Write random weights.")
    parser.add_argument("model", help=f"the path of a config.json, or one of {', '.join(PRESETS)}")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="keep only this many layers, with no draft head or vision tower")
    parser.add_argument("--format", choices=FORMATS, help="quantise every projection so, whatever the config says")
    parser.add_argument("--seed", type=int, default=0)
    arguments, start = parser.parse_args(), time.perf_counter()
    try:
        folder = write_random_checkpoint(
            arguments.folder, arguments.model, layers=arguments.layers, format=arguments.format, seed=arguments.seed
        )
    except (QwlabError, OSError) as error:
        parser.exit(1, f"{error}\n")
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    print(f"Wrote {size / 1e9:.1f} GB of random weights to {folder} in {time.perf_counter() - start:.1f} s.")


if __name__ == "__main__":
    main()
