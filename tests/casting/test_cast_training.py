"""A script trains with cast weights as it does with torch's optimizer on fp32 weights."""

import gc
import weakref

import pytest
import torch
from support.autocast import (
    CHANCE,
    ROUNDED,
    WIDTH,
    Net,
    assert_equal,
    assert_same_move,
    autocast,
    backward,
    batch,
    cast,
    stock,
    stored_in_bf16,
    train,
    values,
)
from support.common import build, drift
from torch import nn

import leanstep
from leanstep._casting.survey import Verdict, judge
from leanstep._optimizer.cast_weights import CastEstimate, cast_weights_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_the_rounded_weights_are_cast_and_move_as_torchs(tied, reentrant):
    expected, _ = train(*stock(Net(tied, reentrant)))
    model, _ = train(*cast(Net(tied, reentrant)))
    assert stored_in_bf16(model) == ROUNDED - ({"head.weight"} if tied else set())
    assert_same_move(values(model), values(expected))


def test_the_cast_keeps_every_bit_and_every_gradient():
    (expected, _), (model, _) = stock(), cast()
    backward(expected, 0)
    backward(model, 0)
    assert stored_in_bf16(model) == ROUNDED
    assert_equal(values(model), values(expected))
    for (name, param), other in zip(model.named_parameters(), expected.parameters(), strict=True):
        assert param.grad.dtype == (torch.bfloat16 if name in ROUNDED else torch.float32)
        assert torch.equal(param.grad.float(), other.grad)


def test_the_backward_pass_keeps_no_copy_of_a_weight():
    model, _ = train(*cast(), range(1))
    own = {param.data_ptr() for param in model.parameters()}
    shapes = [param.shape for name, param in model.named_parameters() if name in ROUNDED]
    copies = []

    def pack(tensor):
        if tensor.shape in shapes and tensor.data_ptr() not in own:
            copies.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), autocast():
        model(batch(0))
        assert copies == []
        Net()(batch(0))
        assert copies


@pytest.mark.parametrize(
    "options",
    [
        {"moments": "int8", "master_bits": 24},
        {"step_in_backward": True},
        {"offload_gradients": True},
        {"accum_dtype": torch.float32},
        {"ema_decay": 0.9},
    ],
    ids=lambda options: "-".join(options),
)
def test_options(options):
    model, _ = train(*cast(**options))
    assert stored_in_bf16(model) == ROUNDED
    assert_same_move(values(model), values(train(*stock())[0]))


def test_stepping_in_backward_in_a_loop_that_zeroes_in_place():
    """The stand-ins that the first pass leaves have the dtype from before the cast."""

    def run(**options):
        model, optimizer = cast(**options)
        for step in range(3):
            backward(model, step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return model

    torch.testing.assert_close(values(run(step_in_backward=True)), values(run()), rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["SGD", "Lamb", "Adafactor", "Muon", "AdamWScheduleFree"])
def test_other_rules_move_as_on_fp32_weights(rule):
    def run(is_cast):
        model = Net()
        rate = {} if rule == "Adafactor" else {"lr": 0.003}
        params = [param for param in model.parameters() if rule != "Muon" or param.dim() == 2]
        optimizer = build(rule, params, **rate)
        if is_cast:
            leanstep.cast_weights(model, optimizer)
        train(model, optimizer)
        if hasattr(optimizer, "eval"):
            optimizer.eval()
        assert bool(stored_in_bf16(model)) == is_cast
        return values(model)

    start, found, expected = values(Net()), run(True), run(False)
    for name in ROUNDED - {"conv.weight"}:
        assert drift(found[name], expected[name], start[name]) < CHANCE


def test_a_channels_last_model():
    model, _ = train(*cast(Net().to(memory_format=torch.channels_last)))
    assert stored_in_bf16(model) == ROUNDED
    assert model.state_dict()["conv.weight"].is_contiguous(memory_format=torch.channels_last)
    assert_same_move(values(model), values(train(*stock())[0]))


def test_torchs_clip():
    def run(model, optimizer):
        norms = []
        optimizer.register_step_pre_hook(
            lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        )
        return values(train(model, optimizer)[0]), torch.stack(norms)

    (found, norms), (expected, expected_norms) = run(*cast()), run(*stock())
    assert_same_move(found, expected)
    torch.testing.assert_close(norms, expected_norms, rtol=0.005, atol=0)


@pytest.mark.parametrize("options", [{}, {"offload_gradients": True}], ids=["resident", "offload"])
@pytest.mark.parametrize("count", [16, 17, 600])
def test_a_sum_of_micro_batches_stays_near_fp32s(count, options):
    """Equal micro-batches are the worst case: in bf16, their sum stalls at 256."""
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(0))

    def sums(make):
        torch.manual_seed(0)
        layer, optimizer = make(nn.Linear(WIDTH, WIDTH))
        optimizer.param_groups[0]["lr"] = 0.0
        for _ in range(2):
            for _ in range(count):
                with autocast():
                    layer(inputs).square().mean().backward()
            yield layer.weight.grad.clone()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    for found, expected in zip(sums(lambda m: cast(m, **options)), sums(stock), strict=True):
        assert found.dtype == (torch.bfloat16 if count <= 16 else torch.float32)
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model_is_cast_without_a_graph_break(backend):
    torch.compiler.reset()
    gc.collect()  # an earlier test's optimizer may have a hook on all modules, of which torch warns

    def run(model, optimizer):
        train(torch.compile(model, backend=backend, fullgraph=True), optimizer)
        return model

    model = run(*cast(Net(reentrant=False)))
    # The compiler sums the gradients of `first`, which is used twice, in fp32.
    assert stored_in_bf16(model) >= ROUNDED - {"first.weight"}
    assert_same_move(values(model), values(train(*stock())[0]), within=0.08)
    with torch.no_grad():
        outside_autocast = torch.compile(model, backend="eager")(batch(9))
        assert outside_autocast == model(batch(9))


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=["no autocast", "fp16"])
def test_without_bf16_autocast_nothing_is_cast_and_the_user_is_told(dtype):
    with pytest.warns(UserWarning, match="Without autocast, and under fp16 autocast") as caught:
        model, _ = train(*cast(), range(3), dtype=dtype)
    assert len(caught) == 1
    plain = Net()
    train(plain, leanstep.AdamW(plain.parameters(), lr=0.003), range(3), dtype=dtype)
    assert_equal(values(model), values(plain))


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_scripts_gradient_hooks_go_on_getting_fp32(steps_before):
    def run(make):
        model, optimizer = train(*make(), range(steps_before))
        mask = (torch.arange(len(model.mix)) % 2).to(model.mix.device, torch.float32)
        model.mix.register_hook(lambda grad: grad @ mask.diag())
        model.first.weight.register_hook(lambda grad: grad.copy_(grad * mask))
        return train(model, optimizer, range(steps_before, 4))[0]

    model = run(cast)
    assert stored_in_bf16(model) == ROUNDED
    assert_same_move(values(model), values(run(stock)))


def test_a_table_stays_in_fp32_even_if_its_rows_go_straight_into_a_product():
    model, _optimizer = cast(nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)))
    with autocast():
        model(torch.arange(8)).sin().sum().backward()
    assert stored_in_bf16(model) == {"1.weight"}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_weight_that_the_model_rounds_itself_is_not_copied(is_compiled):
    model, _optimizer = train(*cast(), range(1))

    def product(x):
        return x @ model.mix.to(x.dtype).T

    if is_compiled:
        product = torch.compile(product, backend="aot_eager", fullgraph=True)
    saved = []
    inputs = model.mix.new_ones(2, len(model.mix)).bfloat16().requires_grad_()
    with autocast(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        product(inputs)
    assert model.mix.data_ptr() in [tensor.data_ptr() for tensor in saved]


def test_a_compiled_function_reads_a_weights_description_in_one_graph():
    model, _optimizer = train(*cast(), range(1))

    def describe(x):
        weight = model.mix
        return x.to(weight.device, weight.dtype) * weight.size(0) + weight.shape[1] + weight.numel()

    x = torch.ones(2)
    with autocast():
        assert torch.compile(describe, backend="eager", fullgraph=True)(x).equal(describe(x))
    values = torch.compile(lambda: model.mix.data * 1, backend="eager")()
    assert values.dtype == torch.float32 and values.equal(model.state_dict()["mix"])


def test_a_layer_that_autocast_skips_stays_in_fp32():
    model = Net()
    head = model.head.forward
    model.head.forward = torch.autocast("cpu", enabled=False)(head)
    assert stored_in_bf16(train(*cast(model))[0]) == ROUNDED - {"head.weight"}


def test_a_weight_is_cast_once_it_has_a_gradient_that_tells():
    model = Net()
    nn.init.zeros_(model.second.weight)  # so the first gradient of `first` is zero
    model.conv.requires_grad_(False)
    model, optimizer = train(*cast(model), range(1))
    assert ROUNDED - stored_in_bf16(model) == {"first.weight", "conv.weight"}
    model.conv.requires_grad_(True)
    assert stored_in_bf16(train(model, optimizer, range(2))[0]) == ROUNDED


def test_a_later_group_is_cast_too():
    model = Net()
    optimizer = leanstep.AdamW(model.first.parameters())
    leanstep.cast_weights(model, optimizer)
    train(model, optimizer, range(1))
    optimizer.add_param_group({"params": model.second.parameters()})
    train(model, optimizer, range(1))
    assert stored_in_bf16(model) == {"first.weight", "second.weight"}


@pytest.mark.parametrize("how", ["backward", "inputs", "grad"])
def test_a_graph_from_before_the_cast_still_gives_its_gradients(how):
    def second_gradient(model, _optimizer):
        with autocast():
            first = model(batch(0))
        with autocast():
            second = model(batch(1))
        first.backward()
        model.zero_grad()
        if how == "grad":
            return torch.autograd.grad(second, [model.norm.bias, model.mix])[1]
        second.backward(inputs=[model.mix] if how == "inputs" else None)
        return model.mix.grad.float()

    model, optimizer = cast()
    assert torch.equal(second_gradient(model, optimizer), second_gradient(*stock()))
    assert stored_in_bf16(model) == ROUNDED


def test_a_penalty_that_begins_late_sees_and_trains_the_fp32_values():
    def run(model, optimizer):
        train(model, optimizer, range(2))
        for step in range(2, 4):
            backward(model, step)
            sum(param.square().sum() for param in model.parameters()).mul(0.01).backward()
            optimizer.step()
            optimizer.zero_grad()
        return values(model)

    assert_same_move(run(*cast()), run(*stock()))


def test_a_weight_whose_memory_is_shared_stays_in_fp32():
    model, optimizer = cast()
    alias = model.first.weight.data
    with pytest.warns(UserWarning, match="1 of the weights stay in fp32, since other tensors"):
        train(model, optimizer)
    assert stored_in_bf16(model) == ROUNDED - {"first.weight"}
    assert torch.equal(alias, model.first.weight)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_flat_buffer_goes_on_getting_the_gradients(steps_before, recwarn):
    model, _ = train(*cast(), range(steps_before))
    flat = torch.zeros(2, WIDTH, WIDTH)
    model.mix.grad, model.second.weight.grad = flat
    for number in range(2):
        backward(model, number)
    assert flat.any() and torch.equal(flat[0], model.mix.grad)
    assert ("mix" in stored_in_bf16(model)) == bool(steps_before) != bool(recwarn)


def test_a_hook_on_a_gradients_accumulator_goes_on_running():
    model, optimizer = cast()
    calls = []
    accumulator = torch.autograd.graph.get_gradient_edge(model.mix).node
    accumulator.register_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="hooked their gradients' accumulators"):
        train(model, optimizer)
    assert len(calls) == 4


def test_the_model_keeps_its_values_when_the_optimizer_is_dropped():
    model, optimizer = train(*cast())
    expected = values(model)
    moment = weakref.ref(optimizer.state[model.mix]["exp_avg"])
    del optimizer
    gc.collect()
    assert moment() is None
    assert_equal(values(model), expected)
    model.load_state_dict(Net().state_dict())
    assert_equal(values(model), values(Net()))
    weight = weakref.ref(model.mix)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("second", [stock, cast])
def test_another_optimizer_goes_on_from_the_fp32_values(second):
    def run(first, second):
        model, _kept = train(*first(), range(2))
        return values(train(*second(model), range(2, 4))[0])

    assert_same_move(run(cast, second), run(stock, stock))


def test_the_launcher_needs_only_the_optimizer():
    model = Net()
    optimizer = leanstep.AdamW(model.parameters(), lr=0.003)
    cast_weights_of(optimizer)
    nn.Linear(2, 2)(torch.ones(2))  # such as an encoder that is not trained
    train(model, optimizer)
    assert not nn.modules.module._global_forward_pre_hooks
    assert_equal(values(model), values(train(*cast())[0]))


def test_no_hook_on_all_modules_outlives_a_step_or_the_optimizer():
    hooks = nn.modules.module._global_forward_pre_hooks
    stepped, dropped = (leanstep.AdamW(Net().parameters()) for _ in range(2))
    cast_weights_of(stepped)
    cast_weights_of(dropped)
    stepped.step()
    del dropped
    gc.collect()
    assert not hooks


@pytest.mark.parametrize("dtype", [torch.bfloat16, None])
def test_the_estimate_changes_nothing(dtype):
    model = Net()
    estimate = CastEstimate(optimizer := leanstep.AdamW(model.parameters()))
    backward(model, 0, dtype)
    rounded = {p for name, p in model.named_parameters() if name in ROUNDED}
    assert estimate.finish(optimizer) == (rounded if dtype else set())
    assert all(type(p) is nn.Parameter and not p._backward_hooks for p in model.parameters())


def test_a_gradient_with_any_stride_in_its_dimensions_of_one_is_judged():
    """That of a 1 x 1 convolution in channels_last has such strides."""
    grad = torch.randn(64, 128).bfloat16().float().as_strided((64, 128, 1, 1), (128, 1, 128, 128))
    assert (judge(grad), judge(grad / 3)) == (Verdict.ROUNDED, Verdict.STAYS_FP32)


def test_what_cannot_be_cast_is_refused_by_name():
    model = Net()
    with pytest.raises(TypeError, match=r"not torch\.optim\.adamw\.AdamW"):
        leanstep.cast_weights(*stock())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        leanstep.cast_weights(*reversed(cast()))
    with pytest.raises(ValueError, match="none of the model's parameters"):
        leanstep.cast_weights(Net(), leanstep.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="cannot be cast for Prodigy"):
        leanstep.cast_weights(model, leanstep.Prodigy(model.parameters()))


@pytest.mark.parametrize("micro_batches", [2, 18])
def test_both_offloads_give_the_same_bits(gpu, micro_batches):
    def run(**options):
        model, optimizer = cast(moments="int8", master_bits=24, **options)
        train(model, optimizer, range(2), micro_batches)
        model.load_state_dict(values(model))
        train(model, optimizer, range(2, 3), micro_batches)
        assert stored_in_bf16(model) == ROUNDED
        assert optimizer.state[model.mix]["master_residual"].is_cpu == bool(options)
        return values(model)

    assert_equal(run(offload=True, offload_gradients=True), run())
