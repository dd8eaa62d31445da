"""step_in_backward() gives the ordinary step's bits while holding one bucket at a time."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from support.common import (
    LEAN,
    assert_same_bits,
    assert_same_run,
    each_rule_and_storage,
    filled,
    needs_grad_dtype,
    normal,
    unchanged,
    weights_of,
)
from support.networks import Net, make, run, small_buckets  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep._offload import buckets
from leanstep._offload.stand_ins import StandIn


def are_freed(params):
    return all(param.grad is None or isinstance(param.grad, StandIn) for param in params)


def compare(*arguments, loop=run, **options):
    """Run `loop` with and without the hooks, and return the model and optimizer that had them."""
    ordinary, hooked = make(*arguments, **options), make(*arguments, **options)
    hooked[1].step_in_backward()
    loop(*ordinary)
    loop(*hooked)
    assert_same_run(hooked[1], ordinary[1])
    assert are_freed(weights_of(hooked[1]))
    assert hooked[1].last_step.grad_norm == pytest.approx(ordinary[1].last_step.grad_norm)
    return hooked


def most_gradients_alive(model, batch):
    """Counted by weak references, so that a gradient kept anywhere shows."""
    seen, counts = [], []

    def count(grad):
        seen.append(weakref.ref(grad.untyped_storage()))
        counts.append(sum(ref() is not None for ref in seen))

    hooks = [param.register_hook(count) for param in model.biases]
    model(batch).backward()
    for hook in hooks:
        hook.remove()
    return max(counts)


@each_rule_and_storage
def test_equals_the_ordinary_step(rule, storage):
    compare(rule, storage)


def test_equals_the_ordinary_step_on_each_backend(backend):
    compare("AdamW", LEAN, backend=backend)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_value": 0.01},
        {"max_grad_norm": 0.1, "clip_scope": "tensor", "skip_nonfinite": False},
        {"loss_scale": 1024.0, "skip_nonfinite": False},
        {"lr_ratio": lambda param: 1 + float(param.detach().flatten()[0]) ** 2},
        pytest.param({"accum_dtype": torch.float64}, marks=needs_grad_dtype),
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_need_one_gradient_at_a_time(options):
    compare("SGD", **options)


def test_each_bucket_is_freed_before_the_next(monkeypatch):
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 1)
    model, optimizer = make()
    assert most_gradients_alive(model, 0) == 3
    optimizer.zero_grad()
    optimizer.step_in_backward()
    assert [most_gradients_alive(model, batch) for batch in range(2)] == [1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 1, 0, 2, 1)], ids=["distinct", "shared"])
@pytest.mark.parametrize("inside", ["layers", "embedding", "head", "embedding layers head"])
def test_checkpointing(reentrant, order, inside):
    compare("AdamW", LEAN, {"reentrant": reentrant, "order": order, "inside": inside.split()})


@pytest.mark.parametrize(("reentrant", "expected"), [(False, [1, 1, 1]), (True, [3, 1, 1])])
def test_only_reentrant_checkpointing_holds_gradients_and_only_once(
    reentrant, expected, monkeypatch
):
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 1)
    model, optimizer = make(net={"reentrant": reentrant})
    optimizer.step_in_backward()
    assert [most_gradients_alive(model, batch) for batch in range(3)] == expected


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_reentrant_checkpoints():
    def loop(model, optimizer):
        for batch in range(3):
            optimizer.zero_grad()
            dummy = torch.zeros((), requires_grad=True)
            checkpoint(lambda x, b=batch: x + model(b), dummy, use_reentrant=True).backward()
            optimizer.step()

    compare(net={"reentrant": True, "order": (0, 1, 0)}, loop=loop)


def test_a_weight_that_becomes_shared_across_reentrant_checkpoints_raises():
    model, optimizer = make(net={"reentrant": True})
    optimizer.step_in_backward()
    run(model, optimizer)
    model.order = (0, 1, 0)
    with pytest.raises(RuntimeError, match=r"'\w+\.0'.*more gradient.*use_reentrant=False"):
        model(0).backward()


@pytest.mark.parametrize("calls_step", [True, False])
def test_scheduler(calls_step):
    def loop(model, optimizer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for batch in range(5):
            model(batch).backward()
            if calls_step or not are_freed([model.table]):
                optimizer.step()
                optimizer.zero_grad()
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                schedule.step()

    compare(loop=loop)


def test_closure():
    def loop(model, optimizer):
        for batch in range(3):
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: model(batch).backward())

    compare(loop=loop)


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("last_is_accumulated", [False, True])
@needs_grad_dtype
def test_micro_batches(reentrant, last_is_accumulated):
    """Layer 2 has a gradient only in the first micro-batch."""
    settings = ("AdamW", LEAN, {"reentrant": reentrant})
    model, optimizer = make(*settings, accum_dtype=torch.float32)
    reference_model, reference = make(*settings, accum_dtype=torch.float32)
    handle = optimizer.step_in_backward()
    for step in range(3):
        for micro, order in enumerate([(0, 1, 2), (0,), (0, 1)]):
            model.order = reference_model.order = order
            reference_model(3 * step + micro).backward()
            with handle.accumulate(micro < 2 or last_is_accumulated):
                model(3 * step + micro).backward()
        reference.step()
        reference.zero_grad()
        if last_is_accumulated:
            optimizer.step()
        assert_same_run(optimizer, reference)
        assert are_freed(model.parameters())


def test_accumulating_without_saying_so_raises():
    model, optimizer = make()
    optimizer.step_in_backward()
    model(0).backward()
    model(1).backward()
    with pytest.raises(RuntimeError, match=r"ran 2 times.*accumulate"):
        optimizer.step()


def test_parameters_that_are_unused_frozen_thawed_or_added():
    def train(hooked):
        model = Net(order=(0, 1))
        model.table.requires_grad_(False)
        integers = nn.Parameter(torch.zeros(2, dtype=torch.int8), requires_grad=False)
        optimizer = leanstep.AdamW([model.table, integers, *model.matrices])
        if hooked:
            optimizer.step_in_backward()
        assert not model.table.requires_grad
        changes = [
            lambda: None,
            lambda: (model.requires_grad_(False), model.table.requires_grad_(True)),
            lambda: (
                optimizer.add_param_group({"params": model.biases, "lr": 0.1}),
                model.requires_grad_(False),
                model.biases.requires_grad_(True),
            ),
        ]
        for batch, change in enumerate(changes):
            change()
            model.zero_grad()
            model(batch).backward()
            if not hooked:
                optimizer.step()
        return optimizer

    assert_same_run(train(hooked=True), train(hooked=False))


def test_sparse_gradients():
    def train(hooked):
        table = nn.Embedding.from_pretrained(normal((9, 4), 0), freeze=False, sparse=True)
        optimizer = leanstep.AdamW(table.parameters(), lazy=True)
        if hooked:
            optimizer.step_in_backward()
        run(lambda batch: table(torch.tensor([batch, 5, 5])).square().sum(), optimizer)
        return optimizer

    assert_same_run(train(hooked=True), train(hooked=False))


def test_resuming_and_switching_on_and_off():
    reference_model, reference = make("AdamW", LEAN)
    run(reference_model, reference, range(7))

    first_model, first = make("AdamW", LEAN)
    run(first_model, first, [0])
    first.zero_grad()
    first.step_in_backward()
    run(first_model, first, [1, 2])

    model, optimizer = make("AdamW", LEAN)
    with optimizer.step_in_backward():
        run(model, optimizer, [99])
        model.load_state_dict(first_model.state_dict())
        optimizer.load_state_dict(first.state_dict())
        run(model, optimizer, [3, 4])
    run(model, optimizer, [5, 6])
    assert not are_freed([model.table])
    assert_same_run(optimizer, reference)


def test_a_copy_takes_ordinary_steps():
    model, optimizer = make()
    optimizer.step_in_backward()
    run(model, optimizer)
    copied_model, copied = copy.deepcopy((model, optimizer))
    with unchanged(copied), unchanged(optimizer):
        copied_model(3).backward()
    copied.step()
    model(3).backward()
    assert_same_run(optimizer, copied)


def test_a_dropped_optimizer_is_freed_and_says_so():
    model, optimizer = make()
    optimizer.step_in_backward()
    run(model, optimizer)
    alive = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert alive() is None
    with pytest.warns(RuntimeWarning, match="dropped"):
        model(0).backward()
    assert not are_freed([model.table])


def interrupted_pass(model):
    def interrupt(grad):
        raise KeyboardInterrupt

    with model.biases[0].register_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(0).backward()


def test_half_a_step_can_be_neither_saved_nor_continued():
    model, optimizer = make(step_in_backward=True)
    run(model, optimizer)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    interrupted_pass(model)
    for action in (optimizer.state_dict, optimizer.step, lambda: run(model, optimizer)):
        with pytest.raises(RuntimeError, match="some weights and not the others"):
            action()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    run(model, optimizer, [3])
    run(*(reference := make()), range(4))
    assert_same_run(optimizer, reference[1])


def test_a_pass_that_fails_before_its_first_update_does_no_harm(monkeypatch):
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 1 << 20)

    def loop(model, optimizer):
        with unchanged(optimizer):
            interrupted_pass(model)
        run(model, optimizer)

    compare(loop=loop)


def test_saving_in_the_middle_of_a_pass_raises():
    model, optimizer = make(step_in_backward=True)
    model.biases[0].register_hook(lambda grad: optimizer.state_dict() and None)
    with pytest.raises(RuntimeError, match="not whole"):
        model(0).backward()


def test_small_tensors_step_together(monkeypatch):
    model, optimizer = make(step_in_backward=True)
    sizes, step = [], optimizer._step
    monkeypatch.setattr(
        optimizer, "_step", lambda x, part: (sizes.append(len(part.indices)), step(x, part))
    )
    model(0).backward()
    assert sizes == [2, 2, 2, 1]


def test_the_option_does_what_the_method_does_and_is_not_saved():
    (model, optimizer), reference = make("AdamW", LEAN, step_in_backward=True), make("AdamW", LEAN)
    model(0).backward()
    model, optimizer = copy.deepcopy((model, optimizer))
    model(1).backward()
    with optimizer.step_in_backward():
        model(2).backward()
    run(*reference)
    assert_same_bits(optimizer.state_dict(), reference[1].state_dict())
    with unchanged(optimizer):
        model(3).backward()


EDITS = {
    "clip": lambda params: nn.utils.clip_grad_norm_(params, 1e9),
    "clamp": lambda params: nn.utils.clip_grad_value_(params, 1.0),
    "unscale": lambda params: params[0].grad.data.div_(8),
    "noise": lambda params: params[0].grad.add_(torch.ones_like(params[0])),
    "overwrite": lambda params: params[0].grad.copy_(params[0]),
    "read": lambda params: params[0].grad.cpu().sum(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_touching_an_applied_gradient_raises(edit):
    model, _optimizer = make(step_in_backward=True)
    model(0).backward()
    with pytest.raises(RuntimeError, match=r"applied this gradient.*offload_gradients"):
        EDITS[edit](list(model.parameters()))


@pytest.mark.parametrize("set_to_none", [True, False, None])
def test_norms_can_be_logged_and_gradients_zeroed(set_to_none):
    norms = []

    def loop(model, optimizer):
        for batch in range(3):
            model(batch).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), torch.inf))
            optimizer.step()
            if set_to_none is not None or not are_freed([model.table]):
                optimizer.zero_grad(bool(set_to_none))

    model, _ = compare(loop=loop)
    torch.testing.assert_close(norms[:3], norms[3:])
    assert model.double().table.dtype == torch.float64 and repr(model.table.grad)


def test_autograd_grad_takes_no_step():
    model, optimizer = make()
    optimizer.step_in_backward()
    with unchanged(optimizer):
        torch.autograd.grad(model(0), list(model.parameters()))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"max_grad_norm": 1.0}, "global norm"),
        ({"max_grad_norm": 1.0, "clip_scope": "group", "skip_nonfinite": False}, "group norm"),
        ({"max_grad_norm": 1.0, "clip_scope": "tensor"}, "skip_nonfinite=False"),
        ({"skip_nonfinite": True}, "skip a whole step"),
        ({"loss_scale": "dynamic"}, "dynamic"),
        ({"loss_scale": 8.0}, "skip_nonfinite=False"),
    ],
)
def test_options_that_need_all_gradients_raise(options, reason):
    model, optimizer = make(**options)
    with pytest.raises(ValueError, match=reason):
        optimizer.step_in_backward()
    with unchanged(optimizer):
        model(0).backward()

    model, optimizer = make()
    optimizer.step_in_backward()
    for group in optimizer.param_groups:
        group.update(options)
    with unchanged(optimizer), pytest.raises(ValueError, match=reason):
        model(0).backward()


def test_qadam_raises():
    with pytest.raises(TypeError, match="QAdam"):
        make("QAdam")[1].step_in_backward()


def test_turning_it_on_twice_raises():
    model, optimizer = make()
    handle = optimizer.step_in_backward()
    for second in (optimizer, leanstep.SGD(model.biases)):
        with pytest.raises(RuntimeError, match="already on"):
            second.step_in_backward()
    handle.remove()
    optimizer.step_in_backward()
    handle.remove()  # the old handle has no say over the new one
    run(model, optimizer)
    assert are_freed([model.table])


def test_parameters_on_the_same_memory_raise_before_any_update():
    first = filled((4,), 1.0)
    second = nn.Parameter(first.data)
    with (
        leanstep.SGD([first, second]).step_in_backward(),
        pytest.raises(ValueError, match="share memory"),
    ):
        (first + second).sum().backward()
    assert_same_bits(first.detach(), torch.ones(4))


@pytest.mark.parametrize("net", [{}, {"reentrant": True, "inside": ["head"]}])
@pytest.mark.parametrize("divisor", [None, 2])
@pytest.mark.parametrize("call", ["step", "unscale_"])
def test_a_grad_scaler_raises_in_its_first_iteration_and_nothing_is_saved(net, divisor, call):
    model, optimizer = make(net=net)
    before = copy.deepcopy(optimizer.state_dict())
    optimizer.step_in_backward()
    scaler = torch.amp.GradScaler("cpu")
    loss = scaler.scale(model(0))
    (loss / divisor if divisor else loss).backward()
    with pytest.raises(RuntimeError, match="cannot work with a GradScaler"):
        getattr(scaler, call)(optimizer)
    for use in (optimizer.state_dict, optimizer.step, lambda: model(1).backward()):
        with pytest.raises(RuntimeError, match="GradScaler had scaled"):
            use()
    optimizer.load_state_dict(before)
    optimizer.zero_grad()
    model(0).backward()
    assert {int(entry["step"]) for entry in optimizer.state.values()} <= {0, 1}


def test_an_unrelated_grad_scaler_and_the_callers_variables_are_left_alone():
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))

    def loop(model, optimizer):
        config = locals()
        (model(0) * 0.5).backward()
        optimizer.step()
        assert config.keys() >= {"model", "optimizer"}

    compare(loop=loop)


def test_a_frozen_parameter_may_leave_its_group_between_passes():
    frozen, first, second = (nn.Parameter(torch.zeros(3), index > 0) for index in range(3))
    optimizer = leanstep.SGD([frozen, first, second], lr=1.0, step_in_backward=True)
    (first + 2 * second).sum().backward()
    optimizer.param_groups[0]["params"].pop(0)
    (first + 2 * second).sum().backward()
    assert (first.tolist(), second.tolist()) == ([-2] * 3, [-4] * 3)


def test_a_disabled_grad_scaler_is_harmless():
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        scaler.scale(model(0) * 0.5).backward()
        scaler.step(optimizer)

    compare(loop=loop)


def test_ddp_raises_whichever_comes_first():
    model, early = make()
    early.step_in_backward()
    model(0).backward()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        with unchanged(early), pytest.raises(RuntimeError, match="DDP"):
            wrapped(0).backward()
        with pytest.raises(RuntimeError, match="DDP"):
            leanstep.AdamW(model.parameters()).step_in_backward()
        plain, _optimizer = make(step_in_backward=True)
        plain(0).backward()
        with pytest.raises(RuntimeError, match="applied this gradient"):
            dist.all_reduce(plain.table.grad)
        compare()  # a process group alone is no obstacle
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_through_data_before_step_is_refused(dtype):
    """Older scripts decay their weights so. torch would update the decayed weight."""
    model = nn.Linear(8, 8, dtype=dtype)
    optimizer = leanstep.SGD(model.parameters(), lr=0.1, step_in_backward=True)
    model(torch.ones(8, dtype=dtype)).sum().backward()
    model.weight.data.mul_(0.99)
    with pytest.raises(RuntimeError, match=r"0 of group 0 .* was edited between backward"):
        optimizer.step()
