"""The flags that commands share: one for each setting, and one for each sampling option."""

import re
from argparse import ArgumentParser, Namespace
from typing import Any

from qwlab.checks import nearest
from qwlab.config import SETTINGS, Config
from qwlab.errors import ConfigError

_OPTIONS = {
    "max_new_tokens": (int, "the longest reply"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample from this many tokens"),
    "top_p": (float, "sample from the likeliest tokens that hold this much probability"),
    "min_p": (float, "drop tokens less likely than this share of the likeliest"),
    "seed": (int, "makes sampling repeatable"),
    "repetition_penalty": (float, "1 is none"),
    "presence_penalty": (float, "0 is none"),
    "frequency_penalty": (float, "0 is none"),
}
# What other engines call ours.
_FOREIGN = {
    "--max-new-tokens": ("--max-tokens", "--n-predict"),
    "--max-sequence-length": ("--max-model-len", "--context-length", "--ctx-size"),
    "--lines": ("--prompts", "--prompts-file", "--input-file"),
    "--tensor-parallel-size": ("--tp", "--tp-size", "-tp"),
    "--max-gpu-memory-gb": ("--gpu-memory-utilization", "--mem-fraction-static"),
    "--quantize": ("--quantization",),
}


def refuse_unknown(parser: ArgumentParser, words: list[str]) -> None:
    own = set(re.findall(r"--[\w-]+", parser.format_help()))
    names = {flag: flag for flag in own} | {theirs: ours for ours in own for theirs in _FOREIGN.get(ours, ())}
    close = nearest(words[0].partition("=")[0], names, 0.75)
    parser.error(f"unrecognized arguments: {' '.join(words)}" + (f". Did you mean {names[close]}?" if close else ""))


def add_settings(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "A flag beats the environment, which beats .env.")
    for setting in SETTINGS:
        names = ["--model", "--model-path"] if setting.name == "model_path" else [_flag(setting.name)]
        default = "" if setting.default is None else f" (default: {setting.default})"
        group.add_argument(*names, dest=setting.name, metavar="X", help=setting.help + default)
    files = group.add_mutually_exclusive_group()
    files.add_argument("--env-file", metavar="FILE", help="read this file instead of the nearest .env")
    files.add_argument("--no-env-file", dest="env_file", action="store_const", const=False, help="read no .env")


def read_config(args: Namespace) -> Config:
    if args.model_path is not None and not args.model_path.strip():  # most often a shell variable that is not set
        raise ConfigError("--model is empty. Name a folder or a hub id, or leave the flag out.")
    return Config(env_file=args.env_file, **{setting.name: getattr(args, setting.name) for setting in SETTINGS})


def add_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "Those not given come from the model's generation_config.json.")
    for name, (kind, text) in _OPTIONS.items():
        group.add_argument(_flag(name), type=kind, metavar="N" if kind is int else "X", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply before this text; repeatable")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's stop tokens")


def read_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*_OPTIONS, "stop", "ignore_eos")}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
