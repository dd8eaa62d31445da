"""Rules with state and sums of every extent, against the same formulas in plain fp64 torch."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support.common import (
    assert_same_bits,
    assert_same_run,
    clones,
    drift,
    gradient,
    make_weights,
    train,
    unchanged,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import gathered, place
from support.sharded import train as train_shards

import leanstep
from leanstep.rules import Moment, Rule, State, maximum, select, sqrt

SHAPES = [(33, 130), (33, 130), (2, 32, 65), (16, 32, 3, 3), (7,), ()]

M = Moment("m")
ROWS, COLUMNS = State("rows", per="row", first=0.5), State("columns", per="column")
PEAK, TOTAL = State("peak", per="tensor", first=2), State("total", per="step", first=1.0)
START = State("start", first="weight", formats=("weight",))
SEEN = State("seen", per="row")
SEEN_COLUMNS = State("seen_columns", per="column")


@dataclass(frozen=True)
class Everything(Rule):
    """Its sums by row read a compact moment, and its sums over all tensors nest."""

    moments = (M,)
    state = (ROWS, COLUMNS, PEAK, TOTAL, START)

    def update(self, step):
        m = step.moments[M] = 0.5 * step.moments[M] + step.grad
        rows = step.state[ROWS] = 0.5 * step.state[ROWS] + step.mean(m * m, "row")
        columns = step.state[COLUMNS] = step.state[COLUMNS] + step.total(abs(step.grad), "column")
        u = m / sqrt(rows / step.mean(rows, "matrix")) / (1 + columns)
        peak = step.state[PEAK] = maximum(step.state[PEAK] * 0.9, step.norm(u))
        spread = step.mean(abs(u - step.mean(u, "all")), "all")
        travelled = step.total(abs(step.weight - step.state[START]), "all")
        gain = step.state[TOTAL]
        step.state[TOTAL] = step["keep"] * gain + travelled / step.total(1, "all")
        return step.weight - step.lr * gain * u / (spread * peak)


def as_matrices(x):
    if x.dim() < 2:
        return x.reshape(1, 1, -1)
    return x if x.dim() == 3 else x.flatten(1)[None]


def everything_by_hand(starts, steps):
    weights, total = [x.detach().double() for x in starts], 1.0
    state = [{"m": 0, "rows": 0.5, "columns": 0, "peak": 2.0} for _ in starts]
    for step in range(steps):
        for index, (start, own) in enumerate(zip(starts, state, strict=True)):
            grad = as_matrices(gradient(start, step, index).double())
            own["m"] = 0.5 * own["m"] + grad
            own["rows"] = 0.5 * own["rows"] + own["m"].square().mean(2, keepdim=True)
            own["columns"] = own["columns"] + grad.abs().sum(1, keepdim=True)
            relative = own["rows"] / own["rows"].mean(1, keepdim=True)
            own["u"] = (own["m"] / relative.sqrt() / (1 + own["columns"])).view(start.shape)
            own["peak"] = max(own["peak"] * 0.9, float(own["u"].norm()))
        flat = torch.cat([own["u"].flatten() for own in state])
        spread = (flat - flat.mean()).abs().mean()
        travelled = sum(
            (w - start.detach()).abs().sum() for w, start in zip(weights, starts, strict=True)
        )
        weights = [
            w - 0.1 * total * x["u"] / (spread * x["peak"])
            for w, x in zip(weights, state, strict=True)
        ]
        total = 0.8 * total + float(travelled) / len(flat)
    return weights, total


def mix(matrices, *lines):
    """Every element of the result depends on the whole matrix, and on the state."""
    x = matrices.float()
    for state in lines:
        state.mul_(0.5).add_(x.square().mean(2 if state.shape[2] == 1 else 1, keepdim=True))
        x = x / state.sqrt()
    matrices.copy_(x.flip(1) + x.flip(2))


@dataclass(frozen=True)
class AroundMatrices(Rule):
    """With `sums`, a norm, a moment and a second call follow the first."""

    sums: bool
    moments = (M,)
    state = (SEEN, SEEN_COLUMNS)

    def update(self, step):
        x = step.on_matrices("mix", step.grad, SEEN, SEEN_COLUMNS)
        if self.sums:
            x = step.on_matrices("mix", x / step.norm(x) * 50) / sqrt(step.mean(x * x, "row"))
        m = step.moments[M] = 0.5 * step.moments[M] + x
        return step.weight - step.lr * m


def around_matrices_by_hand(start, index, steps, sums):
    weight, m = start.detach().double(), 0
    count, height, width = as_matrices(start).shape
    lines = torch.zeros(count, height, 1), torch.zeros(count, 1, width)
    for step in range(steps):
        mix(x := as_matrices(gradient(start, step, index)).bfloat16(), *lines)
        x = x.double()
        if sums:
            mix(second := (x / x.norm() * 50).bfloat16())
            x = second / x.square().mean(2, keepdim=True).sqrt()
        m = 0.5 * m + x
        weight = weight - 0.1 * m.view(start.shape)
    return weight


class Mine(leanstep.Optimizer):
    def __init__(self, params, rule=Everything(), lr=0.1, keep=0.8, **options):
        self.rule = rule
        super().__init__(params, {"lr": lr, "keep": keep}, options)

    def read_rule(self, group):
        return self.rule, {"keep": group["keep"], "mix": mix}


RULES = [Everything(), AroundMatrices(False), AroundMatrices(True)]
each_rule = pytest.mark.parametrize("rule", RULES, ids=repr)


def shapes_for(rule):
    return SHAPES if rule == Everything() else SHAPES[:4]


@pytest.mark.parametrize(("moments", "limit"), [("fp32", 1e-5), ("int8", 0.02)])
def test_state_and_sums_of_every_extent(backend, moments, limit):
    starts = make_weights(SHAPES)
    optimizer = train(Mine(clones(starts), moments=moments, backend=backend), 3)
    expected, total = everything_by_hand(starts, 3)
    for ours, theirs, start in zip(weights_of(optimizer), expected, starts, strict=True):
        assert drift(ours, theirs, start) < limit + 1e-4 * (start.dim() < 2), start.shape
    assert optimizer.param_groups[0]["total"] == pytest.approx(total, rel=limit)
    shapes = {key: x.shape for key, x in optimizer.state[weights_of(optimizer)[2]].items()}
    assert [shapes[key] for key in ("rows", "columns", "peak")] == [(2, 32, 1), (2, 1, 65), ()]


@pytest.mark.parametrize("sums", [False, True])
def test_work_on_matrices_keeps_state_and_is_followed_by_more(backend, sums):
    starts = make_weights(SHAPES[:4])
    starts[3].data = starts[3].data.to(memory_format=torch.channels_last)
    optimizer = train(Mine(clones(starts), AroundMatrices(sums), backend=backend), 3)
    for index, (ours, start) in enumerate(zip(weights_of(optimizer), starts, strict=True)):
        assert drift(ours, around_matrices_by_hand(start, index, 3, sums), start) < 1e-3


LEAN = {"moments": "int8", "master_bits": 24, "ema_decay": 0.9, "max_grad_norm": 1e3}


@each_rule
def test_resuming_offloading_and_skipping(gpu, rule):
    weights = make_weights(shapes_for(rule), torch.bfloat16)
    first = train(Mine(weights, rule, **LEAN), 2)
    with unchanged(first):
        train(first, 1, scale=torch.inf)
    second = Mine(clones(weights), rule, offload=True, **LEAN)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_same_run(train(second, 2, 2), train(first, 2, 2))


@each_rule
def test_a_reset_is_a_new_start_and_edits_are_followed(rule):
    used = train(Mine(make_weights(shapes_for(rule)), rule), 2)
    used.reset_state()
    fresh = Mine(clones(weights_of(used)), rule)
    assert_same_run(train(used, 2), train(fresh, 2))
    with used.decoded_state(weight := weights_of(used)[0]) as state:
        state[rule.state[0].key].fill_(3)
    assert used.state[weight][rule.state[0].key].unique().tolist() == [3]


def run_placed(rule, how, saved=None):
    hows = [how if len(shape) > 1 else how and "replicas" for shape in shapes_for(rule)]
    wholes = make_weights(shapes_for(rule))
    weights = [
        torch.nn.Parameter(place(x.detach(), own)) for x, own in zip(wholes, hows, strict=True)
    ]
    optimizer = Mine(weights, rule, moments="bf16")
    if saved:
        optimizer.load_state_dict(saved)
    train_shards(optimizer, 2)
    return gathered(weights), gathered(optimizer.state_dict())


@pytest.mark.quick_cases(3)
@each_rule
@pytest.mark.parametrize(("ranks", "how"), [(3, "rows"), (2, "columns"), (4, "rows and columns")])
def test_results_do_not_depend_on_the_ranks(rule, ranks, how):
    saved = run_placed(rule, None)[1]
    expected, state_dict = run_placed(rule, None, saved)
    for weights, own in on_ranks(ranks, run_placed, rule, how, saved):
        torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(own["state"], state_dict["state"], rtol=0.01, atol=1e-3)


def as_stages(has_gradients):
    weights = make_weights(SHAPES)
    own = weights[dist.get_rank() :: 2] if has_gradients else weights * (1 - dist.get_rank())
    optimizer = Mine([{"params": own}], process_group=dist.group.WORLD)
    for step in range(3):
        for index, weight in enumerate(weights):
            weight.grad = gradient(weight, step, index)
        optimizer.step()
    return optimizer.param_groups[0]["total"]


@pytest.mark.parametrize("has_gradients", [True, False])
def test_sums_over_all_tensors_reach_other_ranks_parameters(has_gradients):
    total = everything_by_hand(make_weights(SHAPES), 3)[1]
    assert on_ranks(2, as_stages, has_gradients) == [pytest.approx(total, rel=1e-5)] * 2


def test_what_needs_all_gradients_cannot_step_in_backward():
    with pytest.raises(ValueError, match="needs all gradients"):
        Mine(make_weights()).step_in_backward()


def test_groups_cannot_differ_in_what_acts_on_the_whole_step():
    first, second = make_weights()
    optimizer = Mine([{"params": [first]}, {"params": [second], "keep": 0.1}])
    with unchanged(optimizer), pytest.raises(ValueError, match="keep acts on the whole step"):
        train(optimizer, 1)


@dataclass(frozen=True)
class Assigns(Rule):
    own: State
    value: object

    @property
    def state(self):
        return (self.own,)

    def update(self, step):
        step.state[self.own] = self.value(step)
        return step.weight


@pytest.mark.parametrize(
    ("state", "value", "message"),
    [
        (ROWS, lambda step: step.grad, "more than one value for a row"),
        (COLUMNS, lambda step: step.total(step.grad, "row"), "more than one value for a column"),
        (PEAK, lambda step: step.total(step.grad, "matrix"), "more than one value for a tensor"),
        (TOTAL, lambda step: step.total(step.grad), "from one tensor's values"),
        (TOTAL, lambda step: step.count, "from one tensor's values"),
        (PEAK, lambda step: step.total(step.grad, "rows"), "a sum runs over"),
        (START, lambda step: step.on_matrices("other", step.grad), "no such function"),
        (ROWS, lambda step: step.on_matrices("mix", step.grad, ROWS), "start at zero"),
        (State("step", per="tensor"), lambda step: step.count, "that is taken"),
        (State("keep", per="step"), lambda step: step["keep"], "it is taken"),
    ],
)
def test_a_mistake_raises_before_anything_changes(state, value, message):
    (weight,) = make_weights([(4, 4)])
    with pytest.raises(ValueError, match=message):
        train(Mine([weight], Assigns(state, value)), 1)
    assert_same_bits(weight, make_weights([(4, 4)])[0])


@pytest.mark.parametrize(
    "declare",
    [
        partial(State, "x", per="rows"),
        partial(State, "x", per="row", first="weight"),
        partial(State, "x", per="row", formats=("int8",)),
        partial(State, "x", formats="int8"),
        partial(Moment, "x", per="row"),
    ],
)
def test_a_bad_declaration_is_refused(declare):
    with pytest.raises(ValueError, match=r"'x'|per must be"):
        declare()


@pytest.mark.parametrize(
    ("formats", "moments", "dtype"),
    [
        (("fp32",), "int4", torch.float32),
        (("int8", "fp32"), "int4", torch.int8),
        (("int8", "fp16"), "bf16", torch.float16),
        (("int8",), "fp32", torch.float32),
    ],
)
def test_state_takes_the_next_more_precise_format_that_it_may(formats, moments, dtype):
    rule = Assigns(State("x", formats=formats), lambda step: select(step.grad > 0, step.grad, 0))
    optimizer = train(Mine(make_weights([(33, 130)]), rule, moments=moments), 1)
    assert optimizer.state[weights_of(optimizer)[0]]["x"].dtype == dtype
