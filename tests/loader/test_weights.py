"""Loaded weights against transformers' parameters, for every family, layout and split."""

import json
import os
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qwlab.errors import ConfigError
from qwlab.lab.tiny import FAMILIES, Gptq, make_tiny, read_tensors, reference_model, write_tensors
from qwlab.lab.tiny.gptq_writer import unstack_experts
from qwlab.loader import reader
from qwlab.loader.metadata import read_metadata
from qwlab.loader.weights import load_weights
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import named_tensors

QUANTS = [
    Gptq(),
    Gptq(targets="all", group_size=64, v2=True),
    Gptq(targets="all", sym=False),
    Gptq(targets="all", sym=False, v2=True, bits=8),
    Gptq(targets="all", sym=False, desc_act=True),
    Gptq(targets="all", group_size=-1, bits=8),
    Gptq(targets="all", group_size=96, desc_act=True),  # leaves a short last group
]


def load(folder, dtype=torch.float32, device="cpu", **options):
    options = {"progress": False} | options
    return load_weights(folder, read_metadata(folder), device=torch.device(device), dtype=dtype, **options)


def plain(matrix):
    return matrix.dequantize() if isinstance(matrix, QuantWeight) else matrix


def joined(projection):
    return torch.cat([plain(part) for part in projection.parts])


def assert_same(a, b):
    a, b = dict(named_tensors(a)), dict(named_tensors(b))
    assert a.keys() == b.keys()
    for name in a:
        assert torch.equal(a[name].cpu(), b[name].cpu()), name


def reassemble(spec, slices):
    """Undo the loader: the ranks' weights as one state dict under transformers' names."""
    ranks, state = len(slices), {}

    def copied(name, tensors):
        assert all(torch.equal(tensor, tensors[0]) for tensor in tensors), name
        state[name] = tensors[0]

    def norm(name, norms, offset=spec.norm_offset):
        assert all(n.weight.dtype == torch.float32 and n.eps == spec.norm_eps for n in norms)
        copied(f"{name}.weight", [n.weight - offset for n in norms])

    def by_output(projections, names, sizes, keep=None):
        for suffix, tensors in (("weight", [joined(p) for p in projections]), ("bias", [p.bias for p in projections])):
            if tensors[0] is None:
                continue
            pieces = zip(*(tensor.split(size) for tensor, size in zip(tensors, sizes, strict=True)), strict=True)
            for name, piece in zip(names, pieces, strict=True):
                key, piece = f"{name}.{suffix}", list(piece[:: (keep or {}).get(name, 1)])
                state[key] = torch.cat(([state[key]] if key in state else []) + piece)

    def by_input(name, projections):
        state[f"{name}.weight"] = torch.cat([joined(p) for p in projections], 1)
        assert all(p.bias is None for p in projections[1:])
        if projections[0].bias is not None:
            state[f"{name}.bias"] = projections[0].bias

    def attention(name, mixers):
        heads = spec.attention
        q = heads.heads // ranks * heads.head_dim * (1 + heads.gated)
        kv, copies = max(heads.kv_heads // ranks, 1) * heads.head_dim, max(ranks // heads.kv_heads, 1)
        for rank, mixer in enumerate(mixers):
            assert torch.equal(joined(mixer.qkv)[q:], joined(mixers[rank - rank % copies].qkv)[q:])
        names = [f"{name}.{kind}_proj" for kind in "qkv"]
        by_output([m.qkv for m in mixers], names, [(q, kv, kv)] * ranks, dict.fromkeys(names[1:], copies))
        by_input(f"{name}.o_proj", [m.out for m in mixers])
        if heads.qk_norm:
            norm(f"{name}.q_norm", [m.q_norm for m in mixers])
            norm(f"{name}.k_norm", [m.k_norm for m in mixers])

    def delta(name, mixers):
        heads = spec.delta.value_heads // ranks
        k, v = spec.delta.key_heads // ranks * spec.delta.key_dim, heads * spec.delta.value_dim
        names = [f"{name}.in_proj_{kind}" for kind in ("qkv", "qkv", "qkv", "z", "b", "a")]
        by_output([m.inputs for m in mixers], names, [(k, k, v, v, heads, heads)] * ranks)
        if spec.family == "qwen3_next":
            qkv, z, b, a = (state.pop(f"{each}.weight") for each in names[2:])
            for kind, parts in {"qkvz": [*qkv.split((k * ranks, k * ranks, v * ranks)), z], "ba": [b, a]}.items():
                by_head = [part.unflatten(0, (spec.delta.key_heads, -1)) for part in parts]
                state[f"{name}.in_proj_{kind}.weight"] = torch.cat(by_head, 1).flatten(0, 1)
        blocks = zip(*(m.conv.T.split((k, k, v)) for m in mixers), strict=True)
        state[f"{name}.conv1d.weight"] = torch.cat([torch.cat(block) for block in blocks])[:, None]
        state[f"{name}.A_log"] = torch.cat([(-m.decay_rate).log() for m in mixers])
        state[f"{name}.dt_bias"] = torch.cat([m.dt_bias for m in mixers])
        norm(f"{name}.norm", [m.out_norm for m in mixers], offset=0)
        by_input(f"{name}.out_proj", [m.out for m in mixers])

    def dense(name, ffns):
        kinds = ("gate_up", "gate_up") if spec.family == "glm4" else ("gate", "up")
        sizes = [joined(f.down).shape[1] for f in ffns]
        by_output([f.gate_up for f in ffns], [f"{name}.{kind}_proj" for kind in kinds], sizes)
        by_input(f"{name}.down_proj", [f.down for f in ffns])

    def experts(name, ffns):
        count, shared = spec.experts.count, bool(spec.experts.shared_width)
        widths = [f.shared_down.shape[1] if shared else 0 for f in ffns]
        inputs = [joined(f.inputs) for f in ffns]
        sizes = [(w, w, count, int(shared), -(2 * w + count + shared) % 16) for w in widths]
        gate, up, router, mix, padding = zip(*(t.split(s) for t, s in zip(inputs, sizes, strict=True)), strict=True)
        assert not torch.cat(padding).any()
        copied(f"{name}.gate.weight", router)
        if shared:
            copied(f"{name}.shared_expert_gate.weight", mix)
            state[f"{name}.shared_expert.gate_proj.weight"] = torch.cat(gate)
            state[f"{name}.shared_expert.up_proj.weight"] = torch.cat(up)
            state[f"{name}.shared_expert.down_proj.weight"] = torch.cat([plain(f.shared_down) for f in ffns], 1)
        halves = [plain(f.gate) for f in ffns] + [plain(f.up) for f in ffns]
        state[f"{name}.experts.gate_up_proj"] = torch.cat(halves, 1)
        state[f"{name}.experts.down_proj"] = torch.cat([plain(f.down) for f in ffns], 2)

    copied("model.embed_tokens.weight", [s.embedding for s in slices])
    norm("model.norm", [s.norm for s in slices])
    state["lm_head.weight"] = torch.cat([joined(s.head) for s in slices])
    for index, kind in enumerate(spec.blocks):
        name, blocks = f"model.layers.{index}", [s.blocks[index] for s in slices]
        mixers, ffns = [b.mixer for b in blocks], [b.ffn for b in blocks]
        norm(f"{name}.input_layernorm", [m.norm for m in mixers])
        norm(f"{name}.post_attention_layernorm", [f.norm for f in ffns])
        if spec.post_norms:
            norm(f"{name}.post_self_attn_layernorm", [b.mixer_post_norm for b in blocks])
            norm(f"{name}.post_mlp_layernorm", [b.ffn_post_norm for b in blocks])
        if kind.mixer == "delta":
            delta(f"{name}.linear_attn", mixers)
        else:
            attention(f"{name}.self_attn", mixers)
        (experts if kind.ffn == "experts" else dense)(f"{name}.mlp", ffns)
    return state


def assert_matches_transformers(folder, ranks=1):
    slices = [load(folder, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert all(tensor.is_contiguous() for weights in slices for _, tensor in named_tensors(weights))
    ours, theirs = reassemble(read_metadata(folder).spec, slices), reference_model(folder).state_dict()
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        # Undoing the norms' offset and the exponential rounds once. Matrices are exact.
        tolerance = 5e-7 if name.endswith(("norm.weight", "A_log")) else 0
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=tolerance, msg=lambda m, n=name: f"{n}: {m}")
    return slices


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads(tmp_path, family, ranks):
    assert_matches_transformers(make_tiny(tmp_path, family, shards=ranks), ranks)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_what_from_pretrained_gives(tmp_path, family):
    folder, ids = make_tiny(tmp_path, family), torch.arange(40)[None]
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")(ids).logits
    assert torch.equal(reference_model(folder)(ids).logits, expected)
    assert 1 < expected.std() < 2


def test_a_tiny_delta_net_remembers_distant_tokens(tmp_path):
    model = reference_model(make_tiny(tmp_path, "qwen3_5", layer_types=["linear_attention"] * 4))
    ids = torch.arange(80).repeat(2, 1)
    ids[1, 0] = 200
    first, second = model(ids, use_cache=False).logits[:, -1]
    assert (first - second).abs().max() > 0.01


def test_the_tiny_tokenizer_spells_bytes_and_turns(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(make_tiny(tmp_path, "qwen2"))
    text = tokenizer.apply_chat_template([{"role": "user", "content": "é !"}], tokenize=False)
    assert tokenizer.encode(text) == [257, *"user\né !".encode(), 258, 10]
    assert read_metadata(tmp_path).stop_ids == (258,)


@pytest.mark.parametrize("gptq", QUANTS, ids=str)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "glm4"])
def test_gptq_loads_and_stays_packed(tmp_path, family, gptq):
    (weights,) = assert_matches_transformers(make_tiny(tmp_path, family, gptq=gptq, shards=3))
    if family == "qwen3_5_moe":
        assert weights.blocks[0].ffn.gate.codes.nbytes == 8 * 64 * 128 * gptq.bits // 8
    if gptq.targets == "all":
        assert len(weights.blocks[3].mixer.qkv.parts) == (3 if gptq.desc_act else 1)
    if not gptq.desc_act:
        assert_matches_transformers(tmp_path, ranks=2)


@pytest.mark.parametrize("gptq", [None, Gptq(group_size=64), Gptq(group_size=128, sym=False, targets="all")], ids=str)
def test_four_ranks_copy_key_heads_and_split_widths_unevenly(tmp_path, gptq):
    folder = make_tiny(tmp_path, "qwen3_moe", gptq=gptq, moe_intermediate_size=384, mlp_only_layers=[1], vocab_size=328)
    widths = [weights.blocks[0].ffn.down.shape[-1] for weights in assert_matches_transformers(folder, ranks=4)]
    assert widths == ([64, 128, 64, 128] if gptq else [96] * 4)


def test_biases_are_split_by_output_or_kept_once(tmp_path):
    first, _ = assert_matches_transformers(make_tiny(tmp_path, "llama", attention_bias=True, mlp_bias=True), ranks=2)
    assert first.blocks[0].ffn.down.bias.any()


def test_a_split_that_the_heads_forbid_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="2 delta-net key heads"):
        load(make_tiny(tmp_path), ranks=4)


def test_a_tied_head_shares_the_embedding_even_if_the_file_has_a_copy(tmp_path):
    tensors = read_tensors(make_tiny(tmp_path, "qwen3", tie_word_embeddings=True))
    write_tensors(tmp_path, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert_matches_transformers(tmp_path, ranks=2)
    weights = load(tmp_path)
    assert weights.head.parts[0] is weights.embedding


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_layouts_of_one_model_load_alike(tmp_path, prefix, wrapped, stacked):
    expected = load(make_tiny(tmp_path), rank=1, ranks=2)
    tensors = dict(reference_model(tmp_path).state_dict())
    tensors = {name.replace("model.", prefix): tensor for name, tensor in tensors.items()}
    tensors[f"{prefix}layers.3.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    if wrapped:
        text = json.loads((tmp_path / "config.json").read_bytes())
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
        tensors["model.visual.pos_embed.weight"] = torch.ones(4, 4, dtype=torch.int8)
        tensors["mtp.layers.0.mlp.experts.down_proj"] = torch.ones(8, 128, 64)
    write_tensors(tmp_path, tensors if stacked else unstack_experts(tensors), shards=2)
    assert_same(load(tmp_path, rank=1, ranks=2), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("piece_bytes", [5008, 50_000])
@pytest.mark.parametrize("gptq", [None, Gptq(), Gptq(sym=False, desc_act=True, targets="all")], ids=str)
def test_small_pieces_and_short_reads_change_nothing(tmp_path, monkeypatch, gptq, piece_bytes, device):
    expected, preadv = load(make_tiny(tmp_path, gptq=gptq)), os.preadv

    def short_preadv(file, views, offset):
        return preadv(file, [*views[:-1], views[-1][:1500]], offset)

    monkeypatch.setattr(os, "preadv", short_preadv)
    monkeypatch.setattr(reader, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(reader, "TASK_BYTES", 4000)
    assert_same(load(tmp_path, device=device), expected)


@pytest.mark.parametrize("gptq", [None, *QUANTS[:-1]], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "qwen2"])
def test_the_config_alone_gives_the_bytes_held(tmp_path, family, gptq):
    folder = make_tiny(tmp_path, family, gptq=gptq, tie_word_embeddings=family == "qwen2")
    tensors = {tensor.data_ptr(): tensor for _, tensor in named_tensors(load(folder, torch.bfloat16))}
    metadata = read_metadata(folder)
    assert metadata.weight_bytes(2) == replace(metadata, forms={}).weight_bytes(2)
    assert metadata.weight_bytes(2) == sum(t.untyped_storage().nbytes() for t in tensors.values())


def test_sensitive_weights_stay_fp32(tmp_path):
    exact, rounded = (load(make_tiny(tmp_path), dtype).blocks[0].mixer for dtype in (torch.float32, torch.bfloat16))
    assert_same((exact.norm, exact.decay_rate, exact.dt_bias), (rounded.norm, rounded.decay_rate, rounded.dt_bias))
    assert rounded.conv.dtype == rounded.out.parts[0].dtype == torch.bfloat16


def test_progress_goes_to_stderr(tmp_path, capsys):
    folder = make_tiny(tmp_path, gptq=Gptq())
    capsys.readouterr()
    load(folder, progress=True)
    out, err = capsys.readouterr()
    assert not out and "Loading weights: 100%" in err


def test_real_weights_load(smollm2):
    assert_matches_transformers(smollm2)
