"""A conversation's turns as the page draws them, and as they stay in a saved notebook."""

import html
from collections.abc import Sequence
from typing import Any

from qwlab.engine.reply.completion import Piece
from qwlab.lab.conversation import Conversation, Turn
from qwlab.lab.describe import count, describe_reply
from qwlab.lab.widgets.markdown import Blocks
from qwlab.lab.widgets.pictures import thumbnail
from qwlab.lab.widgets.spans import Span, Spans
from qwlab.text.tokenizer import Tokenizer

SHOWN_CHARACTERS = 2_000  # of a question


def draw_question(question: str, images: Sequence[str] = ()) -> dict[str, Any]:
    shown = question.encode(errors="replace").decode()
    if (more := len(shown) - SHOWN_CHARACTERS) > 0:
        shown = f"{shown[: SHOWN_CHARACTERS // 2]}\n[{more:,} more characters]\n{shown[-SHOWN_CHARACTERS // 2 :]}"
    return {"question": shown, "shortened": more > 0, "pictures": [*map(thumbnail, images)]}


def draw_turn(turn: Turn, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """With no tokenizer, the text is not cut into tokens."""
    reply = turn.reply
    spans = [Span(reply.reasoning, True, None, []), Span(reply.text, False, None, [])]
    if tokenizer:
        whole = Piece(reply.text, reply.reasoning, reply.tokens, None, reply.logprobs, reply.top_logprobs)
        spans = Spans(tokenizer).add(whole)
    return draw_question(turn.question, turn.images) | {
        "id": turn.id,
        "spans": spans,
        "plain": tokenizer is None,
        "chosen": turn.chosen,
        "blocks": Blocks(reply.text).html,
        "status": describe_reply(reply),
    }


def static_copy(source: str, conversation: Conversation) -> tuple[str, str]:
    """The path that is shown. In the HTML, the other branches are folded away below it."""
    path = conversation.path()
    lines = [source]
    for turn in path:
        lines += [f"> {draw_question(turn.question)['question']}", turn.reply.text, f"({describe_reply(turn.reply)})"]
    page = _faint(source) + "".join(map(_as_html, path))
    if others := [turn for turn in conversation.turns if turn not in path]:
        summary = f"{count(len(others), 'turn')} on other branches"
        page += f"<details><summary>{summary}</summary>{''.join(map(_as_html, others))}</details>"
    return "\n\n".join(lines), page


def _as_html(turn: Turn) -> str:
    drawn = draw_turn(turn, None)
    page = "".join(f'<img src="{src}" alt="A picture">' for src in drawn["pictures"])
    page += f'<p style="white-space: pre-wrap"><b>{html.escape(drawn["question"])}</b></p>'
    if thought := html.escape(turn.reply.reasoning):
        page += f'<details style="white-space: pre-wrap"><summary>Thinking</summary>{thought}</details>'
    return page + "".join(drawn["blocks"]) + _faint(drawn["status"])


def _faint(text: str) -> str:
    return f'<p style="opacity: 0.7">{html.escape(text)}</p>'
