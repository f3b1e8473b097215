import shutil
from pathlib import Path

import deepspeed
import pytest
import torch

import nbkit
from nbkit.engines.deepspeed import versions


def test_a_newer_deepspeed_is_read_only_while_its_attributes_are_there(tmp_path, monkeypatch):
    package = shutil.copytree(deepspeed.__path__[0], tmp_path / "ds", ignore=shutil.ignore_patterns("ops", "*.pyc"))
    monkeypatch.setattr(deepspeed, "__version__", "0.20.99")
    monkeypatch.setattr(deepspeed, "__path__", [str(package)])
    monkeypatch.setattr(versions, "check", versions.check.__wrapped__)
    assert len(nbkit.local_partitions(torch.nn.Linear(2, 2))) == 2
    source = Path(package, "runtime/zero/partition_parameters.py")
    source.write_text(source.read_text().replace("ds_tensor", "ds_shard"))
    with pytest.raises(nbkit.SetupError, match=r"0\.20\.99 no longer has ds_tensor, .*pins="):
        nbkit.local_partitions(torch.nn.Linear(2, 2))
