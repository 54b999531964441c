"""`qwlab serve`: the HTTP server, until a signal ends it."""

import argparse
import os
import signal
from contextlib import closing

from qwlab.cli.terminal import note
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError, EngineError
from qwlab.lab.describe import count

KEY_VARIABLE = "QWLAB_API_KEY"
POLL_S = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: this machine only)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: 8000)")
    add("--api-key", metavar="KEY", help=f"require this key (default: ${KEY_VARIABLE})")
    add("--mcp-config", metavar="FILE", help="an mcp.json, whose tools the server runs for the model")
    add("--served-model-name", metavar="NAME", help="the model's name in requests (default: its path or hub id)")
    add("--adapter", action="append", default=[], metavar="NAME=PATH", help="serve a LoRA adapter as the model NAME")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name that clients may use for us")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="let this site's pages use the server")
    add("--max-queue", type=int, default=1024, metavar="N", help="sequences running or waiting (default: 1024)")
    add("--drain-seconds", type=float, default=30.0, metavar="S", help="time to finish after a signal (default: 30)")


def run(config: Config, args: argparse.Namespace) -> int:
    if not args.drain_seconds >= 0:
        raise ConfigError(f"--drain-seconds must be 0 or more; got {args.drain_seconds}.")
    adapters = _adapters(args.adapter, config.max_adapters)
    with closing(InferenceEngine(config)) as engine:
        server = engine.serve(
            args.host,
            args.port,
            api_key=(os.environ.get(KEY_VARIABLE) or None) if args.api_key is None else args.api_key,
            mcp_config=args.mcp_config,
            model_name=args.served_model_name,
            allow_hosts=args.allow_host,
            allow_origins=args.allow_origin,
            max_queue=args.max_queue,
            adapters=adapters,
        )
        signals = 0

        def stop(*_: object) -> None:
            nonlocal signals
            signals += 1
            server.close(args.drain_seconds if signals == 1 else 0, wait=False)
            if signals == 1:
                note("Finishing the open requests. Signal again to stop at once.")

        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            tools = f", with {count(len(server.tools), 'MCP tool')}" if args.mcp_config else ""
            note(f"Serving {', '.join([server.model, *adapters])} at {server.base_url}{tools}")
            # A suspended rank may go on, but one that has died never will. Leave the restart to a supervisor.
            while not server.closed and engine.status().state != "failed":
                server.wait(POLL_S)
            if problem := engine.status().problem:
                raise EngineError(problem)
        finally:
            server.close(0)
            for number, handler in before.items():
                signal.signal(number, handler)
    return 0 if signals else 1


def _adapters(pairs: list[str], most: int) -> dict[str, str]:
    """Checked before the model takes minutes to load."""
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, path = (part.strip() for part in pair.partition("="))
        if not (name and path):
            raise ConfigError(f"--adapter takes NAME=PATH, such as poet=runs/poet; got {pair!r}.")
        if name in adapters:
            raise ConfigError(f"--adapter gives the name {name!r} twice.")
        adapters[name] = os.path.expanduser(path)  # a shell may leave ~ alone after the =
    if len(adapters) > most:
        raise ConfigError(f"There are {count(len(adapters), 'adapter')}, and MAX_ADAPTERS is {most}. Raise it.")
    return adapters
