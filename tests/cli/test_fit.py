"""`leanstep fit`."""

import json
from pathlib import Path

import pytest
from transformers import LlamaConfig

from leanstep._cli.fit import memory_size
from leanstep._cli.main import main

PARAMETERS = 8_030_261_248  # of Llama-3-8B


@pytest.fixture(autouse=True)
def write_the_configuration(in_empty_directory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
    LlamaConfig(**sizes, architectures=["LlamaForCausalLM"]).save_pretrained("llama")


def device_and_host(report):
    rows = (line.replace("too big", "-").split() for line in report.splitlines()[2:-2])
    return [float(cell) for row in rows for cell in row[-3:-1]]


def test_8b_fits_24_gb_with_both_offloads(run):
    report = run("fit llama --memory 24GB")
    assert f"{PARAMETERS:,} parameters" in report and report.count("too big") == 5
    each = [16, 0, 10.0625, 0, 7.0625, 0, 6.0625, 0, 4, 3.0625, 2, 5.0625]
    buffers = [*[0] * 8, 0.2, 0, 0.3 + 1.05, 0]
    expected = [x * PARAMETERS / 1e9 + extra for x, extra in zip(each, buffers, strict=True)]
    assert device_and_host(report) == pytest.approx(expected, abs=0.06)
    assert report.endswith("--set offload=true --set offload_gradients=true SCRIPT\n")


def test_ranks_and_rules(run):
    alone, shared = (run(f"fit llama --memory 80GB --optimizer muon --ranks {n}") for n in (1, 8))
    assert "leanstep run --optimizer muon --set moments=int8 --set master_bits=24 SCRIPT" in alone
    assert 1 / 8 < device_and_host(shared)[0] / device_and_host(alone)[0] < 1 / 4


@pytest.mark.parametrize("text", ["24GB", "24 gb", "24G", "24", "24000MB", "0.024TB"])
def test_sizes_as_users_type_them(text):
    assert memory_size(text) == pytest.approx(24e9)


def test_refusals(refused):
    refused("fit absent --memory 1", "cannot build the model of absent")
    refused("fit llama --memory 1 --optimizer shampoo", "no optimizer is named")
    with pytest.raises(SystemExit):
        main(["fit", "llama", "--memory", "lots"])
    config = json.loads((path := Path("llama/config.json")).read_text())
    path.write_text(json.dumps(config | {"num_hidden_layers": 10**6}))
    refused("fit llama --memory 1", "layers")
