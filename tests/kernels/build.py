"""Compile the kernels for a card that is not here, and print what each needs, as JSON lines.

python -m tests.kernels.build 90
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from qwlab.kernels import TRITON, launch
from qwlab.ops.attention import split_heads
from qwlab.ops.quant import QuantWeight
from qwlab.ops.types import SEAT_WIDTH, Pages, Seats, Slots
from qwlab.ops.weights import Bank, Projection
from qwlab.spec import ExpertSpec

from . import cases

CARDS = {80: (108, 166_912), 86: (82, 101_376), 89: (128, 101_376), 90: (132, 232_448)}
CARDS |= {100: (148, 232_448), 120: (170, 101_376)}  # processors, and bytes of shared memory
TENSOR_COLUMNS = 512


def pretend(capability, report):
    """From now on a launch only compiles, and cuBLAS does nothing."""

    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return capability

        def get_current_stream(self, device):
            return 0

    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, **options):
        kernel = run(self, *args, **{**options, "warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            report(kernel, {name: value for name, value in options.items() if name.isupper()})

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    launch._describe = lambda device: launch.Card(capability, *CARDS[capability])
    torch.mm = torch.addmm = lambda *args, **options: None
    cases.DEVICE, cases.DTYPE = torch.device("cpu"), torch.bfloat16


def disassemble(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def needs_of(kernel, constants):
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", disassemble(kernel, "-res-usage")).groups())
    needs = {"kernel": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack}
    # A left operand that is shallower than its layout gives wrong sums (triton-lang/triton#11691).
    operands = re.findall(r"tt\.dot .*?: tensor<\d+x(\d+)x.*?kWidth = (\d+)", kernel.asm["ttgir"])
    assert all(int(depth) >= 4 * int(width) for depth, width in operands), f"{kernel.name} is miscompiled: {constants}"
    return needs | {"columns": getattr(kernel.metadata, "tmem_size", None) or 0, "constants": constants}


def print_needs(kernel, constants):
    print(json.dumps(needs_of(kernel, constants)), flush=True)


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def unwritten_matrix(*shape, format="plain"):
    """Compiling reads no weights, so full-size ones cost nothing."""
    *stack, n, k = shape
    if (kind := cases.FORMATS[format]) is None:
        return empty(*shape)
    bits, group = kind["bits"], kind["group"]
    span, factors = max(group, 128 // bits), empty(*stack, 1, n, dtype=torch.float32) if kind.get("factors") else None
    scales = empty(*stack, k // group, n, dtype=torch.float16 if factors is None else torch.uint8)
    order = empty(*stack, k, dtype=torch.int32) if kind.get("order") else None
    codes = empty(*stack, k // span, n, span * bits // 16, dtype=torch.int16)
    return QuantWeight(
        codes, scales, scales if kind.get("zeros") else None, order, bits, kind.get("coding", "int"), factors
    )


def launch_projections():
    for tokens in (1, 8):
        x = empty(tokens, 2048)
        TRITON.linear(x, Projection((empty(12352, 2048),)), norm=cases.norm(2048))
        TRITON.linear(empty(tokens, 8192), Projection((empty(2048, 4096),)), gated=True, residual=x)
    ids = empty(16, dtype=torch.int32)
    TRITON.lora(empty(1, 2048), Bank(empty(16, 2048), empty(9216, 16), ids), ids, norm=cases.norm(2048))
    for format, tokens in [("int4", 1), ("int4", 300), ("int8 zeros", 300), ("fp8", 1), ("nvfp4", 1)]:
        TRITON.linear(empty(tokens, 5120), Projection((cases.matrix(17408, 5120, format=format),)))
    for format in ("int4", "fp8", "nvfp4"):
        TRITON.linear(empty(1, 6144), Projection((cases.matrix(5120, 6144, format=format),)))


def launch_experts():
    for spec, format, sizes in [
        (cases.HEADLINE_EXPERTS, "int4", (1, 32, 1024, 8192)),
        (ExpertSpec(128, 8, 768), "plain", (1, 8192)),
        (cases.HEADLINE_EXPERTS, "int4 zeros order", (32,)),
        *[(cases.HEADLINE_EXPERTS, format, (1, 8192)) for format in ("fp8", "nvfp4", "q2_k", "iq4")],
    ]:
        for tokens in sizes:
            h = empty(tokens, 2048)
            TRITON.moe(h, cases.experts(2048, spec, format), spec, residual=h)


def launch_mixers():
    for spec in (cases.HEADLINE_ATTENTION, cases.attention_spec(16, 8, 128, 128, gated=False)):
        batch = cases.make_batch([(5, 1), (0, 70)], rope=spec.rope)
        qkv = empty(71, (spec.heads * (1 + spec.gated) + 2 * spec.kv_heads) * spec.head_dim)
        pages = Pages(*empty(2, 8, 16, spec.kv_heads, spec.head_dim))
        TRITON.rotate_and_store(qkv, cases.attention_weights(spec), spec, pages, replace(batch, shifts=batch.seats))
        q = TRITON.rotate_and_store(qkv, cases.attention_weights(spec), spec, pages, batch)
        TRITON.attend(q, split_heads(qkv, spec)[1], pages, batch)
        TRITON.attend(q[:4], None, pages, replace(batch, decodes=4, width=4, chunks=batch.chunks[:0]))
    spec = cases.HEADLINE_DELTA
    arguments = cases.delta_inputs(71, spec), cases.delta_weights(spec), spec, cases.delta_slots(3, spec), batch
    TRITON.delta_step(*arguments, empty(71, 4096))
    TRITON.delta_scan(*arguments, empty(71, 4096))
    slots = arguments[3]._replace(journal=empty(4, sum(spec.journal_parts), dtype=torch.float32))
    drafted = replace(batch, decodes=4, width=4)
    TRITON.delta_step(*arguments[:3], slots, drafted, empty(71, 4096))
    slots = slots._replace(updates=empty(3, 16, sum(spec.update_parts), dtype=torch.float32))
    TRITON.delta_commit(blocks := Slots(*(pool[None] for pool in slots)), spec, drafted)
    TRITON.delta_defer(*arguments[:3], slots, replace(batch, deferred=batch.seats), empty(71, 4096))
    TRITON.delta_flush(blocks, spec, batch.chunks, batch.seats)


def launch_offloading():
    spec = cases.HEADLINE_EXPERTS
    (weights,) = cases.offloaded([cases.experts(2048, spec)], 7000)
    weights.cache.long_step, weights.cache.leads = 1024, True
    for tokens in (1, 32, 8192):
        TRITON.moe(empty(tokens, 2048), weights, spec, residual=None)


def launch_fp8_pages():
    spec, batch = cases.HEADLINE_ATTENTION, cases.make_batch([(5, 1), (0, 70)], rope=cases.HEADLINE_ATTENTION.rope)
    batch, pages = cases.narrowed(batch, Pages(*empty(2, 8, 16, spec.kv_heads, spec.head_dim)))
    qkv = empty(71, 2 * (spec.heads + spec.kv_heads) * spec.head_dim)
    q = TRITON.rotate_and_store(qkv, cases.attention_weights(spec), spec, pages, batch)
    TRITON.attend(q, split_heads(qkv, spec)[1], pages, batch)
    TRITON.attend(q[:4], None, pages, replace(batch, decodes=4, width=4, chunks=batch.chunks[:0]))


def launch_sampling():
    logits, ids = empty(1, 248_320, dtype=torch.float32), empty(2, dtype=torch.int32)
    seen = empty(1, 248_320, dtype=torch.int8)
    seats = Seats(empty(1, SEAT_WIDTH, dtype=torch.int32), None, logits, seen, seen.view(torch.uint8))
    TRITON.read_cursors(ids, ids, ids, seats)
    TRITON.sample(logits, ids, ids, seats, ids)
    TRITON.likeliest(logits, 5)


if __name__ == "__main__":
    pretend(int(sys.argv[1]), print_needs)
    cases.matrix = unwritten_matrix
    for part in (
        launch_projections,
        launch_experts,
        launch_mixers,
        launch_offloading,
        launch_fp8_pages,
        launch_sampling,
    ):
        part()
    for kind, tokens in (("decode", 40), ("decode", 200), ("prefill", 1000)):
        with TRITON.invariant(kind):
            for n in (2048, 12352):
                TRITON.linear(empty(tokens, 2048), Projection((empty(n, 2048),)))
