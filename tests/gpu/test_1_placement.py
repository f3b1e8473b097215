"""Check that ranks are on the GPUs that were asked for, and give their memory back."""

import pytest
from layouts import ONE_RANK, SECOND_GPU, SHARED_GPU, TWO_GPUS

import nbkit

UUID = "str(torch.cuda.get_device_properties(model.lm_head.weight.ds_tensor.device).uuid)"


def test_all_reduce(launch, layout, gpus):
    ranks = launch(layout)
    totals = ranks.run("t = torch.tensor([10.0 + rank], device=device); dist.all_reduce(t); t")
    expected = sum(10 + rank for rank in range(layout.world_size))
    assert [(total.item(), total.device.type) for total in totals] == [(expected, "cpu")] * layout.world_size
    assert set(ranks.run("t.is_cuda")) == {bool(gpus)}
    assert set(ranks.run("'nccl' in dist.get_backend()")) == {bool(gpus) and layout.uses_nccl}


@pytest.mark.cuda
@pytest.mark.parametrize("layout", [SHARED_GPU, TWO_GPUS, SECOND_GPU], ids=str)
def test_each_rank_is_on_its_gpu(launch, layout, gpus):
    ranks = launch(layout, nbkit.Setup("tiny-llama"))
    expected = [gpus[layout.gpus[rank % len(layout.gpus)]] for rank in range(layout.world_size)]
    assert ranks.run(UUID) == expected
    assert ranks.run("torch.cuda.current_device()") == ranks.run("import os; int(os.environ['LOCAL_RANK'])")
    summary = ranks._repr_html_()
    assert all(word in summary for word in ("free", "allocated", "peak"))


@pytest.mark.cuda
def test_auto_takes_the_first_gpu(gpus):
    with nbkit.launch(nbkit.Setup("tiny-llama"), world_size=1) as ranks:
        assert ranks.device == "cuda", repr(ranks)
        assert ranks.run(UUID) == gpus[:1]


@pytest.mark.cuda
def test_restart_frees_gpu_memory(launch):
    ranks = launch(ONE_RANK)
    size = int(0.6 * ranks.run("torch.cuda.mem_get_info()[0]")[0])  # two of these do not fit
    for _ in range(2):
        ranks.run(f"most = torch.empty({size}, dtype=torch.int8, device=device)")
        assert ranks.run("torch.cuda.mem_get_info()[0]")[0] < size
        assert ranks.restart().run("torch.cuda.mem_get_info()[0]")[0] > size
