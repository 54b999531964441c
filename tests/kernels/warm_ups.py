"""Compile an engine's whole warm-up for cards that are not here, and check each kernel against the card's limits.

python -m tests.kernels.warm_ups [--models 35B 27B 122B] [--cards 80 86 89 90 100 120] [--kernels _matmul ...]
"""

import argparse
import copy
import itertools
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import torch
import triton

from qwlab import Config
from qwlab.kernels import TRITON
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.loader.metadata import parse_metadata
from qwlab.model.decoder import Decoder
from qwlab.ops import weights as records
from qwlab.worker.settle import plan_ahead, settle
from qwlab.worker.worker import DeviceWorker

from . import build, cases
from .build import CARDS, empty, unwritten_matrix

HEADLINE = "Qwen3.5-35B-A3B-GPTQ-Int4"
LARGER = {"hidden_size": 3072, "num_attention_heads": 32, "linear_num_value_heads": 64}
LARGER |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
MODELS = {"35B": (HEADLINE, {}), "27B": ("Qwen3.5-27B", {}), "122B": (HEADLINE, LARGER)}
# A large card's engine, and a small one's.
ENGINES = [
    {"speculation": "mtp", "max_num_seqs": 256},
    {"speculation": "ngram", "max_num_seqs": 2, "kv_cache_dtype": "fp8", "expert_offload": "on"},
]


def unwritten_model(spec):
    """As the GPTQ checkpoints are stored: int4 feed-forwards, and all else plain."""
    hidden, attention, delta, experts = spec.hidden_size, spec.attention, spec.delta, spec.experts
    norm, queries, values = (
        cases.norm(hidden),
        attention.heads * attention.head_dim,
        delta.value_heads * delta.value_dim,
    )

    def projection(n, k, format="plain"):
        return records.Projection((unwritten_matrix(n, k, format=format),))

    def block(kind, format):
        if kind.mixer == "attention":
            qkv = projection(2 * queries + 2 * attention.kv_heads * attention.head_dim, hidden)
            mixer = replace(cases.attention_weights(attention), norm=norm, qkv=qkv, out=projection(hidden, queries))
        else:
            inputs = projection(delta.channels + values + 2 * delta.value_heads, hidden)
            mixer = replace(cases.delta_weights(delta), norm=norm, inputs=inputs, out=projection(hidden, values))
        if experts:
            return records.BlockWeights(mixer, cases.experts(hidden, experts, format))
        gate_up, down = projection(2 * spec.dense_width, hidden, format), projection(hidden, spec.dense_width, format)
        return records.BlockWeights(mixer, records.DenseWeights(norm, gate_up, down))

    draft = records.DraftWeights(norm, norm, projection(hidden, 2 * hidden), block(spec.draft_block, "plain"), norm)
    blocks, head = tuple(block(kind, "int4") for kind in spec.blocks), projection(spec.vocab_size, hidden)
    embedding = empty(spec.vocab_size, hidden)
    return Decoder(records.ModelWeights(embedding, blocks, norm, head, draft if spec.draft_vocab_size else None), spec)


def warm_up(model):
    preset, changes = MODELS[model]
    config = copy.deepcopy(PRESETS[preset])
    config["text_config"] |= changes | {"num_hidden_layers": 2, "full_attention_interval": 2}
    metadata = parse_metadata(config, {}, {})
    for settings in ENGINES:
        engine = Config(env_file=False, device="cuda", max_sequence_length=250_000, **settings)
        if not metadata.spec.experts:
            engine.expert_offload = "off"
        engine, settled = settle(engine, metadata, 1)
        ops = replace(TRITON, compiling=nullcontext)
        worker = DeviceWorker(unwritten_model(settled.spec), ops, plan_ahead(engine, settled, 1))
        with torch.no_grad():
            worker._rehearse(worker._every_shape(), run=False)


def check(model, capability, only):
    """In this process, which then pretends for good. Returns whether all fit."""
    built, shared_bytes = [], CARDS[capability][1]
    build.pretend(capability, lambda kernel, constants: built.append(build.needs_of(kernel, constants)))
    cases.matrix, compile_one = unwritten_matrix, triton.JITFunction.run
    if only:
        triton.JITFunction.run = lambda self, *a, **k: compile_one(self, *a, **k) if self.__name__ in only else None
    warm_up(model)
    shared, columns, stack = (max(needs[name] for needs in built) for name in ("shared", "columns", "stack"))
    print(
        f"{model} on sm_{capability}: {len(built)} kernels. At most {shared:,} of {shared_bytes:,} bytes of shared "
        f"memory, {columns} of {build.TENSOR_COLUMNS} columns of tensor memory, and {stack} bytes of stack."
    )
    too_large = [needs for needs in built if needs["shared"] > shared_bytes or needs["columns"] > build.TENSOR_COLUMNS]
    for needs in too_large:
        print("Does not fit:", needs)
    return not too_large


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, default=list(CARDS))
    parser.add_argument("--kernels", nargs="+", default=[], help="only those with these names")
    args = parser.parse_args()
    pairs = list(itertools.product(args.models, args.cards))
    if len(pairs) == 1:
        sys.exit(not check(*pairs[0], args.kernels))
    command = [sys.executable, "-m", __spec__.name, *(["--kernels", *args.kernels] if args.kernels else [])]
    statuses = [subprocess.call([*command, "--models", model, "--cards", str(card)]) for model, card in pairs]
    sys.exit(any(statuses))
