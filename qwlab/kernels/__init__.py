"""The operations of `qwlab.ops`, with the same signatures, in Triton. None reads the device, so all can be captured."""

from qwlab.kernels import (
    attention,
    delta,
    delta_deferred,
    delta_scan,
    launch,
    likeliest,
    linear,
    lora,
    moe,
    norm,
    rope,
    sample,
)
from qwlab.ops import Ops

TRITON = Ops(
    "triton",
    sample.read_cursors,
    norm.rms_norm,
    linear.linear,
    lora.lora,
    rope.rotate_and_store,
    attention.attend,
    delta.delta_step,
    delta_scan.delta_scan,
    delta.delta_commit,
    moe.moe,
    sample.sample,
    launch.compiling,
    likeliest.likeliest,
    delta_deferred.delta_defer,
    delta_deferred.delta_flush,
    launch.invariant,
)
