"""A script lives under `leanstep run` as it does under plain Python."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest
from support.commands import environment, leanstep, words

from _leanstep_startup import with_request
from leanstep._cli.main import main
from leanstep._launcher.values import setting

PYTHON = shlex.quote(sys.executable)

LIFE = """
import os, random, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
random.seed(1)
import atexit, threading, time
import torch, beside

class Model(torch.nn.Linear):
    pass

def later():
    time.sleep(0.2)
    print("thread", Model.__module__, sys.argv[1:])

torch.manual_seed(0)
model = Model(4, 4)
optimizer = torch.optim.AdamW(model.parameters())
atexit.register(torch.save, model, sys.argv[-1])
threading.Thread(target=later).start()
log = open(sys.argv[-1] + ".log", "w")
log.write("never closed")
print(torch.get_num_threads(), random.random(), torch.rand(1), sys.stdin.read(), __name__)
print(sys.argv[0], sys.path[0], {"transformers", "bitsandbytes", "timm"} & sys.modules.keys())
sys.exit(5)
"""


def test_the_scripts_life_is_that_under_python(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    Path("inner").mkdir()
    Path("inner/beside.py").write_text("")
    Path("inner/a.py").write_text(LIFE)
    line = "inner/a.py -- --set x -m --help --ver --s last.pt"
    plain = subprocess.run(
        [sys.executable, *line.split()], input="typed", capture_output=True, text=True
    )
    files = {path: path.read_bytes() for path in Path().glob("last.pt*")}
    ours = leanstep(f"run -- {line}", 5, input="typed")
    assert ours.stdout == plain.stdout and "in place of" in ours.stderr
    assert len(files) == 2 and {path: path.read_bytes() for path in files} == files


def test_importing_leanstep_imports_nothing_that_imports_torch():
    """Such a module may be the script's first import, and so half-imported when leanstep joins."""
    code = (
        "import sys, torch._dynamo; before = set(sys.modules); import leanstep;"
        "print(*(name for name in sys.modules.keys() - before"
        " if vars(sys.modules[name]).get('torch') is torch))"
    )
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.partition(".")[0] for name in names} - {"torch"} == {"leanstep"}


WAITING = """
import os, signal, sys, time

def note(number, _):
    print(signal.Signals(number).name, flush=True)

for number in (signal.SIGINT, signal.SIGUSR1):
    signal.signal(number, note)
print(os.getpid(), flush=True)
time.sleep(200)
"""


def wait_for_end(process):
    """A process closes its files a moment before it ends, and may then remain as a zombie."""
    deadline = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the script has outlived the command"
            time.sleep(0.01)


@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGKILL])
def test_each_signal_reaches_the_script_once(last):
    Path("a.py").write_text(WAITING)
    options = {"env": environment(), "text": True, "start_new_session": True}
    with subprocess.Popen(words("run a.py"), stdout=subprocess.PIPE, **options) as command:
        try:
            script = psutil.Process(int(command.stdout.readline()))
            for send in (os.kill, os.killpg, os.kill):
                for number in (signal.SIGINT, signal.SIGUSR1):
                    send(command.pid, number)
                    assert command.stdout.readline() == f"{number.name}\n"
            command.send_signal(last)
            assert (command.wait(60), command.stdout.read()) == (-last, "")
            wait_for_end(script)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)


@pytest.fixture
def refused(capfd):
    def refused(line, message):
        assert main(["run", *shlex.split(line)]) == 1
        lines = capfd.readouterr().err.strip().splitlines()
        assert len(lines) == 1 and re.fullmatch(f"leanstep: .*{message}.*", lines[0]), lines

    return refused


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("a.py", "", "a.py never asked"),
        ("a.py", "raise SystemExit(0)", "a.py never asked"),
        ("absent a.py", "", "no script or program absent"),
        ("b.py", "", "no script b.py"),
        (f"{PYTHON} -W ignore -S a.py", "", "python -W ignore -S skips"),
        ("--replace AdamW a.py", "1 / 0", "MODULE.CLASS"),
        ("--replace my.Own=shampoo a.py", "1 / 0", "no optimizer is named 'shampoo'"),
        ("--set cautious=true a.py", "1 / 0", "nearest is 'cautious_decay'"),
        ("--set optim_bits=8 a.py", "1 / 0", "nearest is 'moments'"),
        ("--set colour=red a.py", "1 / 0", "no option 'colour'$"),
        ("-m absent", "", "no module absent"),
        ("-m absent.inner", "", "no module absent"),
        ("--set moments=int3 a.py", "1 / 0", "moments must be"),
        ("--set lr=0.1 a.py", "1 / 0", "lr comes from the script"),
        ("--optimizer adamw --set momentum=0.9 a.py", "1 / 0", "no option 'momentum'"),
    ],
)
def test_refusals(refused, line, code, message):
    Path("a.py").write_text(code)
    refused(line, message)


OWN_CLASS = """
import torch

class Mine(torch.optim.Optimizer):
    def __init__(self, params, pace=0.5):
        super().__init__(params, {"pace": pace})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= group["pace"] * param.grad

weight = torch.zeros(1, requires_grad=True)
weight.grad = torch.ones(1)
optimizer = Mine([weight])
try:
    optimizer.step()
except Exception:
    pass
print(type(optimizer).__module__, weight.item())
"""


def test_the_advice_of_a_refusal_works(refused, capfd):
    Path("a.py").write_text(OWN_CLASS)
    refused(f"sh -c '{PYTHON} a.py; true'", "SGD.* --replace __main__.Mine")
    assert main(["run", "--replace", "a.Mine", "-m", "a"]) == 0
    assert capfd.readouterr().out == "leanstep -0.5\n"


LAUNCHER = """
import os, subprocess, sys

command, own = [sys.executable, "b.py"], {"PYTHONPATH": "own:" + sys.argv[1]}
subprocess.run(command, env=own, check=True)
subprocess.run(iter(["true"]), check=True)
assert len(own) == 1
os.execvpe(sys.executable, command, own)
"""
TRAINER = """
import os, sys
assert "torch" not in sys.modules and os.environ["WAS_CUSTOMIZED"]
from torch import ones, optim
print(optim.AdamW([ones(1)]).defaults["seed"], flush=True)
"""


@pytest.fixture
def trainer():
    Path("b.py").write_text(TRAINER)
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("import os; os.environ['WAS_CUSTOMIZED'] = '1'")


def test_processes_with_a_new_environment_are_reached(trainer, capfd):
    Path("a.py").write_text(LAUNCHER)
    assert main(["run", "--set", "seed=3", "a.py", os.environ.get("PYTHONPATH", "")]) == 0
    assert capfd.readouterr().out == "3\n3\n"


def test_a_shell_script_that_resets_the_path_is_reached(trainer, capfd):
    if not Path(sysconfig.get_path("purelib"), "leanstep.pth").exists():
        pytest.skip("leanstep is not installed, but only on the path")
    Path("outer.sh").write_text("sh inner.sh")
    Path("inner.sh").write_text(f"export PYTHONPATH=own\n{PYTHON} b.py")
    assert main(["run", "--set", "seed=3", "sh", "outer.sh"]) == 0
    assert capfd.readouterr().out == "3\n"


def test_a_programs_status_is_the_commands():
    before = dict(os.environ)
    Path("sh").mkdir()  # as in a checkout of the program
    assert (main(["run", "sh", "-c", "exit 7"]), dict(os.environ)) == (7, before)


def test_a_python_without_leanstep_stops_before_it_trains(capfd):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    assert main(["run", "bare/bin/python", "-c", "import torch"]) == 1
    assert "install leanstep there too" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, "int8") for text in ("int8", "'int8'", ' "int8"')),
        *((text, ("int8", "fp32")) for text in ("int8,fp32", "[int8, fp32]", "('int8','fp32')")),
        *[("1e-4", 1e-4), ("24", 24), ("-1,2.5", (-1, 2.5)), ("True", True), ("false", False)],
        *[("null", None), ("None", None), ("torch.float32", "torch.float32"), ("1 2", "1 2")],
    ],
)
def test_values_as_users_type_them(text, value):
    assert repr(setting(f"key={text}")) == repr(("key", value))


@pytest.mark.parametrize(("given", "rest"), [("", []), ("own", ["own"]), (":own", ["", "own"])])
def test_an_empty_entry_of_pythonpath_still_means_the_working_folder(given, rest):
    environment = with_request({"PYTHONPATH": given.replace(":", os.pathsep)}, "")
    assert with_request(environment, "")["PYTHONPATH"].split(os.pathsep)[1:] == rest
