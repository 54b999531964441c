"""`qwlab chat`: one answer, or a conversation. Answers go to standard output, thinking to standard error."""

import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from qwlab.cli.flags import add_options, read_options
from qwlab.cli.keyboard import line_reader
from qwlab.cli.prompts import STDIN, read_prompt, stdin_is_terminal
from qwlab.cli.terminal import note, say, write
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion, Piece
from qwlab.errors import QwlabError, RequestError
from qwlab.lab.describe import describe_engine, describe_reply
from qwlab.server.mcp.rounds import Rounds
from qwlab.server.mcp.tools import McpTools
from qwlab.text.images import MOST_FILE_BYTES

HELP = "Ctrl-C stops a reply. /undo forgets the last turn, /clear all of them, and /exit or Ctrl-D leaves."


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [MESSAGE] [options]"
    parser.add_argument("message", nargs="?", metavar="MESSAGE", help="answer this and exit")
    parser.add_argument(
        "--file", action="append", default=[], help="text to put before the first message; - is standard input"
    )
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture for the first message")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--thinking", action=BooleanOptionalAction, help="for models that can think before answering")
    parser.add_argument("--mcp-config", metavar="FILE", help="an mcp.json, whose tools the model may use")
    add_options(parser)


def run(config: Config, args: Namespace) -> int:
    interactive = args.message is None and stdin_is_terminal()
    opening, images = _opening(args, interactive), [*map(_image_part, args.image)]
    with (
        nullcontext() if args.mcp_config is None else McpTools(args.mcp_config) as mcp,
        InferenceEngine(config) as engine,
    ):
        options = read_options(args) | {"thinking": args.thinking}
        conversation = Conversation(engine, mcp, args.system, opening, options, images)
        if interactive:
            if images:  # refuse them now, and not at every message
                engine.tokenizer.apply_chat_template([{"role": "user", "content": images}])
            note(f"{describe_engine(engine)}\n{HELP}", dim=True)
            conversation.converse()
        else:
            if conversation.answer().finish_reason == "abort":
                raise KeyboardInterrupt
            note(describe_engine(engine), dim=True)
    return 0


def _image_part(name: str) -> dict[str, Any]:
    """Read before the model loads, and only once, so that the file may change during the conversation."""
    try:
        with open(os.path.expanduser(name), "rb") as file:
            return {"type": "image", "image": file.read(MOST_FILE_BYTES)}
    except OSError as error:
        raise RequestError(f"Cannot read the image {name}: {error.strerror}.") from None


def _opening(args: Namespace, interactive: bool) -> list[str]:
    """The parts of the first message. Standard input gives it if nothing else does."""
    if args.message is None:
        return [read_prompt(name) for name in args.file or ([] if interactive else [STDIN])]
    if not args.message.strip():
        raise RequestError("The message is empty.")
    return [*map(read_prompt, args.file), read_prompt(STDIN) if args.message == STDIN else args.message]


class Conversation:
    def __init__(
        self,
        engine: InferenceEngine,
        mcp: McpTools | None,
        system: str | None,
        opening: list[str],
        options: dict[str, Any],
        images: list[dict[str, Any]],
    ) -> None:
        self.engine, self.mcp, self.opening, self.options, self.images = engine, mcp, opening, options, images
        self.system = [{"role": "system", "content": system}] if system else []
        self.turns: list[list[dict[str, Any]]] = []

    def converse(self) -> None:
        read_line = line_reader()
        while True:
            try:
                line = read_line("> ")
                if (command := line.strip()) in ("/exit", "/quit"):
                    return
                if command in ("/undo", "/clear"):
                    del self.turns[-1 if command == "/undo" else 0 :]
                    note(f"Turns remembered: {len(self.turns)}.", dim=True)
                elif command.startswith("/") and command[1:].isalpha():
                    note(HELP)
                elif command:
                    self.answer(line)
            except KeyboardInterrupt:
                continue
            except EOFError:
                return
            except QwlabError as error:
                note(f"qwlab: {error}")

    def answer(self, *message: str) -> Completion:
        """Show the reply as it comes. One that was stopped is remembered as far as it got."""
        text = "\n\n".join([*(() if self.turns else self.opening), *message])
        user = {"role": "user", "content": [*self.images, text] if self.images and not self.turns else text}
        messages = [*self.system, *(each for turn in self.turns for each in turn), user]
        options = self.options | {"tools": (self.mcp and self.mcp.tools) or None}
        rounds = Rounds()
        while True:
            with self.engine.stream(messages + rounds.messages, session_id="chat", **rounds.options(options)) as stream:
                show(stream)
                reply = stream.completion
            if not self.mcp or rounds.spent or reply.finish_reason != "tool_calls":
                break
            rounds.add_turn(reply.text, reply.reasoning, reply.tool_calls)
            for call in reply.tool_calls:
                note("Calling {name} with {arguments}".format(**call["function"]), dim=True)
                rounds.add_result(call, self.mcp.call(**call["function"]))
        self.turns.append([user, *rounds.messages, {"role": "assistant", "content": reply.text}])
        note(describe_reply(reply), dim=True)
        return reply


def show(pieces: Iterable[Piece]) -> None:
    """Until the pieces end or Ctrl-C is pressed."""
    thinking = answered = False
    try:
        for piece in pieces:
            if piece.reasoning:
                write(sys.stderr, piece.reasoning if thinking else f"Thinking: {piece.reasoning}", dim=True)
                thinking = True
            if piece.text:
                write(sys.stderr, "\n\n" if thinking else "")
                write(sys.stdout, piece.text)
                thinking, answered = False, True
    except KeyboardInterrupt:
        pass
    finally:
        if thinking:
            note("")
        if answered:
            say("")
