"""Images at the headline model's full width, with random weights. Run with -s to see the figures."""

import json
import shutil
import time
from statistics import median

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from safetensors.torch import load_file, save_file

from qwlab import Config, InferenceEngine
from qwlab.lab.tiny import IMAGE_MARKERS, reference_model, write_tokenizer
from qwlab.loader.files import INDEX
from qwlab.worker.device import release_memory
from tests.support.pictures import ask, picture, saved, their_inputs

from .agreement import SAMPLED
from .watch import ids, limited

PROCESSOR = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSOR |= {"size": {"shortest_edge": 65_536, "longest_edge": 2**24}}


def screenshot(seed):
    """A PNG file of 1,920 x 1,080: lines of text, and a photo."""
    image, draw = PIL.Image.new("RGB", (1920, 1080), "white"), np.random.default_rng(seed)
    lines = (draw.integers(97, 123, 190, np.uint8).tobytes().decode() for _ in range(70))
    PIL.ImageDraw.Draw(image).text((10, 10), "\n".join(lines), fill="black")
    image.paste(picture(600, 400, seed), (1280, 100))
    return saved(image)


def step_ms(engine, prompt, new):
    """The median of a reply's steps, which must all be graphs."""
    engine.batch([prompt], max_new_tokens=new, temperature=0, ignore_eos=True, progress=False)
    steps = list(engine.trace.steps)[1 - new :]
    assert all(step.graphed or not engine.runtime.worker.on_gpu for step in steps)
    return median(step.step_ms for step in steps)


def time_images(engine, new=128):
    engine.runtime.drafting, graphs = "never", engine.status().graphs
    before = step_ms(engine, ids(2060, 0), new)
    assert engine.status().graphs == graphs
    times, on_device = [], []
    for chat in [[ask(screenshot(seed), "What does this say?")] for seed in range(6)]:
        started = time.perf_counter()
        with engine.stream(chat, max_new_tokens=4, **SAMPLED) as stream:
            next(piece for piece in stream if piece.tokens)
            times.append(1000 * (time.perf_counter() - started))
            list(stream)
        on_device.append(next(step.step_ms for step in reversed(engine.trace.steps) if step.prompt_tokens))
    print(f"\nFirst token after a screenshot's PNG bytes, {stream.completion.prompt_tokens} tokens: ", end="")
    print(f"median {median(times[1:]):.0f} ms of {[round(t) for t in times[1:]]}, {on_device[-1]:.0f} in the step.")
    print(f"The engine's first image, which imports and compiles: {times[0]:.0f} ms.")
    started = time.perf_counter()
    again = engine.chat([ask(chat[0]["content"][0]["image"], "And why?")], max_new_tokens=1)
    print(f"A second question: {1000 * (time.perf_counter() - started):.0f} ms, {again.cached_tokens} tokens cached.")
    shifted, after = step_ms(engine, chat, new), step_ms(engine, ids(2060, 1), new)
    print(f"A decode step: text {before:.3f} ms, after an image {shifted:.3f} ms, text again {after:.3f} ms.")


def test_screenshots_and_the_largest_images_under_48_gib(full_size):
    with limited(full_size, 48) as engine:
        assert engine.status().image_input
        time_images(engine)
        engine.runtime.drafting, largest = "always", [[ask(picture(2048, 1024, seed), "?")] for seed in range(5)]
        replies = engine.batch([*largest, ids(500, 2)], max_new_tokens=12, progress=False, ignore_eos=True)
        assert [len(reply.tokens) for reply in replies] == [12] * 6 and replies[0].prompt_tokens > 2048


def test_text_decoding_without_the_tower(full_size):
    """To compare with the test above."""
    with limited(full_size, 48, image_input="off") as engine:
        engine.runtime.drafting = "never"
        print(f"A decode step of text with IMAGE_INPUT=off: {step_ms(engine, ids(2060, 0), 128):.3f} ms.")


def with_tower(text, folder, device):
    """A checkpoint that shares the shards of `text`. Every weight of its tower shows in the result."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    def link(source, place):
        place.symlink_to(source) if source.suffix == ".safetensors" else shutil.copy(source, place)

    for path in text.iterdir():
        link(path, folder / path.name)
    write_tokenizer(folder, images=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    settings = json.loads((text / "config.json").read_text())
    settings.pop("quantization_config", None)
    settings |= {f"{name.removesuffix('_pad')}_token_id": token for name, token in IMAGE_MARKERS.items()}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    tensors, generator = {}, torch.Generator(device).manual_seed(0)
    for name, parameter in model.model.visual.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator, device=device)
        if noise.ndim == 1:
            noise = noise / 10 + name.endswith("weight")
        elif "pos_embed" not in name:
            noise *= (0.4 if "blocks" in name and ("proj" in name or "fc2" in name) else 1.2) / noise[0].numel() ** 0.5
        tensors[f"model.visual.{name}"] = noise.bfloat16().cpu()
    save_file(tensors, folder / "model-tower.safetensors", {"format": "pt"})
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "model-tower.safetensors")
    (folder / INDEX).write_text(json.dumps(index))
    return model


def fill(model, folder, device):
    """transformers' whole model, in fp32."""
    text = reference_model(folder, torch.float32, device)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    with torch.device(device):
        model.model.visual = type(model.model.visual)(model.config.vision_config).float()
    tensors = load_file(folder / "model-tower.safetensors")
    model.model.visual.load_state_dict({name.removeprefix("model.visual."): t for name, t in tensors.items()})
    return model.eval()


def distances(text, folder, device, image, new=200, **settings):
    """By path, the mean distance from transformers in fp32: qwlab's, and that of transformers in bf16."""
    model, chat, ours = with_tower(text, folder, device), [ask("Look at this: ", image, " What is it?")], {}
    config = Config(model_path=str(folder), device=device, prefix_cache=False, env_file=False, **settings)
    with InferenceEngine(config) as engine:
        assert device == "cpu" or engine.status().kernels == "triton"
        prompt = engine.tokenizer.apply_chat_template(chat)
        reply = engine.chat(chat, max_new_tokens=new, seed=0, logit_bias={263: -1e9}, **SAMPLED)
        assert device == "cpu" or engine.trace.steps[-1].graphed
        ours["decoding"] = np.array(reply.logprobs)
        prompt += reply.tokens
        scores = engine.score(prompt)
        ours["prefill to the reply"], ours["prefill of the reply"] = scores[:-new], scores[-new:]
        ours["tower"] = engine.model.tower(torch.tensor(prompt.images[0].pixels, device=device)).float().cpu().numpy()
    inputs = {name: tensor.to(device) for name, tensor in their_inputs(folder, chat, reply.tokens).items()}
    assert inputs["input_ids"][0].tolist() == prompt

    def theirs():
        rows, model.model.rope_deltas = [], None
        hook = model.model.visual.merger.register_forward_hook(lambda module, args, out: rows.append(out))
        with hook, torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve fp32 in tf32
            logits = model(**inputs, use_cache=False).logits[0, :-1]
        scores = logits.float().log_softmax(-1).gather(1, inputs["input_ids"][0, 1:, None])[:, 0].cpu().numpy()
        return dict(
            zip(ours, (scores[-new:], scores[:-new], scores[-new:], rows[0].float().cpu().numpy()), strict=True)
        )

    fill(model, folder, device)
    # A convolution over each patch alone is one product, and without cuDNN it would be a launch for each patch.
    patches = model.model.visual.patch_embed
    patches.forward = lambda x: torch.nn.functional.linear(
        x.to(patches.proj.weight.dtype), patches.proj.weight.flatten(1), patches.proj.bias
    )
    exact = theirs()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    rounded = theirs()
    return {name: tuple(float(np.abs(each[name] - exact[name]).mean()) for each in (ours, rounded)) for name in ours}


def test_eight_layers_and_the_tower_are_no_further_from_fp32_than_twice_transformers_bf16(eight_layers, tmp_path):
    found = distances(eight_layers, tmp_path, "cuda", picture(1920, 1080), max_num_seqs=1, max_sequence_length=4096)
    shutil.rmtree(tmp_path)
    release_memory()
    print("\nMean distance from fp32 (qwlab, transformers in bf16):", found)
    assert all(ours <= 2 * theirs for ours, theirs in found.values())
