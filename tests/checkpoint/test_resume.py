"""A run that is saved and loaded goes on as if it had never stopped."""

import copy
import io
import pickle
import pickletools
import zipfile

import pytest
import torch
from support.common import (
    LEAN,
    MATRIX,
    SHAPES,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    each_rule,
    each_rule_and_storage,
    filled,
    gradient,
    make_weights,
    plain_and_lean,
    train,
    unchanged,
    weights_of,
)
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import leanstep


def saved(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return file


def through_a_file(state_dict):
    return torch.load(saved(state_dict), weights_only=True)


def copy_weights(target, source):
    with torch.no_grad():
        for new, old in zip(weights_of(target), weights_of(source), strict=True):
            new.copy_(old)


def resume(fresh, stopped):
    copy_weights(fresh, stopped)
    fresh.load_state_dict(through_a_file(stopped.state_dict()))
    return fresh


@each_rule_and_storage
def test_resume_is_bit_exact_in_either_order_of_loading(backend, rule, storage):
    original = train(build_stored(rule, storage, backend), 5)
    weights_first = resume(build_stored(rule, storage, backend), original)
    optimizer_first = build_stored(rule, storage, backend)
    optimizer_first.load_state_dict(through_a_file(original.state_dict()))
    copy_weights(optimizer_first, original)

    assert_same_run(weights_first, original)
    train(original, 5, start=5)
    assert_same_run(train(weights_first, 5, start=5), original)
    assert_same_run(train(optimizer_first, 5, start=5), original)


@plain_and_lean
def test_saving_does_not_disturb_the_run(backend, storage):
    watched = build_stored("AdamW", storage, backend)
    for step in range(3):
        watched.load_state_dict(watched.state_dict())
        watched.export_state_dict()
        watched.memory()
        train(watched, 1, start=step)
    assert_same_run(watched, train(build_stored("AdamW", storage, backend), 3))


@plain_and_lean
def test_loading_rolls_a_running_optimizer_back(backend, storage):
    early = train(build_stored("AdamW", storage, backend), 2)
    late = resume(train(build_stored("AdamW", storage, backend), 4), early)
    assert_same_run(train(late, 2, start=2), train(early, 2, start=2))


@plain_and_lean
def test_loading_a_checkpoint_from_before_the_first_step_starts_afresh(backend, storage):
    fresh = build_stored("AdamW", storage, backend)
    used = resume(train(build_stored("AdamW", storage, backend), 2), fresh)
    assert_same_run(train(used, 2), train(fresh, 2))


def test_resume_on_another_back_end(compiled_backend):
    original = train(build_stored("AdamW", LEAN, "torch"), 3)
    moved = resume(build_stored("AdamW", LEAN, compiled_backend), original)
    assert_same_run(train(moved, 3, start=3), train(original, 3, start=3))


def test_checkpoint_carries_the_hyperparameters_and_the_seed(backend):
    options = {"lr": 0.02, "betas": (0.8, 0.9), "amsgrad": True, "lr_ratio": [1.0, 0.5]}
    options |= {"seed": 7, "max_grad_norm": 0.5, "max_grad_value": (-1.0, 2.0)}
    options |= {"clip_scope": "tensor", "rescale_grad": 0.5, "loss_scale": 4.0}
    original = train(build_stored("AdamW", LEAN, backend, **options), 2)
    resumed = resume(build_stored("AdamW", LEAN, backend), original)
    assert_same_run(train(resumed, 2, start=2), train(original, 2, start=2))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))], ids=["copy", "pickle"]
)
@plain_and_lean
def test_a_duplicate_goes_on_alike_and_alone(backend, storage, duplicate):
    options = {"seed": 3, "loss_scale": "dynamic", "max_grad_norm": 1.0}
    original = train(build_stored("AdamW", storage, backend, **options), 2)
    twin = duplicate(original)
    with unchanged(original):
        train(twin, 2, start=2)
    assert_same_run(twin, train(original, 2, start=2))


@each_rule
def test_hidden_step_of_distributed_checkpoint_is_not_counted(backend, rule):
    options = {"lr": 0.1, "dampening": 0.5} if rule == "SGD" else {"lr": 0.1}
    model = torch.nn.ParameterList(make_weights())
    probed = build(rule, model.parameters(), backend=backend, **options)
    get_optimizer_state_dict(model, probed)
    untouched = build(rule, make_weights(), backend=backend, **options)
    assert_same_run(train(probed, 2), train(untouched, 2))


@plain_and_lean
def test_first_step_after_the_hidden_one_moves_by_lr(backend, storage):
    weight = filled(MATRIX, 0.0, storage.dtype)
    optimizer = leanstep.AdamW([weight], lr=0.1, weight_decay=0, backend=backend, **storage.options)
    get_optimizer_state_dict(torch.nn.ParameterList([weight]), optimizer)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert optimizer.master_weight(weight).mean().item() == pytest.approx(-0.1, rel=1e-4)


def test_a_real_first_step_at_lr_zero_is_counted(backend):
    # Warm-up schedules start at lr 0, which is also how the hidden step looks.
    ours = leanstep.AdamW(make_weights(), lr=0.0, backend=backend)
    theirs = torch.optim.AdamW(make_weights(), lr=0.0, foreach=False)
    for optimizer in (ours, theirs):
        train(optimizer, 1).param_groups[0]["lr"] = 0.1
        train(optimizer, 1, start=1)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs))


@plain_and_lean
@pytest.mark.parametrize("leftover_gradient", [False, True])
def test_resume_through_distributed_checkpoints_state_dicts(backend, storage, leftover_gradient):
    original = train(build_stored("AdamW", storage, backend, seed=5), 3)
    checkpoint = get_optimizer_state_dict(torch.nn.ParameterList(weights_of(original)), original)
    resumed = build_stored("AdamW", storage, backend)
    model = torch.nn.ParameterList(weights_of(resumed))
    if leftover_gradient:
        model[0].grad = gradient(model[0], 0)
    copy_weights(resumed, original)
    set_optimizer_state_dict(model, resumed, through_a_file(checkpoint))
    assert_same_run(train(resumed, 2, start=3), train(original, 2, start=3))


@plain_and_lean
def test_unused_and_frozen_parameters_and_empty_groups_survive(backend, storage):
    def fresh():
        used, unused, frozen = make_weights([MATRIX] * 3, storage.dtype)
        groups = [{"params": [used, unused]}, {"params": []}, {"params": [frozen]}]
        return leanstep.AdamW(groups, lr=0.1, weight_decay=0, backend=backend, **storage.options)

    original = fresh()
    used, unused, frozen = weights_of(original)
    for step in range(4):
        used.grad = gradient(used, step)
        frozen.requires_grad_(step < 2)
        frozen.grad = gradient(frozen, step) if step < 2 else None
        original.step()

    resumed = fresh()
    weights_of(resumed)[2].requires_grad_(False)
    assert_same_run(resume(resumed, original), original)

    for optimizer in (original, resumed):
        weights_of(optimizer)[2].requires_grad_(True)
        train(optimizer, 1, start=4)
    assert_same_run(resumed, original)
    assert [int(resumed.state[weight]["step"]) for weight in weights_of(resumed)] == [5, 1, 3]
    moved = original.master_weight(unused) - make_weights([MATRIX] * 3, storage.dtype)[1]
    torch.testing.assert_close(moved, -0.1 * unused.grad.float().sign(), rtol=0, atol=1e-3)


def from_shapes(shapes):
    return lambda storage: train(build_stored("AdamW", storage, "auto", shapes), 1).state_dict()


def from_two_groups(storage):
    groups = [{"params": [weight]} for weight in make_weights(SHAPES, storage.dtype)]
    return train(leanstep.AdamW(groups, **storage.options), 1).state_dict()


def from_rule(rule):
    return lambda storage: train(build_stored(rule, storage, "auto"), 1).state_dict()


def edited(edit):
    def checkpoint(storage):
        state_dict = copy.deepcopy(from_rule("AdamW")(storage))
        edit(state_dict["state"][1], state_dict["param_groups"][0])
        return state_dict

    return checkpoint


WRONG_CHECKPOINTS = {
    "last shape differs": (from_shapes([MATRIX, (8,)]), "shape"),
    "transposed": (from_shapes([MATRIX[::-1], (7,)]), "shape"),
    "fewer parameters": (from_shapes([MATRIX]), "parameter"),
    "more parameters": (from_shapes([*SHAPES, (2,)]), "parameter"),
    "more groups": (from_two_groups, "group"),
    "another rule": (from_rule("SGD"), "exp_avg|momentum|dampening"),
    "newer version": (edited(lambda _, group: group.update(format_version=5)), "version"),
    "invalid lr": (edited(lambda _, group: group.update(lr=-1.0)), "learning rate|lr"),
    "missing moment": (edited(lambda state, _: state.pop("exp_avg_sq")), "exp_avg_sq"),
    "missing step": (edited(lambda state, _: state.pop("step")), "step"),
    "negative step": (edited(lambda state, _: state.update(step=torch.tensor(-3))), "step"),
    "moment is no tensor": (edited(lambda state, _: state.update(exp_avg=[0.0] * 7)), "exp_avg"),
    "codes without scales": (
        edited(lambda state, _: state.update(exp_avg=torch.ones(7, dtype=torch.int8))),
        "exp_avg",
    ),
}


@plain_and_lean
@pytest.mark.parametrize("fault", WRONG_CHECKPOINTS)
def test_wrong_checkpoint_is_refused_and_changes_nothing(storage, fault):
    make_checkpoint, cause = WRONG_CHECKPOINTS[fault]
    optimizer = train(build_stored("AdamW", storage, "auto", lr=0.05), 2)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises((ValueError, TypeError), match=cause):
        optimizer.load_state_dict(make_checkpoint(storage))
    assert_same_bits(optimizer.state_dict(), before)
    undisturbed = train(build_stored("AdamW", storage, "auto", lr=0.05), 3)
    assert_same_run(train(optimizer, 1, start=2), undisturbed)


@each_rule
def test_checkpoint_opens_without_leanstep(rule):
    options = {"lr_ratio": lambda weight: 1 / weight.dim(), "loss_scale": "dynamic"}
    optimizer = build_stored(rule, LEAN, "auto", accum_dtype=torch.bfloat16, **options)
    state_dict = train(optimizer, 1).state_dict()
    assert_same_bits(through_a_file(state_dict), state_dict)

    with zipfile.ZipFile(saved(state_dict)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        operations = list(pickletools.genops(archive.read(name)))
    modules = {arg.split()[0] for op, arg, _ in operations if op.name == "GLOBAL"}
    assert {module.split(".")[0] for module in modules} == {"torch", "collections"}
