"""The `leanstep` command, on files that the tests write."""

import argparse
import copy
import errno
import os
import re
import subprocess
import sys
from importlib.metadata import EntryPoint, version
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.common import (
    LEAN,
    MATRIX,
    MOMENTS,
    PLAIN,
    RULES,
    Storage,
    as_floats,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    make_weights,
    normal,
    train,
    undescribed,
    weights_of,
)

import _leanstep_command
import leanstep
from leanstep._cli.main import main

PACKED = Storage(torch.bfloat16, "int4", 16)
ODD_SHAPES = [(11, 5, 9, 9), (7,)]  # rows of 405, so the last byte of int4 is half full


def trained(rule="AdamW", storage=LEAN, **options):
    return train(build_stored(rule, storage, "auto", **options), 3)


def load(name):
    return torch.load(name, weights_only=True)


def assert_converted(converted, original, rule, moments):
    """The file holds just what loading the original into that format gives, and trains on."""
    master_bits = original.param_groups[0].get("master_bits", 32)
    direct, through_file = (
        build(rule, clones(weights_of(original)), moments=moments, master_bits=master_bits)
        for _ in range(2)
    )
    direct.load_state_dict(original.state_dict())
    expected = copy.deepcopy(direct.state_dict()["state"])
    for entry in expected.values() if moments == "fp32" else ():
        entry["step"] = entry["step"].float()  # as torch needs it
    assert_same_bits(converted["state"], expected)
    through_file.load_state_dict(converted)
    assert_same_run(train(through_file, 1, start=3), train(direct, 1, start=3))


def test_inspect_shows_formats_bytes_and_steps(run):
    torch.save(trained(loss_scale="dynamic").state_dict(), "a.pt")
    # Three bytes an element, two scales a block and two counters; fp32 for the small tensor.
    blocks = load("a.pt")["state"][0]["exp_avg_scale"].numel()
    matrix, vector = 3 * 4290 + 8 * blocks + 16, 9 * 7 + 16
    assert run("inspect a.pt").splitlines() == [
        "a.pt: AdamW, leanstep format 4",
        "steps: 3",
        "dynamic loss scale: 65536.0",
        "group moments master bits tensors parameters state bytes each",
        f"0 int8/int8 24 1 4,290 {matrix / 1e3:.1f} kB {matrix / 4290:.2f}",
        f"0 fp32/fp32 24 1 7 {vector} B {vector / 7:.2f}",
        f"all 2 4,297 {(matrix + vector) / 1e3:.1f} kB {(matrix + vector) / 4297:.2f}",
        "non-finite: none",
    ]


@pytest.mark.parametrize("rule", RULES)
def test_inspect_names_the_rule(run, rule):
    torch.save(trained(rule, PLAIN).state_dict(), "a.pt")
    assert run("inspect a.pt").startswith(f"a.pt: {rule}, ")


def test_inspect_uneven_steps_names_and_missing_state(run):
    weights = make_weights([MATRIX, (7,), (3,)])
    weights[2].requires_grad = False
    optimizer = train(torch.optim.AdamW(zip("abc", weights, strict=True)), 2)
    weights[1].grad = None
    optimizer.step()
    torch.save(optimizer.state_dict(), "a.pt")
    out = run("inspect a.pt --tensors")
    assert "AdamW, torch's format\nsteps: 2 to 3\ntensors without state: 1\n" in out
    assert "\nb fp32/fp32 - 1 7 " in out


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, leanstep.SGD])
@pytest.mark.parametrize("steps", [0, 1])
def test_optimizer_without_moments(run, optimizer_class, steps):
    torch.save(train(optimizer_class(make_weights()), steps).state_dict(), "a.pt")
    assert "non-finite: none" in run("inspect a.pt")
    run("convert a.pt b.pt --moments int8")
    leanstep.SGD(make_weights()).load_state_dict(load("b.pt"))


@pytest.mark.parametrize(
    ("storage", "key", "found"),
    [(PLAIN, "exp_avg_sq", "1 in 'exp_avg_sq'"), (LEAN, "exp_avg_scale", " in 'exp_avg' ")],
)
def test_non_finite_state_is_found_and_not_converted(run, refused, storage, key, found):
    state_dict = trained(storage=storage).state_dict()
    as_floats(state_dict["state"][0][key])[5, 0] = torch.nan
    torch.save(state_dict, "a.pt")
    assert found in run("inspect a.pt", status=3)
    refused("convert a.pt b.pt --moments int8", "parameter 0 of group 0 .* holds inf or NaN")


@pytest.mark.parametrize(
    ("rule", "storage", "moments"),
    [("AdamW", PLAIN, moments) for moments in MOMENTS]
    + [(rule, LEAN, "fp32") for rule in RULES]
    + [
        ("AdamW", Storage(torch.float16, ("int4", "int8"), 16), ("fp16", "fp32")),
        ("AdamW", Storage(torch.bfloat16, "int4", 24), "int8"),
        ("AdamW", Storage(torch.float64), "fp32"),
        ("AdamW", Storage(torch.complex64), "int8"),
    ],
    ids=str,
)
def test_convert_equals_loading_into_that_format(run, rule, storage, moments):
    original = trained(rule, storage, seed=5)
    torch.save(original.state_dict(), "a.pt")
    run(f"convert a.pt b.pt --moments {moments if moments in MOMENTS else ','.join(moments)}")
    assert_converted(load("b.pt"), original, rule, moments)


@pytest.mark.parametrize(("rule", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_convert_shrinks_torchs_checkpoint(run, rule, options):
    original = train(getattr(torch.optim, rule)(make_weights([(128, 256)]), **options), 3)
    torch.save(original.state_dict(), "a.pt")
    run("convert a.pt b.pt --moments int8")
    assert os.path.getsize("b.pt") < 0.3 * os.path.getsize("a.pt")
    assert_converted(load("b.pt"), original, rule, "int8")
    assert f"b.pt: {rule}, leanstep format 4" in run("inspect b.pt")

    clipping = build(rule, make_weights([(128, 256)]), max_grad_norm=1.0)
    clipping.load_state_dict(load("b.pt"))
    assert clipping.param_groups[0]["max_grad_norm"] == 1.0


def test_torch_continues_from_an_expanded_checkpoint(run):
    original = trained(storage=Storage(torch.float32, "int8"))
    torch.save(original.state_dict(), "a.pt")
    run("convert a.pt a.pt --moments fp32")
    theirs = torch.optim.AdamW(clones(weights_of(original)))
    theirs.load_state_dict(load("a.pt"))
    assert_close_weights(train(theirs, 1, start=3), train(original, 1, start=3))


def test_optimizers_are_found_inside_a_larger_checkpoint(run):
    first, second = trained("AdamW", PLAIN), trained("SGD", PLAIN)
    rest = {"epoch": 2, "state_dict": {"w": weights_of(first)[0].detach()}, "loops": ({"n": 1},)}
    torch.save({**rest, "optimizer_states": [first.state_dict(), second.state_dict()]}, "a.ckpt")
    headings = re.findall("^a.ckpt(.*),", run("inspect a.ckpt"), re.MULTILINE)
    assert headings == ["['optimizer_states'][0]: AdamW", "['optimizer_states'][1]: SGD"]
    run("convert a.ckpt b.ckpt --moments int8")
    converted = load("b.ckpt")
    optimizers = converted.pop("optimizer_states")
    assert_same_bits(converted, rest)
    assert_converted(optimizers[0], first, "AdamW", "int8")
    assert_converted(optimizers[1], second, "SGD", "int8")


def test_int4_takes_its_shapes_from_the_record(run):
    original = trained(storage=PACKED, shapes=ODD_SHAPES)
    torch.save(original.state_dict(), "alone.pt")
    assert "int4/int4 - 1 4,455 " in run("inspect alone.pt")
    run("convert alone.pt b.pt --moments int8")
    assert_converted(load("b.pt"), original, "AdamW", "int8")


def test_int4_takes_its_shapes_from_the_weights(run, refused):
    original = trained(storage=PACKED, shapes=ODD_SHAPES)
    model = dict(zip("ab", weights_of(original), strict=True))
    torch.save(undescribed(original.state_dict()), "alone.pt")
    assert "int4/int4 - 1 ~4,466 " in run("inspect alone.pt")
    refused("convert alone.pt b.pt --moments int8", "pass --weights FILE")

    torch.save({"model": model, "optimizer": load("alone.pt")}, "both.pt")
    assert "int4/int4 - 1 4,455 " in run("inspect both.pt")
    run("convert both.pt b.pt --moments int8")
    assert_converted(load("b.pt")["optimizer"], original, "AdamW", "int8")

    save_file(model, "model.safetensors")
    for weights in ("both.pt", "model.safetensors"):
        run(f"convert alone.pt c.pt --moments int8 --weights {weights}")
        assert_converted(load("c.pt"), original, "AdamW", "int8")


def test_int4_shape_is_never_guessed(run, refused):
    original = trained(storage=PACKED, shapes=ODD_SHAPES)
    model = {"other": torch.zeros(11, 406), "a": weights_of(original)[0]}
    state_dict = undescribed(original.state_dict())
    torch.save({"model": model, "optimizer": state_dict}, "a.pt")
    refused("convert a.pt b.pt --moments int8", "no one weight tells it")
    state_dict["param_groups"][0]["param_names"] = ["a", "b"]
    torch.save({"model": model, "optimizer": state_dict}, "a.pt")
    run("convert a.pt b.pt --moments int8")
    assert_converted(load("b.pt")["optimizer"], original, "AdamW", "int8")


@pytest.mark.parametrize("command", ["inspect {}", "convert {} out.pt --moments int8"])
def test_bad_files(refused, command):
    torch.save(trained().state_dict(), "good.pt")
    whole = Path("good.pt").read_bytes()
    for content in (b"", b"text", whole[:100], whole[: len(whole) // 2], whole[:-1]):
        Path("bad.pt").write_bytes(content)
        refused(command.format("bad.pt"), "bad.pt is cut short, damaged")
    refused(command.format("absent.pt"), "cannot read absent.pt: No such file")
    refused(command.format("."), "is a directory")
    circular = []
    circular.append(circular)
    for content, message in [
        ({"weight": torch.ones(3), "list": circular}, "holds no optimizer"),
        ({"args": argparse.Namespace()}, "holds no optimizer"),
        ({"state": {}, "param_groups": 3}, "not a list of groups"),
        (train(torch.optim.RAdam(make_weights()), 1).state_dict(), "neither leanstep nor"),
    ]:
        torch.save(content, "bad.pt")
        refused(command.format("bad.pt"), f"bad.pt.*{message}")


@pytest.mark.parametrize(
    ("where", "edit", "message"),
    [
        ("entry", {"exp_avg_scale": torch.ones(2)}, "'exp_avg_scale' .* has shape"),
        ("entry", {"exp_avg_sq.int8": None}, "'exp_avg_sq' .* is missing"),
        ("entry", {"exp_avg.int8": "x"}, "'exp_avg' .* is a str"),
        ("entry", {"step": -1}, "'step' .* whole number"),
        ("group", {"format_version": 5}, "format version 5"),
        ("group", {"moments": "bf16"}, "it was cast"),
        ("group", {"betas": "x"}, "betas must be"),
        ("group", {"params": [0, 0]}, "lists a parameter twice"),
        ("group", {"params": 3}, ""),
        ("group", {"param_names": 3}, ""),
        ("dict", {"state": {0: 3}}, "is not a dict"),
        ("dict", {"state": None}, "needs the entries"),
    ],
)
def test_state_that_makes_no_sense(refused, where, edit, message):
    saved = trained().state_dict()
    parts = {"dict": saved, "entry": saved["state"][0], "group": saved["param_groups"][0]}
    parts[where].update(edit)
    torch.save({"optimizer": saved}, "a.pt")
    for command in ("inspect a.pt", "convert a.pt b.pt --moments fp32"):
        refused(command, rf"a.pt\['optimizer'\]: .*{message}")


def test_failed_write_leaves_the_old_file(refused, monkeypatch):
    torch.save(trained().state_dict(), "a.pt")
    refused("convert a.pt a.pt/b.pt --moments fp32", "cannot write a.pt/b.pt: ")
    refused("convert a.pt . --moments fp32", "not a regular file")

    def fill_the_disk(content, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    refused("convert a.pt a.pt --moments fp32", "cannot write a.pt: No space left")


def test_convert_in_place_keeps_links_and_permissions(run):
    torch.save(trained().state_dict(), "a.pt")
    os.chmod("a.pt", 0o640)
    os.symlink("a.pt", "last.pt")
    run("convert last.pt last.pt --moments fp32")
    assert os.path.islink("last.pt")
    assert os.stat("a.pt").st_mode & 0o777 == 0o640
    assert load("a.pt")["state"][0]["exp_avg"].dtype == torch.float32


def test_bench_shows_time_and_memory(run):
    lines = run("bench --millions 0.05 --rounds 1").splitlines()
    assert lines[0].startswith("AdamW on 50,176 parameters")
    rows = [re.fullmatch(r"(.*) \S+ ms \S+ (\S+) (\S+)", line) for line in lines]
    memory = {row[1]: (float(row[2]), float(row[3])) for row in rows if row}
    assert memory["torch fused fp32 fp32 -"] == memory["leanstep fp32 fp32 -"] == (8, 16)
    assert memory["leanstep bf16 int8 24"] == pytest.approx((3.06, 7.06), abs=0.01)
    assert memory["leanstep bf16 int4 16"][0] <= 1.15


def test_bench_refuses_what_the_machine_lacks(refused):
    for device in ("cuda:99", "abacus", "meta"):
        refused(f"bench --device {device}", f"cannot use the device '{device}'")
    refused("bench --millions 1e9", "of memory")


@pytest.mark.parametrize(
    "command",
    ["", "convert a", "convert a b --moments int9", "bench --rounds 0", "bench --millions nan"],
)
def test_bad_usage(command):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(command.split())


def test_entry_points():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    script = re.search(r'\[project.scripts]\nleanstep = "(.*)"', project)[1]
    assert EntryPoint("leanstep", script, "console_scripts").load() is _leanstep_command.main
    command = [sys.executable, "-m", "leanstep", "inspect", "absent.pt"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)


def test_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"leanstep {leanstep.__version__}\n"
    assert leanstep.__version__ == version("leanstep")


@pytest.mark.parametrize("path", ["fused", "foreach"])
def test_torchs_fast_steps_continue_from_fp32(run, path):
    def channels_last():
        weight = make_weights([(8, 4, 3, 3)])[0].detach()
        return [weight.to(memory_format=torch.channels_last).requires_grad_()]

    def step(optimizer, number):
        (weight,) = weights_of(optimizer)
        weight.grad = torch.empty_like(weight).copy_(normal(weight.shape, number))
        optimizer.step()

    original = torch.optim.AdamW(channels_last(), **{path: True})
    step(original, 0)
    torch.save(original.state_dict(), "in.pt")
    run("convert in.pt out.pt --moments fp32")
    resumed = torch.optim.AdamW(clones(weights_of(original)))
    resumed.load_state_dict(torch.load("out.pt"))
    step(original, 1)
    step(resumed, 1)
    assert_same_bits(weights_of(resumed), weights_of(original))


def test_damage_inside_a_tensor_is_refused(refused):
    torch.save(train(build_stored("AdamW", PLAIN, "cpu"), 1).state_dict(), "in.pt")
    data = bytearray(Path("in.pt").read_bytes())
    data[len(data) // 3] ^= 1
    Path("in.pt").write_bytes(data)
    refused("convert in.pt out.pt --moments int8", "damaged")


def test_a_file_without_checksums_opens(run):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(train(build_stored("AdamW", PLAIN, "cpu"), 1).state_dict(), "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert "steps: 1" in run("inspect in.pt")


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "QAdam"])
def test_to_torch_gives_what_export_state_dict_does(run, rule):
    optimizer = trained(rule, **({"warmup_steps": 2} if rule == "QAdam" else {}))
    torch.save({"optimizer": optimizer.state_dict(), "epoch": 3}, "a.pt")
    assert "now in torch's format" in run("convert a.pt b.pt --to torch")
    assert_same_bits(load("b.pt"), {"optimizer": optimizer.export_state_dict(), "epoch": 3})


def test_to_torch_says_what_torch_lacks(refused, capsys):
    torch.save(trained("Lamb").state_dict(), "lamb.pt")
    refused("convert lamb.pt b.pt --to torch", "torch has no Lamb")
    torch.save(trained(max_grad_norm=1.0).state_dict(), "a.pt")
    assert main(["convert", "a.pt", "b.pt", "--to", "torch"]) == 0
    assert "have no max_grad_norm" in capsys.readouterr().err


def test_the_weights_file_is_never_overwritten(refused):
    torch.save(trained().state_dict(), "a.pt")
    torch.save({"weight": torch.ones(MATRIX)}, "model.pt")
    os.symlink("model.pt", "link.pt")
    for target in ("model.pt", "./model.pt", "link.pt"):
        refused(
            f"convert a.pt {target} --moments fp32 --weights model.pt", "would destroy the model"
        )


@pytest.mark.parametrize("is_zip", [True, False])
def test_another_pickle_protocol_is_named(refused, is_zip):
    torch.save(
        trained().state_dict(), "a.pt", pickle_protocol=4, _use_new_zipfile_serialization=is_zip
    )
    refused("inspect a.pt", "saved with pickle_protocol=4")


@pytest.mark.parametrize("failing", ["load", "empty_permuted", "save"])
@pytest.mark.parametrize(
    "allocate", [lambda: bytes(2**60), lambda: torch.empty(2**60, dtype=torch.int8)]
)
def test_too_little_memory_is_named(refused, monkeypatch, failing, allocate):
    torch.save(trained().state_dict(), "a.pt")
    monkeypatch.setattr(torch, failing, lambda *_, **__: allocate())
    refused("convert a.pt b.pt --moments fp32", "not enough memory")


def test_keys_that_a_loop_wrote_do_not_hide_the_class(run):
    optimizer = trained()
    optimizer.param_groups[0]["momentum"] = 0.9
    torch.save(optimizer.state_dict(), "a.pt")
    assert "AdamW" in run("inspect a.pt")
