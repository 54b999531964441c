"""`qwlab check`: exits with 1 if any figure is past its limit."""

from argparse import ArgumentParser, Namespace

from qwlab.cli.terminal import note, say
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--tokens", type=int, metavar="N", help="use only the first N tokens of the bundled text")
    parser.add_argument("--layers", action="store_true", help="also print the figures of every layer")


def run(config: Config, args: Namespace) -> int:
    if (config.tensor_parallel_size or 1) > 1:
        raise ConfigError("The check looks inside each layer, so it runs on one device. Add --tensor-parallel-size 1.")

    from qwlab.lab.check import run_check

    with InferenceEngine(config.replace(tensor_parallel_size=1)) as engine:
        result = run_check(engine, tokens=args.tokens, progress=lambda stage: note(f"{stage}...", dim=True))
    if args.layers:
        say(f"{result.layers!r}\n")
    say(repr(result))
    return int(not result.passed)
