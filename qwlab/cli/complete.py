"""`qwlab complete`: replies on standard output, in the order of the prompts, and all else on standard error."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import Any

from qwlab.cli.flags import add_options, read_options
from qwlab.cli.prompts import STDIN, read_jsonl, read_prompt, read_prompt_lines, stdin_is_terminal
from qwlab.cli.terminal import note, say, write
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.errors import EngineError, RequestError
from qwlab.lab.describe import count, describe_engine, describe_reply

JSON_VERSION = 1


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [PROMPT ...] [options]"
    parser.add_argument("prompts", nargs="*", metavar="PROMPT", help="with none, or with -, standard input is read")
    parser.add_argument("--file", action="append", default=[], help="a file that is one prompt; repeatable")
    parser.add_argument("--lines", action="append", default=[], metavar="FILE", help="a file with a prompt a line")
    parser.add_argument(
        "--jsonl", action="append", default=[], metavar="FILE", help='a line is {"prompt" or "messages": ..., options}'
    )
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's message, to be answered")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each prompt, with exact text")
    parser.add_argument("--logprobs", type=int, metavar="K", help="add each token's, and the top K, to --json")
    add_options(parser)


def run(config: Config, args: Namespace) -> int:
    given, options = _gather(args), read_options(args) | {"logprobs": args.logprobs}
    if args.logprobs is not None and not args.json:
        raise RequestError("--logprobs needs --json.")
    items = [_as_message(item) if args.chat else item for item in given]
    with InferenceEngine(config) as engine:
        note(describe_engine(engine), dim=True)
        if len(items) == 1 and not (args.json or args.jsonl):
            with engine.stream(*items[0].values(), **options) as stream:
                for piece in stream:
                    write(sys.stdout, piece.text)
                say("")
                note(describe_reply(stream.completion), dim=True)
            return 0
        started, waiting = time.perf_counter(), {}
        printed = 0

        def finished(index: int, reply: Completion) -> None:
            nonlocal printed
            waiting[index] = reply
            while printed in waiting:
                printed += 1
                _print(printed, given[printed - 1], waiting.pop(printed - 1), args.json)

        try:
            replies = engine.batch(items, progress=sys.stderr.isatty(), on_completion=finished, **options)
        except (KeyboardInterrupt, EngineError):
            # These ended before an earlier prompt did. Only JSON says which prompt a reply is for.
            kept = sorted(waiting) if args.json else []
            for index in kept:
                _print(index + 1, given[index], waiting[index], as_json=True)
            note(f"\nStopped with {printed + len(kept):,} of {count(len(items), 'prompt')} answered.")
            raise
        seconds = time.perf_counter() - started
    tokens, cut = sum(len(reply.tokens) for reply in replies), sum(r.finish_reason == "length" for r in replies)
    summary = f"{count(tokens, 'token')} for {count(len(replies), 'prompt')} at {tokens / seconds:,.1f} tokens/s."
    note(f"{summary} {cut:,} cut off by the length limit." if cut else summary, dim=True)
    return int(any(reply.error for reply in replies))


def _print(number: int, item: dict[str, Any], reply: Completion, as_json: bool) -> None:
    prompt = item.get("prompt", item.get("messages"))
    if sys.stdout.isatty() and not as_json:
        note(f"[{number}] {' '.join(str(prompt).split())[:70]}", dim=True)
    record = {"version": JSON_VERSION, "index": number - 1, "prompt": prompt}
    say(json.dumps(record | asdict(reply)) if as_json else reply.text)
    if reply.error:
        note(f"qwlab: Prompt {number}: {reply.error}")


def _as_message(item: dict[str, Any]) -> dict[str, Any]:
    own = dict(item)
    return {"messages": [{"role": "user", "content": own.pop("prompt")}], **own} if "prompt" in own else own


def _gather(args: Namespace) -> list[dict[str, Any]]:
    """Before the model loads, so that a mistake costs no wait."""
    typed = args.prompts
    if not (typed or args.file or args.lines or args.jsonl):
        if stdin_is_terminal():
            raise RequestError("There is no prompt. Give one as an argument, with --file or on standard input.")
        typed = [STDIN]
    if [*typed, *args.file, *args.lines, *args.jsonl].count(STDIN) > 1:
        raise RequestError("Standard input can be read only once.")
    if "" in typed:
        raise RequestError(f"Prompt {typed.index('') + 1} is empty.")
    prompts = [read_prompt(STDIN) if prompt == STDIN else prompt for prompt in typed]
    prompts += map(read_prompt, args.file)
    for name in args.lines:
        prompts += (lines := read_prompt_lines(name))
        if name.lower().endswith(".jsonl") or all(line[0] + line[-1] == "{}" for line in lines):
            note(f"--lines takes each line of {name} as plain text. For JSON lines, use --jsonl.")
    return [{"prompt": prompt} for prompt in prompts] + [item for name in args.jsonl for item in read_jsonl(name)]
