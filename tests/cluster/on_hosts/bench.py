"""Time a switch beside the first launch, on 2 hosts. Run it under `tests/cluster/lab`."""

import statistics
import time

import nbkit

for name, cluster in (("SSH", ["alpha", "beta"]), ("Slurm", "slurm")):
    start, switches = time.perf_counter(), []
    with nbkit.launch(nbkit.Setup("tiny-qwen2"), 4, cluster=cluster) as ranks:
        ranks.partitions()
        first = time.perf_counter() - start
        for stage in (0, 1, 2, 3) * 2:
            time.sleep(3)
            start = time.perf_counter()
            ranks.switch(stage=stage).partitions()
            switches.append(time.perf_counter() - start)
    middle, worst = statistics.median(switches), max(switches)
    print(f"{name}: first launch {first:.1f} s; switch {middle:.2f} s, {first / middle:.0f}x", end="; ")
    print(f"the worst {worst:.2f} s, {first / worst:.0f}x")
