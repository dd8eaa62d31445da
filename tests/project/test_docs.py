"""The README, the pages under docs/ and the docstrings say only what works."""

import doctest
import re
import shlex
import subprocess
import sys
import types

import pytest
import torch
from safetensors.torch import save_file
from support.pages import PAGES, ROOT, blocks, each_page_with

import leanstep
from leanstep._cli.main import main


@each_page_with(None)
def test_every_block_is_of_a_kind_that_is_tested_or_is_no_code(page):
    known = sum(len(blocks(page, kind)) for kind in ("python", "console", "sh", "text"))
    assert known == len(blocks(page, None))


@each_page_with("python")
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for number, code in enumerate(blocks(page, "python"), 1):
            exec(compile(code, f"{page.name}, block {number}", "exec"), vars(module))


def write_the_files_that_commands_name():
    model = torch.nn.Linear(129, 64)
    for name, optimizer in {
        "run.pt": torch.optim.AdamW(model.parameters()),
        "small.pt": leanstep.AdamW(model.parameters(), moments="int8"),
        "optimizer.pt": leanstep.AdamW(model.parameters(), moments="int4"),
    }.items():
        model(torch.ones(129)).sum().backward()
        optimizer.step()
        torch.save({"optimizer": optimizer.state_dict()}, name)
    save_file(model.state_dict(), "model.safetensors")


@each_page_with("console")
def test_console_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_the_files_that_commands_name()
    for code in blocks(page, "console"):
        commands = [shlex.split(line[2:]) for line in code.splitlines() if line.startswith("$ ")]
        assert commands
        for program, *arguments in commands:
            assert program == "leanstep"
            assert main(arguments) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", path.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize(
    "name", [name for name in leanstep.__all__ if ">>>" in getattr(leanstep, name).__doc__]
)
def test_docstring_examples_run(name):
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(leanstep, name), name, globs={}):
        runner.run(example)
    assert runner.tries and not runner.failures


def test_the_manual_builds_with_every_public_name_in_its_reference(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    own = {*dir(leanstep.Optimizer)} - {*dir(torch.optim.Optimizer)} | {"step"}
    names = [*leanstep.__all__, *(f"rules.{name}" for name in leanstep.rules.__all__)]
    names += [f"Optimizer.{name}" for name in own if not name.startswith("_")]
    reference = (tmp_path / "api.html").read_text("utf-8")
    assert [name for name in names if f'id="leanstep.{name}"' not in reference] == []
