"""QAdam attached to DDP, on real gloo ranks. Each `check_` function runs on every rank."""

import copy
import gc
import os
import warnings
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import (
    LEAN,
    PLAIN,
    Storage,
    assert_same_bits,
    make_weights,
    normal,
    snapshot,
    unchanged,
)
from support.ranks import on_ranks
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import leanstep

SHAPES = [(33, 130), (7,), (40, 24), (), (0, 3)]
WARMUP = 3

each_width = pytest.mark.parametrize("bits", [8, 1])


class Probe(torch.nn.Module):
    """Its gradients are its input. None leaves a weight unused."""

    def __init__(self, shapes, dtype):
        super().__init__()
        self.weights = torch.nn.ParameterList(make_weights(shapes, dtype))

    def forward(self, grads):
        pairs = zip(self.weights, grads, strict=True)
        return sum((weight.double() * grad).sum() for weight, grad in pairs if grad is not None)


def local_gradients(step, rank=None, shapes=SHAPES):
    rank = dist.get_rank() if rank is None else rank
    return [normal(shape, 1000 * step + 10 * rank + i) for i, shape in enumerate(shapes)]


def true_average(step):
    everyone = [local_gradients(step, rank) for rank in range(dist.get_world_size())]
    return [torch.stack(grads).mean(0) for grads in zip(*everyone, strict=True)]


def wrapped(storage=PLAIN, shapes=SHAPES, transposed=False, **ddp):
    model = Probe(shapes, storage.dtype)
    if transposed:
        for weight in model.weights:
            weight.data = weight.data.t().contiguous().t()
    # DDP starts with one bucket, and with this cap regroups into several.
    return DistributedDataParallel(model, **{"bucket_cap_mb": 0.002} | ddp)


class Run:
    def __init__(self, bits=1, storage=PLAIN, ddp=None, **options):
        self.model = wrapped(storage, **ddp or {})
        self.weights = list(self.model.parameters())
        options = {"lr": 0.01, "warmup_steps": WARMUP, **storage.options, **options}
        self.optimizer = leanstep.QAdam(self.weights, bits=bits, **options)
        self.optimizer.attach(self.model)

    def backward(self, grads):
        self.optimizer.scale(self.model(grads)).backward()

    def step(self, grads):
        self.model.zero_grad()
        self.backward(grads)
        self.optimizer.step()

    def train(self, stop, start=0):
        for step in range(start, stop):
            self.step(local_gradients(step))
        return self

    def saved(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self, saved):
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])
        return self

    def feedback(self, index=0):
        return self.optimizer.state[self.weights[index]][f"error_feedback_{dist.get_rank()}"]

    def mean_feedback(self, index=0):
        total = self.feedback(index).float()
        dist.all_reduce(total)
        return total / dist.get_world_size()

    def assert_same(self, other):
        assert_same_bits(snapshot(self.optimizer), snapshot(other.optimizer))

    def assert_replicated(self):
        ours, everyone = snapshot(self.optimizer), [None] * dist.get_world_size()
        for entry in ours["state"].values():
            del entry[f"error_feedback_{dist.get_rank()}"]
            del entry[f"feedback_step_{dist.get_rank()}"]
        dist.all_gather_object(everyone, ours)
        assert_same_bits(ours, everyone[0])


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def check_warm_up():
    run, model = Run(weight_decay=0.1).train(WARMUP), wrapped()
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(WARMUP):
        adamw.zero_grad()
        model(local_gradients(step)).backward()
        adamw.step()
    torch.testing.assert_close(run.weights, list(model.parameters()))
    assert not run.feedback().any()
    assert run.train(WARMUP + 1, WARMUP).feedback().any()


@pytest.mark.parametrize("ranks", [2, 3])
def test_warm_up_is_adamw_under_ddp(ranks):
    on_ranks(ranks, check_warm_up)


def check_conservation(bits, storage, options):
    """What was delivered and what is held back add up to the true gradients, from step one."""
    run, steps = Run(bits, storage, **options), 20
    delivered, expected = ([torch.zeros(shape) for shape in SHAPES] for _ in range(2))
    for step in range(steps):
        scale = run.optimizer.loss_scale
        run.step(local_gradients(step))
        for i, grad in enumerate(true_average(step)):
            delivered[i] += run.weights[i].grad / scale
            expected[i] += grad
        if step == 10 and "loss_scale" in options:
            run.optimizer.param_groups[0]["loss_scale"] *= 16
    tolerance = 1e-4 if bits == 8 and storage.dtype.itemsize > 2 else 0.01
    for i in range(4):
        assert relative_error(delivered[i] + run.mean_feedback(i), expected[i]) < tolerance
    assert tolerance < relative_error(delivered[0], expected[0]) or storage.dtype.itemsize == 2
    assert relative_error(delivered[0], expected[0]) < (0.02 if bits == 8 else 0.6)
    run.assert_replicated()


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("ranks", "bits", "storage", "options"),
    [
        (2, 8, PLAIN, {}),
        (3, 8, PLAIN, {}),
        (3, 1, PLAIN, {}),
        (2, 1, PLAIN, {"loss_scale": 4.0}),
        (2, 1, PLAIN, {"ddp": {"transposed": True, "gradient_as_bucket_view": True}}),
        (2, 1, PLAIN, {"ddp": {"static_graph": True}}),
        (2, 1, LEAN, {}),
        (2, 8, LEAN, {"ddp": {"transposed": True}}),
        (2, 8, Storage(torch.float16, "fp16"), {}),
        (2, 8, Storage(torch.float64), {}),
        (2, 1, LEAN, {"moments": "int4"}),
    ],
    ids=str,
)
def test_no_gradient_is_lost_and_replicas_stay_equal(ranks, bits, storage, options):
    on_ranks(ranks, check_conservation, bits, storage, options)


def check_back_ends(bits, other):
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        Run(bits, backend="cpu").train(5).assert_same(Run(bits, backend=other).train(5))


@each_width
@pytest.mark.parametrize("other", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_back_ends_agree(bits, other):
    on_ranks(2, check_back_ends, bits, other)


def check_units(storage, transposed):
    """Neighbours 30 times apart are delivered equally well."""
    run = Run(8, storage, {"shapes": SHAPES[:1], "transposed": transposed}, warmup_steps=12)
    sizes = torch.where(normal(SHAPES[0], 7) > 0, 30.0, 1.0)
    for step in range(13):
        run.step([local_gradients(step)[0] * sizes])
    error = run.weights[0].grad / sizes - true_average(12)[0]
    assert error[sizes == 1].std() < 0.02  # in plain units it would be 0.13


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)
def test_rounding_follows_each_weights_variance(storage, transposed):
    on_ranks(2, check_units, storage, transposed)


def check_traffic(bits):
    elements = 1 << 15
    run = Run(bits, ddp={"shapes": [(elements,)]}, warmup_steps=1)
    run.step([torch.ones(elements)])
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as first,
        mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as second,
    ):
        run.step([torch.ones(elements)])
    whole = elements * bits // 8 + elements // 128 * 2
    assert [call.args[1].nbytes for call in first.call_args_list] == [whole]
    assert [call.args[1].nbytes for call in second.call_args_list] == [whole // 2]


@each_width
def test_messages_hold_the_codes_and_two_bytes_a_block(bits):
    on_ranks(2, check_traffic, bits)


def check_overlap():
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(4)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.002)
    optimizer = leanstep.QAdam(model.parameters(), warmup_steps=1)
    optimizer.attach(model)
    for _ in range(2):
        model(torch.ones(32)).sum().backward()
        optimizer.step()
    started = []
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as second_leg:
        layers[0].weight.register_hook(lambda _: started.append(second_leg.call_count))
        model(torch.ones(32)).sum().backward()
    assert (started, second_leg.call_count) == ([2], 4)


def test_both_legs_run_while_backward_goes_on():
    on_ranks(2, check_overlap)


def check_rows(bits, storage):
    """Rows of 24, so that all kinds share blocks."""
    never, late, tiny = 1, 2, 3
    run = Run(bits, storage, {"shapes": [(200, 24)]})
    positions = [run.optimizer.master_weight(run.weights[0])]
    for step in range(30):
        (grad,) = local_gradients(step, shapes=[(200, 24)])
        grad[never] = grad[100:150] = 0
        grad[tiny] *= 1e-9 if step < 8 else 1
        grad[late] = grad[160:] = (step >= 8 and dist.get_rank() == 1) * (-1) ** torch.arange(24)
        run.step([grad])
        positions.append(run.optimizer.master_weight(run.weights[0]))
    steps = torch.stack(positions).diff(dim=0) / 0.01
    assert not steps[:, never].any() and not steps[:, 100:150].any()
    assert not steps[:8, late].any()
    learned = steps.sum(0)[[late, *range(160, 200)]] * (-1) ** torch.arange(24)
    assert learned.max() < -10
    assert steps.abs().max() < 2.02
    run.assert_replicated()


@each_width
@pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)
def test_unused_rows_stay_put_and_late_ones_learn_in_bounded_steps(bits, storage):
    on_ranks(2, check_rows, bits, storage)


def check_steady_run(bits):
    run = Run(bits, weight_decay=0.1)
    expected = [weight.detach().clone() for weight in run.weights]
    for _ in range(40):
        run.step([torch.full(shape, 0.5 + dist.get_rank()) * (len(shape) > 1) for shape in SHAPES])
        expected = [w * (1 - 0.01 * 0.1) - 0.01 * (w.dim() > 1) for w in expected]
    torch.testing.assert_close(run.weights, expected, rtol=0, atol=0.005)


@each_width
def test_step_size_and_decay_are_the_same_in_both_phases(bits):
    on_ranks(2, check_steady_run, bits)


def check_lag():
    """A gradient that flips is answered sooner at 1 bit, by the documented 1.5 steps."""
    run = Run(ddp={"shapes": [(128,)]}, lr=1)
    for sign in (1, 1, 1, 1, -1):
        before = run.weights[0].detach().clone()
        run.step([torch.full((128,), float(sign))])
    momentum = 1 - 2 * 0.1 / (1 - 0.9**5)
    expected = torch.full((128,), momentum + 1.5 * (momentum - 1))
    torch.testing.assert_close(before - run.weights[0], expected, rtol=0, atol=1e-4)


def test_one_bit_momentum_looks_ahead():
    on_ranks(2, check_lag)


def check_skipping(bits, value):
    run = Run(bits)
    for step in range(7):
        if step in (1, WARMUP, 5):
            grads = local_gradients(99)
            if dist.get_rank() == 1:
                grads[0][-1, -1] = grads[2][0, 0] = value
            with unchanged(run.optimizer):
                run.step(grads)
            assert run.optimizer.last_step.skipped
        run.step(local_gradients(step))
    run.assert_same(Run(bits).train(7))


@pytest.mark.parametrize(("bits", "value"), [(8, torch.nan), (1, -torch.inf), (1, torch.nan)])
def test_one_ranks_overflow_makes_all_skip_and_leaves_no_trace(bits, value):
    on_ranks(3, check_skipping, bits, value)


def check_discarding(set_to_none):
    run = Run().train(5)
    run.backward([grad * torch.inf for grad in local_gradients(99)])  # a GradScaler would not step
    loss = run.model(local_gradients(5))
    run.model.zero_grad(set_to_none)
    loss.backward()
    run.optimizer.step()
    run.assert_same(Run().train(6))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_thrown_away_leave_no_trace(set_to_none):
    on_ranks(2, check_discarding, set_to_none)


def check_accumulation(no_sync):
    run = Run().train(5)
    held = run.mean_feedback()
    run.model.zero_grad()
    with run.model.no_sync() if no_sync else nullcontext():
        run.backward(local_gradients(5))
    run.backward(local_gradients(6))
    run.optimizer.step()
    expected = held + true_average(5)[0] + true_average(6)[0]
    assert relative_error(run.weights[0].grad + run.mean_feedback(), expected) < 0.01
    run.assert_replicated()


@pytest.mark.parametrize("no_sync", [True, False])
def test_accumulation_loses_nothing(no_sync):
    on_ranks(2, check_accumulation, no_sync)


def check_unused_parameters():
    run = Run(ddp={"find_unused_parameters": True})
    start = run.weights[1].detach().clone()
    for step in range(8):
        grads = local_gradients(step)
        grads[1] = None
        if dist.get_rank() == 0:
            grads[2] = None
        if step == 7:
            grads[0], held = None, run.feedback().clone()
        run.step(grads)
    assert torch.equal(run.weights[1], start)
    assert held.any() and torch.equal(run.feedback(), held)
    for _ in range(6):
        run.step([torch.ones(shape) for shape in SHAPES])
    assert (run.weights[1] < start - 0.03).all()
    assert run.optimizer.state[run.weights[1]]["step"] == 6
    run.assert_replicated()


def test_unused_parameters():
    on_ranks(2, check_unused_parameters)


def check_clipping(bits):
    run, free = Run(bits, max_grad_norm=1.0), Run(bits, lr=0, max_grad_norm=torch.inf)
    for step in range(WARMUP + 1):
        grads = [grad * (1e3 if step == WARMUP else 1e-3) for grad in local_gradients(step)]
        before = run.optimizer.state[run.weights[0]]["exp_avg"].clone()
        run.step(grads)
        free.step(grads)
    norm = float(torch.cat([weight.grad.flatten() for weight in run.weights]).norm())
    assert run.optimizer.last_step.grad_norm == pytest.approx(norm, rel=1e-5)
    momentum = run.optimizer.state[run.weights[0]]["exp_avg"]
    torch.testing.assert_close(momentum, 0.9 * before + 0.1 * run.weights[0].grad / norm)
    assert relative_error(run.feedback(), free.feedback().double() / norm) < 0.01


@each_width
def test_clipping_covers_the_average_and_its_remainder(bits):
    on_ranks(2, check_clipping, bits)


def check_resume(bits, storage):
    whole = Run(bits, storage).train(7)
    for stop in (0, WARMUP - 1, WARMUP, WARMUP + 1, WARMUP + 2):
        saved = Run(bits, storage).train(stop).saved()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", "the checkpoint overrides .*warmup_steps=3, not 50")
            resumed = Run(8, storage, warmup_steps=50).load(saved)
        resumed.train(7, stop).assert_same(whole)

    late = Run.__new__(Run)
    late.model = wrapped(storage)
    late.optimizer = leanstep.QAdam(late.model.parameters(), **storage.options)
    late.load(saved).optimizer.attach(late.model)
    late.train(7, stop).assert_same(whole)
    resumed.load(saved).train(7, stop).assert_same(whole)  # a rollback


@pytest.mark.parametrize(("ranks", "bits", "storage"), [(3, 1, PLAIN), (2, 8, LEAN)], ids=str)
def test_resuming_before_at_and_after_the_switch_is_exact(ranks, bits, storage):
    on_ranks(ranks, check_resume, bits, storage)


def check_distributed_checkpoint(folder):
    def contents(run):
        return dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))

    run, resumed = Run().train(5), Run()
    dcp.save(contents(run), checkpoint_id=folder)
    loaded = contents(resumed)
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(
        resumed.model,
        resumed.optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optim"],
    )
    resumed.train(7, 5).assert_same(run.train(7, 5))


def test_torchs_distributed_checkpoint_keeps_every_ranks_feedback(tmp_path):
    on_ranks(2, check_distributed_checkpoint, tmp_path)


def check_save_by_name(folder):
    run = Run().train(5)
    dcp.save(run.optimizer.sharded_state_dict(run.model), checkpoint_id=folder)


def check_load_by_name(folder):
    run = Run()
    state = run.optimizer.sharded_state_dict(run.model)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with pytest.warns(UserWarning, match="saved on 2 ranks"):
        run.optimizer.load_sharded_state_dict(run.model, state)
    run.train(7, 5).assert_replicated()
    assert run.optimizer.state[run.weights[0]]["step"] == 7


def test_a_sharded_checkpoint_continues_on_more_ranks(tmp_path):
    on_ranks(2, check_save_by_name, tmp_path)
    on_ranks(3, check_load_by_name, tmp_path)


def check_broadcast():
    run, resumed = Run().train(5), Run()
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    saved = get_state_dict(run.model, run.optimizer)[1] if dist.get_rank() == 0 else {}
    with pytest.warns(UserWarning, match="another rank") if dist.get_rank() else nullcontext():
        set_optimizer_state_dict(resumed.model, resumed.optimizer, saved, options=options)
    resumed.train(7, 5).assert_replicated()


def test_a_broadcast_of_rank_zeros_state_warns_the_other_ranks():
    on_ranks(2, check_broadcast)


def saved_after(steps):
    return Run().train(steps).saved()


def resumed_from(saved):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = Run().load(saved)
    kept = bool(run.feedback().any())
    assert_same_bits(
        run.optimizer.state[run.weights[0]]["exp_avg"], saved[1]["state"][0]["exp_avg"]
    )
    run.train(8, 5).assert_replicated()
    return kept, [str(warning.message) for warning in caught]


def test_foreign_feedback_is_reset_with_a_warning():
    saved = on_ranks(2, saved_after, 5)[0]
    first, (kept, (message,)) = on_ranks(2, resumed_from, saved)
    assert first == (True, [])
    assert not kept
    assert (
        "reset the error feedback of rank 1 of 2, since the state was saved by another" in message
    )
    for kept, (message,) in on_ranks(3, resumed_from, saved):
        assert not kept
        assert "saved on 2 ranks" in message

    model = Probe(SHAPES, torch.float32)
    alone = leanstep.QAdam(model.parameters())
    alone.load_state_dict(saved[1])
    model(local_gradients(0, rank=0)).backward()
    with pytest.warns(UserWarning, match="rank 0 of 1, since the state was saved on 2 ranks"):
        alone.step()
    assert "error_feedback_0" not in alone.state_dict()["state"][0]


def check_refusals():
    def attach(model, params=None, **options):
        optimizer = leanstep.QAdam(params or model.parameters(), **options)
        optimizer.attach(model)
        return optimizer

    model = wrapped()
    model(local_gradients(0)).backward()
    optimizer = leanstep.QAdam(model.parameters())
    with unchanged(optimizer), pytest.raises(RuntimeError, match=r"call optimizer\.attach"):
        optimizer.step()
    with pytest.raises(ValueError, match="is not in this QAdam"):
        attach(model, list(model.parameters())[1:])
    with pytest.raises(ValueError, match="not one that the DDP model averages"):
        attach(model, [*model.parameters(), *make_weights()])
    with pytest.raises(ValueError, match="skip_nonfinite=False"):
        attach(model, skip_nonfinite=False)
    with pytest.raises(ValueError, match="accum_dtype"):
        attach(wrapped(LEAN), accum_dtype=torch.float32)
    with pytest.raises(RuntimeError, match="attached already"):
        attach(model).attach(wrapped())
    with pytest.raises(ValueError, match="sparse gradients"):
        attach(DistributedDataParallel(torch.nn.Embedding(3, 3, sparse=True)))

    model = wrapped()
    model.module.weights[0].requires_grad_(False)
    with pytest.raises(ValueError, match="frozen after DDP"):
        attach(model)

    sharded = fully_shard(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="is sharded"):
        leanstep.QAdam(sharded.parameters())

    run = Run().train(5)
    saved = run.saved()
    saved[1]["state"][0][f"error_feedback_{dist.get_rank()}"] = torch.zeros(3)
    with unchanged(run.optimizer), pytest.raises(ValueError, match="the parameter's shape"):
        run.optimizer.load_state_dict(saved[1])

    saved, run = run.saved(), Run()
    if dist.get_rank() == 0:
        run.load(saved)
    with pytest.raises(RuntimeError, match="load the checkpoint on all of them"):
        run.train(1)

    run = Run()
    with pytest.raises(RuntimeError, match="join"), run.model.join():
        run.train(1)


def test_what_cannot_work_is_refused():
    on_ranks(2, check_refusals)


def check_lost_peer(steps):
    """Rank 1 closes its connections, as the system does for a process that has died."""
    group = dist.new_group(timeout=timedelta(seconds=120))
    run = Run(ddp={"process_group": group}).train(steps)
    dist.barrier()
    if dist.get_rank() == 1:
        dist.destroy_process_group(group)
        del run, group
        gc.collect()
        return
    with unchanged(run.optimizer), pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
        run.train(steps + 1, steps)


@pytest.mark.parametrize("steps", [2, 5])
def test_a_lost_peer_ends_in_the_process_groups_error(steps):
    on_ranks(2, check_lost_peer, steps)


def run_example():
    import qadam

    return qadam.run(bits=1, steps=7).validation_loss


def test_the_example_learns():
    first, second = on_ranks(2, run_example)
    assert first == second
    assert first[7] < 0.9 * first[2]


def check_every_other_step():
    run = Run(ddp={"find_unused_parameters": True})
    start = run.weights[2].detach().clone()
    for step in range(20):
        grads = local_gradients(step)
        grads[2] = normal(SHAPES[2], 0).sign() if step > WARMUP and step % 2 else None
        run.step(grads)
    assert ((start - run.weights[2]) * normal(SHAPES[2], 0).sign() > 0.01).all()


def test_a_late_starter_used_in_every_other_step_learns():
    on_ranks(2, check_every_other_step)


def check_zeroed_gradients():
    run = Run(ddp={"find_unused_parameters": True}).train(WARMUP + 3)
    held = run.feedback().clone()
    run.model.zero_grad(set_to_none=False)
    run.backward([None, *local_gradients(9)[1:]])
    run.optimizer.step()
    assert held.any() and torch.equal(run.feedback(), held)


def test_an_unused_parameter_with_a_zeroed_gradient_keeps_its_feedback():
    on_ranks(2, check_zeroed_gradients)


def check_large_fp16_gradients():
    run = Run(storage=Storage(torch.float16))
    for step in range(30):
        run.step([(6e4 * grad).clamp(-6e4, 6e4) for grad in local_gradients(step)])
    assert run.optimizer.skipped_steps == 0


def test_coding_never_overflows_finite_fp16_gradients():
    on_ranks(2, check_large_fp16_gradients)


def check_state_without_this_ranks_feedback():
    run, full = Run().train(WARMUP + 2), StateDictOptions(full_state_dict=True)
    saved = [get_state_dict(run.model, run.optimizer, options=full)[1]]
    dist.broadcast_object_list(saved)
    fresh = Run()
    with pytest.warns(match="another rank") if dist.get_rank() else nullcontext():
        set_optimizer_state_dict(fresh.model, fresh.optimizer, saved[0], options=full)
    fresh.load((run.model.state_dict(), fresh.optimizer.state_dict())).train(2).assert_replicated()

    model = wrapped()
    late = leanstep.QAdam(model.parameters(), warmup_steps=WARMUP)
    for entry in late.state_dict()["state"].values():
        entry["step"].fill_(WARMUP + 2)  # as a distributed checkpoint would
    with pytest.warns(match="only after attach"):
        late.attach(model)


def test_a_state_without_this_ranks_feedback_continues_and_says_so():
    on_ranks(2, check_state_without_this_ranks_feedback)
