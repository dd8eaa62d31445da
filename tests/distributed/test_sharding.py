"""Steps on DTensors equal those of one process, and all ranks take the same decisions."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from support.common import (
    LEAN,
    PLAIN,
    Storage,
    assert_same_bits,
    drift,
    each_rule_and_storage,
    gradient,
    normal,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import (
    SHAPES,
    Setup,
    counted_collectives,
    gathered,
    mesh,
    outcome,
    place,
    placed_like,
    run,
    set_gradients,
    train,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import Parameter

import leanstep

CLIP = {"max_grad_norm": 1.0}
INT4 = Storage(torch.float32, "int4")


def assert_as_one_process(ranks, setup, steps=3):
    expected = run(setup.unsharded, steps)
    for result in on_ranks(ranks, run, setup, steps):
        assert_same_bits(result, expected)


@each_rule_and_storage
def test_uneven_and_empty_shards(rule, storage):
    assert_as_one_process(3, Setup(rule, storage))


@pytest.mark.parametrize(
    ("ranks", "how"), [(1, "rows"), (2, "rows"), (2, "replicas"), (4, "hsdp"), (4, "rows twice")]
)
def test_meshes(ranks, how):
    assert_as_one_process(ranks, Setup("Lamb", LEAN, how=how, options=CLIP))


@pytest.mark.parametrize(
    ("ranks", "how", "storage", "shapes"),
    [
        (2, "columns", LEAN, [(33, 256), (8, 4, 8, 16)]),
        (2, "columns", INT4, [(33, 512)]),
        (4, "rows and columns", LEAN, [(33, 256)]),
        (3, "columns", Storage(torch.bfloat16, "bf16", 16), [(33, 131), (5, 2), (4, 7, 3)]),
        (2, "last", PLAIN, [(4, 6, 5)]),
        (2, "rows", LEAN, [(32768,)]),
    ],
    ids=str,
)
def test_cuts_through_rows_that_split_no_block(ranks, how, storage, shapes):
    assert_as_one_process(ranks, Setup("AdamW", storage, shapes, how))


@pytest.mark.parametrize(("how", "shape"), [("columns", (64, 331)), ("last", (16, 9, 50))])
def test_cuts_that_split_blocks_are_as_accurate(how, shape):
    setup = Setup("AdamW", Storage(torch.float32, "int8"), [shape], how)
    exact = run(setup.unsharded._replace(storage=PLAIN), 5)["weights"][0]
    alone, sharded = run(setup.unsharded, 5), on_ranks(3, run, setup, 5)[0]
    errors = [drift(r["weights"][0], exact, normal(shape, 0)) for r in (alone, sharded)]
    assert 0 < errors[1] < 1.2 * errors[0]


@pytest.mark.parametrize("scope", ["global", "group", "tensor"])
def test_a_mix_of_plain_and_sharded_parameters(scope):
    how = ["rows", None, "columns", "replicas", "rows", None, "rows"]
    options = {"clip_scope": scope, "max_grad_value": 2.0, **CLIP}
    assert_as_one_process(2, Setup("SGD", PLAIN, how=how, options=options))


@pytest.mark.parametrize(("ranks", "how"), [(3, "rows"), (4, "rows twice")])
def test_vectors_cut_at_every_kind_of_place(ranks, how):
    lengths = [0, 1, 3, 127, 128, 129, 191, 192, 255, 256, 257, 381, 382, 384, 385, 511, 512, 1000]
    setup = Setup("Lamb", Storage(torch.float32, "fp16"), [(n,) for n in lengths], how, CLIP)
    assert_as_one_process(ranks, setup)


def test_the_torch_back_end():
    options = {"backend": "torch", **CLIP}
    assert_as_one_process(2, Setup("Lamb", INT4, SHAPES[1:], options=options), steps=2)


def test_complex_weights():
    assert_as_one_process(2, Setup("AdamW", Storage(torch.complex64, "fp16"), [(5, 70), (9,)]))


def lamb_on_unequal_halves(how):
    weight = Parameter(place(torch.tensor([1.0, 100.0]).repeat_interleave(8), how))
    weight.grad = place(torch.ones(16), how)
    leanstep.Lamb([weight], lr=0.1, weight_decay=0).step()
    return gathered(weight)


def test_lamb_takes_the_norms_of_the_whole_weight():
    step = 0.1 * math.sqrt((1 + 100**2) / 2)
    expected = torch.tensor([1 - step, 100 - step]).repeat_interleave(8)
    for result in on_ranks(2, lamb_on_unequal_halves, "rows"):
        torch.testing.assert_close(result, expected)


def clip_three_and_four(sharded, replicated):
    hows = (sharded, replicated)
    weights = [Parameter(place(torch.zeros(4, 4), how)) for how in hows]
    for weight, norm, how in zip(weights, (3, 4), hows, strict=True):
        weight.grad = place(torch.full((4, 4), norm / 4), how)
    optimizer = leanstep.SGD(weights, lr=1, **CLIP)
    optimizer.step()
    return optimizer.last_step.grad_norm, [float(w.norm()) for w in gathered(weights)]


@pytest.mark.parametrize(
    ("ranks", "sharded", "replicated"),
    [(3, "rows", None), (2, "columns", "replicas"), (4, "hsdp", None), (4, "rows twice", "hsdp")],
)
def test_replicas_count_once_in_the_norm(ranks, sharded, replicated):
    for norm, moved in on_ranks(ranks, clip_three_and_four, sharded, replicated):
        assert norm == 5
        assert moved == pytest.approx([0.6, 0.8])


def norm_over_several_meshes():
    grid = mesh(2)
    layouts = [
        (grid["outer"], [Shard(0)]),
        (grid, [Shard(0), Shard(1)]),
        (mesh(), [Shard(0)]),
        (grid["inner"], [Shard(1)]),
    ]
    weights = [Parameter(distribute_tensor(torch.zeros(5, 6), *layout)) for layout in layouts]
    optimizer = leanstep.SGD(weights, **CLIP)
    return train(optimizer, 1).last_step.grad_norm


def test_parameters_on_several_meshes():
    grads = [gradient(torch.zeros(5, 6), 0, index) for index in range(4)]
    (norm,) = set(on_ranks(4, norm_over_several_meshes))
    assert norm == pytest.approx(float(torch.stack(grads).double().norm()), rel=1e-12)


def overflow_on_the_last_rank(setup, culprit):
    _, optimizer = setup.build()
    before = outcome(train(optimizer, 1))
    set_gradients(optimizer, 1)
    if dist.get_rank() == dist.get_world_size() - 1:
        grad = weights_of(optimizer)[culprit].grad
        (grad.to_local() if isinstance(grad, DTensor) else grad).view(-1)[0] = math.inf
    optimizer.step()
    assert_same_bits(outcome(optimizer), before)
    return optimizer.last_step.skipped, optimizer.skipped_steps, optimizer.loss_scale


@pytest.mark.parametrize(("ranks", "how"), [(2, "rows"), (4, "hsdp")])
@pytest.mark.parametrize("culprit", [0, 1, 2], ids=["matrix", "seam", "plain"])
def test_an_inf_on_one_rank_makes_all_skip(ranks, how, culprit):
    shapes = [(33, 131), (32771,), (7,)]
    setup = Setup("Lamb", LEAN, shapes, [how, how, None], {"loss_scale": "dynamic"})
    assert on_ranks(ranks, overflow_on_the_last_rank, setup, culprit) == [(True, 1, 2**15)] * ranks


def local_results(setup):
    torch.manual_seed(dist.get_rank())
    optimizer = train(setup.build()[1], 3)
    return [(p.to_local().detach(), optimizer.state[p]) for p in weights_of(optimizer)]


def test_replicas_stay_bit_equal():
    results = on_ranks(4, local_results, Setup("Lamb", LEAN, how="hsdp", options=CLIP))
    assert_same_bits(results[2:], results[:2])


def equal_shards(how):
    weight = Parameter(place(torch.ones(8, 8, 8, dtype=torch.bfloat16), how))
    weight.grad = torch.ones_like(weight)
    leanstep.SGD([weight], lr=2e-3, master_bits=16).step()
    return weight.to_local().detach()


@pytest.mark.parametrize("how", ["rows", "columns", "last"])
def test_equal_shards_get_different_noise(how):
    first, second = on_ranks(2, equal_shards, how)
    assert 0.3 < (first != second).float().mean() < 0.7


def collectives_of_a_step(setup):
    optimizer = train(setup.build()[1], 1)
    set_gradients(optimizer, 1)
    with counted_collectives() as count:
        optimizer.step()
    return count()


@pytest.mark.parametrize(
    ("ranks", "setup", "expected"),
    [
        (2, Setup("AdamW", PLAIN, [(33, 131)]), 0),
        (2, Setup("SGD", PLAIN, [(33, 131)], options=CLIP), 1),
        (2, Setup("Lamb", LEAN, [(33, 131)], options=CLIP), 2),
        (2, Setup("Lamb", LEAN, [(32771,)], options=CLIP), 3),
        (4, Setup("Lamb", LEAN, [(33, 131)], "hsdp", CLIP), 4),
    ],
    ids=["nothing", "norm", "trust ratio", "seams", "two dimensions"],
)
def test_the_number_of_collectives_is_fixed(ranks, setup, expected):
    for copies in (1, 5):
        many = setup._replace(shapes=setup.shapes * copies)
        assert on_ranks(ranks, collectives_of_a_step, many) == [expected] * ranks


def step_on_misplaced_gradients():
    """Each rank's partial gradient is a multiple of one whose sums are exact."""
    rank, shape = dist.get_rank(), (6, 4)
    whole = torch.arange(24.0).view(shape)
    cases = [
        ("replicas", DTensor.from_local(whole * (3 - 5 * rank), mesh(), [Partial()])),
        ("replicas", DTensor.from_local(whole * (3 - 4 * rank), mesh(), [Partial("avg")])),
        ("replicas", DTensor.from_local(whole * (2 - 3 * rank), mesh(), [Partial()])),
        ("rows", DTensor.from_local(whole * (3 - 5 * rank), mesh(), [Partial()])),
        ("rows", place(whole, "replicas")),
    ]
    weights = [Parameter(place(torch.zeros(shape), how)) for how, _ in cases]
    for weight, (_, grad) in zip(weights, cases, strict=True):
        weight.grad = grad
    before = [weight.grad.to_local().clone() for weight in weights]
    optimizer = leanstep.SGD(weights, lr=1, skip_nonfinite=True)
    for step in range(3):
        if step == 2 and rank == 0:
            optimizer.state[weights[0]]["step"] = torch.tensor(2)  # this rank alone plans anew
        with counted_collectives() as count:
            optimizer.step()
        # The sums, the averages and the norm. The first step also compares the ranks' options.
        assert count() == 3 + (step == 0)
    assert optimizer.last_step.grad_norm == pytest.approx(math.sqrt(5) * float(whole.norm()))
    assert_same_bits([weight.grad.to_local() for weight in weights], before)
    for weight in gathered(weights):
        assert torch.equal(weight, -3 * whole)

    weights[3].grad = place(whole, "columns")
    optimizer.step()
    assert torch.equal(gathered(weights[3]), -4 * whole)


def test_partial_gradients_are_summed_together():
    on_ranks(2, step_on_misplaced_gradients)


def warm_up_from_zero(how):
    """At lr 0, only the first shard has a gradient, and only one rank has looked at its state."""
    weight = Parameter(place(torch.zeros(2, 4), how))
    optimizer = leanstep.AdamW([weight], lr=0, **CLIP)
    if how and dist.get_rank() == 0:
        optimizer.memory()
    weight.grad = place(torch.tensor([[1.0] * 4, [0.0] * 4]), how)
    optimizer.step()
    return outcome(optimizer), int(optimizer.state[weight]["step"])


def test_a_first_step_at_lr_zero_counts_on_every_rank():
    assert_same_bits(on_ranks(2, warm_up_from_zero, "rows"), [warm_up_from_zero(None)] * 2)


def change_between_steps(setup):
    model, optimizer = setup.build()
    train(optimizer, 1)
    for param in model:
        if isinstance(param, DTensor):
            param._local_tensor = param._local_tensor.clone()  # as FSDP's first forward does
    train(optimizer, 1, start=1)
    with torch.no_grad():
        model[4].copy_(placed_like(normal(model[4].shape, 9, model[4].dtype), model[4]))
    set_gradients(optimizer, 2)
    model[0].grad = None
    versions = [param._version for param in model]
    optimizer.step()
    assert all(p._version > old for p, old in zip(model[1:], versions[1:], strict=True))
    return outcome(train(copy.deepcopy(optimizer), 1, start=3))


def test_changes_between_steps():
    setup = Setup("Lamb", LEAN, options=CLIP)
    expected = change_between_steps(setup.unsharded)
    assert_same_bits(on_ranks(2, change_between_steps, setup), [expected] * 2)


def inspect(setup):
    model, optimizer = setup.build()
    train(optimizer, 2)
    masters = [optimizer.master_weight(param) for param in model]
    memory = optimizer.memory()
    formats = [tensor.moments for tensor in memory.tensors]
    same = gathered([masters, optimizer.export_state_dict()["state"], formats])
    return same, memory.total, memory.parameters


def test_masters_export_and_memory():
    setup = Setup("AdamW", LEAN)
    expected, total, parameters = inspect(setup.unsharded)
    results = on_ranks(3, inspect, setup)
    for same, own_total, _ in results:
        assert_same_bits(same, expected)
        assert own_total == pytest.approx(total / 3, rel=0.05)
    assert sum(result[2] for result in results) == parameters


def refusals():
    def step(weight, grad, **options):
        weight = Parameter(weight)
        weight.grad = grad
        leanstep.AdamW([weight], **options).step()

    ones = torch.ones(4, 4)
    with pytest.raises(ValueError, match="must be a DTensor on the parameter's mesh"):
        step(place(ones, "rows"), ones)
    with pytest.raises(ValueError, match="is a DTensor"):
        step(ones, place(ones, "rows"))
    partial = DTensor.from_local(ones, mesh(), [Partial()])
    with pytest.raises(ValueError, match="can only be sharded or replicated"):
        step(partial, partial)
    lopsided = DTensor.from_local(
        torch.ones(1 + 2 * dist.get_rank(), 4), mesh(), [Shard(0)], shape=(4, 4), stride=(4, 1)
    )
    with pytest.raises(ValueError, match="has a local shard of shape"):
        step(lopsided, lopsided)
    combed = distribute_tensor(torch.ones(64, 512), mesh(), [_StridedShard(1, split_factor=2)])
    with pytest.raises(ValueError, match="interleave"):
        step(combed, combed, moments="int8")
    step(combed, combed, moments="bf16")
    with pytest.raises(ValueError, match="would count twice"):
        step(place(ones, "rows"), place(ones, "rows"), process_group=dist.group.WORLD)
    elsewhere = distribute_tensor(ones, DeviceMesh("cpu", [0]), [Replicate()])
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="mesh without this rank"):
            step(elsewhere, elsewhere)

    model, optimizer = Setup(shapes=[(7,)]).build()
    train(optimizer, 1).param_groups[0]["moments"] = "fp16"
    with pytest.raises(ValueError, match="between scaled and unscaled"):
        train(optimizer, 1)
    optimizer.param_groups[0]["moments"] = "fp32"
    optimizer.state[model[0]] = optimizer.state_dict()["state"][0]
    with pytest.raises(ValueError, match="must hold local tensors"):
        train(optimizer, 1)


def test_what_cannot_work_is_refused():
    on_ranks(2, refusals)


def edit_and_widen(storage):
    weights = [
        Parameter(place(normal(shape, 0, storage.dtype), "rows")) for shape in [(33, 131), (200,)]
    ]
    optimizer = leanstep.AdamW(weights, **storage.options)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    for weight in weights:
        with optimizer.decoded_state(weight) as state:
            if dist.get_rank() == 1:
                state["exp_avg"].to_local().zero_()
        with optimizer.decoded_state(weight) as state:
            assert state["exp_avg"].to_local().any() == (dist.get_rank() == 0)

    model = torch.nn.ParameterList(weights)
    masters = gathered([optimizer.master_weight(weight) for weight in weights])
    torch.testing.assert_close(gathered(list(optimizer.master_state_dict(model).values())), masters)
    optimizer.zero_grad()
    model.float()
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same_bits(gathered([optimizer.master_weight(weight) for weight in model]), masters)


@pytest.mark.parametrize("moments", ["fp32", "fp16", "int8"])
def test_shards_can_be_edited_and_widened(moments):
    on_ranks(2, edit_and_widen, Storage(torch.bfloat16, moments, 24))
