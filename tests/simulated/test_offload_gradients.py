"""Gradients on the host give an ordinary step's bits, whatever the loop does with `.grad`."""

import copy
import gc
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import (
    LEAN,
    PLAIN,
    Storage,
    assert_close_weights,
    assert_same_bits,
    assert_same_run,
    each_rule_and_storage,
    normal,
    plain_and_lean,
    weights_of,
)
from support.networks import Net, make, small_buckets  # noqa: F401
from torch import nn

import leanstep
from leanstep._offload.stand_ins import StandIn
from leanstep._torch import pinned


def accumulate(model, optimizer, step=0, micro_batches=3):
    for micro in range(micro_batches):
        optimizer.scale(model(10 * step + micro)).backward()


def run(model, optimizer, between=lambda model: None, set_to_none=True):
    seen = []
    for step in range(3):
        accumulate(model, optimizer, step)
        seen.append(between(model))
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return seen


def pair(*arguments, offload=False, **options):
    ours = make(*arguments, offload_gradients=True, offload=offload, **options)
    return ours, make(*arguments, **options)


def compare(*arguments, loop=run, **options):
    ours, reference = pair(*arguments, **options)
    results = loop(*ours), loop(*reference)
    assert_same_run(ours[1], reference[1])
    return results


def size(model):
    return sum(param.nbytes for param in model.parameters())


@pytest.mark.quick_cases(6)
@each_rule_and_storage
def test_same_bits(gpu, rule, storage):
    compare(rule, storage, offload=storage is LEAN)
    assert gpu.copied


def test_same_bits_on_each_backend(backend):
    def loop(model, optimizer):
        accumulate(model, optimizer, micro_batches=2)
        optimizer.step()

    compare("AdamW", LEAN, backend=backend, max_grad_norm=0.1, loop=loop)


def test_same_bits_with_torchs_operations_on_the_gpu(gpu):
    compare("AdamW", LEAN, backend="torch", max_grad_norm=0.1)


def test_a_cpu_takes_the_same_path():
    def held(model):
        return [type(param.grad) for param in model.parameters()]

    assert {*compare("AdamW", LEAN, loop=lambda *both: run(*both, held))[0][0]} == {StandIn}


OPTIONS = {
    "clip": {"max_grad_norm": 0.1},
    "group clip": {"max_grad_norm": 0.1, "clip_scope": "group"},
    "tensor clip": {"max_grad_norm": 0.1, "clip_scope": "tensor"},
    "dynamic scale": {"max_grad_norm": 0.1, "loss_scale": "dynamic"},
    "odd scale": {"max_grad_norm": 0.1, "loss_scale": 1000.0},
    "clamp": {"max_grad_norm": 0.1, "max_grad_value": 0.01},
    "fp32 sums": {"accum_dtype": torch.float32},
    "average": {"ema_decay": 0.9},
}


@pytest.mark.quick_cases(5)
@plain_and_lean
@pytest.mark.parametrize("options", OPTIONS)
def test_leansteps_own_options(gpu, storage, options):
    compare("AdamW", storage, offload=True, **OPTIONS[options])


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("rule", ["AdamW", "Lamb", "factored", "Muon"])
@pytest.mark.parametrize("offload", [False, True])
def test_a_gradient_crosses_once_each_way_and_once_for_the_step(gpu, rule, offload):
    def trained(**options):
        model = Net(torch.bfloat16)
        name, moments = ("AdamW", ("int8", rule)) if rule == "factored" else (rule, "int8")
        params = model.matrices if rule == "Muon" else model.parameters()
        model.requires_grad_(False)
        params = [param.requires_grad_() for param in params]
        optimizer = getattr(leanstep, name)(params, moments=moments, max_grad_norm=0.1, **options)
        run(model, optimizer)
        return optimizer

    ours = trained(offload=offload, offload_gradients=True)
    of_state = gpu.copied_of(x for entry in ours.state.values() for x in entry.values())
    moved = (gpu.copied - of_state) / 3
    reference = trained(offload=offload)
    assert_same_run(ours, reference)
    # Three times down. The first micro-batch has nothing to fetch, and the step fetches once.
    assert moved == 6 * sum(param.nbytes for param in weights_of(ours))


def test_an_overflow_skips_the_step(gpu):
    def loop(model, optimizer):
        for factor in (1.0, torch.inf, 1.0):
            optimizer.scale(model(0) * factor).backward()
            accumulate(model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.skipped_steps, optimizer.loss_scale

    assert compare("AdamW", LEAN, loop=loop, loss_scale="dynamic") == ((1, 2.0**15),) * 2


def test_an_overflow_in_a_waiting_multiplication_skips_the_step(gpu):
    def overflow(model):
        model.table.grad.mul_(1e4).mul_(1e4)

    ours, _ = pair("AdamW", Storage(torch.float16), skip_nonfinite=True)
    run(*ours, overflow)
    assert ours[1].skipped_steps == 3


def grads(model):
    return [param.grad for param in model.parameters()]


FREE = {
    "clip": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1),
    "foreach clip": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1, foreach=True),
    "max clip": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01, torch.inf),
    "norms": lambda m: [x.detach().data.norm(2) for x in grads(m)],
    "divide": lambda m: [x.div_(3) is x for x in grads(m)],
    "divide and clip": lambda m: (torch._foreach_div_(grads(m), 4), FREE["clip"](m))[1],
    "zero one": lambda m: m.table.grad.zero_().norm(),
}


@plain_and_lean
@pytest.mark.parametrize("action", FREE)
def test_common_uses_move_no_bytes(gpu, storage, action):
    def counted(model):
        before, result = gpu.copied, FREE[action](model)
        assert gpu.copied == before
        return result

    ours, reference = pair("SGD", storage)
    tolerance = {"rtol": 4 * torch.finfo(storage.dtype).eps, "atol": 0}
    torch.testing.assert_close(run(*ours, counted), run(*reference, counted), **tolerance)
    assert_close_weights(ours[1], reference[1])


def set_data(model):
    model.table.grad.data = model.table.grad.data.clamp(-0.01, 0.01)


def assign(model):
    model.table.grad = model.table.grad * 2
    model.matrices[0].grad = model.matrices[1].grad.T


def saved(grad):
    torch.save(grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


ANY = {
    "clamp": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01),
    "foreach clamp": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.01, foreach=True),
    "1-norm clip": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1.0, 1),
    "row": lambda m: m.table.grad[3].zero_().clone(),
    "mask": lambda m: m.table.grad.__setitem__(m.table > 0, 0),
    "flat view": lambda m: m.table.grad.view(-1)[::2].mul_(3).sum(),
    "chunks": lambda m: m.table.grad.T.chunk(2)[1].neg_().clone(),
    "bits": lambda m: m.table.grad.view(torch.int32).bitwise_and_(-256).clone(),
    "decay": lambda m: m.table.grad.add_(m.table.detach(), alpha=0.1).clone(),
    "noise": lambda m: m.table.grad.add_(normal((64, 70), 0).T).norm(dim=0),
    "broadcast": lambda m: m.table.grad.sub_(m.table.grad.mean(1, keepdim=True)).clone(),
    "two gradients": lambda m: m.biases[0].grad.add_(m.biases[1].grad).clone(),
    "out": lambda m: torch.mul(m.table.grad, m.table.grad, out=m.table.grad).clone(),
    "copy": lambda m: m.table.grad.mul_(2).copy_(m.table.detach()[0]).clone(),
    "set data": set_data,
    "reshape in place": lambda m: (
        m.table.grad.t_().unsqueeze_(0)[0, 1].mul_(2).clone() + m.table.grad.squeeze_(0).t_().sum()
    ),
    "as items": lambda m: (torch.tensor([m.table.grad[0, 0]]), f"{m.table.grad[0, 1]:.5f}"),
    "assign": assign,
    "concatenate": lambda m: torch.cat([x.flatten() for x in grads(m)]),
    "as numbers": lambda m: (
        m.table.grad.tolist(),
        m.table.grad.numpy(force=True).tolist(),
        repr(m.table.grad),
    ),
    "negative zeros": lambda m: m.table.grad.zero_().mul_(-1).clone(),
    "copies": lambda m: (copy.deepcopy(m.table.grad), saved(m.table.grad)),
}


@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("action", ANY)
def test_any_other_use_is_exact(gpu, action):
    def loop(model, optimizer):
        seen = run(model, optimizer, ANY[action], set_to_none=action == "assign")
        accumulate(model, optimizer, micro_batches=1)
        ANY[action](model)
        accumulate(model, optimizer, micro_batches=1)
        optimizer.step()
        return seen

    assert_same_bits(*compare(loop=loop, max_grad_norm=0.1))


def test_adding_a_tensor_without_memory_raises_as_in_torch():
    model, _optimizer = make(offload_gradients=True)
    model(0).backward()
    (freed := torch.ones_like(model.table)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        model.table.grad.add_(freed)


def test_what_cannot_be_right_raises():
    model, _optimizer = make(offload_gradients=True)
    model(0).backward()
    with pytest.raises(ValueError, match="read-only"):
        model.table.grad.numpy()[0] = 0
    with pytest.raises(RuntimeError, match="data pointer"):
        model.table.grad.data_ptr()
    with pytest.raises(ValueError, match="QAdam"):
        make("QAdam", offload_gradients=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_grad_scaler(gpu, dtype):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cuda", 2.0**8)
        for factor in (1.0, torch.inf, 1.0):
            for micro in range(2):
                scaler.scale(model(micro) * factor).backward()
            before = gpu.copied
            if dtype is torch.float32:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            assert gpu.copied - before <= size(model)
            optimizer.zero_grad()
        return scaler.get_scale()

    assert compare("AdamW", Storage(dtype), loop=loop, max_grad_norm=0.1) == (128, 128)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(gpu, reentrant):
    net = {"reentrant": reentrant, "order": (0, 1, 0), "inside": ["embedding", "layers", "head"]}
    compare("AdamW", LEAN, net)


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_torch_compile(compiled_autograd):
    def trained(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        optimizer = leanstep.AdamW(model.parameters(), **options)

        @torch.compile(backend="aot_eager")
        def micro_batch(x):
            model(x).square().sum().backward()
            nn.utils.clip_grad_value_(model.parameters(), 1.0)

        with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
            for step in range(4):
                micro_batch(normal((3, 8), step))
                assert isinstance(model[0].weight.grad, StandIn) == bool(options)
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        torch.compiler.reset()
        return optimizer

    assert_same_run(trained(offload_gradients=True), trained())


@pytest.mark.quick_cases(4)
@plain_and_lean
@pytest.mark.parametrize("kind", ["channels_last", "gaps", "sparse", "complex", "scalar", "empty"])
def test_other_kinds_of_tensor(gpu, storage, kind):
    def trained(**options):
        shape = {"scalar": (), "empty": (0, 3)}.get(kind, (40, 16, 3, 3))
        weight = normal(shape, 0, torch.complex64 if kind == "complex" else storage.dtype)
        if kind in ("channels_last", "gaps"):
            weight = (
                weight[:, ::2] if kind == "gaps" else weight.to(memory_format=torch.channels_last)
            )
        weight = nn.Parameter(weight.flatten(1) if kind == "sparse" else weight)
        optimizer = leanstep.AdamW([weight], max_grad_norm=1.0, **storage.options, **options)
        for micro in range(6):
            is_sparse = kind == "sparse" and micro != 4
            rows = (
                nn.functional.embedding(torch.tensor([micro]).cuda(), weight, sparse=True)
                if is_sparse
                else weight
            )
            (rows * (micro + 1)).sin().abs().sum().backward()
            if micro % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        return optimizer

    assert_same_run(trained(offload_gradients=True), trained())


def test_with_stepping_in_backward_micro_batches_add_up_on_the_host(gpu):
    (model, optimizer), reference = pair("AdamW", LEAN, offload=True)
    handle = optimizer.step_in_backward()
    for step in range(3):
        for micro in range(3):
            with handle.accumulate(micro < 2):
                model(10 * step + micro).backward()
            assert all(isinstance(grad, StandIn) for grad in grads(model))
    run(*reference)
    assert_same_run(optimizer, reference[1])


def test_the_device_keeps_no_gradient_and_the_host_exactly_one(gpu):
    model, alive, most = Net(torch.bfloat16), [], []

    def note(grad):
        most.append(sum(ref() is not None for ref in alive))
        alive.append(weakref.ref(grad.untyped_storage()))

    for param in model.parameters():
        param.register_hook(note)
    optimizer = leanstep.SGD(model.parameters(), master_bits=16, offload_gradients=True)
    with mock.patch.object(pinned, "_new_slab", wraps=pinned._new_slab) as pinning:
        run(model, optimizer)
    assert max(most) == 0 and pinning.call_count == 1
    assert sum(gpu.pinned.values()) == size(model)
    del optimizer, pinning
    gc.collect()
    assert not gpu.pinned
    model(0).backward()
    assert type(model.table.grad) is torch.Tensor


def test_a_gradient_that_the_loop_keeps_is_not_overwritten(gpu):
    def loop(model, optimizer):
        return [x.clone() for x in run(model, optimizer, lambda m: m.table.grad.detach())]

    assert_same_bits(*compare(loop=loop))


@pytest.mark.parametrize("is_view", [True, False])
def test_a_gradient_in_the_loops_own_buffer_stays_there(is_view):
    model, _optimizer = make(offload_gradients=True)
    buffer = torch.zeros_like(model.table)
    model.table.grad = buffer.view(-1).view_as(buffer) if is_view else buffer
    with pytest.warns(UserWarning, match="other code holds it"):
        model(0).backward()
    buffer.fill_(3)
    assert model.table.grad.eq(3).all()


def test_a_host_that_cannot_pin_says_how_much_and_loses_nothing(gpu):
    (model, optimizer), reference = pair("AdamW", LEAN, offload=True)
    with (
        gpu.host_with_room(size(model)),  # enough for the gradients, but not for the state too
        pytest.warns(RuntimeWarning, match="88,048 more bytes"),
        pytest.raises(torch.OutOfMemoryError, match="88,048 more bytes"),
    ):
        model(0).backward()
    assert not gpu.pinned
    reference[0](0).backward()
    for both in ((model, optimizer), reference):
        run(*both)
    assert_same_run(optimizer, reference[1])


def test_switching_copying_and_resuming(gpu):
    (model, optimizer), reference = pair("AdamW", LEAN)
    run(model, optimizer)
    model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert run(model, optimizer, lambda m: type(m.table.grad)) == [StandIn] * 3

    def switch(model):
        for group in optimizer.param_groups:
            group["offload_gradients"] ^= True
        return type(model.table.grad)

    assert run(model, optimizer, switch) == [StandIn, torch.Tensor, StandIn]
    for _ in range(3):
        run(*reference)
    assert_same_bits(optimizer.state_dict(), reference[1].state_dict())


def test_lazy_modules_second_derivatives_and_torchs_optimizers():
    torch.manual_seed(0)
    model = nn.LazyLinear(3)
    _optimizer = leanstep.AdamW(model.parameters(), offload_gradients=True)
    model(torch.ones(2)).sum().backward()
    assert isinstance(model.weight.grad, StandIn)
    before = model.weight.detach().clone()
    torch.optim.SGD(model.parameters(), 1.0, foreach=True).step()
    assert_same_bits(model.weight.detach(), before - 1)
    with pytest.warns(UserWarning, match="create_graph"):
        model.weight.square().sum().backward(create_graph=True)
    assert torch.autograd.grad(model.weight.grad.sum(), model.weight)[0].eq(2).all()


@pytest.mark.parametrize("kind", ["DDP", "bucket views", "by hand"])
def test_replicas_are_right_and_say_what_is_not_saved(gpu, kind):
    def average(model):
        for work in [dist.all_reduce(x, async_op=True) for x in grads(model) if kind == "by hand"]:
            work.wait()

    def loop(model, optimizer):
        views = {"gradient_as_bucket_view": kind == "bucket views"}
        wrapped = (
            model if kind == "by hand" else nn.parallel.DistributedDataParallel(model, **views)
        )
        run(wrapped, optimizer, average, set_to_none=False)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.warns(UserWarning, match="cannot save"):
            compare("AdamW", PLAIN, loop=loop, max_grad_norm=0.1)
    finally:
        dist.destroy_process_group()
