"""Random inputs for the ops: small in the interpreter, and at the headline model's widths on a GPU."""

import dataclasses

import torch

from qwlab.ops.attention import rope_table
from qwlab.ops.offload import ExpertCache, ExpertPool
from qwlab.ops.quant import QuantWeight
from qwlab.ops.types import Batch, Pages, Slots
from qwlab.ops.weights import AttentionWeights, DeltaWeights, ExpertWeights, Norm, Projection
from qwlab.spec import AttentionSpec, DeltaSpec, ExpertSpec, RopeSpec
from qwlab.step import Row
from qwlab.worker.inputs import flatten, unpack

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float32
# Against the twin in fp32. One rounding to bf16 is 0.2-0.3%, and the longest op rounds about five times.
TOLERANCE = 1e-2 if GPU else 1e-5

FORMATS = {
    "plain": None,
    "int4": {"bits": 4, "group": 128},
    "int4 zeros order": {"bits": 4, "group": 32, "zeros": True, "order": True},
    "int8": {"bits": 8, "group": 128},
    "q4_0": {"bits": 4, "group": 32},
    "q4_k": {"bits": 4, "group": 32, "zeros": True, "fractions": True},
    "q5_k": {"bits": 8, "group": 32, "zeros": True, "fractions": True},
    "q6_k": {"bits": 8, "group": 16},
    "q2_k": {"bits": 2, "group": 16, "zeros": True, "fractions": True},
    "q3_k": {"bits": 4, "group": 16},
    "iq4": {"bits": 4, "group": 32, "coding": "iq4"},
    "fp8": {"bits": 8, "group": 128, "coding": "float"},
    "nvfp4": {"bits": 4, "group": 16, "coding": "float", "factors": True},
    "int8 zeros": {"bits": 8, "group": 64, "zeros": True},
}


def randn(*shape, scale=1.0, dtype=None):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype or DTYPE)


def norm(width):
    return Norm(1 + randn(width, scale=0.2, dtype=torch.float32), 1e-6)


def matrix(*shape, format="plain"):
    *stack, n, k = shape
    if (kind := FORMATS[format]) is None:
        return randn(*shape, scale=k**-0.5)
    levels, groups = 2 ** kind["bits"], (*stack, k // kind["group"], n)
    codes = torch.randint(levels, shape, device=DEVICE, dtype=torch.uint8)
    scales = ((0.5 + torch.rand(groups, device=DEVICE)) * 3.5 / levels / k**0.5).half()
    zeros = torch.randint(levels // 4, 3 * levels // 4, groups, device=DEVICE) if kind.get("zeros") else None
    if kind.get("fractions"):  # Centred. Weights with a mean would give all experts one output, and sums that cancel.
        zeros = zeros + torch.rand(groups, device=DEVICE) - 0.5
    order = torch.rand(*stack, k, device=DEVICE).argsort().int() if kind.get("order") else None
    coding, factors = kind.get("coding", "int"), None
    if kind.get("factors"):
        scales = torch.randint(127, groups, device=DEVICE, dtype=torch.uint8)  # every e4m3 from 0 to 448
        factors = (0.5 + torch.rand(*stack, 1, n, device=DEVICE)) / 300 / k**0.5
    elif coding == "float":
        codes, scales = codes.masked_fill(codes & 127 == 127, 1), scales.float()  # those two are NaN
    elif coding == "iq4":
        scales /= 16
    return QuantWeight.pack(codes, scales, zeros, order, bits=kind["bits"], coding=coding, factors=factors)


def experts(hidden, spec, format="int4", shared_format="plain"):
    outputs = -(-(2 * spec.shared_width + spec.count + 1) // 16) * 16
    gate, up = (matrix(spec.count, spec.width, hidden, format=format) for _ in range(2))
    down = matrix(spec.count, hidden, spec.width, format=format)
    shared = matrix(hidden, spec.shared_width, format=shared_format) if spec.shared_width else None
    return ExpertWeights(norm(hidden), Projection((matrix(outputs, hidden),)), gate, up, down, shared)


def offloaded(blocks, lines):
    """The blocks' ExpertWeights, with caches that share a pool."""
    stacks = [(weights.gate, weights.up, weights.down) for weights in blocks]
    pool = ExpertPool(stacks, lines, torch.zeros(2, dtype=torch.int64, device=DEVICE))
    return [dataclasses.replace(w, cache=ExpertCache(pool, i, stacks[i])) for i, w in enumerate(blocks)]


def narrowed(batch, pages):
    """The same in 8 bits."""
    room = Pages(*(torch.full_like(pool, torch.nan) for pool in pages))
    return dataclasses.replace(batch, wide_pages=room), Pages(*(pool.to(torch.float8_e4m3fn) for pool in pages))


def attention_spec(heads, kv_heads, dim, turning, *, adjacent=False, qk_norm=True, gated=True):
    frequencies = tuple((1e7 ** -(torch.arange(0, turning, 2) / turning)).tolist())
    return AttentionSpec(heads, kv_heads, dim, RopeSpec(turning, frequencies, 1.1, adjacent), qk_norm, gated)


def attention_weights(spec):
    norms = (norm(spec.head_dim), norm(spec.head_dim)) if spec.qk_norm else (None, None)
    return AttentionWeights(None, None, *norms, None)


def delta_weights(spec, log_rate=-4.0):
    rate, bias = (randn(spec.value_heads, dtype=torch.float32) for _ in range(2))
    conv = randn(4, spec.channels, scale=0.5)
    out = Projection((matrix(2048 if GPU else 16, spec.value_heads * spec.value_dim),))
    return DeltaWeights(None, None, conv, -(rate + log_rate).exp(), bias, norm(spec.value_dim), out)


def delta_inputs(tokens, spec):
    return randn(tokens, spec.channels + spec.value_heads * (spec.value_dim + 2))


def delta_slots(count, spec):
    states = randn(count, spec.value_heads, spec.value_dim, spec.key_dim, scale=0.1, dtype=torch.float32)
    return Slots(states, randn(count, 4, spec.channels))


def make_batch(rows, *, page_size=16, rope=None, snapshots=None, padded=0):
    """`rows` are (position, tokens), decodes first; position -1 is a halted seat. Row i has seat and slot i + 1."""
    inputs = flatten(
        [Row(i + 1, at, [1] * n, snapshots=(snapshots or {}).get(i, ())) for i, (at, n) in enumerate(rows)]
    )
    shape = inputs.shape._replace(tokens=inputs.shape.tokens + padded, chunks=inputs.shape.chunks + bool(padded))
    words = torch.tensor(inputs.pack(shape), dtype=torch.int32, device=DEVICE)
    tokens, positions, seats, prefills, chunks, _ = unpack(words, shape)
    positions[seats < 0] = -1
    needs = [0, *(-(-(at + n) // page_size) for at, n in rows)]
    table = torch.zeros(len(needs), -(-max(needs) // 16) * 16, dtype=torch.int32, device=DEVICE)
    for seat, ids in enumerate((torch.randperm(sum(needs), device=DEVICE) + 1).split(needs)):
        table[seat, : len(ids)] = ids
    turns = rope and rope_table(rope, max(needs) * page_size, DEVICE)
    where = seats, seats.clamp(min=0), table, turns
    return Batch(tokens, positions, *where, shape.decodes, prefills.view(-1, 4), chunks.view(-1, 4))


def filled_pages(rows, batch, spec, page_size=16):
    """Random up to each row's last token, and NaN wherever nothing has been written."""
    shape = int(batch.page_table.max()) + 2, page_size, spec.kv_heads, spec.head_dim
    pages = Pages(*(torch.full(shape, torch.nan, device=DEVICE, dtype=DTYPE) for _ in range(2)))
    for seat, (at, n) in enumerate(rows, 1):
        positions = torch.arange(at + n, device=DEVICE)
        for pool in pages:
            pool[batch.page_table[seat, positions // page_size], positions % page_size] = randn(at + n, *shape[2:])
    return pages


def wide(value):
    """A copy with 16-bit activations and weights in fp32."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype == torch.bfloat16 else value.clone()
    if isinstance(value, tuple):
        items = [wide(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, QuantWeight):
        return type(value)(**{field.name: wide(getattr(value, field.name)) for field in dataclasses.fields(value)})
    return value


def assert_close(got, wanted, tolerance=TOLERANCE):
    """Line by line, so that one wrong token cannot hide among many. NaN must be in the same places."""
    assert got.shape == wanted.shape
    assert torch.equal(got.isnan(), wanted.isnan())
    got, wanted = (t.float().nan_to_num().reshape(len(t), -1) for t in (got, wanted))
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-20)
    assert errors.max() <= tolerance, f"line {errors.argmax()} is off by {errors.max():.2g}"


HEADLINE_ATTENTION = attention_spec(16, 2, 256, 64)
HEADLINE_DELTA = DeltaSpec(16, 32, 128, 128)
HEADLINE_EXPERTS = ExpertSpec(256, 8, 512, 512)
