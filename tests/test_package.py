"""What keeps the package readable: its layers, its docstrings and its manual."""

import ast
import contextlib
import doctest
import importlib.util
import inspect
import re
import shutil
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbkit

ROOT = Path(__file__).parents[1]
# A part may import from the layers after its own.
LAYERS = [
    {"explorer", "embeddings"},
    {"ranks", "planning", "checking"},
    {"verification", "magic"},
    {"launcher", "table", "plot"},
    {"views", "pitfalls", "worker"},
    {"processes", "engines"},
    {"config"},
    {"errors", "columns"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def imports(path):
    """The parts of nbkit that a file imports at run time."""
    package, tree = ".".join(path.relative_to(ROOT).parent.parts), ast.parse(path.read_text())
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "TYPE_CHECKING"):
            for node in ast.walk(statement):
                if isinstance(node, ast.ImportFrom):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (
                        f"{base}.{alias.name}".split(".")[1] for alias in node.names if base.startswith("nbkit")
                    )


def test_imports_point_one_way():
    for path in sorted((ROOT / "nbkit").rglob("*.py")):
        if (part := path.relative_to(ROOT / "nbkit").parts[0].removesuffix(".py")) != "__init__":
            for other in set(imports(path)) - {part}:
                assert DEPTH[other] > DEPTH[part], f"{path.name} imports {other}"
                assert other != "worker" or part == "table", path.name  # local_partitions runs on a rank


def public_names():
    owners = {nbkit: nbkit.__all__, nbkit.plot: nbkit.plot.__all__, nbkit.embeddings: nbkit.embeddings.__all__}
    owners[nbkit.Ranks] = [name for name in vars(nbkit.Ranks) if name[0] != "_"]
    return [(name, getattr(owner, name)) for owner, names in owners.items() for name in names]


def docstring_examples(thing):
    return [example.source for example in doctest.DocTestParser().get_examples(inspect.getdoc(thing) or "")]


def test_every_public_name_has_an_example_and_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    for name, thing in public_names():
        assert re.search(rf"\b{name}\b", manual), name
        if callable(thing) or isinstance(thing, property):
            assert docstring_examples(thing), name


def test_links_lead_somewhere():
    for page in [*PAGES, *(ROOT / "notebooks").glob("*.ipynb")]:
        for target in re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs an example beside the files that it names: on a tiny model, for a step or two."""
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(ROOT / "data")
    shutil.copy("data/chat-train.jsonl", "chats.jsonl")
    for name in ("ds_config.json", "zero3.json"):
        shutil.copy("data/zero3.json", name)
    Path("job.log").write_text("RuntimeError: 'weight' must be 2-D")
    Path("train.py").write_text(TRAIN)
    shell = InteractiveShell.instance()

    def cell(code):
        code = code.replace("HuggingFaceTB/SmolLM2-135M", "tiny-llama")
        shell.run_cell(re.sub(r"steps=60(, seeds=\[0\])?", "steps=2, seeds=[0]", code)).raise_error()

    cell("import nbkit")
    yield cell
    cell("'ranks' in globals() and ranks.close()")
    InteractiveShell.clear_instance()


@pytest.mark.long
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p.stem != "clusters"], ids=lambda p: p.stem)
def test_the_manuals_examples_run(page, cell):
    """Those of clusters.md need hosts, and run in tests/cluster."""
    for code in examples(page):
        cell(code.replace("ranks.keep_gradients()", "ranks.restart().keep_gradients()"))


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_docstrings_examples_run(cell):
    """Each on fresh ranks. Those that name a cluster run in tests/cluster."""
    cell("import json; from transformers import AutoModelForCausalLM")
    cell("from nbkit import Lora, Setup; from nbkit.embeddings import compare")
    cell("results = nbkit.embeddings.load('data/smollm2-embeddings')")
    for name, thing in public_names():
        if (code := "".join(docstring_examples(thing))) and "cluster=" not in code:
            cell("ranks = nbkit.launch()" if "run_script" in code else "ranks = nbkit.launch(Setup('tiny-llama'))")
            with pytest.raises(thing) if "# raises" in code else contextlib.nullcontext():
                cell("%%ranks\nimport nbkit\n" * (name == "local_partitions") + code)


TRAIN = """
import datasets, nbkit, transformers, trl
(args,) = transformers.HfArgumentParser(trl.SFTConfig).parse_args_into_dataclasses(
    [*__import__("sys").argv[1:], "--use_cpu", "--bf16=False", "--max_steps=1", "--save_strategy=no", "--loss_type=nll"]
)
texts = datasets.Dataset.from_dict({"text": ["Some text."] * 16})
trl.SFTTrainer(str(nbkit.tiny("tiny-llama")), args, train_dataset=texts).train()
"""
