"""Images against transformers. A wrong position or a stale picture still gives fluent text, so all compare numbers."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from qwlab import Probe, RequestError, Steer
from qwlab.engine.drafts import Drafter
from qwlab.lab.tiny import make_tiny, read_tensors
from tests.support.engines import EXACT, GREEDY, loop_of, planning_for_a_gpu, pretend_graphs, user
from tests.support.pictures import (
    ask,
    assert_exact,
    chat_exact,
    count_tower_runs,
    picture,
    reference,
    their_inputs,
    true_logprobs,
)

WIDE, OTHER, TALL = picture(230, 150), picture(230, 150, 1), picture(90, 200, 2)  # 5 x 7 tokens twice, and 6 x 3
TWO = [ask("Compare ", WIDE, " with ", TALL, "?")]


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("tokens", [512, 13])
def test_every_position_of_prefill_and_decoding_wherever_chunks_end(start, seeing, tokens, overlap):
    """Chunks of 13 start and end inside images, hold the end of one and the start of the next, and lie between."""
    engine = start(seeing, max_num_batched_tokens=tokens)
    runs = count_tower_runs(engine)
    reply = chat_exact(engine, TWO, 6, probes=Probe("logits", positions="all"))
    ours = torch.tensor(reply.probes["logits"].values[:, 0]).log_softmax(-1)
    np.testing.assert_allclose(ours, true_logprobs(seeing, TWO, reply.tokens)[1][:-1], rtol=0, atol=1e-4)
    assert runs == [(160, 224, 3), (192, 96, 3)]


def test_chunks_of_one_token_and_images_that_touch(start, seeing):
    chat = [ask(picture(64, 96), picture(96, 64))]
    chat_exact(start(seeing, max_num_batched_tokens=1), chat, prompt_logprobs=True)


@pytest.mark.parametrize(
    "fault", ["no row and column", "sections end to end", "no shift", "patch bias", "second frame"]
)
def test_the_comparison_would_notice(start, seeing, fault, monkeypatch):
    """The faults that leave captions plausible. The config's `rope_type` is "default", as in published models."""
    engine = start(seeing)
    tower, axes = engine.model.tower, loop_of(engine).worker._images._axes
    assert json.loads((seeing / "config.json").read_text())["text_config"]["rope_parameters"]["rope_type"] == "default"
    assert axes.tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    {
        "no row and column": axes.zero_,
        "sections end to end": lambda: axes.copy_(axes.sort().values),
        "no shift": lambda: monkeypatch.setattr("qwlab.step.Image.shift", 0),
        "patch bias": tower.patch_embed_proj_bias.zero_,
        "second frame": tower.patch_embed_proj_weight[:, :, 1].zero_,
    }[fault]()
    with pytest.raises(AssertionError):
        chat_exact(engine, [ask(WIDE, "?")])


@pytest.mark.parametrize("session", [None, "chat"])
def test_another_picture_of_the_same_size_shares_only_the_text_before_it(start, seeing, session):
    engine, opening = start(seeing), "A long opening that fills two pages. "
    first = chat_exact(engine, [ask(opening, WIDE, "What is it?")], session_id=session)
    chat = [ask(opening, OTHER, "What is it?")]
    second = chat_exact(engine, chat, session_id=session)
    assert first.prompt_ids == second.prompt_ids and second.cached_tokens == 32


def test_a_session_does_not_go_on_from_another_picture(start, seeing):
    engine = start(seeing)
    engine.chat([ask(WIDE, "?")], max_new_tokens=0, session_id=1)
    assert chat_exact(engine, [ask(OTHER, "?"), said("A"), user("B")], session_id=1).cached_tokens == 0


def test_a_second_question_runs_neither_the_tower_nor_the_picture_again(start, seeing):
    engine, wide = start(seeing), picture(320, 240)
    runs = count_tower_runs(engine)
    first = chat_exact(engine, [ask(wide, "What is in this picture of mine?")])
    other = chat_exact(engine, [ask(wide.copy(), "Who took it?")])
    assert other.cached_tokens == 80  # the page in which the image ends is not the same
    later = chat_exact(engine, [ask(wide, "What is in this picture of mine?"), said("A cat."), user("Why?")])
    assert later.cached_tokens == first.prompt_tokens // 16 * 16 and len(runs) == 1
    engine.clear_cache()
    assert chat_exact(engine, [ask(wide, "?")]).cached_tokens == 0 and len(runs) == 2


def test_a_history_that_lost_its_thinking(start, seeing, tmp_path):
    """The template drops it once the user speaks again. So the second image moves, and the first stays cached."""
    folder = shutil.copytree(seeing, tmp_path / "dropping")
    short = "message.content.split('</think>')[-1] if messages[-1].role == 'user' else message.content"
    template = (folder / "chat_template.jinja").read_text().replace("{{ message.content }}", "{{ " + short + " }}")
    (folder / "chat_template.jinja").write_text(template)
    engine = start(folder)
    chat = [ask(WIDE, "?"), said("<think>Let me look closely.</think>I zoom."), ask(TALL) | {"role": "tool"}]
    starts = []
    for messages in (chat, [*chat, said("A cat."), user("Why?")]):
        reply = chat_exact(engine, messages, session_id=1)
        starts.append(engine.tokenizer.apply_chat_template(messages).images[1].start)
    assert starts[1] == starts[0] - 22 and reply.cached_tokens == 32


@pytest.mark.parametrize("speculation", ["off", "mtp"])
def test_a_batch_with_text_requests(start, seeing, speculation, overlap):
    engine = start(seeing, max_num_batched_tokens=24, max_num_seqs=3, speculation=speculation)
    engine.runtime.drafting = "always"
    chats = [[user("Only text.")], TWO, [user("More text, and longer too.")], [ask(OTHER, "?")], [user("Last.")]]
    items = [{"messages": chat, "max_new_tokens": 12 - 2 * index} for index, chat in enumerate(chats)]
    for chat, reply in zip(chats, engine.batch(items, progress=False, **EXACT), strict=True):
        assert_exact(seeing, chat, reply)
    assert any(step.prompt_tokens and step.rows == 3 for step in engine.trace.steps)
    assert any(step.drafts for step in engine.trace.steps) == (speculation == "mtp")


def test_decoding_after_an_image_is_in_graphs_and_text_keeps_its_own(start, seeing):
    with planning_for_a_gpu():
        engine = start(seeing, max_num_seqs=2, max_num_batched_tokens=64)
    replayed = pretend_graphs(engine)
    chat_exact(engine, [ask(WIDE, "A question that is long enough to reach another step.")])
    assert [step.graphed for step in engine.trace.steps] == [False, True, True, True, True]
    assert all(shape.shifted for shape in replayed)
    replayed.clear()
    chat_exact(engine, [user("Text, in the same seat.")])
    assert replayed and set(replayed) <= set(loop_of(engine).worker.graphs.shapes)


def test_a_large_batch_in_graphs_with_deferred_updates(start, seeing):
    with planning_for_a_gpu():
        engine = start(seeing, max_num_seqs=32, max_num_batched_tokens=256)
    replayed = pretend_graphs(engine)
    chats = [[ask(picture(64 + 32 * (n % 4), 96, n)) if n % 3 else user("t" * n)] for n in range(18)]
    for chat, reply in zip(chats, engine.batch(chats, max_new_tokens=6, progress=False, **EXACT), strict=True):
        assert_exact(seeing, chat, reply)
    assert engine.runtime.plan.defers and any(shape.shifted and shape.decodes > 18 for shape in replayed)


def test_accepted_drafts_are_cached_by_index(start, seeing, monkeypatch):
    engine = start(seeing, speculation="ngram")
    engine.runtime.drafting = "never"
    plain = chat_exact(engine, TWO, 9)
    known = plain.prompt_ids + plain.tokens + [0] * 4
    monkeypatch.setattr(Drafter, "propose", lambda self, tokens, position: known[position + 1 : position + 4])
    engine.runtime.drafting, before = "always", engine.trace.count("step")
    assert chat_exact(engine, TWO, 9).tokens == plain.tokens and engine.trace.count("step") - before == 3


def test_the_draft_head_gets_the_towers_rows_and_three_axes(start, seeing):
    """Its cached keys, against the same from transformers' embeddings, hidden states and rotations."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

    engine, model, seen = start(seeing, speculation="mtp", max_num_batched_tokens=32), reference(seeing), {}
    engine.runtime.drafting = "always"
    sequence = engine.create_sequence(prompt := engine.tokenizer.apply_chat_template(TWO))
    reply = list(engine.generate(sequence, 5, **GREEDY))
    text = model.model.language_model
    with text.register_forward_hook(lambda _, a, given, out: seen.update(given, h=out[0]), with_kwargs=True):
        true_logprobs(seeing, TWO, reply)
    weights = read_tensors(seeing)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], 1 + weights[f"mtp.{name}.weight"], 1e-6)

    x = [norm(seen["inputs_embeds"][:, 1:], "pre_fc_norm_embedding"), norm(seen["h"][:, :-1], "pre_fc_norm_hidden")]
    x = norm(torch.cat(x, 2) @ weights["mtp.fc.weight"].T, "layers.0.input_layernorm")
    keys = (x @ weights["mtp.layers.0.self_attn.k_proj.weight"].T).unflatten(2, (2, 64))
    keys = norm(keys, "layers.0.self_attn.k_norm").transpose(1, 2)
    keys = apply_rotary_pos_emb(keys, keys, *text.rotary_emb(x, seen["position_ids"][-3:, :, :-1]))[0][0].transpose(
        0, 1
    )
    ours = loop_of(engine).worker.pools.draft_caches[0].keys[engine._find(sequence).cache.pages].flatten(0, 1)
    wrong = (ours[: len(keys)] - keys).abs().amax((1, 2)) > 1e-4
    assert prompt.images[0].start < 32 < prompt.images[0].end and prompt.images[1].start < 64 < prompt.images[1].end
    assert wrong.nonzero()[:, 0].tolist() == [] and len(prompt) <= 96


def test_preempted_sequences_read_their_pictures_again(start, seeing, overlap):
    engine = start(seeing, num_gpu_blocks=9, high_watermark=1, low_watermark=1)
    chats = [[ask(image, "?")] for image in (WIDE, OTHER)]
    for chat, reply in zip(chats, engine.batch(chats, max_new_tokens=24, progress=False, **EXACT), strict=True):
        assert_exact(seeing, chat, reply)
    assert engine.trace.count("preempt")


def test_forks_samples_beams_and_streams(start, seeing):
    engine, chat = start(seeing), [ask(WIDE, "?")]
    plain = chat_exact(engine, chat, 6)
    parent = engine.create_sequence(engine.tokenizer.apply_chat_template(chat))
    assert list(engine.generate(parent, 2, **GREEDY)) == plain.tokens[:2]
    warm, cold = engine.fork(parent), engine.fork(parent)
    assert list(engine.generate(warm, 4, **GREEDY)) == plain.tokens[2:]
    engine.clear_cache()
    assert list(engine.generate(cold, 4, **GREEDY)) == plain.tokens[2:]
    assert [t for piece in engine.stream(chat, max_new_tokens=6, **GREEDY) for t in piece.tokens] == plain.tokens
    for reply in engine.sample(chat, 2, max_new_tokens=3, temperature=1, logprobs=0) + engine.beam_search(chat, 2, 3):
        lines = true_logprobs(seeing, chat, reply.tokens)[1][reply.prompt_tokens - 1 : -1]
        np.testing.assert_allclose(reply.logprobs, lines[range(len(lines)), reply.tokens], rtol=0, atol=1e-4)


def test_ids_that_have_lost_their_pixels_are_refused(start, seeing):
    engine = start(seeing)
    ids = engine.tokenizer.apply_chat_template([ask(WIDE, "?")])
    assert ids == their_inputs(seeing, [ask(WIDE, "?")])["input_ids"][0].tolist()
    calls = (engine.complete, engine.score, engine.create_sequence, lambda x: engine.extend(sequence, x))
    sequence = engine.create_sequence([1])
    for call in calls:
        with pytest.raises(RequestError, match="without its pixels"):
            call([*ids, 1])
    np.testing.assert_allclose(engine.score(ids[:20]), engine.score(ids + [1])[:19], rtol=0, atol=1e-4)
    for cut, cause in ((ids[:20], "ends inside an image"), (ids[:20] + [1] * 40, "without its pixels")):
        with pytest.raises(RequestError, match=cause):
            engine.complete(cut)
    with pytest.raises(RequestError, match="another tower or limit"):
        start(seeing, max_image_tokens=20).complete(ids)
    quoted = engine.tokenizer.apply_chat_template([ask("<|vision_start|><|image_pad|>\ufffc", WIDE)])
    assert quoted.count(263) == 35 and quoted.count(261) == 1


def test_loglikelihood_tells_pictures_apart(start, seeing):
    engine, chats = start(seeing), [[ask("A long opening of the message. ", each, "?")] for each in (WIDE, OTHER)]
    pairs = [(chat, answer) for chat in chats for answer in ([5, 6, 7], [5, 9])]
    as_ids = [(engine.tokenizer.apply_chat_template(chat), answer) for chat, answer in pairs]
    for (chat, answer), *results in zip(pairs, *(engine.loglikelihood(each) for each in (pairs, as_ids)), strict=True):
        lines = true_logprobs(seeing, chat, answer)[1][-len(answer) - 1 : -1]
        for result in results:
            np.testing.assert_allclose(result.logprobs, lines[range(len(answer)), answer], rtol=0, atol=1e-4)


def test_an_adapter_and_steering(start, seeing, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, target_modules=["q_proj", "k_proj", "in_proj_qkv", "down_proj"], init_lora_weights=False)
    adapted, engine = get_peft_model(reference.__wrapped__(seeing), config), start(seeing)
    chat_exact(engine, TWO)
    engine.add_adapter("a", adapted)
    model, vector = adapted.base_model.model, torch.linspace(-1, 1, 128)
    model.model.language_model.layers[1].register_forward_hook(lambda module, args, h: h + vector)
    reply = engine.chat(TWO, adapter="a", steer=Steer(1, vector), max_new_tokens=4, **EXACT)
    assert_exact(seeing, TWO, reply, model=model)


def test_hooks_and_edits_reach_the_tower(start, seeing):
    engine, chat = start(seeing), [ask(WIDE, "?")]
    plain = chat_exact(engine, chat, 1)
    with engine.model.tower.register_forward_hook(lambda module, args, rows: 0 * rows):
        assert engine.chat(chat, max_new_tokens=1, **EXACT).logprobs != plain.logprobs
    chat_exact(engine, chat, 1)
    engine.model.tower.merger_linear_fc2_bias.add_(1)
    assert abs(engine.chat(chat, max_new_tokens=1, **EXACT).logprobs[0] - plain.logprobs[0]) > 1e-3


def test_a_saved_cache_serves_only_its_own_picture(start, seeing, tmp_path):
    question = "A question that fills a page or two."
    start(seeing).save_cache([ask(WIDE, question)], tmp_path / "cache")
    engine = start(seeing)
    runs = count_tower_runs(engine)
    assert engine.load_cache(tmp_path / "cache") == engine.tokenizer.apply_chat_template([ask(WIDE, question)])
    assert chat_exact(engine, [ask(WIDE, question)]).cached_tokens == 80 and not runs
    assert chat_exact(engine, [ask(OTHER, question)]).cached_tokens == 0
    with pytest.raises(RequestError, match="has images"):
        start(seeing, image_input="off").load_cache(tmp_path / "cache")


def test_a_model_with_experts_also_invariant_or_offloaded(start, tmp_path):
    folder = make_tiny(tmp_path, images=True)
    chat_exact(start(folder), TWO, prompt_logprobs=True)
    chat_exact(start(folder, batch_invariant=True), TWO)
    chat_exact(start(folder, expert_offload="on", image_input="on"), TWO)
    assert not start(folder, expert_offload="on").status().image_input


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_the_kernels_keep_row_and_column(start, seeing):
    engine = start(seeing, kernels="triton", speculation="mtp", max_num_batched_tokens=16)
    engine.runtime.drafting = "always"
    chat_exact(engine, [ask(picture(96, 64))], 3)
