"""The factored second moment, against Adafactor's estimate under AdamW's formulas in fp64."""

import copy

import pytest
import torch
from support.common import (
    DRIFT,
    MATRIX,
    Storage,
    assert_same_bits,
    assert_same_run,
    build,
    build_stored,
    clones,
    decoded,
    drift,
    each_moment_format,
    gradient,
    make_weights,
    normal,
    train,
    unchanged,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import SHAPES as SHARDED_SHAPES
from support.sharded import Setup, counted_collectives, gathered, outcome
from support.sharded import run as run_shards
from support.sharded import train as train_shards

import leanstep
from leanstep._cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:torch's optimizers have no")

PLAIN = Storage(torch.float32, ("fp32", "factored"))
LEAN = Storage(torch.bfloat16, ("int8", "factored"), 24)
SMALLEST = Storage(torch.bfloat16, ("int4", "factored"), 16)
# Each shape, and that of its matrices. Rows of the state and of the matrices may end apart.
MATRICES = {
    MATRIX: (1, *MATRIX),
    (300, 32): (1, 300, 32),
    (3, 40, 72): (3, 40, 72),
    (2, 33, 77): (2, 33, 77),
    (48, 40, 3): (1, 48, 120),
    (40, 16, 3, 3): (1, 40, 144),
}
FULL = [(5000,), (1024, 8), (40, 40)]
SHAPES = [*MATRICES, *FULL]


def uneven(weight, step):
    """Rows and columns of different sizes, so that mixing them up shows."""
    grad = gradient(weight, step).double()
    for dim, size in enumerate(grad.shape):
        sizes = normal((size,), dim).mul(0.7).exp()
        grad = grad * sizes.view([-1 if d == dim else 1 for d in range(grad.dim())])
    return grad.to(weight.dtype)


def run(optimizer, steps, start=0):
    for step in range(start, start + steps):
        for weight in weights_of(optimizer):
            weight.grad = torch.empty_like(weight).copy_(uneven(weight, step))
        optimizer.step()
    return optimizer


def by_formula(start, steps, rule="AdamW", clamp=torch.inf, lr=1e-3, decay=0.01, eps=1e-6):
    shape = MATRICES.get(start.shape)
    w, m, v, rows, columns = start.detach().double(), 0, 0, 0, 0
    for t in range(1, steps + 1):
        g = uneven(start, t - 1).double().clamp(-clamp, clamp) + (
            decay * w if rule == "Adam" else 0
        )
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        if shape:
            rows = 0.999 * rows + 0.001 * g.view(shape).square().mean(2, keepdim=True)
            columns = 0.999 * columns + 0.001 * g.view(shape).square().mean(1, keepdim=True)
            v = (rows * columns / rows.mean(1, keepdim=True)).view(w.shape)
        u = (m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + eps)).clamp(-7.2703, 7.2703)
        u = u if rule == "Adam" else u + decay * w
        w = w - lr * u * (w.norm() / u.norm() if rule == "Lamb" else 1)
    return w, v


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "Lamb"])
def test_it_is_the_formula(rule, backend):
    options = {"weight_decay": 0.01, "eps": 1e-6, "lr": 0.1, "max_grad_value": 9.0}
    optimizer = run(build_stored(rule, PLAIN, backend, SHAPES, **options), 3)
    for index, start in enumerate(make_weights(SHAPES)):
        weight, v = by_formula(start, 3, rule, 9.0, lr=0.1)
        assert drift(weights_of(optimizer)[index], weight, start) < 1e-5, start.shape
        torch.testing.assert_close(
            decoded(optimizer, "exp_avg_sq", index), v.float(), rtol=1e-4, atol=1e-9
        )


@pytest.mark.parametrize("rule", ["AdamW", "Lamb"])
@pytest.mark.parametrize("option", ["max_grad_norm", "skip_nonfinite", "loss_scale", "ema_decay"])
def test_options_that_do_nothing_here_change_no_bit(rule, option):
    value = {"max_grad_norm": 1e9, "skip_nonfinite": True, "loss_scale": 1.0, "ema_decay": 0.5}
    ours, plain = (
        run(build_stored(rule, LEAN, "auto", **x), 3) for x in ({option: value[option]}, {})
    )
    assert_same_bits(weights_of(ours), weights_of(plain))


def test_the_factors_are_those_of_the_clipped_gradient():
    grad = normal(MATRIX, 0)
    clipped, by_hand = stepped_once(grad, max_grad_norm=1.0)[1], stepped_once(grad / grad.norm())[1]
    torch.testing.assert_close(*(decoded(x, "exp_avg_sq") * 1e6 for x in (clipped, by_hand)))


@each_moment_format
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_every_first_moment_goes_with_it(moments, dtype):
    storage = Storage(dtype, (moments, "factored"))
    optimizer = run(build_stored("AdamW", storage, "auto", [MATRIX], eps=1e-6), 8)
    (start,), (weight,) = make_weights([MATRIX], dtype), weights_of(optimizer)
    assert drift(optimizer.master_weight(weight), by_formula(start, 8)[0], start) < DRIFT[moments]


@pytest.mark.parametrize("storage", [LEAN, SMALLEST], ids=str)
def test_back_ends_give_the_same_bits(storage, backend):
    ours, cpus = (run(build_stored("AdamW", storage, b, SHAPES), 2) for b in (backend, "cpu"))
    assert_same_run(ours, cpus)


def test_threads_change_no_bit():
    before, runs = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            runs.append(run(build_stored("AdamW", PLAIN, "cpu", [(700, 1100)]), 2))
    finally:
        torch.set_num_threads(before)
    assert_same_run(*runs)


def check_route(route):
    shapes = [(40, 16, 3, 3), (2, 33, 77), (32, 600)]
    options = {"weight_decay": 0.1, **LEAN.options}  # so that the marginals read the master bits
    expected = run(leanstep.Adam(make_weights(shapes, LEAN.dtype), **options), 2)
    weights = make_weights(shapes, LEAN.dtype)
    if route == "channels last":
        weights[0].data = weights[0].data.to(memory_format=torch.channels_last)
    if route == "gaps":
        for weight in weights:
            weight.data = torch.stack([weight.data] * 2, -1)[..., 0]
    optimizer = leanstep.Adam(weights, offload=route == "offload", **options)
    if route == "backward":
        optimizer.step_in_backward()
    for step in range(2):
        optimizer.zero_grad()
        torch.autograd.backward(weights, [uneven(weight, step) for weight in weights])
        if route == "sparse":
            for weight in weights:
                weight.grad = weight.grad.to_sparse(1)
        optimizer.step()
    assert_same_run(optimizer, expected)


@pytest.mark.parametrize("route", ["channels last", "gaps", "sparse", "backward"])
def test_other_routes_give_the_same_bits(route, monkeypatch):
    monkeypatch.setattr("leanstep._backends.staging._STAGED_ELEMENTS", 256)
    check_route(route)


def test_offload_gives_the_same_bits(gpu):
    check_route("offload")
    assert gpu.copied


@pytest.mark.parametrize(("first", "limit"), [("int8", 1.05), ("int4", 0.55)])
def test_bytes_on_the_shapes_of_gpt2(first, limit):
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
    shapes = [(50257, 768), (1024, 768), *block * 12]
    weights = [torch.empty(s, dtype=torch.bfloat16, device="meta").requires_grad_() for s in shapes]
    memory = leanstep.AdamW(weights, moments=(first, "factored"), master_bits=16).memory()
    assert memory.bytes_per_parameter <= limit
    assert memory.tensors[0].moments == (first, "factored")


def stepped_once(grad, storage=PLAIN, **options):
    weight = torch.zeros(grad.shape, requires_grad=True)
    optimizer = leanstep.AdamW([weight], lr=1.0, weight_decay=0, **storage.options, **options)
    weight.grad = grad
    optimizer.step()
    return weight.detach(), optimizer


@pytest.mark.parametrize(
    ("betas", "limit"), [((0.9, 0.999), 7.27), ((0.9, 0.95), 1.165), ((0.0, 0.0), 1)]
)
def test_an_element_far_above_its_estimate_steps_no_further_than_adam_can(betas, limit):
    weight, _ = stepped_once(torch.diag(torch.logspace(-3, 0, 128)), betas=betas)
    assert float(weight.abs().max()) == pytest.approx(limit, rel=1e-3)


@pytest.mark.parametrize("storage", [PLAIN, LEAN], ids=str)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
def test_a_bad_element_costs_no_other_and_an_unused_row_stays(bad, storage):
    grad = normal(MATRIX, 0)
    grad[5], grad[3, 7] = 0, 0
    expected, _ = stepped_once(grad.clone(), storage)
    grad[3, 7] = bad
    weight, optimizer = stepped_once(grad, storage)
    expected[3, 7] = weight[3, 7]
    assert_same_bits(weight, expected)
    assert not weight[5].any() and decoded(optimizer, "exp_avg_sq").isfinite().all()


def test_zero_gradients_and_skipped_steps_change_nothing():
    assert not stepped_once(torch.zeros(MATRIX))[0].any()
    optimizer = train(build_stored("AdamW", LEAN, "auto", max_grad_norm=1.0), 2)
    with unchanged(optimizer):
        train(optimizer, 1, scale=torch.inf)


def loaded(source, storage):
    optimizer = leanstep.AdamW(clones(weights_of(source)), **storage.options)
    optimizer.load_state_dict(source.state_dict())
    return optimizer


def test_resuming_is_exact():
    first = run(build_stored("AdamW", SMALLEST, "auto", SHAPES), 2)
    assert_same_run(run(loaded(first, SMALLEST), 2, 2), run(first, 2, 2))


@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_it_converts_from_and_to_a_full_moment(moments):
    full, factored = (Storage(torch.float32, x) for x in (moments, (moments, "factored")))
    first, direct = (run(build_stored("AdamW", x, "auto", SHAPES), 3) for x in (full, factored))
    converted = loaded(first, factored)
    others = (
        converted,
        loaded(converted, full),
        loaded(converted, Storage(torch.float32, ("fp16", "factored"))),
    )
    for optimizer in others:
        for index in range(len(MATRICES)):
            for key, source in (("exp_avg_sq", direct), ("exp_avg", first)):
                ours, expected = (decoded(x, key, index) for x in (optimizer, source))
                assert (ours - expected).norm() / expected.norm() < max(
                    2 * DRIFT[moments], DRIFT["fp16"]
                )


@pytest.mark.parametrize("kind", [leanstep.AdamW, torch.optim.AdamW])
def test_steps_stay_bounded_after_the_moment_is_multiplied_out(kind):
    _, factored = stepped_once(torch.diag(torch.logspace(-3, 0, 128)))
    full = kind([weight := torch.zeros(128, 128, requires_grad=True)])
    full.load_state_dict(
        factored.state_dict() if kind is leanstep.AdamW else factored.export_state_dict()
    )
    weight.grad = torch.zeros_like(weight)
    full.step()
    assert 1 < weight.abs().max() < 7.3


def test_state_can_be_edited_and_reset():
    optimizer = run(build_stored("AdamW", LEAN, "auto", [(80, 130)]), 2)
    (weight,), before = weights_of(optimizer), decoded(optimizer, "exp_avg_sq")
    with optimizer.decoded_state(weight) as state:
        weight.data, weight.grad = weight.data[:40].clone(), None
        state.update({key: x[:40] for key, x in state.items() if x.dim()})
    torch.testing.assert_close(decoded(optimizer, "exp_avg_sq"), before[:40], rtol=1e-5, atol=0)
    optimizer.reset_state()
    assert not optimizer.state[weight]["exp_avg_sq_col"].any()
    optimizer.state[weight]["exp_avg_sq"] = torch.zeros(40, 130)
    with pytest.raises(ValueError, match="beside its factored form"):
        run(optimizer, 1)


def test_the_command_converts_both_ways(tmp_path, capsys):
    theirs = run(torch.optim.AdamW(make_weights(SHAPES[:4])), 2)
    torch.save(theirs.state_dict(), path := str(tmp_path / "run.pt"))
    assert (
        main(["convert", path, path, "--moments", "int4,factored"]) == main(["inspect", path]) == 0
    )
    assert (
        "int4/factored" in (out := capsys.readouterr().out) and "format 4" in out and "~" not in out
    )
    assert main(["convert", path, path, "--to", "torch"]) == 0
    state = torch.load(path)["state"][3]
    torch.testing.assert_close(
        state["exp_avg_sq"], by_formula(make_weights(SHAPES)[3], 2)[1].float()
    )
    torch.save(train(build("SGD", make_weights()), 1).state_dict(), path)
    assert main(["convert", path, path, "--moments", "int4,factored"]) == 1


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("AdamW", {"amsgrad": True}),
        ("AdamW", {"lazy": True}),
        ("AdamW", {"moments": "factored"}),
        *((rule, {}) for rule in ("SGD", "Lion", "QAdam")),
    ],
    ids=str,
)
def test_what_cannot_be_factored_is_refused(rule, options):
    with pytest.raises(ValueError, match="factored"):
        build(rule, make_weights(), **PLAIN.options | options)


def test_muon_factors_its_adamw_groups():
    groups = [
        {"params": [w], "algorithm": x}
        for w, x in zip(make_weights([MATRIX] * 2), ("muon", "adamw"), strict=True)
    ]
    memory = train(leanstep.Muon(groups, **LEAN.options), 1).memory()
    assert [tensor.moments for tensor in memory.tensors] == [("int8",), ("int8", "factored")]


def on_shards(setup, checkpoints):
    _, optimizer = setup.build()
    train_shards(optimizer, 2)
    with counted_collectives() as count:
        train_shards(optimizer, 1, 2)
    results = [count(), gathered(optimizer.export_state_dict()["state"]), outcome(optimizer)]
    for saved in checkpoints:
        optimizer.load_state_dict(saved)
        results.append(gathered(optimizer.export_state_dict()["state"]))
    return results


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("how", "ranks", "collectives"),
    [
        ("rows", 2, 2),
        ("rows", 3, 2),
        ("columns", 2, 4),
        ("last", 3, 4),
        ("hsdp", 4, 3),
        ("rows and columns", 4, 6),
    ],
)
@pytest.mark.parametrize("rule", ["AdamW", "Lamb"])
def test_shards_come_out_as_one_process(rule, how, ranks, collectives):
    setup = Setup(
        rule,
        LEAN,
        [(35, 131), (2, 64, 256), (40, 16, 3, 3)],
        how,
        {"max_grad_norm": 1e9} if rule == "Lamb" else {},
    )
    full = setup.unsharded._replace(storage=LEAN._replace(moments="int8"))
    saved = [
        copy.deepcopy(train_shards(x.build()[1], 2).state_dict()) for x in (setup.unsharded, full)
    ]
    expected = on_shards(setup.unsharded, saved)
    count, *results = on_ranks(ranks, on_shards, setup, saved)[-1]
    assert rule == "Lamb" or count == collectives
    if how in ("rows", "hsdp") and rule == "AdamW":
        assert_same_bits(results, expected[1:])
    for ours, theirs in zip(results[::2] + results[3:], expected[1::2] + expected[4:], strict=True):
        for index, entry in theirs.items():
            torch.testing.assert_close(
                ours[index]["exp_avg_sq"], entry["exp_avg_sq"], rtol=0.1, atol=0
            )
            assert drift(ours[index]["exp_avg"], entry["exp_avg"], 0 * entry["exp_avg"]) < 0.05


def test_uneven_shards_beside_split_blocks_with_a_clip_and_an_average():
    options = {"max_grad_norm": 1.0, "ema_decay": 0.9, "ema_format": "fp16"}
    setup = Setup(storage=SMALLEST, shapes=[*SHARDED_SHAPES, (2, 64, 64)], options=options)
    assert_same_bits(on_ranks(3, run_shards, setup, 3)[-1], run_shards(setup.unsharded, 3))
