"""The weight average, against its formula in fp64."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support.common import (
    LEAN,
    MATRIX,
    PLAIN,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    drift,
    each_rule_and_storage,
    filled,
    make_weights,
    normal,
    train,
    unchanged,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import Setup, gathered, mesh, outcome
from support.sharded import set_gradients as set_shards_gradients
from support.sharded import train as train_shards
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import leanstep
from leanstep._cli.main import main

each_format = pytest.mark.parametrize("ema_format", ["fp32", "fp16"])


def averages(optimizer):
    return [optimizer.ema_weight(weight) for weight in weights_of(optimizer)]


def follow(optimizer, decays):
    """Train, and return the first weight's exact average."""
    weight = weights_of(optimizer)[0]
    average = optimizer.master_weight(weight).double()
    for step, decay in enumerate(decays):
        optimizer.param_groups[0]["ema_decay"] = decay
        train(optimizer, 1, step)
        average = decay * average + (1 - decay) * optimizer.master_weight(weight).double()
    return average


def error(optimizer, average):
    weight = weights_of(optimizer)[0]
    return drift(optimizer.ema_weight(weight), average, optimizer.master_weight(weight))


@pytest.mark.quick_cases(6)
@each_rule_and_storage
def test_it_follows_the_masters_and_changes_no_bit_of_them(rule, storage):
    plain = train(build_stored(rule, storage, "auto", lr=0.05), 6)
    optimizer = build_stored(rule, storage, "auto", lr=0.05, ema_decay=0.5, ema_format="fp16")
    assert error(optimizer, follow(optimizer, [0.9, 0.0, 0.5, 0.9, 0.9, 0.99])) < 2e-3
    assert_same_bits(weights_of(optimizer), weights_of(plain))


@pytest.mark.parametrize("rule", ["Muon", "QAdam"])
def test_the_other_rules(rule):
    optimizer = build_stored(rule, LEAN, "auto", [MATRIX], lr=0.05, ema_decay=0.9)
    assert error(optimizer, follow(optimizer, [0.9] * 4)) < 1e-5


@each_format
def test_back_ends_give_the_same_bits(ema_format, backend):
    options = {"ema_decay": 0.9, "ema_format": ema_format}
    assert_same_run(
        *(train(build_stored("AdamW", LEAN, x, **options), 3) for x in (backend, "cpu"))
    )


@each_format
@pytest.mark.parametrize("name", ["triton", "torch"])
def test_offload_gives_the_same_bits(gpu, ema_format, name):
    options = {"ema_decay": 0.9, "ema_format": ema_format}
    offloaded = train(build_stored("AdamW", LEAN, name, offload=True, **options), 3)
    assert_same_run(offloaded, train(build_stored("AdamW", LEAN, "triton", **options), 3))


@each_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_thousand_steps_from_1_towards_2(ema_format, dtype):
    weight = filled((4, 256), 1.0, dtype)
    optimizer = leanstep.SGD([weight], lr=1, ema_decay=0.999, ema_format=ema_format, master_bits=16)
    weight.grad = -torch.ones_like(weight)
    for _ in range(1000):
        optimizer.step()
        weight.grad.zero_()
    assert (optimizer.ema_weight(weight) - 1.632).abs().max() < 3e-3


def test_fp16_stays_within_2_percent_of_the_lag_at_a_decay_of_9999():
    weight = torch.nn.Parameter(normal((8, 128), 0))
    optimizer = leanstep.SGD([weight], lr=1e-3, ema_decay=0.9999, ema_format="fp16")
    average = weight.detach().double()
    for weight.grad in normal((20_000, 8, 128), 1):
        optimizer.step()
        average.lerp_(weight.detach().double(), 1e-4)
    assert error(optimizer, average) < 0.02


def test_fp16_takes_2_bytes():
    weights = make_weights([(256, 768), (768,)])
    sizes = [
        leanstep.AdamW(weights, moments="int8", **options).memory().bytes_per_parameter
        for options in ({}, {"ema_decay": 0.9, "ema_format": "fp16"})
    ]
    assert 2 < sizes[1] - sizes[0] < 2.05


def test_a_skipped_step_does_not_move_it():
    optimizer = train(build_stored("AdamW", LEAN, "auto", ema_decay=0.5, max_grad_norm=1.0), 2)
    with unchanged(optimizer):
        train(optimizer, 1, scale=torch.inf)


def test_rows_that_a_sparse_gradient_lacks_still_move():
    weight = filled((2, 4), 0.0)
    optimizer = leanstep.SGD([weight], lr=1.0, ema_decay=0.5)
    for grad in torch.eye(2)[:, :, None].expand(2, 2, 4):
        weight.grad = grad.to_sparse(1)
        optimizer.step()
    assert optimizer.ema_weight(weight)[:, 0].tolist() == [-0.75, -0.5]


@each_format
def test_resuming_is_exact_even_if_the_constructor_does_not_ask(ema_format):
    first = train(build_stored("AdamW", LEAN, "auto", ema_decay=0.9, ema_format=ema_format), 2)
    second = leanstep.AdamW(clones(weights_of(first)), **LEAN.options)
    with pytest.warns(UserWarning, match="overrides .* ema_decay=0.9"):
        second.load_state_dict(first.state_dict())
    assert_same_run(train(second, 2, 2), train(first, 2, 2))


@pytest.mark.parametrize("by_loading", [False, True])
def test_it_can_be_switched_on_in_a_run(by_loading):
    first = train(build_stored("AdamW", LEAN, "auto"), 2)
    options = {"ema_decay": 0.9, "ema_format": "fp16"}
    second = leanstep.AdamW(
        clones(weights_of(first)), **LEAN.options, **options if by_loading else {}
    )
    second.load_state_dict(first.state_dict())
    second.param_groups[0].update({} if by_loading else options)
    assert_same_bits(averages(second), [first.master_weight(w) for w in weights_of(first)])
    assert_same_bits(weights_of(train(second, 2, 2)), weights_of(train(first, 2, 2)))
    assert not torch.equal(averages(second)[0], second.master_weight(weights_of(second)[0]))


def test_another_format_converts_the_average_alone():
    first = train(build_stored("AdamW", LEAN, "auto", ema_decay=0.9), 3)
    second = leanstep.AdamW(
        clones(weights_of(first)), **LEAN.options, ema_decay=0.9, ema_format="fp16"
    )
    second.load_state_dict(first.state_dict())
    assert second.state_dict()["state"][0]["ema.int16"].itemsize == 2
    exact = averages(first)[0]
    assert (averages(second)[0] - exact).abs().max() <= exact.abs().max() * 2**-13.9  # one code
    assert_same_bits(
        second.state_dict()["state"][0]["exp_avg.int8"],
        first.state_dict()["state"][0]["exp_avg.int8"],
    )


def test_reset_starts_it_again_and_export_says_that_it_is_lost():
    optimizer = train(build_stored("AdamW", LEAN, "auto", ema_decay=0.9, ema_format="fp16"), 2)
    with pytest.warns(UserWarning, match="no ema_decay"):
        assert optimizer.export_state_dict()["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}
    optimizer.reset_state()
    assert_same_bits(
        averages(optimizer), [optimizer.master_weight(w) for w in weights_of(optimizer)]
    )


def test_pruned_rows_keep_their_average():
    optimizer = train(build_stored("AdamW", PLAIN, "auto", ema_decay=0.9), 2)
    weight, before = weights_of(optimizer)[0], averages(optimizer)[0]
    with optimizer.decoded_state(weight) as state:
        weight.data = weight.data[:5].clone()
        state.update({key: x[:5] for key, x in state.items() if x.dim()})
    torch.testing.assert_close(optimizer.ema_weight(weight), before[:5], rtol=2e-7, atol=1e-9)


def trained_model(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(130, 33), torch.nn.BatchNorm1d(33)).bfloat16()
    optimizer = leanstep.AdamW(model.named_parameters(), lr=0.1, ema_decay=0.9, **options)
    return model, train(optimizer, 3)


def test_the_model_holds_the_average_inside_the_block_alone():
    model, optimizer = trained_model(**LEAN.options)
    averaged, masters = optimizer.ema_state_dict(model), optimizer.master_state_dict(model)
    assert averaged.keys() == model.state_dict().keys()
    with unchanged(optimizer), pytest.raises(RuntimeError, match="inside"), optimizer.ema_weights():
        with optimizer.ema_weights():
            assert_same_bits(optimizer.ema_state_dict(model), averaged)
        assert_same_bits(optimizer.master_state_dict(model), masters)
        assert_same_bits(model[0].weight, averaged["0.weight"].bfloat16())
        optimizer.step()
    optimizer.step()


def test_saving_and_loading_inside_the_block_raise():
    _, optimizer = trained_model()
    saved = optimizer.state_dict()
    with optimizer.ema_weights():
        with pytest.raises(RuntimeError, match="wrong weights"):
            optimizer.state_dict()
        with pytest.raises(RuntimeError, match="wrong weights"):
            copy.deepcopy(optimizer)
        with pytest.raises(RuntimeError, match="inside"):
            optimizer.load_state_dict(saved)


def test_an_average_that_was_left_behind_is_refused():
    _, optimizer = trained_model()
    saved = optimizer.state_dict()
    saved["state"][0].pop("ema")
    with unchanged(optimizer), pytest.raises(ValueError, match=r"'ema' .* is missing"):
        optimizer.load_state_dict(saved)


@pytest.mark.parametrize("master_bits", [16, 24])
def test_the_command_exports_it(master_bits, tmp_path, capsys):
    model, optimizer = trained_model(moments="int4", master_bits=master_bits, ema_format="fp16")
    run, out = str(tmp_path / "run.pt"), str(tmp_path / "out.safetensors")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, run)
    assert main(["convert", run, run, "--moments", "int8"]) == main(["inspect", run]) == 0
    assert "weight average: fp16, decay 0.9" in capsys.readouterr().out
    assert main(["export", run, out, "--ema"]) == 0
    assert_same_bits(load_file(out), dict(optimizer.ema_state_dict(model)))
    assert main(["convert", run, run, "--to", "torch"]) == 0
    assert main(["export", run, out, "--ema"]) == 1
    assert "no weight average" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"ema_decay": 1.5},
        {"ema_decay": "0.9"},
        {"ema_format": "int8"},
        {"ema_decay": 0.9, "lazy": True},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match="ema_"):
        leanstep.AdamW(make_weights(), **options)


def test_asking_for_an_average_that_is_not_kept_raises():
    optimizer = build("AdamW", weights := make_weights())
    with pytest.raises(ValueError, match="no ema_decay"):
        optimizer.ema_weight(weights[0])
    with pytest.raises(ValueError, match="ema_decay"), optimizer.ema_weights():
        pass


def resumed_on_shards(setup, saved):
    model, optimizer = setup.build()
    train_shards(optimizer, 2)
    first = outcome(optimizer)
    optimizer.load_state_dict(saved)
    return first, gathered(dict(train_shards(optimizer, 2, 2).ema_state_dict(model)))


@pytest.mark.parametrize(("storage", "ranks"), [(PLAIN, 2), (LEAN, 3)], ids=str)
def test_shards_come_out_as_one_process(storage, ranks):
    setup = Setup(storage=storage, options={"ema_decay": 0.9, "ema_format": "fp16"})
    saved = copy.deepcopy(train_shards(setup.unsharded.build()[1], 2).state_dict())
    expected = resumed_on_shards(setup.unsharded, saved)
    assert_same_bits(on_ranks(ranks, resumed_on_shards, setup, saved)[-1], expected)


def under_fsdp(folder):
    def made(**options):
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(130, 33), mesh=mesh())
        return model, leanstep.AdamW(model.parameters(), lr=0.1, **options)

    (model, optimizer), x = made(ema_decay=0.9, ema_format="fp16"), normal((2, 130), 0)
    for _ in range(2):
        model(x).sum().backward()
        optimizer.step()
    optimizer.zero_grad()
    average = gathered(dict(optimizer.ema_state_dict(model)))
    with torch.no_grad():
        own = model(x)  # which leaves the gathered weights in place
        with optimizer.ema_weights():
            torch.testing.assert_close(model(x), x @ average["weight"].T + average["bias"])
        assert_same_bits(model(x), own)
    model.reshard()

    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
    other, resumed = made(ema_decay=0.9, ema_format="fp16")
    dcp.load(state := get_optimizer_state_dict(other, resumed), checkpoint_id=folder)
    set_optimizer_state_dict(other, resumed, state)
    assert_same_bits(outcome(resumed)["state"], outcome(optimizer)["state"])


def test_fsdp_and_its_checkpoints(tmp_path):
    on_ranks(2, under_fsdp, str(tmp_path))


def beside_averaged_model(weight, gradient, edit, steps, decay, ema_format, **options):
    """Our average and torch's, which begins with the weight before the first step."""
    model = torch.nn.ParameterList([weight])
    optimizer = leanstep.AdamW([weight], ema_decay=decay, ema_format=ema_format, **options)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    theirs.update_parameters(model)
    for step in range(steps):
        weight.grad = gradient(step)
        optimizer.step()
        theirs.update_parameters(model)
        edit(weight.data, step)
    return optimizer.ema_weight(weight), theirs.module[0].detach()


EDITS = {
    "clamped": lambda weight, _: weight.clamp_(-0.01, 0.01),
    "renormalized": lambda weight, _: weight.renorm_(2, 0, 1.0),
    "masked": lambda weight, _: weight[:, ::2].zero_(),
    "reinitialized": lambda weight, step: step % 100 == 50 and weight.copy_(normal((8, 128), step)),
}


@each_format
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("share", [1, 7], ids=["every step", "one step in 7"])
def test_it_agrees_with_averaged_model_whatever_is_done_to_weights(ema_format, edit, share):
    def gradient(step):
        return None if step % share else normal((8, 128), step) - 1

    weight = torch.nn.Parameter(normal((8, 128), 0) / 10)
    ours, theirs = beside_averaged_model(weight, gradient, EDITS[edit], 300, 0.99, ema_format)
    assert (ours - theirs).norm() < (1e-5 if ema_format == "fp32" else 1e-3) * theirs.norm()


@each_format
@pytest.mark.parametrize("in_backward", [False, True])
def test_loading_it_into_the_model_leaves_it_and_an_idle_weight_draws_it(ema_format, in_backward):
    weight, other = filled((4, 128), 0.0), filled((3,), 0.0)
    optimizer = leanstep.SGD([weight, other], lr=0.01, ema_decay=0.99, ema_format=ema_format)
    if in_backward:
        optimizer.step_in_backward()

    def steps(count, loss):
        for _ in range(count):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return optimizer.ema_weight(weight)

    average = steps(100, lambda: -weight.sum())
    assert (average - 0.3724).abs().max() < 1e-3
    weight.data.copy_(average)
    assert_same_bits(optimizer.ema_weight(weight), average)
    weight.data.fill_(1)
    version = weight._version
    assert (steps(1000, other.sum) - 1).abs().max() < 1e-3
    assert (optimizer.state[weight]["step"], weight._version) == (100, version)


def test_editing_moments_changes_no_bit_of_it():
    optimizer = train(build_stored("AdamW", LEAN, "auto", ema_decay=0.9, ema_format="fp16"), 2)
    weight, before = weights_of(optimizer)[0], averages(optimizer)[0]
    with optimizer.decoded_state(weight) as state:
        torch.testing.assert_close(state["ema_lag"], before - optimizer.master_weight(weight))
        state["exp_avg"].zero_()
        weight.data.mul_(2)
    assert_same_bits(optimizer.ema_weight(weight), before)


def test_one_that_was_switched_off_does_not_come_back():
    optimizer = train(build_stored("AdamW", PLAIN, "auto", ema_decay=0.9), 2)
    optimizer.param_groups[0]["ema_decay"] = None
    train(optimizer, 1).param_groups[0]["ema_decay"] = 0.9
    assert_same_bits(averages(optimizer), weights_of(optimizer))


def with_idle_shards(setup):
    model, optimizer = setup.build()
    for step in range(4):
        set_shards_gradients(optimizer, step)
        for weight in weights_of(optimizer)[step % 2 :: 2]:
            weight.grad = None
        optimizer.step()
    return gathered(dict(optimizer.ema_state_dict(model)))


def test_idle_shards_come_out_as_one_process():
    setup = Setup(
        storage=LEAN, options={"ema_decay": 0.9, "ema_format": "fp16", "max_grad_norm": 1}
    )
    assert_same_bits(on_ranks(2, with_idle_shards, setup)[1], with_idle_shards(setup.unsharded))
