"""Loops that share or edit gradients, with torch's SGD in the same loop as the oracle."""

import contextlib
import gc
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep._offload import buckets
from leanstep._offload.stand_ins import StandIn
from leanstep._step import measuring

OFFLOAD = {"offload_gradients": True}
IN_BACKWARD = {"step_in_backward": True}
allows_shared_gradients = pytest.mark.filterwarnings("ignore:.*other code holds it")


def weights(count=2, shape=(4,)):
    return [nn.Parameter(torch.ones(shape)) for _ in range(count)]


def backward(params):
    sum((param * 1.0).sum() for param in params).backward()


def assert_as_torch(loop, options, shape=(4,)):
    """`loop` takes two weights and a function that builds their optimizer."""
    ours, theirs = weights(shape=shape), weights(shape=shape)
    seen = loop(ours, lambda: leanstep.SGD(ours, lr=1.0, **options))
    expected = loop(theirs, lambda: torch.optim.SGD(theirs, lr=1.0))
    assert seen == expected
    assert [x.tolist() for x in ours] == [x.tolist() for x in theirs]


@allows_shared_gradients
@pytest.mark.parametrize("how", ["data", "set_", "detach", "numpy"])
@pytest.mark.parametrize("is_late", [False, True])
def test_gradients_in_a_flat_buffer_that_the_loop_zeroes(how, is_late):
    def loop(params, build):
        optimizer = build()
        flat = torch.zeros(8)
        if is_late:
            backward(params)
        for param, piece in zip(params, flat.split(4), strict=True):
            if param.grad is None:
                param.grad = torch.zeros(4)
            if how == "data":
                param.grad.data = piece
            elif how == "set_":
                param.grad.set_(piece)
            else:
                param.grad = piece.detach() if how == "detach" else torch.from_numpy(piece.numpy())
        for _ in range(3):
            flat.zero_()
            backward(params)
            optimizer.step()

    assert_as_torch(loop, OFFLOAD)


@allows_shared_gradients
@pytest.mark.parametrize("hook_is_first", [False, True])
def test_a_hook_that_keeps_a_gradients_data(hook_is_first):
    def loop(params, build):
        kept = []
        optimizer = None if hook_is_first else build()
        params[0].register_post_accumulate_grad_hook(lambda param: kept.append(param.grad.data))
        optimizer = optimizer or build()
        backward(params)
        kept[0].div_(8)
        optimizer.step()

    assert_as_torch(loop, OFFLOAD)


@pytest.mark.parametrize("beside", [[], [torch.ones(2, requires_grad=True)]])
def test_pieces_of_one_gradient_are_offloaded(beside):
    params = weights()
    optimizer = leanstep.SGD(params, lr=1.0, **OFFLOAD)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (torch.cat([*params, *(x * 2 for x in beside)]) * 3).sum().backward()
    assert all(isinstance(param.grad, StandIn) for param in params)
    optimizer.step()
    assert [param.tolist() for param in params] == [[-2] * 4] * 2


@allows_shared_gradients
@pytest.mark.parametrize("options", [OFFLOAD, IN_BACKWARD])
def test_share_memory(options):
    def loop(params, build):
        optimizer = build()
        for _ in range(2):
            backward(params)
            nn.ParameterList(params).share_memory()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_as_torch(loop, options)


@pytest.mark.parametrize("options", [OFFLOAD, IN_BACKWARD])
def test_a_stand_in_cannot_become_the_data_of_a_plain_tensor(options):
    params = weights()
    _optimizer = leanstep.SGD(params, **options)
    backward(params)
    buffer = torch.zeros(4)
    with pytest.raises(RuntimeError, match="stands in"):
        buffer.data = params[0].grad
    assert buffer.sum() == 0


STORAGE_USES = {
    "share": lambda grad: grad.untyped_storage().share_memory_(),
    "set_": lambda grad: torch.empty(0).set_(grad.untyped_storage()).sum(),
    "fill": lambda grad: grad.untyped_storage().fill_(0),
    "free": lambda grad: grad.untyped_storage().resize_(0),
    "read": lambda grad: grad.untyped_storage()[0],
    "copy": lambda grad: torch.ones(4).untyped_storage().copy_(grad.untyped_storage()),
    "typed": lambda grad: grad.storage(),
}


@pytest.mark.parametrize("use", STORAGE_USES)
@pytest.mark.parametrize("options", [OFFLOAD, IN_BACKWARD])
def test_a_stand_ins_storage_cannot_be_used(options, use):
    params = weights()
    _optimizer = leanstep.SGD(params, **options)
    backward(params)
    assert params[0].grad.untyped_storage().nbytes() == 16
    with pytest.raises(RuntimeError):
        STORAGE_USES[use](params[0].grad)


USES = {
    "format": lambda grads: (f"{grads[0]:.2f}", f"{grads[0]}"),
    "list": lambda grads: torch.tensor(grads).tolist(),
    "complex list": lambda grads: torch.tensor(grads, dtype=torch.complex64).real.tolist(),
    "unsqueeze_": lambda grads: (grads[0].unsqueeze_(0).shape, grads[0].mul_(3).squeeze_().shape),
    "scalars": lambda grads: (
        torch._foreach_addcmul_(grads, grads, grads, torch.tensor([2.0, 3])) and None
    ),
    "number first": lambda grads: [x.item() for x in torch._foreach_pow(2.0, grads)],
}


@pytest.mark.parametrize("use", USES)
def test_a_stand_in_acts_as_a_tensor(use):
    def loop(params, build):
        optimizer = build()
        seen = []
        for _ in range(2):
            backward(params)
            seen.append(USES[use]([param.grad for param in params]))
            optimizer.step()
        return seen

    assert_as_torch(loop, OFFLOAD, shape=())


def test_multiplications_do_not_pile_up():
    def loop(params, build):
        optimizer = build()
        backward(params)
        for step in range(40):
            params[0].grad.mul_(0.5 if step % 2 else 2)
            optimizer.step()
        if isinstance(params[0].grad, StandIn):
            assert len(params[0].grad.source._scalings) <= 8

    assert_as_torch(loop, OFFLOAD)


class ScalesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(8)


@pytest.mark.parametrize("through_view", [False, True])
def test_a_backward_that_overwrites_its_incoming_gradient(through_view):
    def loop(params, build):
        optimizer = build()
        for param in params:
            param.grad = torch.zeros(4)
        x, position = params
        for _ in range(3):
            y = ScalesInPlace.apply(x) + (position.view(4) if through_view else position)
            (y * torch.ones(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    def with_a_head(params, build):
        """The head's gradient comes first, so the others find no stand-in to be added to."""
        optimizer = build()
        head, position = params
        x = torch.ones(4, requires_grad=True)
        position.grad = torch.zeros(4)
        for _ in range(3):
            y = ScalesInPlace.apply(x) + (position.view(4) if through_view else position)
            ((y * torch.ones(4)).sum() + head.sum()).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    assert_as_torch(loop, IN_BACKWARD)
    assert_as_torch(with_a_head, IN_BACKWARD)


@pytest.mark.parametrize("alias", [lambda x: x.data, torch.Tensor.detach])
def test_a_weight_that_an_earlier_operation_reads_outside_autograd(alias, monkeypatch):
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 4)

    def loop(params, build):
        optimizer = build()
        first, second = params
        for _ in range(2):
            (first * alias(second) * 3 * second).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_as_torch(loop, IN_BACKWARD)


class Marked(nn.Parameter):
    """A user's own class of parameters."""


@pytest.mark.parametrize("make", [nn.Parameter, Marked, torch.Tensor.requires_grad_])
@pytest.mark.parametrize("is_made_before", [False, True])
def test_a_weight_that_a_checkpointed_segment_reads(make, is_made_before, monkeypatch):
    """The error's advice works, and either way the weight keeps its class."""
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 4)
    first, second = make(torch.ones(4)), make(torch.ones(4))
    kind = type(second)
    _optimizer = leanstep.SGD([first, second], lr=1.0, **IN_BACKWARD)
    alias = second.detach() if is_made_before else None

    def segment(x):
        return x * (second.detach() if alias is None else alias) * 3

    loss = (checkpoint(segment, first, use_reentrant=False) * second).sum()
    if is_made_before:
        loss.backward()
        assert (first.tolist(), second.tolist()) == ([-2] * 4, [-2] * 4)
    else:
        with pytest.raises(RuntimeError, match=r"parameter 1 .* was read after"):
            loss.backward()
    assert type(second) is kind


def test_hooks_may_describe_an_updated_weight_and_read_their_own(monkeypatch):
    monkeypatch.setitem(buckets.BUCKET_ELEMENTS, "cpu", 4)
    first, second = params = weights()
    _optimizer = leanstep.SGD(params, lr=1.0, **IN_BACKWARD)
    seen = []
    second.register_post_accumulate_grad_hook(lambda param: seen.append(param.sum().item()))
    first.register_hook(
        lambda _: seen.extend([second.shape, second.grad.norm(), torch.ones_like(second).sum()])
    )
    backward(params)
    assert seen == [0, (4,), 2, 4]


LATE_EDITS = {
    "'lr' of group 0 was changed": lambda group: group.update(lr=0.5),
    "'weight_decay' of group 0 was changed": lambda group: group.update(weight_decay=0.5),
    "set to None": lambda group: setattr(group["params"][1], "grad", None),
    "zeroed": lambda group: group["params"][1].grad.zero_(),
    "assigned": lambda group: setattr(group["params"][1], "grad", torch.ones(4)),
    "was assigned": lambda group: setattr(group["params"][1].grad, "data", torch.ones(4)),
}


@pytest.mark.parametrize("edit", LATE_EDITS)
def test_an_edit_between_backward_and_step_raises(edit):
    params = weights()
    optimizer = leanstep.SGD(params, lr=1.0, **IN_BACKWARD)
    backward(params)
    LATE_EDITS[edit](optimizer.param_groups[0])
    with pytest.raises(RuntimeError, match=f"{edit} between backward"):
        optimizer.step()
    assert [param.tolist() for param in params] == [[0] * 4] * 2


REPLACEMENTS = {
    "one item": lambda group, new: group["params"].__setitem__(0, new[0]),
    "each item": lambda group, new: [group["params"].__setitem__(*x) for x in enumerate(new)],
    "slice": lambda group, new: group["params"].__setitem__(slice(None), new),
    "extend": lambda group, new: (group["params"].clear(), group["params"].extend(new)),
    "list": lambda group, new: group.update(params=list(new)),
}


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_parameters_are_replaced_in_a_loop_without_step(how):
    def loop(params, build):
        optimizer = build()
        for step in range(6):
            if step in (2, 4):
                REPLACEMENTS[how](optimizer.param_groups[0], weights())
                params[:] = optimizer.param_groups[0]["params"]
            backward(params)
            if isinstance(optimizer, torch.optim.SGD):
                optimizer.step()
                optimizer.zero_grad()

    assert_as_torch(loop, IN_BACKWARD)


def test_a_group_keeps_the_list_that_it_is_given():
    optimizer = leanstep.SGD(weights(), lr=1.0, **IN_BACKWARD)
    mine = optimizer.param_groups[0]["params"] = weights()
    backward(mine)
    mine[:] = weights()
    backward(mine)
    assert optimizer.param_groups[0]["params"] is mine
    assert [param.tolist() for param in mine] == [[0] * 4] * 2


def test_an_optimizer_that_is_collected_as_another_pass_begins():
    class Collects(list):
        def __iter__(self):
            gc.collect()
            return super().__iter__()

    optimizer = leanstep.SGD(weights(), **IN_BACKWARD)
    optimizer.param_groups[0]["params"] = Collects(optimizer.param_groups[0]["params"])
    optimizer.cycle = optimizer
    others = weights()
    loss = sum(others).sum()
    del optimizer
    loss.backward()
    gc.collect()  # or the list would slow every later pass
    assert others[0].grad.tolist() == [1] * 4


@pytest.mark.parametrize("taken", [1, 2])
def test_a_second_optimizer_takes_its_weights_over(taken):
    params = weights()
    _old = leanstep.SGD(params, lr=1.0, **IN_BACKWARD)
    backward(params)
    _new = leanstep.SGD(params[:taken], lr=8.0, **IN_BACKWARD)
    for _ in range(2):
        backward(params)
    assert [param[0].item() for param in params] == [-16, -16 if taken == 2 else -2]


def test_threads_measure_their_own_gradients(monkeypatch):
    """The launches that measure are shared, so two threads must never be inside them at once."""
    launches = measuring._launches
    inside = threading.Barrier(2)
    wrong = []

    def measured_alone(*arguments):
        with contextlib.suppress(threading.BrokenBarrierError):
            inside.wait(timeout=0.3)
            wrong.append("both threads measure at once")
        return launches(*arguments)

    monkeypatch.setattr(measuring, "_launches", measured_alone)

    def train(size):
        params = weights(shape=(1 << 16,))
        _optimizer = leanstep.SGD(params, lr=1.0, **IN_BACKWARD)
        for _ in range(50):
            sum((param * size).sum() for param in params).backward()
            wrong.extend(x for x in params if x.grad.norm() != 256 * size)

    backward_once = leanstep.SGD(weights(shape=(1 << 16,)), lr=1.0, **IN_BACKWARD)
    with monkeypatch.context() as patch:  # compile first, so that the threads run side by side
        patch.setattr(measuring, "_launches", launches)
        backward(backward_once.param_groups[0]["params"])
    threads = [threading.Thread(target=train, args=(size,)) for size in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
