"""What code in the wild does to `optimizer.state`: it acts as on torch's, or raises at once."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
from support.common import (
    DRIFT,
    LEAN,
    MATRIX,
    PLAIN,
    Storage,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build_stored,
    decoded,
    drift,
    each_rule,
    each_storage,
    filled,
    make_weights,
    needs_grad_dtype,
    normal,
    plain_and_lean,
    snapshot,
    train,
    unchanged,
    weights_of,
)

import leanstep
from leanstep._state import parking

KEYS = ("exp_avg", "exp_avg_sq")
KEEP = torch.arange(40) % 8 > 0
SHAPE = (40, 130)


def each_moment(edit):
    def apply(optimizer):
        for entry in optimizer.state.values():
            for key in KEYS:
                if (replacement := edit(entry[key])) is not None:
                    entry[key] = replacement

    return apply


def zero_the_smallest(moment):
    moment.mul_(moment.abs() > moment.abs().flatten().float().quantile(0.75))


def zero_rows(moment):
    moment[::2] = 0


def prune_rows(optimizer):
    (weight,) = weights_of(optimizer)
    each_moment(lambda moment: moment[KEEP])(optimizer)
    optimizer.param_groups[0]["params"][0] = new = torch.nn.Parameter(weight.detach()[KEEP])
    optimizer.state[new] = optimizer.state.pop(weight)


def grow_rows(optimizer):
    (weight,) = weights_of(optimizer)
    each_moment(lambda moment: torch.cat([moment, torch.zeros_like(moment[:2])]))(optimizer)
    weight.grad, weight.data = None, torch.cat([weight.data, weight.data[:2]])


def through_the_host(optimizer):
    for entry in optimizer.state.values():
        entry.update({key: x.to("cpu", copy=True).to(x.device) for key, x in entry.items()})


def lend(optimizer):
    borrower = type(optimizer)(weights_of(optimizer), lr=0.01)
    borrower.param_groups = optimizer.param_groups
    borrower.state = optimizer.state
    train(borrower, 1, start=9)


def supply_fresh_state(optimizer):
    for weight in weights_of(optimizer):
        optimizer.state[weight] = {"step": torch.tensor(0.0)} | {
            k: torch.zeros(weight.shape) for k in KEYS
        }


def replace_by_zeros(optimizer):
    for weight, entry in optimizer.state.items():
        entry.update({key: torch.zeros(weight.shape) for key in KEYS})


WORK_ON_CODES = {
    "zero": each_moment(lambda moment: moment.zero_()),
    "zero through data": each_moment(lambda moment: (moment.data.zero_(), None)[1]),
    "zero rows": each_moment(zero_rows),
    "zero by a mask": each_moment(lambda moment: moment.mul_(normal(moment.shape, 1) > 0)),
    "replace by zeros_like": each_moment(torch.zeros_like),
    "replace by zeros": replace_by_zeros,
    "share memory": each_moment(lambda moment: moment.share_memory_()),
    "through the host": through_the_host,
    "lend": lend,
    "supply": supply_fresh_state,
    "clear": lambda optimizer: optimizer.state.clear(),
}
NEED_VALUES = {
    "zero the smallest": each_moment(zero_the_smallest),
    "scale": each_moment(lambda moment: moment.mul_(2)),
    "scale through data": each_moment(lambda moment: (moment.data.mul_(2), None)[1]),
    "fill a row": each_moment(lambda moment: (moment[0].fill_(1), None)[1]),
    "copy values in": each_moment(lambda moment: moment.copy_(normal(moment.shape, 1).abs())),
    "replace by a product": each_moment(lambda moment: moment * 0.5),
    "read a norm": each_moment(lambda moment: (moment.float().norm(), None)[1]),
    "cast": each_moment(lambda moment: moment.to(torch.float64).float()),
    "prune rows": prune_rows,
    "grow rows": grow_rows,
}
EDITS = WORK_ON_CODES | NEED_VALUES


def after(edit, make, dtype=torch.float32, **options):
    optimizer = train(make(make_weights([SHAPE], dtype), lr=0.01, **options), 3)
    EDITS[edit](optimizer)
    return train(optimizer, 3, start=3)


@pytest.mark.parametrize("edit", EDITS)
def test_with_fp32_moments_every_edit_acts_as_in_torch(edit):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close_weights(after(edit, leanstep.AdamW), after(edit, torch.optim.AdamW))


@pytest.mark.parametrize("edit", ["prune rows", "grow rows", "supply", "clear"])
def test_master_bits_do_not_get_in_the_way(edit):
    ours, theirs = after(edit, leanstep.AdamW, torch.bfloat16), after(edit, torch.optim.AdamW)
    torch.testing.assert_close(
        weights_of(ours)[0].float(), weights_of(theirs)[0], rtol=2**-6, atol=2e-3
    )


@pytest.mark.filterwarnings("ignore:.*is replaced by a copy")
@pytest.mark.parametrize("moments", ["fp16", "int8"])
@pytest.mark.parametrize("edit", WORK_ON_CODES)
def test_edits_that_mean_the_same_for_codes_work(edit, moments):
    ours, theirs = after(edit, leanstep.AdamW, moments=moments), after(edit, torch.optim.AdamW)
    assert (
        drift(weights_of(ours)[0], weights_of(theirs)[0], make_weights([SHAPE])[0]) < DRIFT[moments]
    )


@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("moments", ["fp16", "int8", "int4"])
@pytest.mark.parametrize("edit", NEED_VALUES)
def test_edits_that_need_values_raise_and_change_nothing(edit, moments, copied):
    optimizer = copied(train(leanstep.AdamW(make_weights([SHAPE]), moments=moments), 2))
    with unchanged(optimizer), pytest.raises(RuntimeError, match="decoded_state"):
        EDITS[edit](optimizer)


def test_a_second_moment_cannot_be_zeroed_under_a_first_that_is_stored_relative_to_it():
    optimizer = train(build_stored("AdamW", LEAN, "auto"), 2)
    with unchanged(optimizer), pytest.raises(RuntimeError, match="reset_state"):
        optimizer.state[weights_of(optimizer)[0]]["exp_avg_sq"].zero_()


def test_saved_codes_are_plain_tensors():
    optimizer = train(build_stored("AdamW", LEAN, "auto"), 1)
    for entries in (optimizer.state_dict()["state"], pickle.loads(pickle.dumps(optimizer.state))):
        assert {type(x) for entry in entries.values() for x in entry.values()} == {torch.Tensor}


@pytest.mark.parametrize("count", [torch.tensor(0.0), torch.zeros(1, dtype=torch.float64)], ids=str)
def test_supplied_tensors_are_used_in_place(backend, count):
    optimizers = [
        leanstep.AdamW(make_weights([MATRIX]), backend=backend),
        torch.optim.AdamW(make_weights([MATRIX]), foreach=False),
    ]
    held = []
    for optimizer in optimizers:
        both = torch.zeros(*MATRIX, 2)  # views with gaps
        held.append({"step": count.clone(), **dict(zip(KEYS, both.unbind(-1), strict=True))})
        optimizer.state[weights_of(optimizer)[0]] = dict(held[-1])
        optimizer.state_dict()
        train(optimizer, 3)
    torch.testing.assert_close(*held)
    assert_same_bits(optimizers[0].state_dict()["state"][0]["step"], torch.tensor(3))


def test_a_supplied_tensor_that_must_be_converted_is_reported():
    optimizer = train(leanstep.AdamW(make_weights([MATRIX], torch.bfloat16)), 1)
    (weight,) = weights_of(optimizer)
    optimizer.state[weight]["exp_avg"] = torch.ones_like(weight)
    with pytest.warns(
        UserWarning, match="'exp_avg' .* bfloat16, and is replaced|torch.bfloat16, and"
    ):
        optimizer.step()


@pytest.mark.parametrize("storage", [PLAIN, LEAN, Storage(torch.float32, "int8")], ids=str)
def test_a_wrapper_that_loads_with_torchs_method_resumes_or_is_told_why_not(storage):
    source, target = (train(build_stored("AdamW", storage, "auto"), n) for n in (2, 0))
    for new, old in zip(weights_of(target), weights_of(source), strict=True):
        new.data.copy_(old)
    saved = copy.deepcopy(source.state_dict())
    if storage is PLAIN:
        torch.optim.Optimizer.load_state_dict(target, saved)
        assert_same_run(train(target, 1, start=2), train(source, 1, start=2))
    else:
        with pytest.raises(ValueError, match=r"casts state .* own load_state_dict"):
            torch.optim.Optimizer.load_state_dict(target, saved)
        with pytest.raises(ValueError, match=r"casts state .* own load_state_dict"):
            train(target, 1)


def entry_of(moments, dtype=torch.float32, **options):
    optimizer = train(leanstep.AdamW(make_weights([SHAPE], dtype), moments=moments, **options), 2)
    return optimizer, optimizer.state[weights_of(optimizer)[0]]


@pytest.mark.parametrize(
    ("moments", "edit"),
    [
        ("int4", lambda x: x.__setitem__((slice(None), slice(10, 20)), 0)),
        ("int4", lambda x: x.data[:, 100:].zero_()),
        ("int8", lambda x: x[1].copy_(x[0])),
    ],
)
def test_codes_never_land_on_other_elements(moments, edit):
    optimizer, entry = entry_of(moments)
    with unchanged(optimizer), pytest.raises(RuntimeError, match="decoded_state"):
        edit(entry["exp_avg"])


@pytest.mark.parametrize("moments", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    "zero",
    [
        lambda x: torch._foreach_zero_([x]),
        lambda x: torch.nn.init.constant_(x, 0),
        lambda x: x.copy_(other=torch.zeros(x.shape)),
    ],
)
def test_state_that_was_zeroed_by_hand_saves_and_loads(moments, zero):
    optimizer, entry = entry_of(moments)
    for key in entry.keys() - {"step", *KEYS}:
        zero(entry[key])
    for key in KEYS:
        zero(entry[key])
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert not decoded(optimizer, "exp_avg").any()


def test_plain_codes_that_are_put_back_are_guarded_again():
    optimizer, entry = entry_of("int8")
    saved = copy.deepcopy(snapshot(optimizer))
    expected = copy.deepcopy(train(optimizer, 1).state_dict()["state"])
    entry.update(saved["state"][0])
    weights_of(optimizer)[0].data.copy_(saved["weights"][0])
    assert_same_bits(train(optimizer, 1).state_dict()["state"], expected)
    with pytest.raises(RuntimeError, match="decoded_state"):
        entry["exp_avg_sq"].mul_(2)


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize(("moments", "dtype"), [("int8", torch.bfloat16), ("fp16", torch.float16)])
def test_values_put_in_place_of_codes_are_encoded_with_a_warning(moments, dtype, value):
    optimizer, entry = entry_of(moments, dtype, betas=(0.5, 0.5))
    entry.update({key: torch.full(SHAPE, value, dtype=dtype) for key in KEYS})
    with pytest.warns(UserWarning, match="is replaced by a copy"):
        train(optimizer, 1, scale=0.0)
    torch.testing.assert_close(
        decoded(optimizer, "exp_avg"), torch.full(SHAPE, value / 2), rtol=0.02, atol=0
    )


def test_blank_tensors_of_another_dtype_are_reported_and_the_count_is_kept():
    (weight,), count = make_weights([SHAPE], torch.bfloat16), torch.tensor(0.0)
    optimizer = leanstep.AdamW([weight])
    optimizer.state[weight] = {"step": count} | {key: torch.zeros_like(weight) for key in KEYS}
    with pytest.warns(UserWarning, match="is replaced by a copy"):
        train(optimizer, 1)
    assert count == 1


@needs_grad_dtype
def test_a_replaced_parameter_keeps_accumulating_in_accum_dtype():
    old, new = make_weights([SHAPE] * 2, torch.bfloat16)
    optimizer = leanstep.AdamW([old], accum_dtype=torch.float32)
    old.sum().backward()
    optimizer.step()
    swap(optimizer, new)
    optimizer.state[new] = optimizer.state.pop(old)
    new.sum().backward()
    optimizer.step()
    assert new.grad_dtype == torch.float32


def test_torchs_cast_is_noticed_without_master_bits():
    optimizer, _ = entry_of("fp32", torch.bfloat16, master_bits=16)
    torch.optim.Optimizer.load_state_dict(optimizer, copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(ValueError, match="casts state"):
        train(optimizer, 1)


# Blank state


def test_a_blank_state_dict_that_outlived_a_step_serves_torch():
    ours, theirs, fresh = (
        make(make_weights()) for make in (leanstep.AdamW, torch.optim.AdamW, torch.optim.AdamW)
    )
    start = ours.state_dict()
    train(ours, 1)
    theirs.load_state_dict(start)
    assert_close_weights(train(theirs, 2), train(fresh, 2))


@plain_and_lean
def test_a_state_dict_from_before_the_first_step_stays_blank(storage):
    weight = filled(MATRIX, 0.0, storage.dtype)
    optimizer = leanstep.AdamW([weight], lr=0.01, weight_decay=0, **storage.options)
    start = optimizer.state_dict()
    weight.grad = torch.ones_like(weight)
    for _ in range(20):
        optimizer.step()
    optimizer.load_state_dict(start)
    weight.data.zero_()
    weight.grad *= -1
    optimizer.step()
    assert optimizer.master_weight(weight).mean().item() == pytest.approx(0.01, rel=1e-3)


def resize(optimizer, new):
    weights_of(optimizer)[0].data = new.data


def swap(optimizer, new):
    optimizer.param_groups[0]["params"][0] = new


@plain_and_lean
@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("change", [resize, swap])
def test_blank_state_binds_no_shape_and_no_parameter(storage, reloads, change):
    optimizer = build_stored("AdamW", storage, "auto", [(70, 90)])
    blank = optimizer.state_dict()
    change(optimizer, *make_weights([MATRIX], storage.dtype))
    if reloads:
        optimizer.load_state_dict(blank)
        assert not optimizer.state
    assert_same_run(train(optimizer, 2), train(build_stored("AdamW", storage, "auto", [MATRIX]), 2))
    assert len(optimizer.state) == 1


def test_moments_beside_a_count_of_zero_are_not_blank():
    source, target = (train(leanstep.AdamW(make_weights()), n) for n in (2, 0))
    for entry in source.state.values():
        entry["step"].zero_()
    target.load_state_dict(source.state_dict())
    assert_same_bits(target.state_dict()["state"], source.state_dict()["state"])


# decoded_state, reset_state and parked


@each_storage
def test_reading_decoded_state_changes_no_bit(storage):
    optimizer = train(build_stored("AdamW", storage, "auto"), 2)
    with unchanged(optimizer), optimizer.decoded_state(weights_of(optimizer)[0]) as state:
        assert_same_bits(state, optimizer.export_state_dict()["state"][0])


@pytest.mark.parametrize("moments", ["fp32", "bf16", "int8"])
def test_reloras_reset(moments):
    ours = train(leanstep.AdamW(make_weights([SHAPE]), lr=0.01, moments=moments), 3)
    theirs = torch.optim.AdamW(copy.deepcopy(weights_of(ours)))
    theirs.load_state_dict(ours.export_state_dict())
    (weight,), start = weights_of(ours), weights_of(ours)[0].detach().clone()
    held = ours.state[weight]["exp_avg"]
    with ours.decoded_state(weight) as state:
        for key in KEYS:
            zero_the_smallest(state[key])
        for key in KEYS:  # a first moment without a second would be lost in int8
            state[key] *= state["exp_avg_sq"] > 0
            theirs.state[weights_of(theirs)[0]][key].copy_(state[key])
    assert ours.state[weight]["exp_avg"] is held
    assert (decoded(ours, "exp_avg_sq") == 0).float().mean() >= 0.75
    ends = (weights_of(train(optimizer, 3, start=3))[0] for optimizer in (ours, theirs))
    assert drift(*ends, start) < DRIFT[moments]


@each_storage
@pytest.mark.parametrize("change", [resize, swap])
def test_pruning_rows(storage, change):
    optimizer = train(build_stored("AdamW", storage, "auto", [SHAPE]), 3)
    (weight,), before = weights_of(optimizer), decoded(optimizer, "exp_avg")
    optimizer.zero_grad()
    with optimizer.decoded_state(weight) as state:
        change(optimizer, torch.nn.Parameter(weight.detach()[KEEP]))
        state.update({key: state[key][KEEP] for key in KEYS})
    assert drift(decoded(optimizer, "exp_avg"), before[KEEP], torch.zeros(())) < DRIFT["int4"]
    assert [entry["step"] for entry in train(optimizer, 1).state.values()] == [4]


BAD_EDITS = {
    "has shape": lambda state: state.update(exp_avg=state["exp_avg"][:2]),
    "is missing": lambda state: state.pop("exp_avg_sq"),
    "whole number": lambda state: state.update(step=-1),
    "inf or NaN": lambda state: state["exp_avg"].fill_(torch.nan),
    "division by zero": lambda state: (state["exp_avg"].zero_(), 1 / 0),
}


@pytest.mark.parametrize("message", BAD_EDITS)
def test_a_bad_edit_changes_nothing(message):
    optimizer = train(build_stored("AdamW", LEAN, "auto"), 2)
    with (
        unchanged(optimizer),
        pytest.raises((ValueError, ZeroDivisionError), match=message),
        optimizer.decoded_state(weights_of(optimizer)[0]) as state,
    ):
        BAD_EDITS[message](state)


@each_rule
def test_reset_state_starts_afresh_and_keeps_the_masters(rule):
    optimizer = train(build_stored(rule, LEAN, "auto"), 3)
    first, second = weights_of(optimizer)
    master, fresh = optimizer.master_weight(first), build_stored(rule, LEAN, "auto")
    with unchanged(optimizer), pytest.raises(ValueError, match="not in this optimizer"):
        optimizer.reset_state([first, torch.ones(2)])
    optimizer.reset_state(first)
    assert (optimizer.state[first]["step"], optimizer.state[second]["step"]) == (0, 3)
    assert_same_bits(optimizer.master_weight(first), master)

    optimizer.reset_state()
    for new, old in zip(weights_of(fresh), weights_of(optimizer), strict=True):
        new.data.copy_(old)
        fresh.state[new]["master_residual"] = optimizer.state[old]["master_residual"].clone()
    assert_same_run(train(optimizer, 2), train(fresh, 2))


def test_reset_state_frees_a_resized_weight_of_its_old_state():
    optimizer = train(build_stored("AdamW", LEAN, "auto", [SHAPE]), 2)
    resize(optimizer, *make_weights([MATRIX], LEAN.dtype))
    with pytest.raises(ValueError, match="reset_state"):
        train(optimizer, 1)
    optimizer.reset_state()
    assert_same_run(train(optimizer, 2), train(build_stored("AdamW", LEAN, "auto", [MATRIX]), 2))


@plain_and_lean
def test_parked_state_leaves_its_memory_and_comes_back(monkeypatch, storage):
    monkeypatch.setattr(parking, "is_on_accelerator", torch.is_tensor)  # the CPU stands in
    optimizer, reference = (train(build_stored("AdamW", storage, "auto"), 2) for _ in range(2))
    tensors = [x for entry in optimizer.state.values() for x in entry.values()]
    memory = [weakref.ref(x.untyped_storage()) for x in tensors]
    with pytest.raises(RuntimeError, match="cannot step inside"), optimizer.parked():
        assert not any(storage() for storage in memory)
        assert_same_run(optimizer, reference)
        optimizer.step()
    assert_same_run(train(optimizer, 2, start=2), train(reference, 2, start=2))
