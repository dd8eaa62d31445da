"""The ported rules and NorMuon get all that AdamW has."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.common import (
    LEAN,
    PLAIN,
    PORTED_RULES,
    Storage,
    assert_same_bits,
    assert_same_run,
    build,
    drift,
    gradient,
    make_weights,
    snapshot,
    train,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import Setup, gathered, outcome, run
from support.sharded import train as train_shards
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from leanstep._cli.main import main

SHAPES = [(33, 130), (70,), (9, 4, 3, 3), (2, 40, 64)]
RULES = {name: (name, {"weight_decay": 0.1}) for name in PORTED_RULES} | {
    "Adafactor with momentum": ("Adafactor", {"beta1": 0.9}),
    "sliced Prodigy": ("Prodigy", {"slice_p": 7, "d0": 1e-3}),
    "NorMuon": ("Muon", {"algorithm": "normuon", "stacked": False, "cautious_decay": True}),
}
RULES["Prodigy"][1]["d0"] = 1e-3  # random gradients would never raise it
each_rule = pytest.mark.parametrize("name", RULES)


def shapes_for(name):
    return [shape for shape in SHAPES if len(shape) > 1 or name != "NorMuon"]


def make(name, storage=LEAN, **options):
    rule, own = RULES[name]
    return build(
        rule, make_weights(shapes_for(name), storage.dtype), **own, **storage.options, **options
    )


def by_backward(optimizer, steps):
    for step in range(steps):
        pairs = enumerate(weights_of(optimizer))
        sum((weight * gradient(weight, step, n)).sum() for n, weight in pairs).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


@each_rule
def test_back_ends_agree(name, compiled_backend):
    runs = [snapshot(train(make(name, backend=x), 2)) for x in (compiled_backend, "torch")]
    sums = [[entry.pop("RMS", 0) for entry in run["state"].values()] for run in runs]
    torch.testing.assert_close(*sums, rtol=1e-14, atol=0)  # the order of fp64 sums may differ
    assert_same_bits(*runs)


@pytest.mark.quick_cases(8)
@each_rule
@pytest.mark.parametrize("storage", [PLAIN, LEAN, Storage(torch.float16, "int4", 16)], ids=str)
def test_resuming_is_exact_and_commands_read_the_file(name, storage, tmp_path):
    options = {"ema_decay": 0.9, "max_grad_norm": 1.0}
    whole, resumed = train(make(name, storage, **options), 3), make(name, storage)
    weights = {str(n): x.detach() for n, x in enumerate(weights_of(whole))}
    torch.save({"model": weights, "optimizer": whole.state_dict()}, path := tmp_path / "run.pt")
    assert main(["inspect", str(path)]) == main(["convert", str(path), str(path)]) == 0
    assert main(["export", str(path), str(tmp_path / "model.safetensors"), "--ema"]) == 0
    for weight, saved in zip(weights_of(resumed), weights.values(), strict=True):
        weight.data.copy_(saved)
    resumed.load_state_dict(torch.load(path)["optimizer"])
    torch.save(whole, buffer := io.BytesIO())
    unpickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    train(whole, 3, 3)
    assert_same_run(train(resumed, 3, 3), whole)
    assert_same_run(train(unpickled, 3, 3), whole)


@pytest.mark.quick_cases(3)
@each_rule
@pytest.mark.load_bytes(1 << 15)
def test_both_offloads_give_the_same_bits(gpu, name):
    offloaded = by_backward(make(name, offload=True, offload_gradients=True, max_grad_norm=9), 3)
    assert_same_run(offloaded, by_backward(make(name, max_grad_norm=9), 3))


@pytest.mark.parametrize("name", [name for name in RULES if "Prodigy" not in name])
def test_stepping_in_backward_gives_the_same_bits(name):
    assert_same_run(*(by_backward(make(name, step_in_backward=x), 3) for x in (True, False)))


@pytest.mark.quick_cases(3)
@each_rule
def test_a_skipped_step_changes_nothing(name):
    skipping = train(make(name, skip_nonfinite=True), 2)
    train(skipping, 1, scale=float("inf"))
    assert_same_run(train(skipping, 2, 2), train(make(name), 4))


@each_rule
def test_the_layout_in_memory_does_not_matter(name):
    turned = make(name, PLAIN)
    for weight in weights_of(turned):
        weight.data = weight.data.transpose(0, -1).contiguous().transpose(0, -1)
    pairs = zip(*(weights_of(by_backward(x, 3)) for x in (turned, make(name, PLAIN))), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def setup_of(name, storage, how):
    return Setup(RULES[name][0], storage, shapes_for(name), how, RULES[name][1])


@each_rule
@pytest.mark.parametrize("how", ["rows", "last", "replicas"])
def test_results_do_not_depend_on_the_ranks(name, how):
    setup = setup_of(name, PLAIN, how)
    triples = on_ranks(3, run, setup, 4)[2]["weights"], run(setup.unsharded, 4)["weights"]
    for ours, theirs, start in zip(*triples, make_weights(setup.shapes), strict=True):
        assert drift(ours, theirs, start) < 1e-3


def saved_by(setup, folder, evaluates):
    model, optimizer = setup.build()
    train_shards(optimizer, 3)
    if evaluates:
        optimizer.eval()
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.save(state, checkpoint_id=folder)
    getattr(optimizer, "train", tuple)()
    return outcome(optimizer), gathered(weights_of(train_shards(optimizer, 2, 3)))


def resumed_by(setup, folder):
    model, optimizer = setup.build()
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    getattr(optimizer, "train", tuple)()
    return outcome(optimizer), gathered(weights_of(train_shards(optimizer, 2, 3)))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("name", "evaluates"), [*((name, False) for name in RULES), ("AdamWScheduleFree", True)]
)
def test_a_distributed_checkpoint_resumes_on_other_ranks(name, evaluates, tmp_path):
    setup = setup_of(name, LEAN, "rows")
    saved, ended = on_ranks(3, saved_by, setup, tmp_path, evaluates)[0]
    loaded, resumed = on_ranks(2, resumed_by, setup, tmp_path)[0]
    assert_same_bits(loaded, saved)
    torch.testing.assert_close(resumed, ended, rtol=2**-7, atol=1e-4)


@each_rule
def test_a_checkpoint_by_names_resumes_exactly(name, tmp_path):
    (model, optimizer), (twin, resumed) = (
        setup_of(name, LEAN, "rows").unsharded.build() for _ in "ab"
    )
    train_shards(optimizer, 3)
    dcp.save({"optimizer": optimizer.sharded_state_dict(model)}, checkpoint_id=tmp_path)
    twin.load_state_dict(model.state_dict())
    resumed.load_distributed(twin, tmp_path)
    assert_same_bits(*(outcome(train_shards(own, 2, 3)) for own in (optimizer, resumed)))


schedule_free = partial(make, "AdamWScheduleFree", lr=0.05)
storages = [PLAIN, LEAN, Storage(torch.bfloat16, "bf16", 16), Storage(torch.float16)]


@pytest.mark.parametrize("storage", [*storages, Storage(torch.float64)], ids=str)
def test_evaluating_and_saving_meanwhile_change_no_bit(storage):
    paused, resumed = train(schedule_free(storage), 5), schedule_free(storage)
    before = copy.deepcopy(weights_of(paused))
    paused.eval()
    assert not any(map(torch.equal, weights_of(paused), before))
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        paused.step()
    resumed.load_state_dict(copy.deepcopy(paused.state_dict()))
    for weight, saved in zip(weights_of(resumed), weights_of(paused), strict=True):
        weight.data.copy_(saved)
    for optimizer in (paused, resumed):
        optimizer.train()
        assert_same_run(train(optimizer, 2, 5), train(schedule_free(storage), 7))


def test_the_average_has_master_bits_and_an_edit_to_it_is_kept():
    optimizer = train(schedule_free(Storage(torch.bfloat16)), 5)
    weight = weights_of(optimizer)[0]
    y, z = optimizer.master_weight(weight), optimizer.state[weight]["z"]
    optimizer.eval()
    torch.testing.assert_close(optimizer.master_weight(weight), (y - 0.1 * z) / 0.9)
    weight.data[0] = 8
    optimizer.train()
    torch.testing.assert_close(
        optimizer.master_weight(weight)[0], 7.2 + 0.1 * z[0], rtol=0.01, atol=0
    )
    assert torch.equal(optimizer.master_weight(weight)[1:], y[1:])
