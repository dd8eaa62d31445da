"""A state dict has one form whoever asks, and its keys are those of format version 4 for good."""

import copy
import itertools
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from data.every_class import record
from data.version1.record import take_steps
from support.common import (
    assert_same_bits,
    assert_same_run,
    make_weights,
    train,
    undescribed,
    weights_of,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import leanstep
from leanstep._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
each_case = pytest.mark.parametrize("case", record.CASES)


def sample(version, case):
    return torch.load(record.HERE / f"{version}-{case}.pt", weights_only=True)


def fresh_beside(source, optimizer):
    for new, old in zip(weights_of(optimizer), weights_of(source), strict=True):
        new.data.copy_(old)
    return optimizer


def assert_go_on_alike(resumed, source):
    assert_same_run(*(record.go_on(x, record.STEPS, 2) for x in (resumed, source)))


def unpickled(version, case):
    return pickle.loads(sample(version, case)["pickle"].numpy().tobytes())


def recorded_run(version, case):
    """The run that a sample has, made anew unless that would give other bits.

    Version 3 rounded schedule-free's z. Muon's products depend on the CPU and the release of torch.
    """
    if case.startswith("Muon") or (version == 3 and case.startswith("ScheduleFree")):
        return unpickled(version, case)
    return record.trained(case)


def model_of(optimizer):
    model = torch.nn.Module()
    for index, weight in enumerate(weights_of(optimizer)):
        model._parameters[f"w{index}"] = weight.requires_grad_()
    return model


@each_case
@pytest.mark.parametrize("version", [3, 4])
def test_every_recorded_state_dict_and_pickle_goes_on(version, case):
    saved, source = sample(version, case), recorded_run(version, case)
    resumed = fresh_beside(source, record.build(case))
    resumed.load_state_dict(saved["state_dict"])
    assert_go_on_alike(resumed, source)
    assert_go_on_alike(unpickled(version, case), recorded_run(version, case))


@pytest.mark.parametrize("case", ["Muon", "Muon-routed"])
@pytest.mark.parametrize("version", [3, 4])
def test_a_recorded_muon_goes_on_like_a_new_run(version, case):
    runs = unpickled(version, case), record.trained(case), record.build(case)
    for run in runs[:2]:
        record.go_on(run, record.STEPS, 2)
    old, new, start = (
        torch.cat([run.master_weight(weight).flatten() for weight in weights_of(run)])
        for run in runs
    )
    assert (old - new).norm() < 0.03 * (new - start).norm()  # bf16's iteration against fp32's


@pytest.mark.parametrize(
    "case", ["ScheduleFree-training", "ScheduleFree-evaluating", "StableAdamW"]
)
def test_version_3_counted_by_tensor_and_goes_on_by_group(case):
    old, new = (
        record.go_on(x, record.STEPS, 2) for x in (unpickled(3, case), record.trained(case))
    )
    for key in ("k", "lr_max", "weight_sum", "scheduled_lr", "step", "beta1", "beta2"):
        assert old.param_groups[0].get(key) == new.param_groups[0].get(key)
    assert keys_and_dtypes(old.state_dict()) == keys_and_dtypes(new.state_dict())
    masters = [[x.master_weight(weight) for weight in weights_of(x)] for x in (old, new)]
    torch.testing.assert_close(*masters, rtol=0, atol=1e-4)


def test_schedule_frees_numbers_of_version_3_lose_their_ratio_and_follow_the_busiest_tensor():
    saved = sample(3, "ScheduleFree-training")["state_dict"]
    saved["param_groups"][0]["lr_ratio"] = [1.0, 0.5]
    numbers = {
        "step": torch.tensor(9),
        "lr_max": torch.tensor(2.0),
        "weight_sum": torch.tensor(8.0),
    }
    saved["state"][1] |= numbers
    optimizer = record.build("ScheduleFree-training")
    with pytest.warns(UserWarning, match="lr_ratio"):
        optimizer.load_state_dict(saved)
    assert [optimizer.param_groups[0][key] for key in ("k", "lr_max", "weight_sum")] == [9, 4, 32]
    del saved["state"][1]["lr_max"]
    with pytest.raises(ValueError, match="load_distributed"):
        optimizer.load_state_dict(saved)


def keys_and_dtypes(state_dict):
    state = {
        index: {key: getattr(value, "dtype", None) for key, value in entry.items()}
        for index, entry in state_dict["state"].items()
    }
    groups = [{key for key, x in group.items() if x != {}} for group in state_dict["param_groups"]]
    return state, groups


@each_case
def test_the_keys_are_those_of_version_4(case):
    """A distributed checkpoint fails on any other. A new option belongs in the record."""
    recorded = sample(4, case)["state_dict"]
    assert keys_and_dtypes(record.trained(case).state_dict()) == keys_and_dtypes(recorded)


@each_case
def test_torchs_helper_gets_the_same_form(case):
    optimizer = record.trained(case)
    model = model_of(optimizer)
    plain, named = optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)
    assert_same_bits(list(named["state"].values()), list(plain["state"].values()))
    for group in (*plain["param_groups"], *named["param_groups"]):
        del group["params"]
    assert named["param_groups"] == plain["param_groups"]


@pytest.mark.parametrize("case", ["AdamW", "SGD", "Prodigy", *list(record.CASES)[-4:-2]])
@pytest.mark.parametrize(("saves", "loads"), list(itertools.product(["object", "dict"], repeat=2)))
def test_objects_and_dicts_resume_each_other(tmp_path, case, saves, loads):
    source = record.trained(case)
    dcp.save({"o": source if saves == "object" else source.state_dict()}, checkpoint_id=tmp_path)
    resumed = fresh_beside(source, record.build(case))
    model_of(resumed)
    if case == "AdamW":
        resumed.param_groups[0].update(ema_decay=0.99, cautious_decay=False)
    target = {"o": resumed if loads == "object" else resumed.state_dict()}
    dcp.load(target, checkpoint_id=tmp_path)
    if loads == "dict":
        resumed.load_state_dict(target["o"])
    assert_go_on_alike(resumed, source)


def test_a_saved_average_that_the_template_lacks_is_refused(tmp_path):
    dcp.save({"o": train(leanstep.AdamW(make_weights(), ema_decay=0.9), 2)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=r"'ema'.*load_distributed"):
        dcp.load({"o": leanstep.AdamW(make_weights())}, checkpoint_id=tmp_path)


@pytest.mark.parametrize(("saved", "loading"), [("fp32", "bf16"), ("bf16", "fp32")])
def test_a_cast_to_or_from_saved_bits_is_refused(tmp_path, saved, loading):
    source = train(leanstep.Prodigy(make_weights(), moments=saved, master_bits=16), 2)
    dcp.save({"o": source}, checkpoint_id=tmp_path)
    template = {"o": leanstep.Prodigy(make_weights(), moments=loading).state_dict()}
    dcp.load(
        template, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    with pytest.raises(ValueError, match=r"'s' of group 0 .* cast on the way"):
        leanstep.Prodigy(make_weights(), moments=loading).load_state_dict(template["o"])


@each_case
@pytest.mark.parametrize("version", [3, 4])
def test_a_converted_distributed_checkpoint_takes_torchs_route(tmp_path, version, case):
    dcp.save({"o": sample(version, case)["state_dict"]}, checkpoint_id=tmp_path / "old")
    assert main(["convert", str(tmp_path / "old"), str(tmp_path / "new")]) == 0
    source = recorded_run(version, case)
    resumed = fresh_beside(source, record.build(case))
    model_of(resumed)
    dcp.load({"o": resumed}, checkpoint_id=tmp_path / "new")
    assert_go_on_alike(resumed, source)


def test_converting_drops_what_version_3_packed_in_place_of_the_backend(tmp_path):
    saved = sample(3, "Lion")["state_dict"]
    saved["param_groups"][0]["backend"] = json.dumps({"state_counts": [["exp_avg_scale", 1]]})
    torch.save(saved, path := tmp_path / "optimizer.pt")
    assert main(["convert", str(path), str(path), "--moments", "fp32"]) == 0
    assert torch.load(path)["param_groups"][0]["backend"] == "auto"


def test_converting_keeps_master_bits_beside_prodigys_first_weights_in_fp32(tmp_path):
    saved = train(leanstep.Prodigy(make_weights(dtype=torch.bfloat16)), 2).state_dict()
    torch.save(undescribed(saved), path := tmp_path / "optimizer.pt")
    assert main(["convert", str(path), str(path)]) == 0
    assert_same_bits(torch.load(path)["state"], saved["state"])


def test_a_partial_load_of_an_earlier_version_is_refused(tmp_path):
    dcp.save({"o": sample(3, "Lion")["state_dict"]}, checkpoint_id=tmp_path)
    model_of(optimizer := record.build("Lion"))
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(ValueError, match="leanstep convert OLD NEW"):
        dcp.load({"o": optimizer}, checkpoint_id=tmp_path, planner=planner)


@each_case
@pytest.mark.parametrize("cast", [torch.float16, torch.bfloat16])
def test_it_survives_a_trainer_that_casts_the_floats_that_it_does_not_know(case, cast):
    source = record.trained(case)
    saved = copy.deepcopy(source.state_dict())
    known = ("step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
    for entry in saved["state"].values():
        for key, value in entry.items():
            if key not in known and value.dtype in (torch.float32, torch.float64):
                entry[key] = value.to(cast)
    resumed = fresh_beside(source, record.build(case))
    resumed.load_state_dict(saved)
    assert_go_on_alike(resumed, source)


def test_the_record_has_each_parameters_shape_and_dtype():
    weights = [*make_weights([(4, 3), (5,), (4, 3)], torch.float16), *make_weights([(2,)])]
    (group,) = leanstep.AdamW(weights).state_dict()["param_groups"]
    table = json.loads(group["format_record"])["saved_parameters"]
    assert [table["kinds"][number][:2] for number in table["kind_of_each"]] == [
        [[4, 3], "float16"],
        [[5], "float16"],
        [[4, 3], "float16"],
        [[2], "float32"],
    ]


class Later(leanstep.Lion):
    """Lion as a later release might have it."""

    _later_options = {"patience": 1}  # noqa: RUF012

    def __init__(self, params, patience=1, **options):
        own = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0, "maximize": False}
        leanstep.Optimizer.__init__(self, params, own | {"patience": patience}, options)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("saver", "expected"), [(leanstep.Lion, 3), (Later, 7)])
def test_a_later_option_changes_no_key(tmp_path, flat, saver, expected):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    source = saver(make_weights(), **({"patience": 7} if saver is Later else {}))
    take_steps(source, 0, 2)
    dcp.save(
        get_optimizer_state_dict(model_of(source), source, options=options), checkpoint_id=tmp_path
    )
    resumed = Later(make_weights(), patience=3)
    model = model_of(resumed)
    template = get_optimizer_state_dict(model, resumed, options=options)
    dcp.load(template, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, resumed, template, options=options)
    assert resumed.param_groups[0]["patience"] == expected
    assert_same_bits(resumed.state_dict()["state"], source.state_dict()["state"])


@each_case
def test_asking_a_fresh_optimizer_takes_no_step(case):
    optimizer, calls = record.build(case), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    assert not optimizer.state
    saved = get_optimizer_state_dict(model_of(optimizer), optimizer)
    assert {int(entry["step"]) for entry in saved["state"].values()} == {0} and not calls


def test_a_first_step_at_rate_zero_counts_as_in_torch():
    counts = []
    for kind in (leanstep.AdamW, torch.optim.AdamW):
        optimizer = train(kind(make_weights(), lr=0.0), 1, scale=0.0)
        counts.append([int(entry["step"]) for entry in optimizer.state.values()])
    assert counts == [[1, 1], [1, 1]]


def test_state_that_the_user_took_out_starts_again():
    saved = train(leanstep.AdamW(make_weights(), moments="int8"), 2).state_dict()
    del saved["state"][0]
    resumed = leanstep.AdamW(make_weights(), moments="int8")
    resumed.load_state_dict(saved)
    assert [int(x["step"]) for x in train(resumed, 1).state_dict()["state"].values()] in (
        [1, 3],
        [3, 1],
    )


def test_saved_groups_that_a_wrapper_copies_in_keep_the_unsaved_options():
    optimizer = leanstep.AdamW([{"params": make_weights(), "offload": True}])
    saved = leanstep.AdamW(make_weights(), lr=0.5).state_dict()["param_groups"][0]
    optimizer.param_groups[0].update({key: x for key, x in saved.items() if key != "params"})
    (group,) = train(optimizer, 1).param_groups
    assert (group["lr"], group["offload"], group["format_record"]) == (0.5, True, None)


@pytest.mark.parametrize(
    "text", ["", "[1]", '{"state_counts": 1}', '{"saved_parameters": {"a": 1}}']
)
def test_a_damaged_record_is_named(text):
    optimizer = leanstep.AdamW(make_weights())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["format_record"] = text
    with pytest.raises(ValueError, match="'format_record' of a saved group is damaged"):
        optimizer.load_state_dict(saved)
