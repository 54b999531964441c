"""Speculative rounds as CUDA graphs, on the trained miniature."""

import numpy as np
import pytest

from qwlab import Config, InferenceEngine
from tests.support.engines import MINIATURE

PROMPTS = ["def read(self", "class Queue:\n", "import os\nimport sys\n\n", "The return value is", "    for name in"]


@pytest.mark.parametrize("kind", ["mtp", "ngram"])
def test_the_tokens_have_the_log_probabilities_that_fp32_gives_them(kind):
    """In bf16 a near tie may fall either way, so the tokens are scored rather than compared with a plain run's."""
    options = {"max_new_tokens": 200, "temperature": 0, "ignore_eos": True, "logprobs": 0, "progress": False}
    with InferenceEngine(Config(model_path=str(MINIATURE), speculation=kind, max_num_seqs=8, env_file=False)) as engine:
        prompts = [engine.tokenizer.encode(text) for text in PROMPTS]
        replies = engine.batch(prompts[:1], **options) + engine.batch(prompts[1:], **options)
        rounds = [step for step in engine.trace.steps if step.drafts]
        assert all(step.graphed for step in rounds) and sum(step.new_tokens - step.rows for step in rounds) > 200
    with InferenceEngine(Config(model_path=str(MINIATURE), device="cpu", env_file=False)) as engine:
        for prompt, reply in zip(prompts, replies, strict=True):
            assert np.abs(engine.score(prompt + reply.tokens)[-200:] - np.array(reply.logprobs)).mean() < 0.03
