"""Reproduce notebook 04: under DeepSpeed 0.14.2, offloaded gradients meet a norm that is on the GPU."""

from pathlib import Path

import plain
import pytest
from layouts import SHARED_GPU

import nbkit

PIN = "deepspeed==0.14.2"
WHEEL = Path(__file__).parents[2] / "gpu-wheels" / "pins" / "deepspeed-0.14.2-py3-none-any.whl"
JOB = """
from transformers import AutoModelForCausalLM

zero = {"stage": 3, "reduce_bucket_size": 50_000, "stage3_param_persistence_threshold": 0}
config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.5,
    "zero_optimization": zero | {"offload_optimizer": {"device": "cpu"}},
    "zero_allow_untested_optimizer": True,
    "zero_force_ds_cpu_optimizer": False,
}
model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(device).train()
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)[0]
ids = (torch.arange(32).view(2, 16) + 32 * rank).to(device)

def step():
    loss = engine(input_ids=ids, labels=ids).loss
    engine.backward(loss)
    engine.step()
    return loss.item()
"""
FLOAT_NORM = """
clip = engine.optimizer.unscale_and_clip_grads
engine.optimizer.unscale_and_clip_grads = lambda group, norm: clip(group, float(norm))
"""

pytestmark = pytest.mark.skipif(not WHEEL.exists(), reason=f"needs {PIN} from `make gpu-wheels`")


def build(ranks):
    ranks.run(f"folder = {str(nbkit.tiny('tiny-llama'))!r}\n{JOB}")


def mean_losses(ranks, steps):
    return [sum(ranks.run("step()")) / ranks.world_size for _ in range(steps)]


def test_device_mismatch(launch, in_plain_process, layout):
    ranks = launch(layout, rehearse_on="sim", pins=[PIN])
    build(ranks)
    with pytest.raises(nbkit.RankError, match=r"(?s)unscale_and_clip_grads.*Expected all tensors to be on the same"):
        ranks.run("step()")
    table = ranks.partitions()
    assert set(table.optimizer_device) == {"cpu"} and table.param_device.str.startswith(ranks.device).all()

    job = plain.Job(
        folder=str(nbkit.tiny("tiny-llama")),
        input_ids=[list(range(16 * row, 16 * row + 16)) for row in range(2 * layout.world_size)],
        optimizer="SGD",
        lr=0.1,
        max_grad_norm=0.5,
        steps=4,
    )
    expected = pytest.approx(in_plain_process(plain.train, job).losses, abs=2e-4)
    build(ranks.restart())
    ranks.run(FLOAT_NORM)
    assert mean_losses(ranks, job.steps) == expected, f"{PIN} with a float norm differs from one process."
    build(ranks.switch(pins=[]))
    assert mean_losses(ranks, job.steps) == expected, "The installed DeepSpeed differs from one process."


@pytest.mark.parametrize("layout", [SHARED_GPU], ids=str)
def test_stuck_under_a_pin(launch, layout):
    ranks = launch(layout, rehearse_on="sim", pins=[PIN])
    build(ranks)
    with pytest.raises(nbkit.StuckError, match=r"rank 0 waits in .*: loss = engine\(input_ids=ids"):
        ranks.run("if rank == 0: step()", timeout=30)
