"""Check that a fault ends in an explanation, a readable table and ranks that restart."""

import pytest
from layouts import ONE_RANK, TWO_GPUS, TWO_RANKS

import nbkit

SETUP = nbkit.Setup("tiny-llama", stage=3)
TENSOR = "import time; t = torch.ones(2, device=device)"
SUM = "t = torch.tensor([10.0 + rank], device=device); dist.all_reduce(t); t.item()"
TIMEOUT = 30  # a wait that nbkit misses ends as a plain RankError, which says where each rank was
# A cell, and what its StuckError has to say.
STUCK = {
    "all_reduce": (
        "x = 1\nif rank == 0: dist.all_reduce(t)",
        r"rank 0 .*all_reduce of 2 float.*line 2: if rank == 0: dist.all_reduce\(t\)",
    ),
    "step": (
        "if rank == 0: engine.backward(engine(**batch).loss)",
        r"rank 0 .*line 1: if rank == 0: engine.backward",
    ),
}
STUCK_ON_NCCL = {
    "float": (
        "if rank == 0:\n    dist.all_reduce(t)\n    float(t[0])",
        r"rank 0 waits in all_reduce.*line (2: dist|3: float)",
    ),
    "different_calls": (
        "dist.broadcast(t, 1) if rank else dist.all_reduce(t)",
        r"(?s)rank 0 .*all_reduce.*rank 1 .*broadcast",
    ),
    "first_call_of_a_group": (
        "g = dist.new_group()\nif rank == 0: dist.all_reduce(t, group=g)\ndist.barrier(g)",
        r"rank 0 waits in all_reduce.*line 2: if rank == 0",
    ),
    "recv": (
        "if rank == 0: dist.recv(t, 1)",
        r"rank 0 waits in recv",
    ),
    "second_recv": (
        "dist.send(t, 0) if rank else dist.recv(t, 1)\nif rank == 0: dist.recv(t, 1)",
        r"rank 0 waits in recv",
    ),
}
STUCK_CASES = [
    *(pytest.param(layout, *case, id=f"{layout}-{name}") for layout in TWO_RANKS for name, case in STUCK.items()),
    *(pytest.param(TWO_GPUS, *case, id=f"{TWO_GPUS}-{name}") for name, case in STUCK_ON_NCCL.items()),
]


def shards(ranks):
    return ranks.partitions()[["parameter", "global_rank", "shard_start", "shard_numel"]].to_dict("records")


def assert_stopped_but_readable(ranks, shards_before):
    with pytest.raises(nbkit.RankError, match=r"restart\(\)"):
        ranks.run(SUM)
    assert shards(ranks) == shards_before
    assert set(ranks.restart().run(SUM)) == {sum(10 + rank for rank in range(ranks.world_size))}


@pytest.mark.parametrize(("layout", "cell", "message"), STUCK_CASES)
def test_stuck(launch, layout, cell, message):
    ranks = launch(layout, SETUP)
    ranks.run(TENSOR)
    before = shards(ranks)
    with pytest.raises(nbkit.StuckError, match=message):
        ranks.run(cell, timeout=TIMEOUT)
    assert_stopped_but_readable(ranks, before)


@pytest.mark.parametrize("layout", TWO_RANKS, ids=str)
def test_slow_rank_is_not_stuck(launch, layout):
    ranks = launch(layout)
    ranks.run(TENSOR)
    assert ranks.run("time.sleep(3 * rank); dist.all_reduce(t); float(t[0])") == [2, 2]
    assert ranks.run("g = dist.new_group(); time.sleep(3 * rank); dist.all_reduce(t, group=g); t[0].item()") == [4, 4]


@pytest.mark.parametrize("layout", TWO_RANKS, ids=str)
def test_one_rank_raises(launch, layout):
    ranks = launch(layout, SETUP)
    ranks.run(TENSOR)
    before = shards(ranks)
    with pytest.raises(nbkit.RankError, match=r"(?s)ZeroDivisionError.*rank 0 .*all_reduce") as caught:
        ranks.run("if rank:\n    1 / 0\ndist.all_reduce(t)", timeout=TIMEOUT)
    assert caught.value.ranks == [1]
    assert_stopped_but_readable(ranks, before)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [ONE_RANK, *TWO_RANKS], ids=str)
def test_device_side_assert(launch, layout):
    ranks = launch(layout, SETUP)
    before = shards(ranks)
    with pytest.raises(nbkit.RankError, match="CUDA cannot be used any more"):
        ranks.run("engine(input_ids=batch['input_ids'] + model.config.vocab_size)", timeout=TIMEOUT)
    assert_stopped_but_readable(ranks, before)
