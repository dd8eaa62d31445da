"""Runs the command in this process, in an empty folder."""

import re
from pathlib import Path

import pytest

from leanstep._cli.main import main


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        capsys.readouterr()
        assert main(command.split()) == status
        out, err = capsys.readouterr()
        assert err == ""
        return re.sub(" +", " ", out)

    return run


@pytest.fixture
def refused(capsys):
    def refused(command, message):
        before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
        capsys.readouterr()
        assert main(command.split()) == 1
        out, err = capsys.readouterr()
        assert out == ""
        assert re.fullmatch(f"leanstep: .*{message}.*\n", err), err
        assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before

    return refused
