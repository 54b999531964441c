"""The tokenizer against transformers' own, and streamed text against whole text."""

import json
import random
import shutil

import numpy as np
import pytest
import tokenizers
import torch
from tokenizers import decoders, models, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from qwlab.errors import CheckpointError, QwlabError, RequestError
from qwlab.text.stream import TextStream
from qwlab.text.tokenizer import Tokenizer

TEXTS = [
    "",
    "Hello, world.",
    "  two\n\n\tlines \r\n",
    "é社🦙 नमस्ते \ufffd",
    "<|im_start|>user\nx<|im_end|>",
    "it 's a , b",
]
WORDS = ["▁one", "▁two", "▁", "one▁E", "N", "D▁two", "a", "b", "ab", "\ufffd"]


@pytest.fixture(scope="module")
def smol(smollm2):
    return Tokenizer(smollm2)


@pytest.fixture
def pieces_folder(tmp_path):
    """A sentencepiece-style tokenizer, as Llama 2 has: a BOS, a leading space, and bytes for what it lacks."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    backend = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    backend.add_special_tokens(names[:3])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.enable_truncation(4)
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "</s>"}}')
    return tmp_path


@pytest.fixture
def pieces(pieces_folder):
    return Tokenizer(pieces_folder)


def words(*names):
    return [259 + WORDS.index(name) for name in names]


def streamed(tokenizer, ids, stop=(), context=()):
    stream = TextStream(tokenizer, stop, context)
    return [*map(stream.push, ids), stream.finish()], stream.stopped


def test_ids_and_text_match_transformers(smol, smollm2):
    theirs = AutoTokenizer.from_pretrained(smollm2)
    for text in TEXTS:
        ids = smol.encode(text)
        assert ids == theirs.encode(text)
        assert smol.decode(ids) == text
        assert smol.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    assert smol.eos_ids == (theirs.eos_token_id,)


def test_the_files_own_split_rule_is_followed(smol, smollm2):
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(smollm2 / "tokenizer.json"))
    text = "x =  12345\n\n  6"
    assert smol.encode(text) == theirs.encode(text)


def test_a_folder_with_only_vocab_and_merges_works(smol, smollm2, tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, tmp_path)
    older = Tokenizer(tmp_path)
    assert [older.encode(text) for text in TEXTS] == [smol.encode(text) for text in TEXTS]


def test_encode_adds_the_bos_and_never_truncates(pieces):
    assert pieces.encode("a b a b") == [1, *words("▁", "a", "▁", "b", "▁", "a", "▁", "b")]
    assert pieces.eos_ids == (2,)


def test_tokens_that_only_the_config_lists_are_added(pieces_folder):
    new = 259 + len(WORDS)
    added = {new: {"content": "<think>", "special": False}, new + 1: {"content": "<|end|>", "special": True}}
    (pieces_folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    tokenizer = Tokenizer(pieces_folder)
    assert tokenizer.encode("<think><|end|>") == [1, new, new + 1]
    assert tokenizer.decode([new, new + 1], skip_special_tokens=True) == "<think>"


def test_decode_takes_any_kind_of_integer_and_skips_spare_ids(pieces):
    ids = [*words("▁one"), 5000, 2**40, *words("▁two")]
    forms = [ids, np.array(ids), torch.tensor(ids), list(np.array(ids)), list(torch.tensor(ids))]
    assert {pieces.decode(form) for form in forms} == {"one two"}


@pytest.mark.parametrize("ids", [[-1], [1.5], [[1, 2]], "text", None])
def test_decode_refuses_what_is_not_ids(pieces, ids):
    with pytest.raises(RequestError, match="ids"):
        pieces.decode(ids)


@pytest.mark.parametrize(("text", "cause"), [("a\ud83e", "surrogate"), (b"a", "string")])
def test_encode_refuses_what_is_not_text(pieces, text, cause):
    with pytest.raises(RequestError, match=cause):
        pieces.encode(text)


def test_without_files_the_error_says_to_pass_ids(tmp_path):
    tokenizer = Tokenizer(tmp_path)
    assert (tokenizer.available, tokenizer.eos_ids) == (False, ())
    for call in (lambda: tokenizer.encode("a"), lambda: tokenizer.decode([1])):
        with pytest.raises(QwlabError, match="Pass token ids"):
            call()


@pytest.mark.parametrize("content", [b"", b'{"version": "1.0", "mod', b"[]", b"\xff\xfe\x00"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(pieces_folder, name, content):
    (pieces_folder / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=name):
        Tokenizer(pieces_folder).encode("a")


def test_a_character_split_over_tokens_arrives_whole(smol, smollm2, pieces):
    text = "é社🦙"
    spelt = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
    vocabulary = json.loads((smollm2 / "vocab.json").read_text("utf-8"))
    for tokenizer, ids in [(smol, [vocabulary[char] for char in spelt]), (pieces, [3 + b for b in text.encode()])]:
        assert streamed(tokenizer, ids)[0] == ["", "é", "", "", "社", "", "", "", "🦙", ""]
        assert "".join(streamed(tokenizer, ids[:-1])[0]) == tokenizer.decode(ids[:-1]) == "é社\ufffd"


def test_no_part_of_a_stop_string_is_sent(pieces):
    ids = words("one▁E", "N", "D▁two", "▁one")
    assert streamed(pieces, ids, ["END"]) == (["one ", "", "", "", ""], True)
    assert streamed(pieces, ids[:2], ["END"]) == (["one ", "", "EN"], False)


def test_the_prompt_decides_whether_a_leading_space_is_kept(pieces):
    reply = words("▁two")
    assert streamed(pieces, reply, context=[1, *words("▁one")])[0] == [" two", ""]
    assert streamed(pieces, reply, context=[1])[0] == ["two", ""]


def test_random_ids_stream_to_what_transformers_decodes(smol, smollm2):
    theirs, rng = AutoTokenizer.from_pretrained(smollm2), random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([300, 49152])) for _ in range(rng.randrange(20))]
        whole = theirs.decode(ids, skip_special_tokens=True)
        assert "".join(streamed(smol, ids)[0]) == smol.decode(ids, skip_special_tokens=True) == whole


def test_streamed_text_is_the_whole_text_up_to_its_first_stop(pieces):
    rng, stops = random.Random(0), 0
    pool = [1, 2, 999, *words(*WORDS, "a", "b", "ab"), *(3 + byte for byte in "é社 ".encode())]
    for _ in range(1000):
        ids = rng.choices(pool, k=rng.randrange(16))
        stop = rng.sample(["aab", "aba", "b", "bab", " a", "END", "é", "o o"], k=rng.randrange(3))
        whole = pieces.decode(ids, skip_special_tokens=True)
        ends = [(end, end - len(s)) for end in range(len(whole) + 1) for s in stop if whole[:end].endswith(s)]
        parts, stopped = streamed(pieces, ids, stop)
        assert ("".join(parts), stopped) == (whole[: min(ends)[1]] if ends else whole, bool(ends))
        stops += stopped
    assert stops > 50
