"""Whatever reads, writes, copies or saves cast weights has their fp32 values."""

import copy
import io
import pickle
from collections import defaultdict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support.autocast import (
    ROUNDED,
    WIDTH,
    Net,
    assert_equal,
    assert_same_move,
    autocast,
    backward,
    batch,
    cast,
    masters,
    stock,
    stored_in_bf16,
    train,
    values,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import leanstep

LEAN = {"moments": "int8", "master_bits": 24}
each_format = pytest.mark.parametrize("options", [{}, LEAN, {"master_bits": 24}], ids=str)
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:torch.distributed is", "ignore:the checkpoint overrides"
)


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    assert b"leanstep._" not in file.getvalue()
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.fixture
def trained():
    return train(*cast(), range(2))


def test_saved_weights_have_every_bit(trained, tmp_path):
    model, _ = trained
    expected = masters(*trained)
    assert not torch.equal(expected["mix"], expected["mix"].bfloat16().float())
    assert_equal(model.state_dict(), expected)
    assert_equal(through_a_file(model.state_dict()), expected)
    assert_equal(through_a_file(dict(model.named_parameters())), expected)
    assert_equal(trained[1].master_state_dict(model), expected)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_equal(load_file(tmp_path / "model.safetensors"), expected)
    with pytest.raises(RuntimeError, match="only the bf16 part"):
        save_file(dict(model.named_parameters()), tmp_path / "parameters.safetensors")
    assert stored_in_bf16(model) == ROUNDED


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_a_file(m, False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_an_ordinary_fp32_model(trained, duplicate):
    model, optimizer = trained
    other = duplicate(model)
    expected = masters(model, optimizer)
    train(model, optimizer, range(1))
    assert all(type(p) is nn.Parameter and not vars(p) for p in other.parameters())
    assert_equal(other.state_dict(), expected)


def test_a_copy_of_model_and_optimizer_trains_on_in_fp32(trained):
    model, optimizer = copy.deepcopy(trained)
    assert_equal(masters(model, optimizer), masters(*trained))
    assert_same_move(values(train(model, optimizer, range(2, 4))[0]), values(train(*stock())[0]))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_pass_outside_autocast_is_that_of_the_fp32_model(trained, mode):
    model, _ = trained
    other = copy.deepcopy(model)
    with mode():
        loss, expected = model(batch(9)), other(batch(9))
    assert loss == expected
    if loss.requires_grad:
        (found,) = torch.autograd.grad(loss, model.mix)
        assert torch.equal(found, torch.autograd.grad(expected, other.mix)[0].bfloat16().float())


def test_an_input_in_the_weights_dtype_works_outside_autocast(trained):
    layer = trained[0].first
    inputs = torch.ones(WIDTH, dtype=layer.weight.dtype)
    assert torch.equal(layer(inputs), copy.deepcopy(layer)(inputs.float()))


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_function_transforms_over_the_inputs(trained, jacobian):
    layer = trained[0].first
    assert torch.equal(jacobian(layer)(torch.ones(WIDTH)), masters(*trained)["first.weight"])
    inputs = torch.randn(3, WIDTH)
    assert torch.equal(torch.vmap(layer)(inputs), torch.vmap(copy.deepcopy(layer))(inputs))


READS = {
    "flat": lambda p: nn.utils.parameters_to_vector([p]),
    "view of a view": lambda p: p.T[3:].chunk(2)[1] * 2,
    "copy": lambda p: p.T.contiguous(),
    "rows": lambda p: p[[1, 2]],
    "deepcopy": lambda p: copy.deepcopy(p[1].detach()),
    "rounded": lambda p: p.bfloat16() * 2,
    "view of it": lambda p: p.to(torch.bfloat16).T * 2,
    "rounded view": lambda p: p[1].type_as(torch.ones(1).bfloat16()) * 2,
    "written": lambda p: p.bfloat16().detach().zero_() + p,
    "as a target": lambda p: torch.full((2,), 0.123456).type_as(p),
}


@pytest.mark.parametrize("read", READS)
def test_a_rearranged_weight_has_its_fp32_values_in_a_training_pass(trained, read):
    """A penalty on the distance from the start is zero at first, so its weights do get cast."""
    weight, plain = trained[0].mix, copy.deepcopy(trained[0].mix)
    with autocast():
        found, expected = READS[read](weight), READS[read](plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if expected.requires_grad:
        found.square().sum().backward()
        expected.square().sum().backward()
        assert torch.equal(weight.grad, plain.grad.bfloat16())


@pytest.mark.parametrize("fast_path", [False, True])
def test_torchs_attention_and_recurrent_layers(fast_path, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # torch would still ask oneDNN, and fail
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model, optimizer = cast(nn.Sequential(layer, nn.LSTM(16, 16)))
    inputs = torch.randn(2, 5, 16)
    for _ in range(2):
        with autocast():
            model(inputs)[0].sum().backward()
        optimizer.step()
    assert len(stored_in_bf16(model)) == 4
    with torch.set_grad_enabled(not fast_path):
        torch.testing.assert_close(model.eval()(inputs)[0], copy.deepcopy(model)(inputs)[0])


def assign_data(param):
    param.data = param.data * 0.7


def write_to_a_row(param):
    param.data[3] = 0.123456


def swap_and_swap_back(param):
    kept = param.data
    param.data = torch.zeros_like(param)
    assert not param.any()
    param.data = kept


EDITS = {
    "data.mul_": lambda p: p.data.mul_(0.7),
    "detach().add_": lambda p: p.detach().add_(1e-6),
    "clamp_": torch.no_grad()(lambda p: p.clamp_(-0.05, 0.05)),
    "init": lambda p: nn.init.constant_(p, 0.123456),
    "out=": lambda p: torch.mul(p.data, 0.7, out=p.data),
    "foreach": torch.no_grad()(lambda p: torch._foreach_mul_([p], 0.7)),
    "view": lambda p: p.view(-1).data[::2].zero_(),
    "chunk": lambda p: p.data.chunk(2)[1].neg_(),
    "inference": torch.inference_mode()(lambda p: p.data.mul_(0.7)),
    "under autocast": lambda p: autocast()(torch.no_grad()(lambda: p[1].mul_(0.7)))(),
    "in a training pass": lambda p: autocast()(lambda: p.T[1].data.fill_(0.123456))(),
    "assign": assign_data,
    "row": write_to_a_row,
    "swap": swap_and_swap_back,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_gives_what_it_gives_in_fp32(trained, edit):
    model, _ = trained
    other = copy.deepcopy(model)
    EDITS[edit](model.mix)
    EDITS[edit](other.mix)
    assert_equal(masters(*trained), other.state_dict())
    assert stored_in_bf16(model) == ROUNDED


@pytest.mark.parametrize(
    "change",
    [
        lambda p: p.t_(),
        lambda p: p.set_(p * 0.7),
        lambda p: p.share_memory_(),
        lambda p: p.detach_(),
    ],
    ids=["t_", "set_", "share_memory_", "detach_"],
)
def test_a_change_of_the_tensor_itself_reaches_the_weight(trained, change):
    weight, plain = trained[0].mix, copy.deepcopy(trained[0].mix)
    with torch.no_grad():
        assert change(weight) is weight
        change(plain)
    assert torch.equal(weight, plain)
    assert (weight.is_shared(), weight.requires_grad) == (plain.is_shared(), plain.requires_grad)


def test_a_plain_alias_follows_the_weight_and_writes_to_it(trained):
    model, optimizer = trained
    twin = Net()
    twin.mix.data = model.mix.data
    train(model, optimizer, range(2))
    assert torch.equal(twin.mix, masters(*trained)["mix"])
    twin.mix.data.fill_(0.123456)
    optimizer.step()
    assert (masters(*trained)["mix"] == 0.123456).all()


def test_a_parameter_that_is_made_of_a_weights_data_trains_as_an_ordinary_one(trained):
    model, _ = trained
    other = copy.deepcopy(model)
    model.load_state_dict(model.state_dict(), assign=True)
    for each in (model, other):
        optimizer = leanstep.AdamW(each.parameters())
        backward(each, 0)
        each.mix.data.mul_(0.9)
        optimizer.step()
    assert all(type(param) is nn.Parameter for param in model.parameters())
    torch.testing.assert_close(values(model), values(other))


def sum_many(model):
    for number in range(20):
        backward(model, number)


def assign_fp32(model):
    model.mix.grad = torch.ones(model.mix.shape)


def assign_fp32_and_bf16(model):
    assign_fp32(model)
    model.mix.grad = model.mix.grad.bfloat16()


@pytest.mark.parametrize("history", [sum_many, assign_fp32, assign_fp32_and_bf16])
@pytest.mark.parametrize("detour", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gradient", ["none", "present", "held"])
def test_gradients_follow_every_later_conversion_of_the_model(trained, history, detour, gradient):
    model, _ = trained
    history(model)
    if gradient == "none":
        model.zero_grad()
    held = model.mix.grad if gradient == "held" else None
    for dtype in (detour, torch.float32, detour):
        model.to(dtype)
        model.mix.sum().backward()
        assert model.mix.grad_dtype == model.mix.grad.dtype == dtype
        assert held is None or held is model.mix.grad
    for other in (copy.deepcopy(model.mix), through_a_file(model.mix)):
        assert type(other) is nn.Parameter
        assert torch.equal(other, model.mix)


def test_a_weight_with_a_long_sum_is_cast_anew_after_a_move(trained):
    model, optimizer = trained
    sum_many(model)
    model.mix.data = model.mix.data.t().contiguous().t()
    model.zero_grad()
    assert stored_in_bf16(model) == ROUNDED - {"mix"}
    train(model, optimizer, range(2))
    assert stored_in_bf16(model) == ROUNDED


RESETS = {
    "clear": lambda optimizer: optimizer.state.clear(),
    "new": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "entries": lambda optimizer: optimizer.state.update({param: {} for param in optimizer.state}),
}


@pytest.mark.parametrize("reset", RESETS)
@pytest.mark.parametrize("in_backward", [False, True])
def test_the_weights_keep_their_bits_when_the_state_is_reset(reset, in_backward):
    model, optimizer = train(*cast(step_in_backward=in_backward), range(2))
    expected = values(model)
    RESETS[reset](optimizer)
    optimizer.param_groups[0]["lr"] = 0.0
    assert_equal(values(train(model, optimizer, range(1))[0]), expected)


def test_a_weight_keeps_its_bits_when_it_leaves_the_optimizer(trained):
    model, optimizer = trained
    expected = model.mix.detach().clone()
    group = optimizer.param_groups[0]
    group["params"] = [param for param in group["params"] if param is not model.mix]
    del optimizer.state[model.mix]
    train(model, optimizer, range(1))
    assert torch.equal(model.mix, expected) and model.mix not in optimizer.state


def test_a_state_dict_follows_the_model_and_writes_through_to_it(trained):
    model, _ = trained
    live = model.state_dict()
    train(*trained, range(1))
    assert_equal(live, masters(*trained))
    for name, value in Net().state_dict().items():
        live[name].copy_(value)
    assert_equal(masters(*trained), Net().state_dict())


def test_an_edit_between_the_passes_is_noticed_only_where_torch_notices_it(trained):
    model, _ = trained
    with autocast():
        first, second = model(batch(0)), model(batch(1))
    model.head.weight.data.mul_(1)
    first.backward()
    with torch.no_grad():
        model.head.weight.mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_numpy_reads_the_values_and_cannot_write_unseen(trained):
    array = trained[0].mix.detach().cpu().numpy()
    assert torch.equal(torch.tensor(array), masters(*trained)["mix"])
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_trace_is_refused(trained):
    with pytest.raises(RuntimeError, match=r"trace copy\.deepcopy\(model\)"):
        torch.jit.trace(trained[0].first, torch.ones(WIDTH))


@pytest.mark.parametrize("target", ["cpu", torch.float32, torch.float64, torch.float16], ids=str)
def test_converting_the_model_converts_the_fp32_values(trained, target):
    model, optimizer = trained
    backward(model, 0)
    expected = copy.deepcopy(model).to(target)
    model.to(target)
    assert_equal(model.state_dict(), expected.state_dict())
    train(model, optimizer, range(1), dtype=None)
    assert bool(stored_in_bf16(model)) == (target != torch.float64)


def test_a_model_that_has_moved_away_and_back_is_cast_again(gpu):
    model, optimizer = train(*cast(), range(2))
    expected = values(model)
    assert_equal(model.cpu().cuda().state_dict(), expected)
    assert stored_in_bf16(train(model, optimizer, range(2, 4))[0]) == ROUNDED


# Checkpoints


def load(model, optimizer, saved, order):
    for part in order:
        {"model": model, "optimizer": optimizer}[part].load_state_dict(saved[part])
    return model, optimizer


def save(model, optimizer):
    return through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


each_order = pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])


@each_order
@each_format
@pytest.mark.parametrize("has_run", [False, True], ids=["fresh", "cast already"])
def test_a_resumed_run_repeats_bit_for_bit(options, order, has_run):
    model, optimizer = train(*cast(**options), range(2))
    saved = save(model, optimizer)
    resumed = train(*cast(**options), range(7, 7 + has_run))
    load(*resumed, saved, order)
    assert stored_in_bf16(resumed[0]) == ROUNDED
    assert_equal(values(resumed[0]), saved["model"])
    train(model, optimizer, range(2, 4))
    assert_equal(values(train(*resumed, range(2, 4))[0]), values(model))


def test_a_run_with_long_sums_repeats_too_and_the_cast_may_follow_the_load():
    model, optimizer = train(*cast(**LEAN), range(1), micro_batches=18)
    resumed = Net()
    other = leanstep.AdamW(resumed.parameters(), **LEAN)
    leanstep.cast_weights(*load(resumed, other, save(model, optimizer), ("model", "optimizer")))
    for pair in ((model, optimizer), (resumed, other)):
        train(*pair, range(1, 2), micro_batches=18)
    assert_equal(values(resumed), values(model))


@each_order
def test_an_fp32_run_switches_midway_and_back(order):
    first = save(*train(*stock(), range(2)))
    model, optimizer = load(*train(*cast(), range(9, 10)), first, order)
    assert_equal(values(model), first["model"])
    train(model, optimizer, range(2, 4))
    second = save(model, optimizer)
    expected = values(train(*stock(), range(6))[0])

    ours = Net()
    load(ours, uncast := leanstep.AdamW(ours.parameters()), second, order)
    assert_same_move(values(train(ours, uncast, range(4, 6))[0]), expected)
    assert not stored_in_bf16(ours)
    second["optimizer"] = optimizer.export_state_dict()
    assert_same_move(values(train(*load(*stock(), second, order), range(4, 6))[0]), expected)


@each_format
@pytest.mark.parametrize("form", ["torch's", "sharded"])
def test_distributed_checkpoints_resume_bit_for_bit(options, form, tmp_path):
    def state(model, optimizer):
        if form == "sharded":
            return {"model": model.state_dict(), "optimizer": optimizer.sharded_state_dict(model)}
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer = train(*cast(**options), range(2))
    dcp.save(state(model, optimizer), checkpoint_id=tmp_path)
    for has_run in (False, True):
        resumed, other = train(*cast(**options), range(7, 7 + has_run))
        loaded = state(resumed, other)
        dcp.load(loaded, checkpoint_id=tmp_path)
        if form == "sharded":
            other.load_sharded_state_dict(resumed, loaded["optimizer"])
        else:
            set_state_dict(
                resumed,
                other,
                model_state_dict=loaded["model"],
                optim_state_dict=loaded["optimizer"],
            )
        del loaded
        train(resumed, other, range(2, 4))
        assert_equal(values(resumed), values(train(*cast(**options))[0]))


# Weight averages


@pytest.mark.parametrize("made_at", [0, 1], ids=["before the cast", "after it"])
@pytest.mark.parametrize(
    "how",
    [{}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}],
    ids=lambda options: "-".join(options) or "equal",
)
def test_torchs_average(how, made_at):
    """The oracle averages an fp32 model that has the same values at each step."""
    model, optimizer = train(*cast(), range(made_at))
    mirror = Net()
    found, expected = AveragedModel(model, **how), AveragedModel(mirror, **how)

    def update():
        mirror.load_state_dict(masters(model, optimizer))
        found.update_parameters(model)
        expected.update_parameters(mirror)

    train(model, optimizer, after_step=update)
    assert_equal(found.state_dict(), expected.state_dict())


@each_format
@pytest.mark.parametrize("foreach", [False, True])
def test_diffusers_average_is_copied_in_and_out(options, foreach):
    training_utils = pytest.importorskip("diffusers.training_utils")
    model, optimizer = train(*cast(**options), range(1))
    mirror = copy.deepcopy(model)
    found, expected = (
        training_utils.EMAModel(each.parameters(), decay=0.9, foreach=foreach)
        for each in (model, mirror)
    )

    def update():
        mirror.load_state_dict(masters(model, optimizer))
        found.step(model.parameters())
        expected.step(mirror.parameters())

    train(model, optimizer, after_step=update)
    assert all(map(torch.equal, found.shadow_params, expected.shadow_params))
    before = values(model)
    found.store(model.parameters())
    found.copy_to(model.parameters())
    for param, average in zip(model.parameters(), found.shadow_params, strict=True):
        torch.testing.assert_close(param.data, average, rtol=2**-15 if options else 0, atol=0)
    found.restore(model.parameters())
    assert_equal(values(model), before)


@pytest.mark.parametrize("how", [{}, {"foreach": False}, {"exclude_buffers": True}], ids=str)
def test_timms_average(how):
    average = pytest.importorskip("timm.utils.model_ema").ModelEmaV3
    model, optimizer = cast()
    mirror = Net()
    found, expected = average(model, 0.9, **how), average(mirror, 0.9, **how)

    def update():
        mirror.load_state_dict(masters(model, optimizer))
        found.update(model)
        expected.update(mirror)

    train(model, optimizer, after_step=update)
    # For parameters of several dtypes, timm takes another formula, with other last bits.
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=1e-6, atol=1e-7)


def test_an_average_over_state_dicts():
    """This is how timm and ultralytics keep theirs."""
    model, optimizer = cast()
    found, expected = values(model), values(model)

    def update():
        torch._foreach_lerp_(list(found.values()), list(model.state_dict().values()), 0.1)
        for name, master in masters(model, optimizer).items():
            expected[name].lerp_(master, 0.1)

    train(model, optimizer, after_step=update)
    assert_equal(found, expected)


def test_the_optimizers_own_average():
    model, optimizer = train(*cast(ema_decay=0.9))
    before = values(model)
    average = optimizer.ema_state_dict(model)
    with optimizer.ema_weights():
        assert_equal(model.state_dict(), average)
    assert_equal(model.state_dict(), before)
