"""Ranks that disagree get an error that names the cause, on every rank."""

import pytest
import torch
import torch.distributed as dist
from support.common import LEAN, MATRIX, assert_same_bits, make_weights, normal, weights_of
from support.ranks import on_ranks
from support.sharded import mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import leanstep


def sharded_optimizer(rule, on, placements, **options):
    weights = [distribute_tensor(w, on, placements) for w in make_weights([MATRIX, (200,), (7,)])]
    return getattr(leanstep, rule)(weights, **options)


def give_gradients(optimizer):
    for weight in weights_of(optimizer):
        weight.grad = torch.ones_like(weight)


def drop(count):
    def apply(optimizer):
        for weight in weights_of(optimizer)[-count:]:
            weight.grad = None

    return apply


def setting(**options):
    return lambda optimizer: optimizer.param_groups[0].update(options)


CLIP = {"max_grad_norm": 1.0}
FAULTS = {
    "a gradient": ("AdamW", CLIP, drop(1), "which parameters have a gradient"),
    "every gradient": ("Lamb", {}, drop(3), "which parameters have a gradient"),
    "beside split blocks": (
        "AdamW",
        {"moments": "fp16"},
        drop(2),
        "which parameters have a gradient",
    ),
    "the limit": ("AdamW", CLIP, setting(max_grad_norm=2.0), "max_grad_norm"),
    "no clipping": ("AdamW", CLIP, setting(max_grad_norm=None), "max_grad_norm"),
    "the scope": ("Lamb", CLIP, setting(clip_scope="tensor"), "clip_scope"),
    "the seed": ("Lamb", {}, setting(seed=1), "seed"),
    "a reset": ("SGD", CLIP, lambda optimizer: optimizer.reset_state([]), "reset_state"),
    "the loss scale": ("SGD", {"loss_scale": "dynamic"}, setting(dynamic_scale=4), "dynamic_scale"),
    "the rate": ("SGD", CLIP, setting(lr=0.5), "lr"),
}


def check_sharded(fault, steps_before):
    rule, options, spoil, cause = FAULTS[fault]
    on = (mesh(), [Shard(0)]) if dist.get_world_size() == 2 else (mesh(2), [Replicate(), Shard(0)])
    optimizer = sharded_optimizer(rule, *on, **options)
    give_gradients(optimizer)
    for _ in range(steps_before):
        optimizer.step()
    before = [weight.to_local().clone() for weight in weights_of(optimizer)]
    if dist.get_rank() == 1:
        spoil(optimizer)
    with pytest.raises(RuntimeError, match=f"differ in .*{cause}"):
        optimizer.step()
    assert_same_bits([weight.to_local() for weight in weights_of(optimizer)], before)

    if options == CLIP:  # LAMB alone has stored its moments by the time that the ranks meet
        if dist.get_rank() != 1:
            spoil(optimizer)
        optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    ("ranks", "fault"), [(2, name) for name in FAULTS] + [(4, "a gradient"), (4, "the seed")]
)
def test_shards(ranks, fault, steps_before):
    on_ranks(ranks, check_sharded, fault, steps_before)


def check_pipeline():
    """Two stages of two ranks. Only the first stage's gradients come and go."""
    stage, across = mesh(2).get_local_rank("outer"), mesh(2).get_group("outer")
    optimizer = sharded_optimizer("SGD", mesh(2)["inner"], [Shard(0)], process_group=across, **CLIP)
    sizes = [weight.numel() for weight in weights_of(optimizer)]
    for absent in (0, 1, 3, 0, 2):
        give_gradients(optimizer)
        if stage == 0 and absent:
            drop(absent)(optimizer)
        optimizer.step()
        squares = sum(sizes) + sum(sizes[: len(sizes) - absent])
        assert optimizer.last_step.grad_norm == pytest.approx(squares**0.5)
    if dist.get_rank() == 3:
        drop(1)(optimizer)
    with pytest.raises(RuntimeError, match="which parameters have a gradient"):
        optimizer.step()


def test_a_stages_gradients_may_change_but_not_those_of_one_of_its_ranks():
    on_ranks(4, check_pipeline)


def check_partition():
    options = CLIP if dist.get_rank() else {}
    optimizer = leanstep.SGD(make_weights(), process_group=dist.group.WORLD, **options)
    give_gradients(optimizer)
    with pytest.raises(RuntimeError, match="differ in max_grad_norm"):
        optimizer.step()


def test_a_stage_that_alone_would_clip():
    on_ranks(2, check_partition)


def replica_step(model, optimizer, step):
    optimizer.zero_grad()
    model(normal((130,), step + 10 * dist.get_rank(), LEAN.dtype)).square().sum().backward()


def replica():
    return DistributedDataParallel(torch.nn.Linear(130, 33, dtype=LEAN.dtype))


QADAM_FAULTS = {
    "seed": setting(seed=1),
    "load_state_dict": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
    "moments": setting(moments="bf16"),
    "max_grad_norm": setting(max_grad_norm=0.1),
    "which parameters have a gradient": drop(1),
}


def check_qadam(cause, steps_before):
    model = replica()
    zero = [0, 0.0][dist.get_rank()]  # no disagreement
    optimizer = leanstep.QAdam(
        model.parameters(), weight_decay=zero, warmup_steps=1, **LEAN.options
    )
    optimizer.attach(model)
    for step in range(steps_before):
        replica_step(model, optimizer, step)
        optimizer.step()
    replica_step(model, optimizer, 9)
    if dist.get_rank() == 1:
        QADAM_FAULTS[cause](optimizer)
    with pytest.raises(RuntimeError, match=f"differ in .*{cause}"):
        optimizer.step()
    return weights_of(optimizer)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("cause", QADAM_FAULTS)
def test_qadam(cause, steps_before):
    assert_same_bits(*on_ranks(2, check_qadam, cause, steps_before))


def seed_errors(seeds):
    model = replica()
    optimizer = leanstep.AdamW(model.parameters(), seed=seeds[dist.get_rank()], **LEAN.options)
    replica_step(model, optimizer, 0)
    errors = []
    for _ in range(2):
        try:
            optimizer.step()
        except ValueError as error:
            errors.append(str(error))
    return errors


def test_ddp_replicas_with_different_seeds_are_refused():
    for seeds in ([0, 0], [5, 5]):
        assert on_ranks(2, seed_errors, seeds) == [[], []]
    assert str(on_ranks(2, seed_errors, [0, 1])).count("drift apart") == 2
