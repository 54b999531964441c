"""A pytest plugin for racecheck, which cuBLAS's 16-bit products trip on Hopper. Here those run in fp32."""

import pytest
import torch


def widened(product):
    def run(*operands, out=None, out_dtype=None):
        result = product(*(operand.float() for operand in operands))
        return result.to(out_dtype or operands[0].dtype) if out is None else out.copy_(result)

    return run


@pytest.fixture(autouse=True)
def wide_products(monkeypatch):
    monkeypatch.setattr(torch, "mm", widened(torch.mm))
    monkeypatch.setattr(torch, "addmm", widened(torch.addmm))
