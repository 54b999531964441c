"""From a folder to a ready worker that is inside its budget."""

import logging
from contextlib import nullcontext
from pathlib import Path

import torch

from qwlab.config import Config
from qwlab.errors import BudgetError
from qwlab.loader.metadata import Metadata
from qwlab.loader.tower import load_tower
from qwlab.loader.weights import load_weights
from qwlab.memory import HostWeights, MemoryPlan, choose_dtype, plan_memory
from qwlab.model.comm import ALONE, Comm
from qwlab.model.decoder import Decoder
from qwlab.model.tower import Tower
from qwlab.ops import TORCH
from qwlab.spec import ModelSpec
from qwlab.step import CHUNK
from qwlab.worker.device import choose_ops, free_host_bytes, shares_host_memory
from qwlab.worker.offload import host_weights, move_to_host
from qwlab.worker.settle import expected_weights
from qwlab.worker.worker import DeviceWorker

log = logging.getLogger("qwlab")


def load_worker(
    config: Config, folder: Path, metadata: Metadata, device: torch.device, comm: Comm = ALONE, sharing: int = 1
) -> DeviceWorker:
    """`sharing` ranks divide what the card has free."""
    on_gpu, spec = device.type == "cuda", metadata.spec
    dtype_name = choose_dtype(config, metadata.weight_bytes(4), device.type != "cpu")
    dtype = getattr(torch, dtype_name)
    ops, itemsize = choose_ops(config, spec, device, dtype), dtype.itemsize
    if config.batch_invariant and ops is TORCH:
        log.warning("In plain torch, BATCH_INVARIANT runs one sequence at a time, in steps of %d tokens.", CHUNK)
        config = config.replace(max_num_seqs=1, max_num_batched_tokens=CHUNK)
    # Tensors made in a caller's inference mode could not be written to outside it, and would not count edits.
    with torch.inference_mode(False), torch.cuda.device(device) if on_gpu else nullcontext():
        free = None
        if on_gpu:
            free = (free_host_bytes() if shares_host_memory(device) else torch.cuda.mem_get_info(device)[0]) // sharing
        before = torch.cuda.memory_reserved(device) if on_gpu else 0
        weights, host = expected_weights(config, metadata, itemsize, comm.ranks)
        agree_on_plan(comm, spec, config, dtype_name, free, weights, host=host)  # refuse before reading any weights
        try:
            tensors = load_weights(
                folder, metadata, device=device, dtype=dtype, rank=comm.rank, ranks=comm.ranks, progress=comm.rank == 0,
                offload=move_to_host if host and on_gpu else lambda weights: None,
            )  # fmt: skip
            model = Decoder(tensors, spec, comm)
            host = host_weights(model) if host else None
            held_here = model.nbytes - (host.nbytes if host else 0)
            weights = torch.cuda.memory_reserved(device) - before if on_gpu else held_here
            if spec.vision:
                model.tower = Tower(load_tower(metadata.tower, device, dtype), spec.vision)
            unforeseen = 0
            while True:
                plan = agree_on_plan(comm, spec, config, dtype_name, free, weights, unforeseen, host)
                worker = DeviceWorker(model, ops, plan)
                worker.warm_up()
                if not on_gpu:
                    return worker
                torch.cuda.empty_cache()
                held = comm.most(torch.cuda.memory_reserved(device) - before) + plan.parts["CUDA runtime"]
                if (excess := held - (plan.budget_bytes or 0)) <= 0:
                    worker.spare_bytes = (plan.budget_bytes or 0) - max(held, plan.total_bytes)
                    return worker
                unforeseen += excess + 2**26
                worker.close()
        except torch.OutOfMemoryError as error:
            cause = str(error).partition("\n")[0][:200]
    raise BudgetError(f"The card filled up while the engine started; is another program taking memory? {cause}")


def agree_on_plan(
    comm: Comm,
    spec: ModelSpec,
    config: Config,
    dtype: str,
    free: int | None,
    weights: int,
    unforeseen: int = 0,
    host: HostWeights | None = None,
) -> MemoryPlan:
    """One plan for all ranks, since they share page and slot ids. It fits the tightest. `free` is None off a GPU."""
    plan = plan_memory(
        spec, config, weight_bytes=comm.most(weights), dtype=dtype, on_gpu=free is not None,
        free_bytes=None if free is None else -comm.most(-free), unforeseen_bytes=unforeseen, ranks=comm.ranks,
        host=HostWeights(*map(comm.most, host)) if host else None,
    )  # fmt: skip
    if not plan.fits:
        raise BudgetError(repr(plan))
    return plan
