"""Say which DeepSpeed release a setup's tensor parallelism needs. Imports no DeepSpeed, so the kernel can ask."""

from packaging.version import Version

from ...errors import SetupError

# Before this release, `deepspeed.initialize` takes `autotp_size` but does not follow the model's own plan.
TP_SINCE = Version("0.18.9")
STAGE_3_TP_SINCE = Version("0.19.4")


def release_of(version: str) -> Version:
    """Parse a version, without the suffix that a build from source adds."""
    return Version(version.partition("+")[0])


def tp_refusal(version: str, stage: int) -> str:
    """Return why nbkit cannot build a tensor-parallel engine on this release, or "" if it can."""
    needed = STAGE_3_TP_SINCE if stage == 3 else TP_SINCE
    if release_of(version) >= needed:
        return ""
    what = "TP at stage 3" if stage == 3 else "TP"
    return (
        f"{what} needs DeepSpeed {needed} or later, and these ranks have {version}. "
        f'Use tp=1, or launch with pins=["deepspeed=={needed}"].'
    )


def check_tp(version: str, stage: int, tp: int) -> None:
    """Raise `SetupError` if this release cannot build the stage with this TP size."""
    if tp > 1 and (refusal := tp_refusal(version, stage)):
        raise SetupError(f"tp={tp} is refused: {refusal}")
