"""`Ranks.verify`: step fresh ranks and one plain process side by side."""

import contextlib
import copy
import itertools
import math
from typing import Any

import pandas as pd
from tqdm import tqdm

from ..config.setup import OFFLOAD_KEYS, offload_device
from ..errors import SetupError, TooLargeError
from ..preflight import Request, ask
from ..runtime import placement as devices
from ..runtime.output import StatusLine
from ..runtime.world import Group
from ..table.frame import assemble
from ..training.data import Feed
from .plot import verdict

SKIPPED_STEPS = 40  # fp16 halves its loss scale at each, from 2¹⁶ or 2³²; a warm-up starts at a rate of 0


def _gather_all(group: Group, what: str) -> dict[str, Any]:
    pieces = ask(group, "inspection:every_piece", what, limit=math.inf)
    return {name: assemble([of[name] for of in pieces]) for name in pieces[0] if all(name in of for of in pieces)}


def _check_memory(request: Request, gpus: list[dict[str, Any] | None]) -> None:
    assert request.setup and request.facts
    facts, placement = request.facts, request.placement
    # In fp32: weights, gradients, Adam's state and a copy; and what the ranks send, three times on its way.
    needed = 16 * facts.numel + 40 * facts.trainable
    if not placement.cluster:
        needed += facts.host_bytes(request.setup, placement.size, placement.kind == "cuda")
    if needed > (free := devices.free_memory()):
        raise TooLargeError(
            f"verify holds all {facts.numel:,} weights in one process, beside a second set of ranks. That needs "
            f"{tqdm.format_sizeof(needed, 'B')} of host memory, and {tqdm.format_sizeof(free, 'B')} is free. "
            "Verify the same switches on a config of the model with fewer layers."
        )
    sharing = math.ceil(placement.size / len(placement.gpus)) if placement.gpus else 1
    needed = sharing * facts.gpu_bytes(request.setup, placement.size)
    if needed > (free := min((gpu["free"] for gpu in gpus if gpu), default=needed)):
        raise TooLargeError(
            f"verify starts a second set of ranks on the same GPUs. They need {tqdm.format_sizeof(needed, 'B')} or "
            f"more on each, and one has {tqdm.format_sizeof(free, 'B')} free. Call `close()` before `verify()`, or "
            "verify the same switches on a config of the model with fewer layers."
        )


def verify(request: Request, feed: Feed, steps: int, adjusted: bool, gpus: list[dict[str, Any] | None]) -> pd.DataFrame:
    """Compare fresh ranks with one process. `gpus` has the memory of each running rank's GPU."""
    assert request.setup and request.resolved
    _check_memory(request, gpus)
    setup, config = request.setup, copy.deepcopy(request.resolved.config)
    if config.get("managed_gradient_accumulation") is False:
        raise SetupError('verify cannot see gradients under "managed_gradient_accumulation": false. Delete that key.')
    if any(offload_device(config["zero_optimization"], what) == "nvme" for what in OFFLOAD_KEYS):
        raise SetupError(
            'verify\'s ranks would overwrite the NVMe files of yours. Verify with "device": "cpu" instead.'
        )
    if not adjusted and setup.tp > 1:
        config["tensor_parallel"] = setup._config.get("tensor_parallel", {}) | {"autotp_size": setup.tp}
    with contextlib.ExitStack() as stack:
        status, groups = stack.enter_context(StatusLine()), []
        for placement in (request.placement, devices.Placement("cpu", 1)):
            stack.callback((bare := Request(None, placement, request.pins)).release)
            groups.append(bare.start().group)
            stack.callback(groups[-1].stop)
        twins, plain = groups
        ask(twins, "build:build", setup, config, adjusted)
        ask(twins, "gradients:keep", True)
        done, skipped, compared = 0, 0, itertools.count(1)
        comparable = ask(plain, "reference:begin", setup, config, _gather_all(twins, "weight"))[0]
        while comparable and done < steps:
            status.show(f"Verifying step {done + 1} of {steps}…")
            replicas = ask(twins, "reference:observed_step", *feed.next_step(), limit=math.inf)[:: setup.tp]
            overflowed = setup.dtype == "fp16" and math.isnan(replicas[0]["norm"])
            if (overflowed or replicas[0]["lr"] == 0) and skipped < SKIPPED_STEPS:  # no weight has moved
                skipped += 1
                if overflowed:
                    continue
            else:
                done += 1
            kinds = ["last_grad", "weight", *["fp32"] * (setup.dtype != "fp32")]
            tensors = [_gather_all(twins, what) for what in kinds]
            ask(plain, "reference:call", "step", next(compared), replicas, *tensors)
        report = pd.DataFrame(ask(plain, "reference:call", "rows")[0])
    print(verdict(report))
    return report
