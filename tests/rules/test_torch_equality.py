"""Changing the import from torch.optim changes nothing."""

import inspect

import pytest
import torch
from support.common import (
    assert_close_weights,
    assert_same_run,
    build,
    each_rule,
    make_weights,
    normal,
    set_gradients,
    train,
    weights_of,
)

import leanstep

CONFIGURATIONS = [
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.3, 0.5), "eps": 0.01, "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.1, "betas": (0.0, 0.0), "weight_decay": 0.5}),
    ("Adam", {"lr": 0.1}),
    ("Adam", {"lr": 0.1, "eps": 0.01, "weight_decay": 0.5, "maximize": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}),
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "dampening": 0.5}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.5, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.5}),
]
each_shared_rule = pytest.mark.parametrize("rule", ["AdamW", "Adam", "SGD"])


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
@pytest.mark.parametrize(("rule", "options"), CONFIGURATIONS, ids=str)
def test_weights_and_state_equal_torchs(backend, rule, options, dtype):
    shapes = [(5, 67), (7,), ()]
    ours = getattr(leanstep, rule)(make_weights(shapes, dtype), backend=backend, **options)
    theirs = getattr(torch.optim, rule)(make_weights(shapes, dtype), foreach=False, **options)
    assert_close_weights(train(ours, 6), train(theirs, 6))

    exported = ours.export_state_dict()["state"]
    tolerance = 50 * torch.finfo(dtype).eps
    for index, state in theirs.state_dict()["state"].items():
        for key, value in state.items():
            torch.testing.assert_close(exported[index][key], value, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("step", [10**3, 2**24 + 1, 2**33])
def test_bias_correction_late_in_a_run(backend, step):
    options = {"lr": 0.1, "betas": (0.999, 1 - 1e-7)}
    ours = train(leanstep.AdamW(make_weights(), backend=backend, **options), 1)
    theirs = train(torch.optim.AdamW(make_weights(), foreach=False, **options), 1)
    for optimizer in (ours, theirs):
        for state in optimizer.state.values():
            state["step"].fill_(step)
        train(optimizer, 2, start=1)
    torch.testing.assert_close(weights_of(ours), weights_of(theirs), rtol=1e-5, atol=1e-5)
    assert [int(state["step"]) for state in ours.state.values()] == [step + 2] * 2


@each_shared_rule
def test_signature_has_torchs_arguments_in_order_with_their_defaults(rule):
    def positional(parameters):
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    ours, theirs = (
        inspect.signature(getattr(module, rule)).parameters.values()
        for module in (leanstep, torch.optim)
    )
    assert positional(ours) == positional(theirs)
    defaults = {p.name: p.default for p in theirs if p.name != "params"}
    spelt_out = getattr(leanstep, rule)(make_weights(), **defaults)
    assert_same_run(train(spelt_out, 2), train(getattr(leanstep, rule)(make_weights()), 2))


@each_shared_rule
def test_a_model_with_groups_trains_alike_through_a_closure(backend, rule):
    def run(module, **options):
        hidden, bias, head, unused = make_weights([(8, 4), (8,), (1, 8), (3,)], torch.float64)
        groups = [{"params": [hidden, unused]}, {"params": [bias, head], "weight_decay": 0.2}]
        optimizer = getattr(module, rule)(groups, lr=0.05, **options)
        inputs = normal((16, 4), 9, torch.float64)

        def closure():
            optimizer.zero_grad()
            loss = ((inputs @ hidden.T + bias).tanh() @ head.T - inputs[:, :1]).square().mean()
            loss.backward()
            return loss

        with torch.no_grad():
            losses = [optimizer.step(closure).item() for _ in range(5)]
        return losses, weights_of(optimizer)

    ours, theirs = run(leanstep, backend=backend), run(torch.optim, foreach=False)
    torch.testing.assert_close(ours, theirs, rtol=1e-12, atol=1e-12)


def test_plain_tensors_with_gradients_are_stepped(backend):
    ours, theirs = (normal((5,), 0) for _ in range(2))
    for tensor in (ours, theirs):
        tensor.grad = normal((5,), 1)
    leanstep.AdamW([ours], lr=0.1, backend=backend).step()
    torch.optim.AdamW([theirs], lr=0.1).step()
    torch.testing.assert_close(ours, theirs)


@each_rule
def test_is_an_optimizer_whose_step_returns_nothing_without_a_closure(rule):
    optimizer = build(rule, make_weights())
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.step() is None
    assert repr(optimizer).startswith(rule)


@each_rule
def test_step_hooks_run_once_around_the_update(rule):
    optimizer = build(rule, make_weights([(3,)]))
    (weight,) = weights_of(optimizer)
    start, calls = weight.detach().clone(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(("pre", weight.equal(start))))
    optimizer.register_step_post_hook(lambda *_: calls.append(("post", weight.equal(start))))
    set_gradients(optimizer, 0)
    optimizer.step()
    assert calls == [("pre", True), ("post", False)]


def test_state_dict_hooks_run_and_may_replace_the_dict():
    optimizer, calls = train(leanstep.AdamW(make_weights()), 1), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("save"))
    optimizer.register_state_dict_post_hook(lambda _, state_dict: {"wrapped": state_dict})
    optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: state_dict["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append(o.param_groups[0]["lr"]))
    checkpoint = optimizer.state_dict()
    checkpoint["wrapped"]["param_groups"][0]["lr"] = 0.5
    optimizer.load_state_dict(checkpoint)
    assert calls == ["save", 0.5]


def test_lazy_modules_get_state_once_they_have_shapes():
    def trained(optimizer_class):
        torch.manual_seed(0)
        used, unused = torch.nn.LazyLinear(5), torch.nn.LazyLinear(5)
        optimizer = optimizer_class([*used.parameters(), *unused.parameters()])
        used(torch.ones(3)).sum().backward()
        optimizer.step()
        assert len(optimizer.state_dict()["state"]) == 2
        return used.weight

    torch.testing.assert_close(trained(leanstep.AdamW), trained(torch.optim.AdamW))
    with pytest.raises(ValueError, match="'weight' has no shape"):
        leanstep.create_optimizer(torch.nn.LazyLinear(5))
