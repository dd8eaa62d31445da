"""Help and mistakes of usage are answered without importing torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import environment

import _leanstep_command
import leanstep
from leanstep._formats.moments import MOMENT_FORMATS
from leanstep._optimizer import registry

ENTRY_POINT = ["-c", "import sys, _leanstep_command; sys.exit(_leanstep_command.main())"]


def python(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    return subprocess.run(command, env=environment(), capture_output=True, text=True)


@pytest.mark.parametrize("start", [["-m", "leanstep"], ["-umleanstep"], ENTRY_POINT], ids=str)
@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("--help", 0, "usage: leanstep"),
        ("run --set moments=int8 -h", 0, "adafactor"),
        ("--version", 0, f"leanstep {leanstep.__version__}"),
        ("convert a.pt", 2, "required: OUT"),
    ],
)
def test_no_torch_is_imported(start, line, status, text):
    result = python(*start, *line.split())
    assert result.returncode == status and text in result.stdout + result.stderr
    imported = re.findall(r"^import time:.*\| +(\S+)$", result.stderr, re.MULTILINE)
    assert "argparse" in imported and "torch" not in imported


def test_another_module_that_imports_leanstep_keeps_its_arguments():
    Path("trainer").mkdir()
    Path("trainer/__init__.py").write_text("import leanstep")
    Path("trainer/__main__.py").write_text("import sys; print(sys.argv[1:])")
    assert python("-m", "trainer", "leanstep", "--help").stdout == "['leanstep', '--help']\n"


def test_the_help_lists_what_the_package_has():
    assert list(_leanstep_command.OPTIMIZER_NAMES) == registry.names()
    assert list(_leanstep_command.MOMENT_FORMATS) == list(MOMENT_FORMATS)
