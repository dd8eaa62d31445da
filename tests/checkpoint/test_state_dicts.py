"""What a state dict holds, and moving state between formats and to and from torch."""

import copy

import pytest
import torch
from support.common import (
    DRIFT,
    LEAN,
    MATRIX,
    MOMENTS,
    PLAIN,
    Storage,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    decoded,
    drift,
    each_moment_format,
    each_storage,
    make_weights,
    needs_grad_dtype,
    plain_and_lean,
    stored_state,
    train,
    unchanged,
    weights_of,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import leanstep

SCALED = ["fp16", "int8", "int4"]

each_torch_optimizer = pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("AdamW", {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1}),
        ("Adam", {"lr": 0.02, "weight_decay": 0.1, "amsgrad": True, "maximize": True}),
        ("Adam", {"lr": 0.02, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("SGD", {"lr": 0.02, "momentum": 0.9, "dampening": 0.5}),
        ("SGD", {"lr": 0.02}),
    ],
    ids=["AdamW", "amsgrad", "decoupled", "momentum", "stateless"],
)
each_wide_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64], ids=str
)


def relative_error(actual, expected):
    return drift(actual, expected, torch.zeros(()))


def state_bytes(optimizer):
    entries = [v for state in optimizer.state_dict()["state"].values() for v in state.values()]
    return sum(entry.untyped_storage().nbytes() for entry in entries if entry.dim())


@each_torch_optimizer
@each_wide_dtype
def test_a_run_begun_in_torch_goes_on(backend, rule, options, dtype):
    theirs = train(getattr(torch.optim, rule)(make_weights(dtype=dtype), **options), 3)
    ours = getattr(leanstep, rule)(clones(weights_of(theirs)), backend=backend)
    ours.load_state_dict(theirs.state_dict())
    assert_close_weights(train(ours, 3, start=3), train(theirs, 3, start=3))


@each_torch_optimizer
@each_wide_dtype
def test_an_exported_run_goes_on_in_torch(rule, options, dtype):
    ours = train(getattr(leanstep, rule)(make_weights(dtype=dtype), **options), 3)
    theirs = getattr(torch.optim, rule)(clones(weights_of(ours)))
    theirs.load_state_dict(ours.export_state_dict())
    assert_close_weights(train(ours, 3, start=3), train(theirs, 3, start=3))


def test_export_of_a_parameter_not_yet_stepped_keeps_sgds_first_step():
    # torch starts the buffer as the gradient itself, undamped, only if there is no buffer yet.
    ours = leanstep.SGD(make_weights(), lr=0.1, momentum=0.9, dampening=0.5)
    first, _ = weights_of(ours)
    first.grad = torch.ones_like(first)
    ours.step()
    theirs = torch.optim.SGD(clones(weights_of(ours)))
    theirs.load_state_dict(ours.export_state_dict())
    assert_close_weights(train(ours, 2), train(theirs, 2))


@each_storage
def test_export_decodes_every_format(storage):
    ours = train(build_stored("AdamW", storage, "auto"), 3)
    exact = train(build_stored("AdamW", Storage(storage.dtype), "auto"), 3)
    formats = [storage.moments] * 2 if isinstance(storage.moments, str) else storage.moments
    tolerance = max(DRIFT[name] for name in formats)
    state = ours.export_state_dict()["state"][0]
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert relative_error(state["exp_avg"], decoded(exact, "exp_avg")) <= tolerance
    root = decoded(exact, "exp_avg_sq").sqrt()
    assert relative_error(state["exp_avg_sq"].sqrt(), root) <= 2 * tolerance


def test_torchs_bf16_state_and_plain_number_steps_load():
    theirs = train(torch.optim.AdamW(make_weights(dtype=torch.bfloat16)), 3)
    checkpoint = copy.deepcopy(theirs.state_dict())
    checkpoint["state"][0]["step"] = 3
    ours = leanstep.AdamW(clones(weights_of(theirs)))
    ours.load_state_dict(checkpoint)
    for index, weight in enumerate(weights_of(ours)):
        assert_same_bits(ours.state[weight]["step"], torch.tensor(3))
        assert_same_bits(ours.master_weight(weight), weight.float())
        for key in ("exp_avg", "exp_avg_sq"):
            assert_same_bits(decoded(ours, key, index), checkpoint["state"][index][key].float())


def test_torchs_checkpoint_leaves_our_own_options_alone():
    options = {"max_grad_norm": 0.5, "lr_ratio": 0.5, "loss_scale": 8.0, "momentum": 0.9}
    ours = leanstep.SGD(make_weights(), **options)
    ours.load_state_dict(torch.optim.SGD(make_weights(), lr=0.1, momentum=0.9).state_dict())
    assert_same_run(train(ours, 2), train(leanstep.SGD(make_weights(), lr=0.1, **options), 2))


@pytest.mark.parametrize("target", MOMENTS)
@pytest.mark.parametrize("source", MOMENTS)
def test_moments_convert_to_the_constructors_format(source, target):
    old = train(leanstep.AdamW(make_weights(), amsgrad=True, moments=source), 3)
    new = leanstep.AdamW(clones(weights_of(old)), moments=target)
    new.load_state_dict(old.state_dict())

    native = train(leanstep.AdamW(make_weights(), amsgrad=True, moments=target), 1)
    layouts = [
        {key: (value.dtype, value.shape) for key, value in each.state_dict()["state"][0].items()}
        for each in (new, native)
    ]
    assert layouts[0] == layouts[1]
    assert new.param_groups[0]["moments"] == native.param_groups[0]["moments"]
    assert relative_error(decoded(new, "exp_avg"), decoded(old, "exp_avg")) <= DRIFT[target]
    for key in ("exp_avg_sq", "max_exp_avg_sq"):
        roots = decoded(new, key).sqrt(), decoded(old, key).sqrt()
        assert relative_error(*roots) <= DRIFT[target]

    start = weights_of(old)[0].detach().clone()
    ends = (weights_of(train(each, 2, start=3))[0] for each in (new, old))
    assert drift(*ends, start) <= DRIFT[source] + DRIFT[target]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("source", "target"), [(32, 24), (24, 32), (32, 16), (16, 32), (16, 24)])
@pytest.mark.parametrize("weights_first", [True, False])
def test_masters_convert_to_the_constructors_width(dtype, source, target, weights_first):
    old = train(leanstep.AdamW(make_weights([MATRIX], dtype), master_bits=source), 3)
    (old_weight,) = weights_of(old)
    weight = torch.nn.Parameter(old_weight.detach() * float(weights_first))
    new = leanstep.AdamW([weight], master_bits=target)
    new.load_state_dict(old.state_dict())
    if weights_first:
        assert torch.equal(weight, old_weight)
    weight.data.copy_(old_weight)

    lost = torch.finfo(dtype).eps * 2.0 ** (16 - target) if target < source else 0
    smallest = torch.finfo(dtype).smallest_normal
    masters = new.master_weight(weight), old.master_weight(old_weight)
    torch.testing.assert_close(*masters, rtol=lost, atol=lost * smallest)
    assert ("master_residual" in new.state[weight]) == (target > 16)
    assert ("master_residual_low" in new.state[weight]) == (target > 24)


@each_moment_format
@pytest.mark.parametrize(
    ("rule", "options", "keys"),
    [
        ("AdamW", {"amsgrad": True}, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}),
        ("SGD", {}, {"momentum_buffer"}),
        ("Lion", {}, {"exp_avg"}),
    ],
    ids=["AdamW", "SGD", "Lion"],
)
def test_keys_are_torchs_with_scales_only_for_scaled_formats(rule, options, keys, moments):
    optimizer = train(build(rule, make_weights([MATRIX]), moments=moments, **options), 2)
    state = optimizer.state_dict()["state"][0]
    scales = {f"{key}_scale" for key in keys} if moments in SCALED else set()
    formats = {key: moments.replace("4", "8") if "_sq" in key else moments for key in keys}
    saved = {f"{key}.{formats[key]}" for key in keys} if scales else keys
    placeholders = keys & {"momentum_buffer"}
    assert state.keys() - {"rounding_id"} == {"step"} | saved | scales | placeholders
    assert next(iter(optimizer.state.values())).keys() - {"rounding_id"} == {"step"} | keys | scales
    assert_same_bits(state["step"], torch.tensor(2))
    assert all(state[key].shape[:2] == (MATRIX[0], 2) for key in scales)
    assert optimizer.state_dict()["param_groups"][0]["format_version"] == 4


@pytest.mark.parametrize(
    ("moments", "shape", "stored_as", "scaled"),
    [
        ("int8", (63, 65), torch.float32, False),
        ("int4", (4095,), torch.float32, False),
        ("int8", (300, 15), torch.bfloat16, False),
        ("int8", (32767,), torch.bfloat16, False),
        ("int8", (256, 16), torch.int8, True),
        ("int8", (32768,), torch.int8, True),
        ("fp16", (5,), torch.float16, True),
        ("fp16", (2, 4), torch.float16, True),
    ],
    ids=str,
)
def test_format_follows_the_shape(moments, shape, stored_as, scaled):
    optimizer = train(leanstep.AdamW(make_weights([shape]), moments=moments), 1)
    state = stored_state(optimizer)[0]
    assert state["exp_avg"].element_size() == stored_as.itemsize
    assert ("exp_avg_scale" in state) == scaled


@pytest.mark.parametrize("shape", [(96, 768), (73728,)], ids=str)
@pytest.mark.parametrize(
    ("storage", "most"),
    [(LEAN, 3.1), (Storage(torch.bfloat16), 10), (Storage(torch.bfloat16, "int4", 16), 1.1)],
    ids=str,
)
def test_bytes_per_parameter(storage, most, shape):
    optimizer = train(build_stored("AdamW", storage, "auto", [shape]), 1)
    assert 0.9 * most < state_bytes(optimizer) / 73728 <= most


@pytest.mark.parametrize("moments", SCALED)
def test_an_edited_scale_reads_back_and_takes_effect(moments):
    original = train(build("SGD", make_weights([MATRIX]), moments=moments), 2)
    checkpoint = copy.deepcopy(original.state_dict())
    checkpoint["state"][0]["momentum_buffer_scale"].view(torch.float32).mul_(2)
    loaded = build("SGD", make_weights([MATRIX]), moments=moments)
    loaded.load_state_dict(checkpoint)
    assert_same_bits(loaded.state_dict()["state"], checkpoint["state"])
    assert_same_bits(decoded(loaded, "momentum_buffer"), 2 * decoded(original, "momentum_buffer"))


@plain_and_lean
def test_loaded_and_exported_state_is_not_shared(storage):
    source = train(build_stored("AdamW", storage, "auto"), 2)
    target = build_stored("AdamW", storage, "auto")
    target.load_state_dict(source.state_dict())
    with unchanged(source):
        train(target, 1)
        for state in source.export_state_dict()["state"].values():
            for value in state.values():
                value.zero_()


def test_loading_leaves_the_checkpoint_as_it_was():
    checkpoint = train(build_stored("AdamW", PLAIN, "auto"), 2).state_dict()
    before = copy.deepcopy(checkpoint)
    target = leanstep.AdamW(make_weights(), moments="int8")
    target.load_state_dict(state_dict=checkpoint)
    train(target, 1).param_groups[0]["lr"] = 1.0
    assert_same_bits(checkpoint, before)


@plain_and_lean
def test_saved_entries_written_straight_into_the_state_are_used(backend, storage):
    # This is how ZeroRedundancyOptimizer loads.
    source = train(build_stored("AdamW", storage, backend), 3)
    target = train(build_stored("AdamW", storage, backend), 1)
    saved = copy.deepcopy(source.state_dict()["state"])
    for index, (new, old) in enumerate(zip(weights_of(target), weights_of(source), strict=True)):
        new.data.copy_(old)
        target.state[new] = saved[index]
    assert_same_run(train(target, 2, start=3), train(source, 2, start=3))


def test_a_checkpoint_without_the_loss_scale_leaves_it_alone():
    ours = leanstep.AdamW(make_weights(), loss_scale="dynamic")
    train(ours, 1, scale=torch.inf)
    ours.load_state_dict(train(torch.optim.AdamW(make_weights()), 1).state_dict())
    assert ours.loss_scale == 32768


def test_memory_counts_the_bytes_that_are_saved():
    optimizer = train(build_stored("AdamW", LEAN, "auto"), 1)
    assert optimizer.memory().total == pytest.approx(state_bytes(optimizer), abs=32)


def test_names_and_foreign_group_entries_survive():
    def fresh(**entries):
        named = list(zip(["kernel", "bias"], make_weights(), strict=True))
        return leanstep.AdamW([{"params": named, **entries}])

    loaded = fresh()
    loaded.load_state_dict(train(fresh(name="decayed", initial_lr=0.5), 1).state_dict())
    group = loaded.param_groups[0]
    assert (group["name"], group["initial_lr"]) == ("decayed", 0.5)
    assert group["param_names"] == ["kernel", "bias"]


@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_exported_moments_lie_as_their_weight_does(moments):
    """torch's fused kernel ignores strides."""
    weight = torch.randn(16, 32, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    exported = train(leanstep.AdamW([weight], moments=moments), 3).export_state_dict()["state"][0]
    assert exported["exp_avg"].stride() == exported["exp_avg_sq"].stride() == weight.stride()


def test_flattened_state_is_never_lost_to_a_leftover_gradient():
    model, options = torch.nn.Linear(4, 4), StateDictOptions(flatten_optimizer_state_dict=True)
    saved = get_optimizer_state_dict(
        model, train(leanstep.AdamW(model.parameters()), 3), options=options
    )
    fresh = leanstep.AdamW(model.parameters())
    set_optimizer_state_dict(model, fresh, saved, options=options)
    assert fresh.state[model.weight]["step"] == 3


@needs_grad_dtype
def test_distributed_checkpoints_take_a_fresh_optimizer_with_accum_dtype():
    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    optimizer = leanstep.AdamW(model.parameters(), accum_dtype=torch.float32)
    assert get_optimizer_state_dict(model, optimizer)["state"]["weight"]["step"] == 0
