"""A model class for EleutherAI's lm-eval that runs on an engine in this process."""

import logging
import random
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import EngineError, RequestError
from qwlab.text.tags import END_THINK, THINK

__all__ = ["QwlabLM"]


class QwlabLM(TemplateLM):
    """For `lm_eval.simple_evaluate(model=QwlabLM(engine), ...)`. It tokenises and truncates as lm-eval's `hf` does.

    `adapter` and `steer` apply to every request. `thinking` is for `apply_chat_template=True`.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        *,
        adapter: str | None = None,
        steer: Any = None,
        thinking: bool = False,
        max_length: int | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        longest = engine.runtime.plan.max_sequence_length
        self.engine, self.thinking = engine, thinking
        self.max_length = longest if max_length is None else whole("max_length", max_length, 2, longest)
        self._options: dict[str, Any] = {"adapter": adapter, "steer": steer, "progress": progress}
        self._bos = engine.tokenizer.special_tokens.get("bos_token")

    @property
    def eot_token_id(self) -> int:
        if not (ids := self.engine.tokenizer.eos_ids or self.engine.runtime.defaults.stop_ids):
            raise RequestError("This task scores text from its start, which needs a model with a BOS or an EOS token.")
        return ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self.tok_encode(self._bos, False)[-1] if self._bos else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        """lm-eval files the prompts that it caches under this."""
        return f"{self.engine.runtime.name}-thinking-{self.thinking}".replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not (self._bos and string.startswith(self._bos))
        return self.engine.tokenizer.encode(string, add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise RequestError(f"Only the model's default chat template can be used, not {chat_template!r:.40}.")
        return self.engine.tokenizer.chat_templates.get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        tokenizer = self.engine.tokenizer
        options = {"thinking": self.thinking, "continue_final_message": not add_generation_prompt}
        return tokenizer.decode(tokenizer.apply_chat_template(chat_history, **options))

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm or not self._options["progress"]))

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        contexts = self._shorten([(context, len(continuation) - 1) for _, context, continuation in requests])
        pairs = [(context, request[2]) for context, request in zip(contexts, requests, strict=True)]
        return [(each.logprob, each.is_greedy) for each in self.engine.loglikelihood(pairs, **self._options)]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (index, utils.make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        totals = [0.0] * len(requests)
        results = self.engine.loglikelihood([pair for _, pair in windows], **self._options)
        for (index, _), result in zip(windows, results, strict=True):
            totals[index] += result.logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        items, prompts, stops = [], [], []
        for context, given in (request.args for request in requests):
            item = dict(normalize_gen_kwargs(given))
            stops.append([text for text in item.pop("until") if text])
            thinks = self.thinking or context.rstrip().endswith(THINK)  # the task's stops are for the answer
            item |= {"max_new_tokens": item.pop("max_gen_toks"), "stop": None if thinks else stops[-1]}
            if item.pop("do_sample"):
                item.setdefault("seed", random.getrandbits(32))  # lm-eval seeds this generator
            else:
                item["temperature"] = 0
            items.append(item)
            prompts.append((self.tok_encode(context) or [self.prefix_token_id], item["max_new_tokens"]))
        batch = [item | {"prompt": prompt} for item, prompt in zip(items, self._shorten(prompts), strict=True)]
        replies = self.engine.batch(batch, **self._options)
        if error := next((reply.error for reply in replies if reply.error), None):
            raise EngineError(f"A request of the task failed: {error}")
        return [
            postprocess_generated_text(reply.text, stop, END_THINK if item["stop"] is None else None)
            for reply, stop, item in zip(replies, stops, items, strict=True)
        ]

    def _shorten(self, contexts: list[tuple[list[int], int]]) -> list[list[int]]:
        """Each context loses its start, if it and the number of tokens that follow it would be too many."""
        if (most := max((following for _, following in contexts), default=0)) >= self.max_length:
            raise RequestError(
                f"The task needs {most:,} tokens after a context, and max_length is {self.max_length:,}."
            )
        if cut := sum(len(tokens) + following > self.max_length for tokens, following in contexts):
            logging.getLogger("qwlab").warning("Cutting the start off %d contexts, to fit %d.", cut, self.max_length)
        return [tokens[following - self.max_length :] for tokens, following in contexts]
