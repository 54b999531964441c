"""`qwlab complete`: replies on standard output, in the order of the prompts, and all else on standard error."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from qwlab.cli.flags import add_options, read_options
from qwlab.cli.prompts import STDIN, read_prompt, read_prompt_lines, stdin_is_terminal
from qwlab.cli.terminal import note, say, write
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import RequestError
from qwlab.lab.describe import count, describe_engine, describe_reply

JSON_VERSION = 1


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT ...] [options]"
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="with none, or with -, standard input is read")
    parser.add_argument("--file", action="append", default=[], help="a file that is one prompt; repeatable")
    parser.add_argument("--lines", action="append", default=[], metavar="FILE", help="a file with a prompt a line")
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message, to be answered")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each prompt, with exact text")
    parser.add_argument("--logprobs", type=int, metavar="K", help="add each token's, and the top K, to --json")
    add_options(parser)


def run(config: Config, args: Namespace) -> int:
    prompts, options = _gather(args), read_options(args) | {"logprobs": args.logprobs}
    if args.logprobs is not None and not args.json:
        raise RequestError("--logprobs needs --json.")
    items: list[Any] = [[{"role": "user", "content": prompt}] if args.chat else prompt for prompt in prompts]
    with InferenceEngine(config) as engine:
        note(describe_engine(engine), dim=True)
        if len(items) == 1 and not args.json:
            with engine.stream(items[0], **options) as stream:
                for piece in stream:
                    write(sys.stdout, piece.text)
                say("")
                note(describe_reply(stream.completion), dim=True)
            return 0
        started = time.perf_counter()
        replies = engine.batch(items, progress=sys.stderr.isatty(), **options)
        seconds = time.perf_counter() - started
    for number, (prompt, reply) in enumerate(zip(prompts, replies, strict=True), 1):
        if args.json:
            say(json.dumps({"version": JSON_VERSION, "prompt": prompt, **asdict(reply)}))
        else:
            if sys.stdout.isatty():
                note(f"[{number}] {' '.join(prompt.split())[:70]}", dim=True)
            say(reply.text)
        if reply.error:
            note(f"qwlab: Prompt {number}: {reply.error}")
    tokens, cut = sum(len(reply.tokens) for reply in replies), sum(r.finish_reason == "length" for r in replies)
    summary = f"{count(tokens, 'token')} for {count(len(replies), 'prompt')} at {tokens / seconds:,.1f} tokens/s."
    note(summary + f" {cut:,} cut off by the length limit." * bool(cut), dim=True)
    return int(any(reply.error for reply in replies))


def _gather(args: Namespace) -> list[str]:
    """Before the model loads, so that a mistake costs no wait."""
    typed = args.prompts
    if not (typed or args.file or args.lines):
        if stdin_is_terminal():
            raise RequestError("There is no prompt. Give one as an argument, with --file or on standard input.")
        typed = [STDIN]
    if [*typed, *args.file, *args.lines].count(STDIN) > 1:
        raise RequestError("Standard input can be read only once.")
    if "" in typed:
        raise RequestError(f"Prompt {typed.index('') + 1} is empty.")
    prompts = [read_prompt(STDIN) if prompt == STDIN else prompt for prompt in typed]
    prompts += map(read_prompt, args.file)
    return prompts + [line for name in args.lines for line in read_prompt_lines(name)]
