"""Train the miniature by the clock, quantise it and record how it was made: python -m data.miniature.train --help"""

import argparse
import math
import platform
import random
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import corpus, export
from .network import CHUNK, DRAFTS, EXPERTS, LAYER_TYPES, VOCAB, Miniature

RATE, WEIGHT_DECAY, MOMENTUM, WARM_UP_STEPS = 8e-3, 0.1, 0.95, 20
DRAFT_WEIGHTS, BALANCE_WEIGHT = (0.3, 0.15, 0.1), 0.01


class Optimizer:
    """Muon for the blocks' matrices, with those of one shape in one batch, and Adam for the rest."""

    def __init__(self, model: Miniature) -> None:
        self.matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
        rest: list[Tensor] = []
        for name, parameter in model.named_parameters():
            is_matrix = name.removesuffix(".weight").endswith(("_proj", "_qkv", "_z", ".fc"))
            (self.matrices[parameter.shape] if is_matrix else rest).append(parameter)
        self.momenta = {shape: torch.zeros_like(torch.stack(group)) for shape, group in self.matrices.items()}
        self.adam = torch.optim.Adam(rest, betas=(0.9, 0.95))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        for shape, group in self.matrices.items():
            gradient = torch.stack([matrix.grad for matrix in group if matrix.grad is not None])
            momentum = self.momenta[shape].lerp_(gradient, 1 - MOMENTUM)
            x = gradient.lerp(momentum, MOMENTUM).view(-1, *shape[-2:])
            x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
            for _ in range(5):  # Newton-Schulz: brings every singular value near 1
                gram = x @ x.mT
                x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            torch._foreach_mul_(group, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(group, x.view_as(gradient).unbind(), alpha=-rate * 0.2 * max(shape) ** 0.5)


def losses(model: Miniature, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The model's own loss, and the whole objective. Drafts learn the model's distribution, which judges them."""
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
        (logits, *drafts), routing = model(ids)
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    own = F.nll_loss(logprobs.flatten(0, 1), ids[:, 1 : 1 - DRAFTS].flatten())
    total, wanted = own + BALANCE_WEIGHT * EXPERTS * (routing[:, 0] * routing[:, 1]).sum(), logprobs.detach().exp()
    for shift, (draft, weight) in enumerate(zip(drafts, DRAFT_WEIGHTS, strict=True), 1):
        guessed = draft[:, :-shift].log_softmax(-1, dtype=torch.float32)
        total = total - weight * (wanted[:, shift:] * guessed).sum(-1).mean()
    return own, total


def train(model: Miniature, stream: Tensor, *, batch: int, length: int, seconds: float) -> int:
    """Returns the number of steps. The rate falls to 0 over the last 60% of the time. An interrupt ends it early."""
    optimizer, windows = Optimizer(model), stream.unfold(0, length + DRAFTS, 1)
    steps, start = 0, time.monotonic()
    try:
        while (elapsed := time.monotonic() - start) < seconds:
            own, total = losses(model, windows[torch.randint(len(windows), (batch,), device=stream.device)])
            model.zero_grad()
            total.backward()
            if not torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                print(f"step {steps}: skipped a batch whose gradient is not finite", flush=True)
                continue
            steps += 1
            optimizer.step(RATE * min(steps / WARM_UP_STEPS, 1.0, (1 - elapsed / seconds) / 0.6))
            if steps in (1, 10) or steps % 100 == 0:
                print(f"step {steps}: loss {own.item():.3f} at {time.monotonic() - start:.1f} s", flush=True)
    except KeyboardInterrupt:
        print("Interrupted: saving the weights as they are.", flush=True)
    return steps


@torch.no_grad()
def evaluate(model: Miniature, windows: Tensor) -> dict[str, Any]:
    """In fp32. Agreement is how often a draft's likeliest token is the model's, when both have read the same text."""
    results = []
    for ids in windows.split(8):
        (logits, *drafts), routing = model(ids)
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1 : 1 - DRAFTS].flatten())
        same = [draft[:, :-d].argmax(-1) == logits[:, d:].argmax(-1) for d, draft in enumerate(drafts, 1)]
        shares = routing[: len(LAYER_TYPES), 0].flatten()
        results.append(len(ids) * torch.cat([torch.stack([loss, *(s.float().mean() for s in same)]), shares]))
    mean, *rest = (round(value, 4) for value in (torch.stack(results).sum(0) / len(windows)).tolist())
    return {
        "loss": mean,
        "perplexity": round(math.exp(mean), 2),
        "draft_agreement": rest[:DRAFTS],
        "expert_share_range": [min(rest[DRAFTS:]), max(rest[DRAFTS:])],
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train the miniature and write its checkpoint.")
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint's folder")
    parser.add_argument(
        "--seconds", type=float, default=70, help="for tokenising and training, which gets at least half"
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=32, help="windows a step")
    parser.add_argument("--length", type=int, default=1024, help=f"tokens a window, a multiple of {CHUNK}")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.seconds, args.batch, args.length) <= 0 or args.length % CHUNK:
        parser.error(f"--seconds, --batch and --length must be positive, and --length a multiple of {CHUNK}")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU: pass --device cpu, with a small --batch and --length")
    return args


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.manual_seed(args.seed)
    device, sources = torch.device(args.device), corpus.read_sources()
    held_out, texts = sorted(filter(corpus.is_held_out, sources)), corpus.training_texts(sources)
    random.Random(args.seed).shuffle(texts)
    tokenizer = corpus.train_tokenizer(texts, VOCAB)
    stream = corpus.encode(tokenizer, texts).to(device)
    unseen = corpus.encode(tokenizer, [sources[name] for name in held_out]).to(device)
    windows = unseen.unfold(0, args.length + DRAFTS, args.length)
    windows = windows[:: math.ceil(len(windows) / (8 * args.batch))]  # at most 8 batches, so a small run stays short
    model = Miniature().to(device)
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out) as trial:  # If saving fails, it should do so before the training.
        export.save(model, tokenizer, Path(trial))

    ready = time.monotonic()
    print(f"{len(stream):,} tokens to train on and {len(unseen):,} held out, in {ready - start:.1f} s", flush=True)
    seconds = max(args.seconds - (ready - start), args.seconds / 2)
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
    try:
        steps = train(model, stream, batch=args.batch, length=args.length, seconds=seconds)
        trained = time.monotonic()
    finally:
        (args.out / "provenance.json").unlink(missing_ok=True)
        export.save(model, tokenizer, args.out)

    torch.set_float32_matmul_precision("highest")
    scores = {
        "before_quantisation": evaluate(model, windows),
        "after_quantisation": evaluate(export.load(args.out).to(device), windows),
    }
    provenance = {
        "version": 1,
        "name": f"Miniature of {export.ORIGINAL}'s architecture",
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "corpus": {
            "source": f"Python {platform.python_version()}: the standard library and pydoc_data",
            "licence": "PSF-2.0. Copyright (c) 2001 Python Software Foundation; All Rights Reserved",
            "files": len(sources) - len(held_out),
            "tokens": len(stream),
        },
        "training": {
            "card": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "torch": torch.__version__,
            "seconds": round(trained - ready, 1),
            "steps": steps,
            "tokens": steps * args.batch * args.length,
            **{key: getattr(args, key) for key in ("batch", "length", "seed")},
        },
        "held_out": {"files": held_out, "tokens": len(windows) * args.length, **scores},
    }
    export.write_json(args.out / "provenance.json", provenance)
    print(f"{steps} steps; {scores}\nWrote {args.out} after {time.monotonic() - start:.1f} s", flush=True)


if __name__ == "__main__":
    # Not cuDNN's attention, which builds a plan for each new shape.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        main()
