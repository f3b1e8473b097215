import os
import sys
from pathlib import Path

import pytest

from nbkit import SSH, RankError, SetupError

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("tidy")]
LAB = Path(os.environ["NBKIT_LAB"])
SUM = "t = torch.ones(1); dist.all_reduce(t); t.item()"


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        (["alpha", "gone"], r"(?s)gone cannot be reached over SSH.*No route to host"),
        (["stranger"], r"(?s)stranger cannot be reached over SSH.*Host key verification failed"),
        (["absent@beta"], r"(?s)absent@beta cannot be reached over SSH.*Permission denied"),
        (SSH(["beta"], python="~/no/python"), r"beta cannot run nbkit with ~/no/python\. .* python="),
        (SSH(["beta"], python=f"python; touch {LAB}/ran"), "beta cannot run nbkit"),
    ],
)
def test_a_host_that_cannot_be_used(launch, cluster, message):
    with pytest.raises(SetupError, match=message):
        launch(cluster=cluster)
    assert not (LAB / "ran").exists()


def test_an_environment_without_nbkit_or_with_other_releases(launch):
    (info := LAB / "older" / "peft-0.8.2.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: peft\nVersion: 0.8.2\n")
    python = LAB / "older" / "python"
    python.touch(0o755)
    python.write_text(f'#!/bin/sh\necho A banner; PYTHONPATH={info.parent}:$PYTHONPATH exec {sys.executable} "$@"')
    with pytest.raises(SetupError, match=r"on beta differs from the kernel's: peft 0\.8\.2 there, [\d.]+ here\."):
        launch(cluster=SSH(["beta"], python=python))
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S "$@"')
    with pytest.raises(SetupError, match=r"(?s)beta cannot run nbkit.*No module named 'nbkit'"):
        launch(cluster=SSH(["beta"], python=python))
    with pytest.raises(SetupError, match="On alpha: device='cuda', but torch sees no GPU"):
        launch(cluster=["alpha"], device="cuda")


def test_a_hostfile_with_the_kernels_machine_first_and_a_host_whose_connection_ends(launch, lab, tmp_path):
    (tmp_path / "hostfile").write_text("localhost slots=1\nbeta slots=2\n")
    ranks = launch(world_size=3, cluster=SSH(tmp_path / "hostfile", directory="~"))
    assert ranks.run("import os; os.uname()[1], os.getcwd()") == [
        (h, str(Path.home())) for h in ("login", "beta", "beta")
    ]
    assert ranks.run(SUM) == [3] * 3
    with pytest.raises(SetupError, match="world_size=4 is more than the hostfile's 3 slots"):
        ranks.switch(world_size=4)
    session = "next(p for p in __import__('psutil').Process().parents() if p.name().startswith('sshd'))"
    with pytest.raises(RankError, match="The host beta is lost"):
        ranks.run(f"rank == 2 and ({session}.kill(), __import__('time').sleep(99)); dist.barrier()", timeout=15)


def test_a_host_drops_off_the_network_in_the_middle_of_a_cell(launch, lab, eventually):
    ranks = launch(cluster=["alpha", "beta"])
    with pytest.raises(RankError, match="The host beta is lost: it has not answered"):
        ranks.run(
            f"import os; rank and os.system('{lab.run('which', 'ip')} link set wire down'); dist.barrier()", timeout=60
        )
    try:
        assert eventually(lambda: not lab.processes("alpha") + lab.processes("beta"))
        with pytest.raises(SetupError, match="beta cannot be reached"):
            ranks.restart()
    finally:
        lab.run("ip", "-n", "beta", "link", "set", "wire", "up")
        lab.run("ip", "neighbour", "flush", "all")
    assert ranks.restart().run(SUM) == [2, 2]
