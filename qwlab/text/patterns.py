"""The options `choices` and `regex`, as a grammar in llguidance's Lark dialect."""

import json
import re
from typing import Any

from qwlab.checks import is_list
from qwlab.errors import RequestError
from qwlab.text.masks import lark_regex
from qwlab.text.messages import whole_characters

MOST_CHARACTERS = 2**17
_ONE_LEXEME = "start: REPLY\nREPLY: "


def choices_grammar(choices: Any) -> str:
    texts = list(choices) if is_list(choices) and iter(choices) is not choices else []
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise RequestError(f"choices must be a list of strings, none of them empty; got {choices!r:.80}.")
    return _ONE_LEXEME + _checked("choices", " | ".join(json.dumps(text, ensure_ascii=False) for text in texts))


def regex_grammar(regex: Any) -> str:
    if isinstance(regex, re.Pattern) and regex.flags == re.UNICODE:
        regex = regex.pattern
    if not isinstance(regex, str) or not regex:
        raise RequestError(f"regex must be a string that is not empty, with any flags inside it; got {regex!r:.80}.")
    return f"{_ONE_LEXEME}/{lark_regex(_checked('regex', regex))}/"


def _checked(name: str, text: str) -> str:
    if len(text) > MOST_CHARACTERS or whole_characters(text) != text:
        raise RequestError(f"{name} must be text of up to {MOST_CHARACTERS:,} characters, with no lone surrogates.")
    return text
