"""Notebooks assert their own claims, so running them is the test."""

import json
import re

import nbformat
import psutil
import pytest

from notebooks import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.mark.notebook
@pytest.mark.timeout(900)
@each_notebook
def test_it_runs_and_leaves_no_process(path, monkeypatch, eventually):
    def marked():
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("NBKIT_TEST") == path.name]

    monkeypatch.setenv("NBKIT_TEST", path.name)
    execute(nbformat.read(path, 4))
    assert eventually(lambda: not marked())


@each_notebook
def test_it_reads_without_running(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any(output.get("data", {}).pop("image/png", None) for output in list(outputs))
    text = json.dumps([output.get("text") or output.get("data", {}).get("text/plain") for output in outputs])
    assert not re.search(r"site-packages|/home/|/tmp/|Warning|WARNING", text)
    assert "widgets" not in notebook.metadata
