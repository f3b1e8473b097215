"""Notebooks assert their own claims, so running them is the test."""

import json
import re
import socket

import nbformat
import prepare
import psutil
import pytest

from notebooks import NOTEBOOKS, execute

LONG = ("00", "02", "03", "04", "05")  # these load a real model, or start again on a pinned release
ON_THE_OLDEST_RELEASES = ("07",)


def marked_notebook(path):
    marks = [pytest.mark.long] if path.stem.startswith(LONG) else []
    if path.stem.startswith(ON_THE_OLDEST_RELEASES):
        marks.append(pytest.mark.oldest)
    return pytest.param(path, marks=marks, id=path.stem)


def add_solutions(notebook):
    """After each exercise's check, insert its folded solution and the check again. Returns both checks of each."""
    checks = []
    for i, cell in reversed(list(enumerate(notebook.cells))):
        if "solution" in cell.metadata.get("tags", []):
            exercise, check = notebook.cells[i - 2 : i]
            assert "exercise" in exercise.metadata.tags and "check" in check.metadata.tags
            (solution,) = re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)
            notebook.cells[i:i] = map(nbformat.v4.new_code_cell, (solution, check.source))
            checks.append((check, notebook.cells[i + 1]))
    return checks


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout").splitlines()[-1]


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """All that `make workshop` fetches; and after that no other cache, and a proxy that refuses every connection."""
    prepare.fetch()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        yield


@pytest.mark.notebook
@pytest.mark.timeout(900)
@pytest.mark.parametrize("path", [marked_notebook(path) for path in NOTEBOOKS])
def test_it_runs_offline_and_leaves_no_process(path, offline, monkeypatch, eventually):
    def marked():
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("NBKIT_TEST") == path.name]

    monkeypatch.setenv("NBKIT_TEST", path.name)
    notebook = nbformat.read(path, 4)
    checks = add_solutions(notebook)
    assert checks, "every notebook has an exercise"
    execute(notebook)
    for of_starter, of_solution in checks:
        assert printed(of_starter).startswith("Not yet. Hint: ")
        assert printed(of_solution).startswith("Correct.")
    assert eventually(lambda: not marked())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_reads_without_running(path):
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert any(output.get("data", {}).pop("image/png", None) for output in list(outputs))
    text = json.dumps([output.get("text") or output.get("data", {}).get("text/plain") for output in outputs])
    assert not re.search(r"site-packages|/home/|/tmp/|Warning|WARNING", text)
    assert "widgets" not in notebook.metadata
