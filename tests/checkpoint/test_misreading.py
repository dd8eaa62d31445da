"""Stored state means one thing, whoever reads it and whatever was changed in between."""

import copy
import gc
import pickle
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from data.version2.record import CASES, decoded
from support.common import (
    LEAN,
    MATRIX,
    RULES,
    as_live,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    each_rule,
    make_weights,
    stored_state,
    train,
    weights_of,
)

import leanstep
from leanstep._backends.cpu import jit
from leanstep._schedule import rounds

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("moments", ["fp16", "int8", "int4", ("fp32", "int8")], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("AdamW", "AdamW", {}),
        ("AdamW", "AdamW", {"fused": True}),
        ("Adam", "Adam", {"foreach": True}),
        ("SGD", "SGD", {}),
        ("SGD", "SGD", {"fused": True}),
        ("Muon", "Muon", {}),
    ],
    ids=str,
)
def test_torchs_optimizers_raise_on_compact_state(ours, theirs, options, moments):
    moments = moments if "Adam" in ours or isinstance(moments, str) else moments[::-1]
    saved = train(build(ours, make_weights([MATRIX]), moments=moments, **options), 2).state_dict()
    optimizer = getattr(torch.optim, theirs)(weights := make_weights([MATRIX]))
    optimizer.load_state_dict(saved)
    with pytest.raises(KeyError if "Adam" in ours else (AttributeError, TypeError)):
        train(optimizer, 1)
    assert_same_bits(weights, make_weights([MATRIX]))


class MyLamb(leanstep.Lamb):
    pass


class LikeSGD(leanstep.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "momentum": 0.9, "dampening": 0, "nesterov": False}, {})

    def read_rule(self, group):
        return leanstep.Lion([torch.ones(1)]).read_rule({"betas": (0.9, 0.9), "weight_decay": 0})


def test_a_checkpoint_names_its_class():
    kinds = [*(getattr(leanstep, rule) for rule in RULES), MyLamb, LikeSGD]
    names = [
        kind(make_weights()).state_dict()["param_groups"][0]["optimizer_class"] for kind in kinds
    ]
    own = [f"{__name__}.MyLamb(leanstep.Lamb)", f"{__name__}.LikeSGD"]
    assert names == [*(f"leanstep.{rule}" for rule in RULES), *own]


def test_a_class_is_not_taken_for_another_by_its_options():
    assert train(LikeSGD(make_weights()), 2).export_state_dict()["state"][0]["step"] == 2
    groups = leanstep.create_optimizer(torch.nn.Linear(4, 4), MyLamb).param_groups
    assert [group["name"] for group in groups] == ["decay", "bias"]


@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("between", [lambda x: x, copy.deepcopy], ids=["live", "copied"])
def test_a_group_that_returns_to_an_algorithm_starts_it_afresh(moments, between):
    optimizer = leanstep.Muon(make_weights([MATRIX]), algorithm="adamw", moments=moments)
    for algorithm, gone in (("muon", "exp_avg"), ("adamw", "momentum_buffer")):
        train(optimizer, 2).param_groups[0]["algorithm"] = algorithm
        optimizer = between(optimizer)
        fresh = leanstep.Muon(clones(weights_of(optimizer)), algorithm=algorithm, moments=moments)
        assert_same_run(train(optimizer, 1), train(fresh, 1))
        assert not any(key.startswith(gone) for key in optimizer.state[weights_of(optimizer)[0]])


@pytest.mark.parametrize("first", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("full", ["fp32", "int8", ("fp32", "bf16")], ids=str)
def test_factors_of_fp64_weights_convert_both_ways(first, full):
    weights = make_weights([MATRIX], torch.float64)
    factored = train(leanstep.AdamW(weights, moments=(first, "factored")), 3)
    expected, other = factored.export_state_dict()["state"], leanstep.AdamW(weights, moments=full)
    other.load_state_dict(factored.state_dict())
    factored.load_state_dict(other.state_dict())
    for optimizer in (other, factored):
        for key, x in optimizer.export_state_dict()["state"][0].items():
            assert (x - expected[0][key]).norm() <= 0.03 * expected[0][key].norm()


def test_muons_iteration_follows_a_schedule_without_tracing_or_compiling():
    scheduled, fixed = (train(leanstep.Muon(make_weights([MATRIX])), 1) for _ in range(2))
    with (
        mock.patch.object(jit, "compile_module") as compiled,
        mock.patch.object(rounds, "trace") as traced,
    ):
        for step in range(1, 4):
            edit = {"ns_coefficients": (3 - step / 9, -4, 2), "eps": 10.0**step, "ns_steps": step}
            scheduled.param_groups[0].update(edit)
            other = leanstep.Muon(weights_of(fixed), **edit)
            other.state = fixed.state
            assert_same_run(train(scheduled, 1, step), train(other, 1, step))
    assert not compiled.called and not traced.called


def test_equal_kernels_are_compiled_once():
    train(leanstep.Lion(make_weights([(5, 3)], torch.float16), master_bits=16), 1)
    with mock.patch.object(jit, "compile_module") as compiled:
        train(leanstep.Lion(make_weights([(15,)], torch.float16), master_bits=16), 1)
    assert not compiled.called


@pytest.mark.filterwarnings("ignore:.* but does not use it")
@each_rule
@pytest.mark.parametrize(
    "key",
    ["warmup_steps", "bits", "weight_decay_end", "base_weight_decay", "lr_ratios", "momentum"],
)
def test_a_new_group_keeps_the_loops_own_keys(rule, key):
    optimizer = train(build(rule, [{"params": make_weights(), key: 0.5}]), 1)
    assert optimizer.state_dict()["param_groups"][0][key] == 0.5


def by_size(weight):
    return 1 / weight.numel()


@pytest.mark.parametrize("ratio", [by_size, lambda weight: by_size(weight)])
def test_a_pickle_keeps_the_rates_of_a_function(ratio):
    first = train(build_stored("AdamW", LEAN, "auto", lr_ratio=ratio), 1)
    pickled, copied = pickle.loads(pickle.dumps(first)), copy.deepcopy(first)
    assert_same_run(train(pickled, 1), train(first, 1))
    for optimizer in (copied, pickled) if ratio is by_size else (copied,):
        optimizer.add_param_group({"params": make_weights([(4,)])})
        assert optimizer.param_groups[1]["lr_ratio"] == [0.25]
    if ratio is not by_size:
        with pytest.raises(ValueError, match="lr_ratio could not be pickled"):
            pickled.add_param_group({"params": make_weights([(4,)])})


@pytest.mark.parametrize(
    ("moments", "dtype", "lend"),
    [
        ("fp32", torch.bfloat16, lambda x: x),
        ("fp32", torch.bfloat16, lambda x: x.view(x.shape)),
        ("int8", torch.float32, lambda x: x),
        ("int8", torch.float32, lambda x: x.clone().share_memory_()),
    ],
)
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_a_lent_tensor_that_would_stand_still_is_refused(moments, dtype, lend, start):
    (weight,), buffer = make_weights([MATRIX]), torch.full(MATRIX, start, dtype=dtype)
    optimizer = leanstep.SGD([weight], momentum=0.9, moments=moments)
    optimizer.state[weight]["momentum_buffer"] = lend(buffer)
    address = optimizer.state[weight]["momentum_buffer"].data_ptr()
    with pytest.raises(ValueError, match=r"'momentum_buffer' .* would stand still"):
        train(optimizer, 1)
    assert optimizer.state[weight]["momentum_buffer"].data_ptr() == address
    assert_same_bits(weight, make_weights([MATRIX])[0])


@pytest.mark.filterwarnings("ignore:.*is replaced by a copy")
def test_a_lent_tensor_that_fits_is_used_beside_one_that_is_converted():
    (weight,), first = make_weights([MATRIX]), torch.ones(MATRIX)
    optimizer = leanstep.AdamW([weight], moments=("fp32", "int8"))
    optimizer.state[weight] = {"step": 1, "exp_avg": first, "exp_avg_sq": torch.ones(MATRIX)}
    assert train(optimizer, 1, scale=0.0).state[weight]["exp_avg"] is first
    assert first.unique().tolist() == [pytest.approx(0.9)]


def test_looking_for_a_scaler_neither_leaks_nor_finds_a_dead_one():
    dead = torch.amp.GradScaler("cpu")
    dead.scale(torch.ones(()))
    dead.cycle, model = dead, torch.nn.Linear(4, 4)
    del dead
    gc.freeze()
    try:
        frozen, other = gc.get_freeze_count(), torch.nn.Linear(4, 4)
        other.cycle, gone = [other], weakref.ref(other)
        with leanstep.AdamW(model.parameters()).step_in_backward():
            (model(torch.ones(4)).sum() * 0.5).backward()
        del other
        gc.collect()
        assert gone() is None and 0 < gc.get_freeze_count() <= frozen
    finally:
        gc.unfreeze()


def test_a_pickle_of_version_2_keeps_its_average():
    optimizer = pickle.loads((DATA / "version2" / "sgd-fp32-average.pickle").read_bytes())
    saved = torch.load(DATA / "version2" / "sgd-fp32-average.pt", weights_only=True)
    assert_same_bits(decoded(optimizer), saved["decoded"])


@pytest.mark.filterwarnings("ignore:torch's optimizers have no")
@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_of_version_3_loads(name):
    saved, (rule, _, _, options) = torch.load(DATA / "version3" / f"{name}.pt"), CASES[name]
    assert saved["optimizer"]["param_groups"][0]["format_version"] == 3
    optimizer = getattr(leanstep, rule)(saved["weights"], **options)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same_bits(decoded(optimizer), saved["decoded"])
    old = {index: as_live(entry) for index, entry in saved["optimizer"]["state"].items()}
    assert_same_bits(stored_state(optimizer), old)
