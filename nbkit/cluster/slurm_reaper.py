"""Submit a Slurm job, and cancel it when told to or when the kernel has gone. Run as a script, in its own session."""

import os
import signal
import subprocess
import sys


def keep(owner: int, options: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # one during sbatch would leave the job behind
    sbatch = subprocess.run(["sbatch", *options], stdout=subprocess.PIPE, text=True)
    if sbatch.returncode:
        return
    job = sbatch.stdout.split()[-1].partition(";")[0]
    try:
        print(job, flush=True)
        while os.getppid() == owner and not signal.sigtimedwait([signal.SIGTERM], 0.2):
            pass
    finally:
        subprocess.run(["scancel", job])


if __name__ == "__main__":
    keep(int(sys.argv[1]), sys.argv[2:])
