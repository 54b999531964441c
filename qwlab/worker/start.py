"""From a folder to a ready Worker that is inside its budget."""

from contextlib import nullcontext
from pathlib import Path

import torch

from qwlab.config import Config
from qwlab.errors import BudgetError
from qwlab.loader.metadata import Metadata
from qwlab.loader.weights import load_weights
from qwlab.memory import RUNTIME_BYTES, MemoryPlan, choose_dtype, plan_memory
from qwlab.model.decoder import Decoder
from qwlab.worker.device import choose_device, choose_ops, release_memory
from qwlab.worker.worker import Worker


def start_worker(config: Config, folder: Path, metadata: Metadata) -> Worker:
    device = choose_device(config)
    on_gpu, spec = device.type == "cuda", metadata.spec
    dtype = getattr(torch, choose_dtype(config, metadata.weight_bytes(4), device.type != "cpu"))
    ops = choose_ops(config, spec, device, dtype)
    with torch.cuda.device(device) if on_gpu else nullcontext():
        release_memory()
        free = torch.cuda.mem_get_info(device)[0] if on_gpu else None
        before = torch.cuda.memory_reserved(device) if on_gpu else 0

        def plan_for(weights: int, unforeseen: int = 0) -> MemoryPlan:
            plan = plan_memory(
                spec, config, weight_bytes=weights, itemsize=dtype.itemsize, on_gpu=on_gpu, free_bytes=free,
                unforeseen_bytes=unforeseen,
            )  # fmt: skip
            if not plan.fits:
                raise BudgetError(repr(plan))
            return plan

        plan_for(metadata.weight_bytes(dtype.itemsize))  # refuse before reading any weights
        try:
            model = Decoder(load_weights(folder, metadata, device=device, dtype=dtype), spec)
            weights = sum(tensor.nbytes for tensor in model.buffers())
            if on_gpu:
                weights = torch.cuda.memory_reserved(device) - before
            unforeseen = 0
            while True:
                worker = Worker(model, ops, plan_for(weights, unforeseen))
                worker.warm_up()
                if not on_gpu:
                    return worker
                torch.cuda.empty_cache()
                excess = torch.cuda.memory_reserved(device) - before + RUNTIME_BYTES - (worker.plan.budget_bytes or 0)
                if excess <= 0:
                    return worker
                unforeseen += excess + 2**26
                worker.close()
        except torch.OutOfMemoryError as error:
            cause = str(error).partition("\n")[0][:200]
    raise BudgetError(f"The card filled up while the engine started; is another program taking memory? {cause}")
