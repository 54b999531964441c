"""What serving costs: streaming chat clients in another process, against `generate` on the same prompts.

python -m qwlab.lab.serving_bench MODEL [--cases 1x128+512 32x128+256] [--output FILE]
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import string
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import find_model
from qwlab.errors import EngineError, QwlabError
from qwlab.lab.bench import Benchmark, Case, parse_case
from qwlab.lab.stored import MARKER
from qwlab.loader.metadata import read_metadata
from qwlab.text.chat import render_chat

CASES = ("1x128+512", "32x128+256")
GREEDY = {"temperature": 0, "ignore_eos": True}

Messages = list[dict[str, str]]


def time_serving(engine: InferenceEngine, cases: list[Case], repeats: int) -> Iterator[dict[str, Any]]:
    """Both rates are new tokens over the time from the first request to the last token. The two take turns."""
    with engine.serve(port=0) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for case in cases:
            draw, runs = random.Random(case.name), []
            for new in [8] + [case.new] * repeats:  # the first only warms up
                chats = [_chat(engine, case.prompt, draw) for _ in range(case.sequences)]
                alone = _generate(engine, chats, new)
                served = clients.submit(_ask_all, f"{server.base_url}/chat/completions", chats, new).result()
                runs.append({"engine_tokens_per_s": alone, **served, "share": served["served_tokens_per_s"] / alone})
            medians = {name: round(statistics.median(run[name] for run in runs[1:]), 3) for name in runs[0]}
            yield {"case": case.name, **medians, "runs": runs[1:]}


def _chat(engine: InferenceEngine, length: int, draw: random.Random) -> Messages:
    """Random letters that come to about `length` tokens."""
    letters = engine.tokenizer.encode("".join(draw.choices(string.ascii_letters + " " * 10, k=4 * length)), False)
    frame = len(render_chat(engine.tokenizer, [{"role": "user", "content": ""}]).tokens)
    return [{"role": "user", "content": engine.tokenizer.decode(letters[: max(length - frame, 1)])}]


def _generate(engine: InferenceEngine, chats: list[Messages], new: int) -> float:
    prompts = [render_chat(engine.tokenizer, chat).tokens for chat in chats]
    started = time.perf_counter()
    ids = [engine.create_sequence(prompt) for prompt in prompts]
    for stream in [engine.generate(id_, new, **GREEDY) for id_ in ids]:
        deque(stream, maxlen=0)
    seconds = time.perf_counter() - started
    for id_ in ids:
        engine.free(id_)
    return len(chats) * new / seconds


def _ask_all(url: str, chats: list[Messages], new: int) -> dict[str, float]:
    import aiohttp

    async def ask(session: aiohttp.ClientSession, chat: Messages) -> tuple[int, int]:
        body = {"messages": chat, "max_tokens": new, "stream": True, "stream_options": {"include_usage": True}}
        events = characters = tokens = 0
        async with session.post(url, json=body | GREEDY) as response:
            if response.status != 200:
                raise EngineError(f"The server answered {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    tokens += (chunk.get("usage") or {}).get("completion_tokens", 0)
                    for choice in chunk.get("choices", ()):
                        events += 1
                        characters += sum(len(choice["delta"].get(part, "")) for part in ("content", "reasoning"))
        if tokens != new:
            raise EngineError(f"A client got {tokens} tokens of {new}.")
        return events, characters

    async def ask_all() -> dict[str, float]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            started = time.perf_counter()
            counts = await asyncio.gather(*(ask(session, chat) for chat in chats))
            seconds, tokens = time.perf_counter() - started, len(chats) * new
        events, characters = (sum(column) / tokens for column in zip(*counts, strict=True))
        return {"served_tokens_per_s": tokens / seconds, "events_a_token": events, "characters_a_token": characters}

    return asyncio.run(ask_all())


def with_full_vocabulary(folder: Path, view: Path) -> Path:
    """A random checkpoint spells only its first few ids. This view of it has a word for each, so replies have text."""
    view.mkdir()
    for path in folder.iterdir():
        if path.name != "tokenizer.json":
            (view / path.name).symlink_to(path.resolve())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    words = tokenizer["model"]["vocab"]
    words |= {added["content"]: added["id"] for added in tokenizer["added_tokens"]}
    words |= {f"Ġ{token:x}": token for token in range(len(words), read_metadata(folder).spec.vocab_size)}
    (view / "tokenizer.json").write_text(json.dumps(tokenizer))
    return view


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m qwlab.lab.serving_bench", description="Time the server.")
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--cases", nargs="+", default=CASES, help="each is clients x prompt tokens + new tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--output", type=Path, help="write every run's figures to this JSON file")
    arguments, started = parser.parse_args(), time.perf_counter()
    try:
        cases = [parse_case(text) for text in arguments.cases]
        if arguments.repeats < 1 or any(case.sampled for case in cases):
            parser.error("it takes one repeat or more, and greedy cases only")
        config = Config(model_path=arguments.model, prefix_cache=False, speculation="off")
        with tempfile.TemporaryDirectory() as scratch:
            folder = find_model(config, weights=True)[1]
            if (folder / MARKER).exists():
                config.model_path = str(with_full_vocabulary(folder, Path(scratch, folder.resolve().name)))
            with InferenceEngine(config) as engine:
                result = Benchmark.begin(engine, arguments.repeats, started)
                result.collect(time_serving(engine, cases, arguments.repeats), arguments.output)
        print(result)
        if arguments.output:
            result.save(arguments.output)
    except (QwlabError, OSError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
