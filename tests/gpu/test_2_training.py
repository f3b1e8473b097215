"""Compare the ranks' tables and steps with one plain process."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import plain
import pytest
from layouts import ONE_RANK, SHARED_GPU, TWO_GPUS, TWO_RANKS

import nbkit

STEPS = 3
LORA = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}
BASE = nbkit.Setup("tiny-llama", lr=1e-3, max_grad_norm=0.05)  # low enough that every step clips
SETUPS = {
    "stage0": BASE.replace(stage=0),
    "stage1": BASE.replace(stage=1),
    "stage2": BASE.replace(stage=2),
    "stage3": BASE.replace(stage=3),
    "stage2_offload": BASE.replace(stage=2, offload="optimizer"),
    "stage3_offload": BASE.replace(stage=3, offload="both"),
    "stage3_lora": BASE.replace(stage=3, lora=nbkit.Lora(**LORA)),
    "stage3_bf16": BASE.replace(stage=3, dtype="bf16"),
    "stage2_tp": BASE.replace(stage=2, tp=2),
    "stage3_tp": BASE.replace(stage=3, tp=2),
}
CASES = [
    pytest.param(layout, setup, id=f"{layout}-{name}")
    for layout in (ONE_RANK, SHARED_GPU, TWO_GPUS)
    for name, setup in SETUPS.items()
    if setup.tp <= layout.world_size
]


@dataclass
class Tolerance:
    loss: float  # absolute; the others are relative
    start: float
    norm: float
    exp_avg: float
    update: float  # Adam turns the rounding of a gradient near 0 into a whole step, so this one is the widest


# Wide enough for a GPU's other order of sums. A gradient that is not averaged over the ranks is off by about half.
TOLERANCES = {
    "fp32": Tolerance(loss=2e-4, start=0, norm=2e-3, exp_avg=1e-2, update=5e-2),
    "bf16": Tolerance(loss=2e-2, start=1e-2, norm=5e-2, exp_avg=0.2, update=0.5),
}


def gather(ranks, names, what):
    return {name: ranks.gather(name, what).detach().float().numpy() for name in names}


def assert_close(actual, expected, tolerance, what):
    for name, values in expected.items():
        error, size = np.linalg.norm(actual[name] - values), np.linalg.norm(values)
        assert error <= tolerance * size, f"The {what} of {name} is off by {error:.3g}, where its norm is {size:.3g}."


def assert_shards_add_up(table, weights):
    assert dict(zip(table.parameter, table.full_shape, strict=True)) == {n: w.shape for n, w in weights.items()}
    for (name, _), rows in table.groupby(["parameter", "tp_rank"]):
        copies = 1 if rows.sharded.all() else len(rows)
        assert rows.shard_numel.sum() == copies * math.prod(rows.tp_shape.iloc[0]), name


def assert_devices(table, offload, device):
    parameters = {name.partition(":")[0] for name in table.param_device}
    optimizer = {name.partition(":")[0] for name in table.optimizer_device.dropna()}
    assert parameters == {"cpu" if offload == "both" else device}
    assert optimizer == {device if offload == "none" else "cpu"}


@pytest.mark.parametrize(("layout", "setup"), CASES)
def test_training(launch, in_plain_process, layout, setup):
    # On the CPU, offload moves nothing. The simulated device gives it a second device, at stage 3 only.
    ranks = launch(layout, setup, rehearse_on="sim" if setup.offload == "both" else "cpu")
    tolerance = TOLERANCES[setup.dtype]
    before = gather(ranks, ranks.partitions().parameter.unique(), "weight")
    batches = ranks.run("batch['input_ids'].tolist()")[:: setup.tp]
    job = plain.Job(
        folder=str(nbkit.tiny("tiny-llama")),
        input_ids=[row for batch in batches for row in batch],
        optimizer="AdamW",
        lr=setup.lr,
        max_grad_norm=setup.max_grad_norm,
        steps=STEPS,
        lora=LORA if setup.lora else None,
        adapters={name: values for name, values in before.items() if "lora_A" in name},
    )
    expected = in_plain_process(plain.train, job)
    assert_close(before, expected.before, tolerance.start, "first value")

    steps = ranks.train(STEPS)
    assert steps.loss.tolist() == pytest.approx(expected.losses, abs=tolerance.loss)
    assert steps.grad_norm.tolist() == pytest.approx(expected.norms, rel=tolerance.norm)
    assert_close(gather(ranks, expected.exp_avg, "exp_avg"), expected.exp_avg, tolerance.exp_avg, "first moment")
    updates = {name: values - before[name] for name, values in gather(ranks, expected.after, "fp32").items()}
    expected_updates = {name: values - expected.before[name] for name, values in expected.after.items()}
    assert_close(updates, expected_updates, tolerance.update, "update")

    table = ranks.partitions()
    assert_shards_add_up(table, expected.before)
    assert_devices(table, setup.offload, ranks.device)
    assert table.tp_dim.notna().any() == (setup.tp > 1)
    assert set(table.parameter[table.trainable]) == set(expected.after)


def test_verify(launch, layout):
    report = launch(layout, SETUPS["stage3"]).verify()
    assert len(report) >= 21 and report.ok.all(), report[~report.ok].to_string()  # tiny-llama has 21 parameters


@pytest.mark.parametrize("layout", TWO_RANKS, ids=str)
def test_trace_and_plan(launch, layout):
    ranks = launch(layout, SETUPS["stage3"])
    ranks.train(STEPS)  # stage 3 prefetches once it has recorded a step
    assert {"prefetch", "release"} <= set(ranks.trace().event)
    ranks.run("engine.backward(engine(**batch).loss); engine.empty_partition_cache()")
    columns = ["parameter", "global_rank", "shard_start", "shard_numel", "param_bytes", "grad_bytes", "optimizer_bytes"]
    pd.testing.assert_frame_equal(ranks.partitions()[columns], nbkit.plan(ranks.setup, layout.world_size)[columns])
