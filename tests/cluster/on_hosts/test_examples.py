"""The examples that name a cluster, scaled down to the two test hosts."""

import inspect
import re
import sys
from pathlib import Path

import pytest

import nbkit

PAGE = (Path(__file__).parents[3] / "docs" / "clusters.md").read_text()
EXAMPLES = re.findall(r"nbkit\.launch\(.*", "\n".join([PAGE, inspect.getdoc(nbkit.SSH), inspect.getdoc(nbkit.Slurm)]))
HERE = {"gpu1": "alpha", "me@": "root@", "gpu2": "beta", "~/venv/bin/python": sys.executable, "~/project": "~"}
HERE |= {"16,": "4,", "node=8": "node=2", "task=4": "task=1", "400G": "1M"}


@pytest.mark.long
@pytest.mark.usefixtures("tidy")
@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_spreads_its_ranks(code, tmp_path):
    (tmp_path / "hostfile").write_text("alpha slots=2\nbeta slots=2\n")
    for theirs, ours in (HERE | {"hostfile": str(tmp_path / "hostfile")}).items():
        code = code.replace(theirs, ours)
    with eval(code, {"nbkit": nbkit, "setup": nbkit.Setup("tiny-llama")}) as ranks:
        assert ranks.run("import os; os.uname()[1]") == ["alpha", "alpha", "beta", "beta"]
