"""The vocabulary and chat template inside a GGUF file, built to give the ids that llama.cpp gives."""

from functools import cached_property
from typing import Any

from qwlab.errors import CheckpointError
from qwlab.loader.fields import Fields
from qwlab.loader.formats.gguf.header import Header
from qwlab.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = range(1, 6)  # types of token
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file names one or two ids, where a model may end its turn with any of these.
_ENDINGS = {"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}
_GLM_ENDINGS = {"<|user|>", "<|observation|>"}


def _split_rule(letters: str, number: str) -> str:
    words = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+"
    return rf"{words}|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# The file only names the patterns that cut text before merging. They apply in turn.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
SPLIT_RULES = {
    "qwen35": [_split_rule(r"\p{L}\p{M}", r"\p{N}")],
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), [_split_rule(r"\p{L}", r"\p{N}")]),
    **dict.fromkeys(("glm4", "chatglm-bpe", *_LLAMA3), [_split_rule(r"\p{L}", r"\p{N}{1,3}")]),
    "smollm": [r"\p{N}", _GPT2],
    "gpt-2": [_GPT2],
}


def stop_ids(header: Header) -> tuple[int, ...]:
    keys = _keys(header)
    endings = _ENDINGS | (_GLM_ENDINGS if header.values["general.architecture"] == "glm4" else set())
    named = [keys.get(key, int) for key in ("eos_token_id", "eot_token_id", "eom_token_id") if keys.has(key)]
    named += keys.get("eos_token_ids", list) if "eos_token_ids" in keys.values else []  # Ollama's
    spelt = [token for token, text in enumerate(keys.get("tokens", list, [])) if text in endings]
    return tuple(dict.fromkeys(named + spelt))


def _keys(header: Header) -> Fields:
    prefix = "tokenizer.ggml."
    values = {key.removeprefix(prefix): value for key, value in header.values.items() if key.startswith(prefix)}
    usual = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} if values.get("model") == "llama" else {}
    return Fields(usual | values, f"{header.paths[0]} (tokenizer.ggml)")


class GgufTokenizer(Tokenizer):
    def __init__(self, header: Header) -> None:
        super().__init__(header.paths[0])
        self._values, self._keys = header.values, _keys(header)

    @cached_property
    def available(self) -> bool:
        return self._keys.has("tokens") and self._keys.get("model", str) not in ("none", "no_vocab")

    @cached_property
    def _config(self) -> dict[str, Any]:
        """What tokenizer_config.json would say."""
        tokens, key = self._keys.get("tokens", list, []), "tokenizer.chat_template"
        ids = {role: self._keys.get(f"{name}_token_id", int, -1) for role, name in _ROLES.items()}
        templates = [
            {"name": name.removeprefix(key).lstrip(".") or "default", "template": source}
            for name, source in self._values.items()
            if name == key or name.startswith(f"{key}.")
        ]
        spelt = {role: tokens[token] for role, token in ids.items() if 0 <= token < len(tokens)}
        return spelt | {"chat_template": templates}

    @cached_property
    def _backend(self) -> Any:
        if not self.available:
            return super()._backend
        from tokenizers import AddedToken, processors

        keys = self._keys
        kind, tokens = keys.get("model", str), keys.get("tokens", list)
        keys.require(kind in ("gpt2", "llama"), "model", "qwlab reads only gpt2 and llama vocabularies")
        try:
            typed = list(zip(tokens, keys.get("token_type", list, [NORMAL] * len(tokens)), strict=True))
            vocabulary = {text: token for token, (text, role) in enumerate(typed) if role != UNUSED}
            backend = self._byte_pairs(vocabulary) if kind == "gpt2" else self._sentence_pieces(vocabulary)
            added = [(text, role) for text, role in typed if role in (UNKNOWN, CONTROL, USER_DEFINED)]
            backend.add_tokens([AddedToken(t, special=role != USER_DEFINED, normalized=False) for t, role in added])

            usual = {"bos": kind == "llama" or keys.values.get("pre") in _LLAMA3, "eos": False}
            wanted = [end for end in usual if keys.get(f"add_{end}_token", bool, usual[end])]
            ends = [(end, keys.get(f"{end}_token_id", int)) for end in wanted]
            single = [piece for piece in ("bos", "$A", "eos") if piece == "$A" or piece in wanted]
            backend.post_processor = processors.TemplateProcessing(single=single, special_tokens=ends)
        except CheckpointError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise CheckpointError(f"The tokenizer in {self.folder} is damaged ({error}). Download it again.") from error
        return backend

    def _byte_pairs(self, vocabulary: dict[str, int]) -> Any:
        import tokenizers
        from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

        rule = self._keys.get("pre", str)
        self._keys.require(rule in SPLIT_RULES, "pre", f"qwlab knows how to split text for {', '.join(SPLIT_RULES)}")
        merges = [tuple(merge.split(" ")) for merge in self._keys.get("merges", list, [])]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=rule in _LLAMA3))
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in SPLIT_RULES[rule]]
        backend.pre_tokenizer = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
        backend.decoder = tokenizers.decoders.ByteLevel()
        return backend

    def _sentence_pieces(self, vocabulary: dict[str, int]) -> Any:
        """No merges are stored: any two pieces that spell a third may merge, the best score first."""
        import tokenizers
        from tokenizers import decoders, normalizers

        scores = self._keys.get("scores", list)
        ranked = sorted(vocabulary, key=lambda text: -scores[vocabulary[text]])
        cuts = ((text[:cut], text[cut:]) for text in ranked for cut in range(len(text) - 1, 0, -1))
        merges = [pair for pair in cuts if pair[0] in vocabulary and pair[1] in vocabulary]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
        spaces = int(self._keys.get("add_space_prefix", bool, True))
        backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * spaces, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", spaces)]
        backend.decoder = decoders.Sequence(steps)
        return backend
