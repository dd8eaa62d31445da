"""`leanstep export`, against `master_state_dict` of the run that saved the checkpoint."""

import errno
import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from support.common import assert_same_bits, train
from support.trainers import arguments, gpt2, isolated, tokenizer, trained  # noqa: F401
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import leanstep
from leanstep._cli.checkpoints import exporting


def network(dtype=torch.bfloat16):
    """With equal shapes, a tied weight, a frozen one and buffers."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)]
    model = nn.Sequential(*layers, nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    model[3].weight = model[0].weight
    model[4].bias.requires_grad = False
    return model.to(dtype)


def save(model, params, **options):
    optimizer = train(leanstep.AdamW(params, **options), 3)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    return optimizer


def assert_exported(expected, path="out.safetensors"):
    assert_same_bits(dict(sorted(load_file(path).items())), dict(sorted(expected.items())))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("master_bits", [24, 32])
def test_named_state_in_any_order(run, dtype, master_bits):
    model = network(dtype)
    optimizer = save(model, list(model.named_parameters())[::-1], master_bits=master_bits)
    count = 0 if dtype == torch.float32 else 8
    assert f"master bits for {count} of 12 tensors" in run("export a.pt out.safetensors")
    assert_exported(optimizer.master_state_dict(model))


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module.", "net."])
def test_names_under_a_prefix(run, wrapper):
    model = network()
    optimizer = save(model, model.named_parameters())
    torch.save({"state_dict": model.state_dict(prefix=wrapper), "epoch": 1}, "model.pt")
    run("export a.pt out.safetensors --weights model.pt")
    assert_exported({wrapper + k: x for k, x in optimizer.master_state_dict(model).items()})


def test_state_without_names_needs_unique_shapes_or_the_order(run, refused):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5)).bfloat16()
    optimizer = save(model, list(model.parameters())[::-1])
    run("export a.pt out.safetensors")
    assert_exported(optimizer.master_state_dict(model))

    model = network()
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == x] for x in (True, False))
    optimizer = save(model, [{"params": rest}, {"params": matrices}])
    refused("export a.pt out.safetensors", "5 weights have the shape .* pass --in-order")
    run("export a.pt out.safetensors --in-order")
    assert_exported(optimizer.master_state_dict(model))

    command = "export a.pt out.safetensors --in-order"
    refused(f"{command} --weights out.safetensors".replace("out", "new", 1), "master_state_dict")
    save(model, list(model.parameters())[::-1])
    refused(command, "not in the model's order")
    save(model, [{"params": matrices[1:]}, {"params": matrices[:1]}])
    refused(command, "2 weights have the shape .* use master_state_dict")
    save(model, matrices[1:])
    refused(command, "2 weights have the shape .* use master_state_dict")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda x: x["model"].pop("1.bias"), "no one weight has the name of parameter '1.bias'"),
        (lambda x: x["model"].update({"1.bias": torch.ones(9)}), "does not fit '1.bias'"),
        (lambda x: x["model"].update({"1.bias": torch.ones(8)}), "saved as torch.float32"),
        (lambda x: x["model"].update(extra=3), "'extra' .* is no dense tensor"),
        (lambda x: x.pop("model"), "holds no model"),
        (lambda x: x.update(state_dict=x["model"]), "several models"),
        (lambda x: x.update(again=dict(x["optimizer"])), "has state twice"),
        (
            lambda x: x.update(
                model={p + k: w.clone() for p in ("a.", "b.") for k, w in x["model"].items()}
            ),
            "fit both 'a.0.weight' and 'b.0.weight'",
        ),
    ],
)
def test_nothing_is_guessed(refused, edit, message):
    save(model := network(), model.named_parameters())
    edit(saved := torch.load("a.pt"))
    torch.save(saved, "a.pt")
    refused("export a.pt out.safetensors", message)


def test_bad_paths(refused):
    save(model := network(), model.named_parameters())
    save_file({"a": torch.ones(1)}, "model.safetensors")
    command = "export a.pt out.safetensors --weights"
    refused("export a.pt out.pt", "must end in .safetensors")
    refused("export a.pt model.safetensors --weights model.safetensors", "destroy the model")
    refused("export a.pt a.pt/out.safetensors", "cannot write a.pt/out")
    refused(f"{command} absent.safetensors", "cannot read absent.safetensors: No such file")
    refused(f"{command} .git", "cannot read")
    for name in ("model.safetensors", "model.safetensors.index.json"):
        Path(name).write_text("{}")
        refused(f"{command} {name}", "damaged")


def checkpoint_of(model):
    args = arguments("run", max_steps=2, save_strategy="steps", save_steps=2)
    return trained(model, args, leanstep.for_trainer(args, moments="int4", master_bits=24))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_trainers_folder_becomes_a_model(run, refused, monkeypatch, is_sharded):
    optimizer, folder = checkpoint_of(model := gpt2(torch.bfloat16)), "run/checkpoint-2"
    tokenizer().save_pretrained(folder)
    if is_sharded:
        Path(folder, "model.safetensors").unlink()
        model.save_pretrained(folder, max_shard_size="40kB")
        assert len(list(Path(folder).glob("*.safetensors"))) > 2
    assert "transformer.wte.weight int4/int4 24 1 4,480 " in run(f"inspect {folder} --tensors")
    refused("inspect run", f"such as {folder}")
    refused(f"export {folder} {folder}", "destroy the model")
    refused(f"export {folder} run", "run exists")

    run(f"export {folder} out")
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert_same_bits(dict(loaded.state_dict()), dict(optimizer.master_state_dict(model)))
    assert AutoTokenizer.from_pretrained("out").encode("a cat") == [4, 1]
    assert {path.suffix for path in Path("out").iterdir()} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    assert json.loads(Path(folder, "config.json").read_text())["dtype"] == "bfloat16"

    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting, "save_file", fill_the_disk)
    refused(f"export {folder} again", "cannot write again: No space left")


@pytest.mark.parametrize("is_16_bit", [False, True])
def test_an_adapter(run, is_16_bit):
    config = LoraConfig(target_modules=["c_attn", "wpe"], modules_to_save=["ln_f"], use_dora=True)
    config.fan_in_fan_out = True
    model = get_peft_model(gpt2(torch.bfloat16), config, autocast_adapter_dtype=not is_16_bit)
    masters = checkpoint_of(model).master_state_dict(model)
    run("export run/checkpoint-2 out")
    assert_exported(get_peft_model_state_dict(model, masters), "out/adapter_model.safetensors")
    PeftModel.from_pretrained(gpt2(), "out")


def test_names_that_fit_the_model_and_a_part_of_it_are_refused(refused):
    head = nn.ModuleDict({"fc": nn.Linear(4, 4)})
    save(nn.ModuleDict({"fc": nn.Linear(4, 4), "head": head}).bfloat16(), head.named_parameters())
    refused("export a.pt out.safetensors", "fit both 'fc.weight' and 'head.fc.weight'")
