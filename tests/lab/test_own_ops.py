"""Ops that a caller builds."""

from dataclasses import replace

from qwlab.ops import TORCH, Ops

REQUIRED = "read_cursors rms_norm linear lora rotate_and_store attend delta_step delta_scan delta_commit moe sample"


def test_the_likeliest_tokens_come_from_torch_unless_given():
    ops, compiling = [getattr(TORCH, name) for name in REQUIRED.split()], object()
    assert Ops("torch", *ops) == TORCH
    assert Ops("torch", *ops, compiling) == replace(TORCH, compiling=compiling)
