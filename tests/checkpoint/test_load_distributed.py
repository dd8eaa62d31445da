"""Distributed checkpoints of any origin: by `load_distributed`, by the commands, and by torch."""

import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from data.distributed import record
from safetensors.torch import load_file
from support.common import LEAN, PLAIN, Storage, assert_same_bits, drift, unchanged
from support.ranks import on_ranks
from support.sharded import Setup, gathered, outcome, run, train
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import leanstep
from leanstep._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

AVERAGE = {"ema_decay": 0.9, "ema_format": "fp16"}
each_form = pytest.mark.parametrize("form", ["grouped", "flat", "named"])


def save(setup, path, form):
    model, optimizer = setup.build()
    dcp.save(record.contents(model, train(optimizer, 2), form), checkpoint_id=path)


def load_weights(model, path):
    dcp.load({"model": model.state_dict()}, checkpoint_id=path)


def by_torch(model, optimizer, path, form):
    dcp.load(loaded := record.contents(model, optimizer, form), checkpoint_id=path)
    if form == "named":
        optimizer.load_sharded_state_dict(model, loaded["optimizer"])
    else:
        set_optimizer_state_dict(model, optimizer, loaded["optimizer"])


def resume(setup, path):
    model, optimizer = setup._replace(options={}).build()
    optimizer.load_distributed(model, path)
    load_weights(model, path)
    return outcome(train(optimizer, 2, start=2))


@each_form
def test_it_needs_no_matching_options_or_ranks(tmp_path, form):
    options = AVERAGE | {"max_grad_norm": 1.0, "lr_ratio": [1, 2, 3, 1, 2, 3, 1], "amsgrad": True}
    setup = Setup("AdamW", LEAN, options=options)
    on_ranks(2, save, setup, tmp_path, form)
    expected = run(setup.unsharded, 4)
    assert_same_bits(
        [*on_ranks(3, resume, setup, tmp_path), resume(setup.unsharded, tmp_path)], [expected] * 4
    )


def loaded_as(setup, path):
    model, optimizer = setup.build()
    optimizer.load_distributed(model, path)
    return gathered(optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    ("saved", "loaded", "how"),
    [("int4", "fp32", "rows"), ("fp32", "int4", "rows"), (("int8", "factored"), "bf16", "columns")],
    ids=str,
)
def test_another_format_is_converted_as_a_state_dict_is(tmp_path, saved, loaded, how):
    source, target = (
        Setup("AdamW", Storage(torch.float32, x), [(33, 256)], how) for x in (saved, loaded)
    )
    on_ranks(2, save, source, tmp_path, "grouped")
    expected = target.unsharded.build()[1]
    expected.load_state_dict(train(source.unsharded.build()[1], 2).state_dict())
    assert_same_bits(on_ranks(2, loaded_as, target, tmp_path)[1], expected.state_dict()["state"])


def save_torchs(path, flat):
    model = Setup().build()[0]
    theirs = train(torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.5), foreach=False), 2)
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    state = get_optimizer_state_dict(model, theirs, options=options)
    dcp.save({"run": {"adam": state}}, checkpoint_id=path)
    return gathered(theirs.state_dict()["state"])


def load_torchs(path):
    model, ours = Setup().build()
    with pytest.raises(
        ValueError, match=r"no optimizer under key='optimizer'; its keys are \['run'\]"
    ):
        ours.load_distributed(model, path)
    ours.load_distributed(model, path, key="run.adam")
    return gathered(ours.export_state_dict()["state"]), float(ours.param_groups[0]["lr"])


@pytest.mark.parametrize("flat", [False, True])
def test_torchs_own_checkpoint_loads(tmp_path, flat):
    expected = on_ranks(2, save_torchs, tmp_path, flat)[0]
    assert_same_bits(on_ranks(3, load_torchs, tmp_path), [(expected, 0.5)] * 3)


def test_an_optimizer_that_was_saved_as_it_is_loads_by_position(tmp_path):
    setup = Setup("SGD", LEAN).unsharded
    first = train(setup.build()[1], 2)
    dcp.save({"optimizer": first}, checkpoint_id=tmp_path)
    assert_same_bits(loaded_as(setup, tmp_path), first.state_dict()["state"])


def with_a_frozen_layer(setup, path, form):
    model, optimizer = setup.build()
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="skips frozen parameters"):
        by_torch(model, optimizer, path, form)
    without = leanstep.AdamW(list(model.parameters())[1:])
    with pytest.raises(ValueError, match="'0', which is frozen and not in this optimizer"):
        without.load_distributed(model, path)
    optimizer.load_distributed(model, path)
    return int(optimizer.state[model[0]]["step"])


@each_form
def test_a_frozen_layers_state_is_kept_or_refused(tmp_path, form):
    on_ranks(2, save, setup := Setup(), tmp_path, form)
    assert on_ranks(2, with_a_frozen_layer, setup, tmp_path, form) == [2, 2]


def without_an_average(setup, path, form):
    with pytest.raises(ValueError, match=r"has 'ema' for .*load_distributed"):
        by_torch(*setup._replace(options={}).build(), path, form)


@each_form
@pytest.mark.parametrize("moments", ["fp32", ("int8", "factored")], ids=str)
def test_an_average_is_never_dropped(tmp_path, form, moments):
    setup = Setup(storage=Storage(torch.float32, moments), options=AVERAGE)
    on_ranks(2, save, setup, tmp_path, form)
    on_ranks(2, without_an_average, setup, tmp_path, form)


def broadcast_an_average():
    model, optimizer = Setup(storage=PLAIN, options={"ema_decay": 0.9}).build()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = get_optimizer_state_dict(model, train(optimizer, 1), options=options)
    with pytest.raises(ValueError, match="has 'ema' for"):
        set_optimizer_state_dict(
            *Setup().build(), {} if dist.get_rank() else state, options=options
        )


def test_every_rank_raises_when_only_the_first_has_the_state_dict():
    on_ranks(2, broadcast_an_average)


@pytest.mark.parametrize("form", ["grouped", "flat"])
def test_torchs_optimizer_cannot_be_filled_with_codes(tmp_path, form):
    save(setup := Setup(storage=LEAN).unsharded, tmp_path, form)
    model = setup.build()[0]
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        by_torch(model, torch.optim.AdamW(model.parameters()), tmp_path, form)


def outcome_of(name, load):
    """Two more steps after loading a recorded checkpoint, or after running to the same point."""
    options = record.CASES[name]
    model, optimizer = record.build(**options)
    if load is None:
        record.take_steps(model, optimizer, 0, record.STEPS)
    else:
        load(model, optimizer)
        load_weights(model, record.HERE / name)
    record.take_steps(model, optimizer, record.STEPS, 2)
    averages = optimizer.ema_state_dict(model) if "ema_decay" in options else {}
    return gathered(dict(optimizer.master_state_dict(model))), gathered(dict(averages))


def assert_goes_on(name, load):
    (masters, averages), (expected, exact) = outcome_of(name, load), outcome_of(name, None)
    assert_same_bits(masters, expected)
    for key, average in exact.items():
        assert drift(averages[key], average, expected[key]) < 0.005


def load_recorded(name):
    assert_goes_on(
        name, lambda model, optimizer: optimizer.load_distributed(model, record.HERE / name)
    )


@pytest.mark.parametrize("name", record.CASES)
def test_every_version_loads(name):
    load_recorded(name)
    on_ranks(3, load_recorded, name)


@pytest.mark.parametrize("name", record.CASES)
def test_every_version_takes_torchs_route_as_it_is_or_once_converted(name, tmp_path):
    form, path = name.split("-")[1], record.HERE / name
    if name in ("1-named", "3-named") or name.startswith("4"):
        assert_goes_on(name, lambda *both: by_torch(*both, path, form))
    else:
        # Where the compact state has other keys too, torch names those first.
        has_same_state = name == "1-grouped-plain" or name.startswith("3")
        advice = "leanstep convert OLD NEW" if has_same_state else "Missing key"
        with pytest.raises(dcp.CheckpointException, match=advice):
            by_torch(*record.build(**record.CASES[name]), path, form)
    assert main(["convert", str(path), str(tmp_path / "new")]) == 0
    assert_goes_on(name, lambda *both: by_torch(*both, tmp_path / "new", form))


def test_an_earlier_version_cannot_say_whether_a_frozen_layer_had_state():
    name = "1-named"
    model, optimizer = record.build(**record.CASES[name])
    model["vector"].requires_grad_(False)
    with pytest.raises(ValueError, match="may have state for frozen parameters"):
        by_torch(model, optimizer, record.HERE / name, name.split("-")[1])


@pytest.mark.parametrize("name", ["2-flat", "2-named", "3-grouped"])
def test_the_commands_read_a_folder(name, tmp_path, capsys):
    path, out = str(record.HERE / name), str(tmp_path / "out.safetensors")
    model, optimizer = record.build(**record.CASES[name])
    record.take_steps(model, optimizer, 0, record.STEPS)
    assert main(["inspect", path]) == main(["export", path, out]) == 0
    assert f"AdamW, leanstep format {name[0]}\nsteps: 2" in capsys.readouterr().out
    assert_same_bits(load_file(out), dict(optimizer.master_state_dict(model)))
    assert main(["export", path, out, "--ema"]) == 0
    torch.testing.assert_close(
        load_file(out), dict(optimizer.ema_state_dict(model)), rtol=0, atol=5e-4
    )

    assert main(["convert", path, str(tmp_path / "torch"), "--to", "torch"]) == 0
    theirs = torch.optim.AdamW(model.float().parameters())
    by_torch(model, theirs, tmp_path / "torch", "flat" if "flat" in name else "grouped")
    assert_same_bits(theirs.state[model["matrix"]]["exp_avg_sq"].shape, model["matrix"].shape)
    assert theirs.state[model["vector"]]["step"] == 2


def test_the_commands_find_it_in_a_trainers_folder(tmp_path, capsys):
    model, optimizer = record.build(**record.LEAN)
    record.take_steps(model, optimizer, 0, 1)
    both = record.contents(model, optimizer, "grouped")
    dcp.save({"model": both["model"]}, checkpoint_id=tmp_path / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": both["optimizer"]}, checkpoint_id=tmp_path / "optimizer_0")
    out = str(tmp_path / "out.safetensors")
    assert main(["inspect", str(tmp_path)]) == main(["export", str(tmp_path), out]) == 0
    assert_same_bits(load_file(out), dict(optimizer.master_state_dict(model)))
    assert main(["convert", str(tmp_path), str(tmp_path / "optimizer_0")]) == 1
    assert "exists; name a new folder" in capsys.readouterr().err


class RunsCode:
    def __reduce__(self):
        return print, ("this ran",)


@pytest.mark.parametrize("where", ["metadata", "value"])
def test_a_folder_runs_no_code(where, tmp_path, capsys):
    model, optimizer = record.build()
    if where == "metadata":
        shutil.copytree(record.HERE / "1-grouped", tmp_path, dirs_exist_ok=True)
        (tmp_path / ".metadata").write_bytes(pickle.dumps(RunsCode()))
    else:
        optimizer.param_groups[0]["note"] = RunsCode()
        dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
    assert main(["inspect", str(tmp_path)]) == 1
    with unchanged(optimizer), pytest.raises(pickle.UnpicklingError):
        optimizer.load_distributed(model, tmp_path)
    out, err = capsys.readouterr()
    assert "print" in err and not out
