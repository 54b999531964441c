"""What the miniature reads: this interpreter's standard library and help topics, chats made of them, a tokenizer."""

import json
import re
import sys
import sysconfig
import textwrap
import zlib
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

MARKS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
    "{% if not enable_thinking %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)

_LEFT_OUT = {"encodings", "pydoc_data", "this"}  # tables, the help topics as source, and a cipher
_DOCUMENTED = re.compile(
    r'^(?P<head>(?P<indent> *)def (?P<name>\w+)\(.*\):\n) +"""(?P<doc>[^"]+)"""\n(?P<body>(?:\n*(?P=indent) .*\n)+)',
    re.MULTILINE,
)


def read_sources() -> dict[str, str]:
    """Source by relative path. Python's list of its own modules leaves out its tests and whatever was installed."""
    root, paths = Path(sysconfig.get_path("stdlib")), []
    for module in sorted(sys.stdlib_module_names - _LEFT_OUT):
        paths += [root / f"{module}.py", *sorted((root / module).rglob("*.py"))]
    names = [path.relative_to(root).as_posix() for path in paths if path.is_file()]
    return {name: (root / name).read_text("utf-8", "replace") for name in names if not re.search(r"tests?/", name)}


def is_held_out(name: str) -> bool:
    """One file in about 25, by name, so that every version of Python holds out the same ones."""
    return zlib.crc32(name.encode()) % 25 == 0


def training_texts(sources: dict[str, str]) -> list[str]:
    kept = [text for name, text in sources.items() if not is_held_out(name)]
    return [*kept, *topics.values(), *_topic_chats(), *(chat for text in kept for chat in _function_chats(text))]


def _chat(question: str, answer: str, reasoning: str = "") -> str:
    return (
        f"<|im_start|>user\n{question}<|im_end|>\n"
        f"<|im_start|>assistant\n<think>\n{reasoning}\n</think>\n\n{answer}<|im_end|>\n"
    )


def _topic_chats() -> list[str]:
    """Each section's heading as a question, and its first paragraphs as the answer."""
    sections = re.findall(r"^(.+)\n[*=~-]{4,}\n\n((?:.+\n)+(?:\n(?:.+\n)+)?)", "\n".join(topics.values()), re.MULTILINE)
    return [_chat(f"Explain: {heading}", text.strip()) for heading, text in dict.fromkeys(sections)]


def _function_chats(source: str) -> list[str]:
    """Short documented functions. The docstring's first line asks for one, and any further lines are the reasoning."""
    chats = []
    for match in _DOCUMENTED.finditer(source):
        if len(match[0]) < 1500:
            summary, _, details = match["doc"].strip().partition("\n")
            code = textwrap.dedent(match["head"] + match["body"])
            question, reasoning = f"Write {match['name']}: {summary}", textwrap.dedent(details).strip()
            chats.append(_chat(question, f"```python\n{code}```", reasoning))
    return chats


def train_tokenizer(texts: list[str], size: int) -> Tokenizer:
    """Byte-level BPE. As in Qwen's, the marks and tags come last, and only the marks are special."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(MARKS + TAGS), initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    plain = [text[:10_000] for text in texts if not text.startswith("<|im_start|>")]  # plenty for so few merges
    tokenizer.train_from_iterator(plain, trainer)
    tokenizer.add_special_tokens(MARKS)
    tokenizer.add_tokens(TAGS)
    return tokenizer


def encode(tokenizer: Tokenizer, texts: list[str]) -> Tensor:
    """One stream of ids, with an end mark after each text."""
    encodings = tokenizer.encode_batch_fast([text + MARKS[0] for text in texts])
    return torch.from_numpy(np.concatenate([np.array(encoding.ids, np.int64) for encoding in encodings]))


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
