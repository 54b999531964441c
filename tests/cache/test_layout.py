import pytest


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_pools_take_the_bytes_that_the_layout_counts(start, family, dtype):
    worker = start(family, dtype=dtype).runtime.worker
    pools, plan, layout = worker.pools, worker.plan, worker.pools.layout
    assert sum(tensor.nbytes for tensor in pools.paged.values()) == plan.pages * plan.page_size * layout.token_bytes
    assert sum(tensor.nbytes for tensor in pools.slotted.values()) == plan.slots * layout.slot_bytes
    assert plan.parts["pages"] == sum(tensor.nbytes for tensor in pools.pages)
