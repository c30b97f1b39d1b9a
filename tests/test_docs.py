"""The code in the README, the manual and the docstrings runs."""

import doctest
import inspect
import operator
import re
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
import gradtx.testing
from tests.trees import lenient

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FUNCTIONS = {
    name: getattr(module, name)
    for module in (gradtx, gradtx.plot)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_has_an_example_that_runs(name):
    names = {"gradtx": gradtx, "jax": jax, "jnp": jnp, "np": np, "optax": optax}
    text = inspect.getdoc(FUNCTIONS[name])
    example = doctest.DocTestParser().get_doctest(text, names | {"tempfile": tempfile}, name, "", 0)
    with lenient():
        results = doctest.DocTestRunner().run(example)
    # That one needs the CUDA plug-in, and tests/h100 calls it.
    assert (results.attempted or name == "compile_only_devices") and not results.failed


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(p, marks=pytest.mark.slow) for p in PAGES[1:] if code_of(p))],
    ids=lambda page: page.name,
)
def test_the_code_of_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    with lenient():
        for number, block in enumerate(code_of(page), start=1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name_and_no_other():
    listed = re.findall(r"^::: gradtx\.(.+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.M)
    public = {*gradtx.__all__, *(f"plot.{name}" for name in gradtx.plot.__all__)} - {"plot"}
    assert sorted(listed) == sorted({*public, "testing.check_transform", "engine.Scope.full"})


def test_the_list_of_names_has_the_first_line_of_every_docstring():
    text = (ROOT / "docs/api.md").read_text("utf-8").replace("\\|", "|")
    listed = dict(re.findall(r"^\| \[`(.+?)`\]\(.+?\) \| (.+) \|$", text, re.M))
    names = {*gradtx.__all__, *(f"plot.{name}" for name in gradtx.plot.__all__)} - {"plot"}
    assert listed == {
        name: inspect.getdoc(operator.attrgetter(name)(gradtx)).splitlines()[0]
        for name in [*names, "testing.check_transform"]
    }
