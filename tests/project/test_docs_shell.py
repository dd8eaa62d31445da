"""The shell blocks of the docs: checked for what they name, and run in `make test-slow`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from corpus import load_text
from support.pages import PAGES, ROOT, blocks, each_page_with
from support.ranks import LOOPBACK

# In full these train or time for minutes, so each gets arguments that shorten it.
SHORTENED = {
    "demo": ["ARGS=--steps 4 --out {folder}"],
    "test": ["ARGS=tests/ir"],
    "bench": ["ARGS=lazy"],
    "study": ["ARGS=--tasks gpt --settings int8 --steps 4 --out {folder}"],
    "examples/finetune.py": ["--steps", "2", "--batch-size", "1", "--context", "16"],
    "examples/fsdp.py": ["--steps", "4"],
    "benchmarks/gpu.py": ["--simulate"],
}


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.mark.parametrize(
    "words", [words for page in PAGES for words in commands(page)], ids=" ".join
)
def test_commands_name_targets_scripts_and_flags_that_exist(words):
    scripts = [position for position, word in enumerate(words) if word.endswith(".py")]
    if words[0] == "make":
        subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    elif scripts:
        script = ROOT / words[scripts[0]]
        sources = "".join(path.read_text("utf-8") for path in script.parent.glob("*.py"))
        assert script.is_file()
        for flag in (word for word in words[scripts[0] :] if word.startswith("--")):
            assert f'"{flag.partition("=")[0]}"' in sources
    else:
        assert words[:2] == ["pip", "install"]


def for_this_machine(words, folder):
    """The processes that stand for a command, in small."""
    words = [*words, *(more for word in words for more in SHORTENED.get(word, ()))]
    words = [word.format(folder=folder) for word in words]
    if words[0] == "make":
        return [[*words, "-C", ROOT]]
    if words[0] == "pip":  # test_install.py installs, in an environment of its own
        return [[*(ROOT if word == "." else word for word in words), "--dry-run"]]
    if "--nnodes" not in words:
        return [words]
    words[words.index("--nproc-per-node") + 1] = "1"
    places = {"$FIRST_NODE": "127.0.0.1", "$SHARED_DIRECTORY": str(folder / "shared")}
    for name, place in places.items():
        words = [word.replace(name, place) for word in words]
    return [words] * int(words[words.index("--nnodes") + 1])


@pytest.mark.slow
@each_page_with("sh")
def test_commands_run(page, tmp_path):
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "my.txt").write_text(load_text()[:20_000], encoding="utf-8")
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PET_LOCAL_ADDR": "127.0.0.1",
        "HF_HUB_OFFLINE": "0",
    }
    for words in commands(page):
        processes = [
            subprocess.Popen(command, cwd=tmp_path, env=environment)
            for command in for_this_machine(words, tmp_path)
        ]
        try:
            assert not any(process.wait(timeout=600) for process in processes), words
        finally:
            for process in processes:
                process.terminate()
