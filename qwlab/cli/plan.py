"""`qwlab plan`: exits with 1 if the model does not fit."""

from argparse import ArgumentParser, Namespace

from qwlab.cli.terminal import note, say
from qwlab.config import Config
from qwlab.engine.planning import plan


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = "No device is read: give the card's size with --max-gpu-memory-gb."


def run(config: Config, args: Namespace) -> int:
    result = plan(config)
    say(repr(result))
    if result.budget_bytes is None and config.device in ("auto", "cuda"):
        note("This assumes a GPU with no limit. Give the card's size with --max-gpu-memory-gb, or use --device cpu.")
    return int(not result.fits)
