"""Run tests/gpu with this Python, offline, and print a report. This is `make test-gpu`.

What this Python lacks is installed from gpu-wheels/ into a temporary folder, which also takes every cache.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_wheels import PINS, ROOT, WHEELS, requirements_of_nbkit, requirements_of_wheel

LIMIT_SECONDS = 480  # for one GPU; with more, the checks between GPUs get as much again
STOP_SECONDS = 15  # the end of the limit, in which pytest closes its ranks and prints the failures
SITE = "site-packages"  # by this name nbkit tells a library's lines from the user's
RELEASES = ["torch", "triton", "deepspeed", "transformers", "accelerate", "peft", "ipyparallel", "ipykernel", "numpy"]
PROBE = """
import json, torch
gpus, why_none = [], ""
try:
    torch.cuda.init()
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        text = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
        gpus.append({"uuid": str(gpu.uuid), "text": text})
except (AssertionError, RuntimeError) as error:
    why_none = str(error).partition(". ")[0]
build = f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
if torch.version.cuda and torch.distributed.is_nccl_available():
    build += ", NCCL " + ".".join(map(str, torch.cuda.nccl.version()))
print(json.dumps({"gpus": gpus, "why_none": why_none, "build": build}))
"""


class CannotRun(Exception):
    """A reason why the checks did not start."""


def output_of(command: list[str], what: str, environ: dict[str, str] | None = None) -> str:
    """Return what the command prints. If it fails, raise with `what` and its last lines."""
    try:
        done = subprocess.run(command, env=environ, capture_output=True, text=True, errors="replace", timeout=120)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotRun(f"{what}: {error}") from None
    if done.returncode:
        raise CannotRun("\n".join([f"{what}:", *done.stderr.strip().splitlines()[-5:]]))
    return done.stdout.strip()


def driver_version() -> str:
    """Return the NVIDIA driver's version, or why it is unknown."""
    try:
        return output_of(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], "").partition("\n")[0]
    except CannotRun:
        return "unknown: nvidia-smi is missing or fails"


def commit() -> str:
    """Return the commit of this checkout, or why it is unknown."""
    try:
        return output_of(["git", "-C", str(ROOT), "describe", "--always", "--dirty"], "")
    except CannotRun:
        return "unknown: git is missing, or this is no checkout"


def describe_machine() -> dict[str, str]:
    """Return the report's lines that need no library."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return {
        "commit": commit(),
        "machine": f"{platform.platform()}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB",
        "Python": f"{platform.python_version()} ({sys.executable})",
        "driver": driver_version(),
    }


def installed_version(name: str, path: list[str]) -> str | None:
    """Return the release of a package that comes first on `path`."""
    return next((found.version for found in importlib.metadata.distributions(name=name, path=path)), None)


def missing_wheels(requirements: list[str]) -> list[Path]:
    """Return the wheels for the requirements that this Python does not meet, and likewise for their dependencies.

    pip's resolver would also check the machine's own packages, and fail offline on any conflict among them.
    """
    from packaging.requirements import Requirement  # pytest depends on it
    from packaging.tags import sys_tags
    from packaging.utils import canonicalize_name, parse_wheel_filename

    supported, available = set(sys_tags()), {}
    for wheel in WHEELS.glob("*.whl"):
        name, version, _, tags = parse_wheel_filename(wheel.name)
        if tags & supported:
            available[name] = version, wheel

    chosen, unmet, waiting = [], [], list(requirements)
    while waiting:
        requirement = Requirement(waiting.pop())
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        own = installed_version(requirement.name, sys.path)
        if own and requirement.specifier.contains(own, prereleases=True):
            continue
        version, wheel = available.get(canonicalize_name(requirement.name), (None, None))
        if wheel is None or not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{requirement.name}{requirement.specifier}" + (f" (it has {own})" if own else ""))
        elif wheel not in chosen:
            chosen.append(wheel)
            waiting += requirements_of_wheel(wheel)
    if unmet:
        raise CannotRun(
            f"This Python lacks {', '.join(sorted(set(unmet)))}, and {WHEELS.name}/ has no such wheel for it. "
            "Install them, or run `make gpu-wheels` where there is a network and copy that folder here."
        )
    return sorted(chosen)


def describe_wheels(wheels: list[Path]) -> str:
    """Say how many packages come from wheels, and which of them hide an older release in this Python."""
    names = [wheel.name.partition("-")[0] for wheel in wheels]
    hidden = [f"{name} {version}" for name in names if (version := installed_version(name, sys.path))]
    return f"{len(names)} packages" + (f", in place of this Python's {', '.join(hidden)}" if hidden else "")


def offline_environ(scratch: Path) -> dict[str, str]:
    """Return the variables that keep the checks off the network, and their files in `scratch`."""
    ignored = ("PIP_", "PYTEST_", "NBKIT_", "TORCH_ALLOW_TF32")
    environ = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
    path = [str(ROOT), str(scratch / SITE), os.environ.get("PYTHONPATH")]
    return environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "PATH": os.pathsep.join([*os.get_exec_path(), str(scratch / SITE / "bin")]),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_FIND_LINKS": PINS.as_uri(),  # a URI, because pip splits this variable at spaces
        "HF_HUB_OFFLINE": "1",
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32 rounds by more than the tolerances allow
        "NBKIT_CACHE": str(scratch / "nbkit"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TORCH_EXTENSIONS_DIR": str(scratch / "extensions"),
        "MPLCONFIGDIR": str(scratch / "matplotlib"),
    }


def set_up(device: str, scratch: Path, facts: dict[str, str]) -> list[str]:
    """Install what is missing into `scratch`, and add to the report's `facts`. Returns the UUIDs of the GPUs to use."""
    environ, site = offline_environ(scratch), scratch / SITE
    probe = json.loads(output_of([sys.executable, "-c", PROBE], "torch does not start").splitlines()[-1])
    facts["torch build"] = probe["build"]
    facts["GPUs"] = "; ".join(gpu["text"] for gpu in probe["gpus"]) or f"none ({probe['why_none']})"
    try:
        if device == "cuda" and not probe["gpus"]:
            raise CannotRun("torch sees no GPU. `make test-gpu DEVICE=cpu` rehearses the check without one.")
        if not installed_version("pytest", sys.path):
            raise CannotRun("This Python lacks pytest. Install it.")
        if wheels := missing_wheels(requirements_of_nbkit()):
            install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", f"--target={site}"]
            output_of([*install, *map(str, wheels)], "pip cannot install the wheels", environ)
        facts["from wheels"] = describe_wheels(wheels)
    finally:
        versions = {name: installed_version(name, [str(site), *sys.path]) for name in RELEASES}
        facts["releases"] = ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())
    return [gpu["uuid"] for gpu in probe["gpus"]] if device == "cuda" else []


def run_checks(gpus: list[str], scratch: Path, deadline: float, options: list[str]) -> int:
    """Run pytest until it ends or the deadline comes. Returns its exit status."""
    folder = ROOT / "tests" / "gpu"
    own_options = [f"--gpus={','.join(gpus)}", f"--results={scratch / 'results.json'}"]
    command = [sys.executable, "-m", "pytest", str(folder), *own_options, *options]
    pytest = subprocess.Popen(command, env=offline_environ(scratch), stdin=subprocess.DEVNULL, process_group=0)
    try:
        return pytest.wait(deadline - STOP_SECONDS - time.monotonic())
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        pytest.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            pytest.wait(STOP_SECONDS - 3)
        return 1
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pytest.pid, signal.SIGKILL)  # the ranks end by themselves when their kernel does


def format_results(results: dict[str, dict]) -> list[str]:
    """Return a line for each check that ran, with the cause of a failure, and one for each reason to skip."""
    lines, skipped = [], {}
    for name, result in results.items():
        if result["outcome"] == "skipped":
            skipped.setdefault(result["reason"], []).append(name.partition("[")[0])
            continue
        lines.append(f"{result['outcome']:<8}{result['seconds']:5.0f} s  {name}")
        if result["reason"]:
            lines.append(f"{'':<19}{result['reason']}")
    for reason, names in skipped.items():
        lines.append(f"skipped {len(names)}, {reason}: {', '.join(dict.fromkeys(names))}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options, such as -k, go to pytest.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses the check")
    arguments, pytest_options = parser.parse_known_args()
    start, facts = time.monotonic(), describe_machine()
    results, problem, status = {}, "", 1
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        try:
            gpus = set_up(arguments.device, scratch, facts)
        except CannotRun as error:
            problem = f"Nothing ran. {error}"
        except Exception as error:  # the report is printed whatever goes wrong
            problem = f"Nothing ran. The set-up raised {error!r}"
        else:
            facts["set-up"] = f"{time.monotonic() - start:.0f} s"
            limit = LIMIT_SECONDS * (2 if len(gpus) > 1 else 1)
            status = run_checks(gpus, scratch, start + limit, pytest_options)
            if (scratch / "results.json").exists():
                results = json.loads((scratch / "results.json").read_text())
            if not results:
                problem = f"Nothing ran. pytest ended with status {status}; its output is above."
            elif any(result["outcome"] in ("STOPPED", "not run") for result in results.values()):
                problem = f"The check stopped before its end. It has a limit of {limit} s."

    title = "nbkit GPU check" if arguments.device == "cuda" else "nbkit GPU check, rehearsed on the CPU"
    outcomes = [result["outcome"] for result in results.values()]
    counts = ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in sorted(set(outcomes)))
    verdict = f"{'FAILED' if status else 'PASSED'} in {time.monotonic() - start:.0f} s"
    print(f"\n--- {title}: paste from here into a bug report ---")
    print(*(f"{name + ':':<13}{value}" for name, value in facts.items()), sep="\n")
    print("", *format_results(results), *filter(None, [problem]), sep="\n")
    print(f"{verdict}: {counts}" if counts else verdict)
    return 1 if status else 0


if __name__ == "__main__":
    sys.exit(main())
