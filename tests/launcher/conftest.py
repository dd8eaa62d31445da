"""Each test runs in an empty folder, and compiles nothing."""

import pytest
import torch


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for a minute
        yield


@pytest.fixture
def said(capsys):
    """A function that returns the lines that leanstep has printed since it was last called."""

    def said():
        lines = capsys.readouterr().err.splitlines()
        return [line.removeprefix("leanstep: ") for line in lines if line.startswith("leanstep: ")]

    return said
