"""Pictures, a tiny model that sees, and what transformers makes of them, from its own processor on."""

import base64
import io
import json
from functools import cache

import numpy as np
import PIL.Image
import torch

from qwlab.lab.tiny import make_tiny, read_tensors, write_tensors
from tests.support.engines import EXACT, HYBRID, user

START, PAD, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


def picture(width, height, seed=0):
    """Blotches, so that every patch differs from the others."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 6 + 1, width // 6 + 1, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BILINEAR)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def ask(*parts):
    """A user's message of strings and images."""
    return user([{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts])


def make_seeing(folder):
    """With a draft head, which transformers passes over: a copy of the last block."""
    tensors = read_tensors(make_tiny(folder, HYBRID, images=True))
    noise = torch.randn(131, 256, generator=torch.Generator().manual_seed(0))
    draft = {f"layers.0.{name.split('layers.3.')[1]}": t.clone() for name, t in tensors.items() if "layers.3." in name}
    for name, values in zip(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), noise[128:], strict=True):
        draft[f"{name}.weight"] = values[:128] / 5
    draft["fc.weight"] = noise[:128] / 16
    write_tensors(folder, tensors | {f"mtp.{name}": tensor for name, tensor in draft.items()})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@cache
def reference(folder):
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(folder).eval()


@cache
def processors(folder):
    from transformers import AutoTokenizer, Qwen2VLImageProcessorPil

    return AutoTokenizer.from_pretrained(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)


def their_inputs(folder, messages, reply=(), **options):
    """The model's arguments for a chat and the ids after it. The options are the image processor's."""
    from transformers.image_utils import load_image

    tokenizer, processor = processors(folder)
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    images = [load_image(PIL.Image.open(io.BytesIO(each)) if isinstance(each, bytes) else each) for each in images]
    inputs = dict(processor(images, return_tensors="pt", **options)) if images else {}
    pieces = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).split(PAD)
    counts = [int(grid.prod()) // 4 for grid in inputs.get("image_grid_thw", ())]
    text = "".join(piece + PAD * count for piece, count in zip(pieces, [*counts, 0], strict=True))
    prompt = tokenizer.encode(text)
    kinds = [int(token == tokenizer.convert_tokens_to_ids(PAD)) for token in prompt] + [0] * len(reply)
    return inputs | {"input_ids": torch.tensor([[*prompt, *reply]]), "mm_token_type_ids": torch.tensor([kinds])}


def true_logprobs(folder, messages, reply=(), model=None, **options):
    """The ids, and transformers' uncached pass over them: [tokens, vocabulary]."""
    inputs, model = their_inputs(folder, messages, reply, **options), model or reference(folder)
    model.model.rope_deltas = None
    with torch.no_grad():
        return inputs["input_ids"][0].tolist(), model(**inputs, use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_exact(folder, messages, completion, **options):
    """The prompt's ids, the greedy tokens, and every log-probability that was reported within 1e-4."""
    tokens, truth = true_logprobs(folder, messages, completion.tokens, **options)
    assert completion.prompt_ids + completion.tokens == tokens
    lines = truth[completion.prompt_tokens - 1 : -1]
    assert completion.tokens == lines.argmax(-1).tolist() != []
    for line, top in zip(lines, completion.top_logprobs, strict=True):
        np.testing.assert_allclose(list(top.values()), line[list(top)], rtol=0, atol=1e-4)
    if completion.prompt_logprobs is not None:
        wanted = truth[np.arange(completion.prompt_tokens - 1), completion.prompt_ids[1:]]
        np.testing.assert_allclose(completion.prompt_logprobs, wanted, rtol=0, atol=1e-4)


def chat_exact(engine, messages, new=4, **options):
    completion = engine.chat(messages, max_new_tokens=new, **EXACT | options)
    assert len(completion.tokens) == new
    assert_exact(engine.folder, messages, completion)
    return completion


def count_tower_runs(engine):
    """A list that grows with each. A hook would turn the caches off."""
    tower, runs = engine.model.tower, []
    tower.forward = lambda pixels, forward=tower.forward: runs.append(pixels.shape) or forward(pixels)
    return runs
