"""`qwlab bench`."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from qwlab.cli.terminal import say
from qwlab.config import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [CASE ...] [options]"
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help="sequences x prompt + new tokens, such as 1x1024+256; or workloads",
    )
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="runs of each case (default: 3)")
    parser.add_argument("--profile", action="store_true", help="also show where the time goes")
    parser.add_argument("--output", type=Path, metavar="FILE", help="save the results here")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(text)


def run(config: Config, args: Namespace) -> int:
    from qwlab.lab.bench import run_bench
    from qwlab.lab.stored import SaveError

    try:
        say(run_bench(config, cases=args.cases, repeats=args.repeats, profile=args.profile, output=args.output))
    except SaveError as error:
        say(error.result)
        raise
    return 0
