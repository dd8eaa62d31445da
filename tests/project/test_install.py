"""What users install works in a clean environment, outside the checkout, with no compiler."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]

TRAINING = """
import shutil, sys, warnings
from pathlib import Path
import torch, leanstep

warnings.simplefilter("error", RuntimeWarning)
package = Path(leanstep.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
assert not any(map(shutil.which, ("cc", "gcc", "g++", "clang", "ld")))

torch.manual_seed(0)
model = torch.nn.Linear(128, 64, dtype=torch.bfloat16)
opt = leanstep.AdamW(model.parameters(), lr=1e-2, moments="int8", master_bits=24, backend="cpu")
x, losses = torch.randn(16, 128, dtype=torch.bfloat16), []
for _ in range(50):
    opt.zero_grad()
    loss = model(x).float().square().mean()
    loss.backward()
    opt.step()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10, losses
torch.save(opt.state_dict(), "state.pt")
"""


def wheel(folder):
    # From a clone, so that nothing uncommitted or left over in build/ gets in.
    subprocess.run(["git", "clone", "-q", ROOT, folder / "clone"], check=True)
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder]
    subprocess.run([*command, folder / "clone"], check=True)
    (built,) = folder.glob("leanstep-*-py3-none-any.whl")
    return built


def repository(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, repository])
def test_an_installed_copy_trains_on_the_fused_path(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    install = [programs / "pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, "torch"], check=True)
    subprocess.run([*install, source(tmp_path)], check=True)

    bare = {"PATH": str(programs), "HOME": os.devnull}
    for command in (["python", "-c", TRAINING], ["leanstep", "inspect", "state.pt"]):
        result = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert "int8/int8" in result.stdout
