"""The `qwlab` command. Each subcommand is a module with `add_arguments(parser)` and `run(config, args)`."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence

from qwlab import __version__
from qwlab.cli import bench, chat, check, complete, plan, serve
from qwlab.cli.flags import add_settings, read_config, refuse_unknown
from qwlab.cli.terminal import note
from qwlab.errors import QwlabError

__all__ = ["main"]

FAILED, INTERRUPTED, BROKEN_PIPE = 1, 130, 141
COMMANDS = {
    "chat": (chat, "answer one message, or hold a conversation"),
    "complete": (complete, "continue prompts; only the replies go to standard output"),
    "serve": (serve, "answer OpenAI's and Anthropic's APIs over HTTP"),
    "plan": (plan, "say whether a model fits and how memory divides, without its weights"),
    "check": (check, "test that a checkpoint gives sense and that the fast path agrees with plain torch"),
    "bench": (bench, "measure prefill and decoding speed"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="qwlab", description="Run Qwen models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"qwlab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
        module.add_arguments(command)
        command.usage = command.usage or "%(prog)s [options]"
        add_settings(command)
        command.set_defaults(parser=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a reply may hold characters that the locale lacks
    args, unknown = make_parser().parse_known_args(argv)
    if unknown:
        refuse_unknown(args.parser, unknown)
    log, notes = logging.getLogger("qwlab"), _Notes()
    log.addHandler(notes)
    try:
        status: int = COMMANDS[args.command][0].run(read_config(args), args)
        sys.stdout.flush()
        return status
    except QwlabError as error:
        note(f"qwlab: {error}")
        return FAILED
    except KeyboardInterrupt:
        note("")
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    finally:
        log.removeHandler(notes)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))
