"""Saved on some ranks and loaded on others, through torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import (
    LEAN,
    PLAIN,
    Storage,
    assert_same_bits,
    exported_state,
    normal,
    weights_of,
)
from support.ranks import on_ranks
from support.sharded import (
    Setup,
    counted_collectives,
    gathered,
    outcome,
    place,
    run,
    set_gradients,
    train,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor

import leanstep

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

INT4 = Storage(torch.float32, "int4")
FP16 = Storage(torch.float16, "fp16", 32)
OPTIONS = {"max_grad_norm": 1.0, "loss_scale": "dynamic", "seed": 5, "lr": 0.01}

FLAVOURS = {
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "offloaded": StateDictOptions(cpu_offload=True),
}


def contents(model, optimizer, flavour):
    if flavour == "named":
        return {"model": model.state_dict(), "optimizer": optimizer.sharded_state_dict(model)}
    weights, state = get_state_dict(model, optimizer, options=FLAVOURS[flavour])
    return {"model": weights, "optimizer": state}


def restore(model, optimizer, path, flavour):
    loaded = contents(model, optimizer, flavour)
    dcp.load(loaded, checkpoint_id=path)
    if flavour == "named":
        model.load_state_dict(loaded["model"])
        optimizer.load_sharded_state_dict(model, loaded["optimizer"])
    else:
        weights, state = loaded.values()
        set_state_dict(
            model,
            optimizer,
            model_state_dict=weights,
            optim_state_dict=state,
            options=FLAVOURS[flavour],
        )


def save(setup, path, flavour="sharded"):
    model, optimizer = setup.build()
    dcp.save(contents(model, train(optimizer, 2), flavour), checkpoint_id=path)
    return gathered(exported_state(optimizer))


def resume(setup, path, flavour="sharded"):
    """The options come from the checkpoint."""
    model, optimizer = setup._replace(options={}).build()
    restore(model, optimizer, path, flavour)
    return outcome(train(optimizer, 2, start=2))


def assert_resumes(setup, path, saved_on, loaded_on, flavour="sharded"):
    """`loaded_on` has a (ranks, how) for each resumed run; no ranks means no torch.distributed."""
    expected = run(setup.unsharded, 4)
    on_ranks(saved_on, save, setup, path, flavour)
    for ranks, how in loaded_on:
        arguments = (setup._replace(how=how), path, flavour)
        for result in on_ranks(ranks, resume, *arguments) if ranks else [resume(*arguments)]:
            assert_same_bits(result, expected)


def test_any_number_of_ranks_continues_bit_for_bit(tmp_path):
    targets = [(0, None), (1, "rows"), (2, "rows"), (3, "rows"), (4, "hsdp"), (4, "rows twice")]
    assert_resumes(Setup("Lamb", LEAN, options={"max_grad_norm": 1.0}), tmp_path, 2, targets)


@pytest.mark.parametrize(
    "storage", [PLAIN, INT4, FP16, Storage(torch.bfloat16, "bf16", 16)], ids=str
)
def test_every_format_is_resharded_exactly(tmp_path, storage):
    assert_resumes(Setup("AdamW", storage), tmp_path, 3, [(2, "rows")])


@pytest.mark.parametrize("how", ["hsdp", "rows twice"])
def test_saved_on_two_by_two_ranks(tmp_path, how):
    setup = Setup("Lamb", LEAN, how=how, options={"max_grad_norm": 1.0})
    assert_resumes(setup, tmp_path, 4, [(2, "rows")])


@pytest.mark.parametrize("flavour", ["flattened", "offloaded", "named"])
def test_flavours_of_state_dict(tmp_path, flavour):
    options = OPTIONS | {"accum_dtype": torch.bfloat16, "lr_ratio": [1, 2, 3, 1, 2, 3, 1]}
    how = ["rows", None, "rows", "replicas", "rows", "rows", None]
    assert_resumes(Setup("AdamW", LEAN, how=how, options=options), tmp_path, 2, [(3, how)], flavour)


def test_columns_cut_at_block_edges_are_resharded_exactly(tmp_path):
    setup = Setup("AdamW", INT4, [(33, 768), (8, 6, 128)], "columns")
    assert_resumes(setup, tmp_path, 2, [(3, "columns"), (2, "rows"), (0, None)])


def save_in_the_background(setup, path):
    model, optimizer = setup.build()
    group = dist.new_group(backend="gloo")  # the step's collectives run meanwhile
    saving = dcp.async_save(
        contents(model, train(optimizer, 2), "sharded"), checkpoint_id=path, process_group=group
    )
    train(optimizer, 2, start=2)
    saving.result()
    return outcome(optimizer)


def test_async_save(tmp_path):
    setup = Setup("AdamW", LEAN, options=OPTIONS)
    expected = on_ranks(2, save_in_the_background, setup, tmp_path)[0]
    assert_same_bits(on_ranks(3, resume, setup, tmp_path), [expected] * 3)


def save_whole(setup):
    model, optimizer = setup.build()
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    return get_state_dict(model, train(optimizer, 2), options=options)


def resume_from_whole(setup, weights, state, broadcast):
    model, optimizer = setup._replace(options={}).build()
    if broadcast and dist.get_rank():
        weights, state = {}, {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    return outcome(train(optimizer, 2, start=2))


@pytest.mark.parametrize("broadcast", [False, True], ids=["on every rank", "broadcast"])
def test_full_state_dicts(broadcast):
    setup = Setup("AdamW", LEAN, options=OPTIONS | {"accum_dtype": torch.bfloat16})
    saved = on_ranks(2, save_whole, setup)[0]
    results = on_ranks(3, resume_from_whole, setup, *saved, broadcast)
    assert_same_bits(results, [run(setup.unsharded, 4)] * 3)


def convert(source, target):
    """Load a state dict directly, with no tool in between."""
    _, optimizer = target.build()
    optimizer.load_state_dict(train(source.build()[1], 2).state_dict())
    return gathered(optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    ("source", "target"),
    [(PLAIN, INT4), (INT4, Storage(torch.float32, "bf16")), (LEAN._replace(moments="fp32"), LEAN)],
    ids=str,
)
@pytest.mark.parametrize("how", ["rows", None], ids=["from DTensors", "from whole tensors"])
def test_another_format_is_converted_as_in_one_process(source, target, how):
    source, target = Setup("AdamW", source, how=how), Setup("AdamW", target)
    expected = convert(source.unsharded, target.unsharded)
    assert_same_bits(on_ranks(2, convert, source, target), [expected] * 2)


def test_state_placed_otherwise_than_its_weight_is_moved():
    source = Setup("AdamW", PLAIN, [(33, 131)], "columns")
    expected = convert(source.unsharded, source.unsharded)
    assert_same_bits(on_ranks(2, convert, source, source._replace(how="rows")), [expected] * 2)


def load_and_decode(setup, path):
    model, optimizer = setup.build()
    restore(model, optimizer, path, "sharded")
    return gathered(exported_state(optimizer))


def stored_root(v):
    """First moments are stored relative to a multiple of this: the float with half of v's bits."""
    return (v.view(torch.int32) // 2).view(torch.float32)


def assert_within_one_code(actual, expected, bits):
    """Against the coarsest grid that a row's values could have been given."""
    for key, entry in expected.items():
        m, v = entry["exp_avg"].flatten(1), entry["exp_avg_sq"].flatten(1)
        new_m, new_v = actual[key]["exp_avg"].flatten(1), actual[key]["exp_avg_sq"].flatten(1)
        octaves = v.log2().amax(1, keepdim=True) - v.log2().amin(1, keepdim=True)
        spacing = 2 ** (octaves / (2**bits - 3)).log2().ceil()
        assert ((new_v / v).log2().abs() <= spacing / torch.tensor(2.0).log()).all()
        ratio, new_ratio = m / stored_root(v), new_m / stored_root(new_v)
        code = ratio.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        assert ((new_ratio - ratio).abs() <= 1.001 * code).all()


@pytest.mark.parametrize(("moments", "bits"), [("int8", 8), ("int4", 4)])
@pytest.mark.parametrize(("how", "shape"), [("columns", (900, 331)), ("last", (16, 9, 50))])
def test_split_blocks_are_encoded_again(tmp_path, moments, bits, how, shape):
    setup = Setup("AdamW", Storage(torch.bfloat16, moments, 24), [shape], how)
    live = on_ranks(3, save, setup, tmp_path)[0]
    saved = load_and_decode(setup.unsharded, tmp_path)
    assert_within_one_code(saved, live, bits)
    assert_within_one_code(on_ranks(2, load_and_decode, setup, tmp_path)[0], saved, bits)


def save_and_go_on(setup, path):
    model, optimizer = setup.build()
    dcp.save(contents(model, train(optimizer, 2), "sharded"), checkpoint_id=path)
    return outcome(train(optimizer, 2, start=2))


@pytest.mark.parametrize(("ranks", "how"), [(2, "columns"), (4, "rows and columns")])
def test_split_blocks_of_fp16_lose_nothing(tmp_path, ranks, how):
    setup = Setup("AdamW", FP16, [(33, 331), (3, 5)], how)
    expected = on_ranks(ranks, save_and_go_on, setup, tmp_path)
    assert_same_bits(on_ranks(ranks, resume, setup, tmp_path), expected)


def test_saving_split_blocks_leaves_the_run_alone(tmp_path):
    setup = Setup("AdamW", LEAN, [(33, 331)], "columns")
    assert_same_bits(on_ranks(2, save_and_go_on, setup, tmp_path), on_ranks(2, run, setup, 4))


def saved_without_copies(setup):
    model, optimizer = setup.build()
    train(optimizer, 1)
    with counted_collectives() as count:
        saved = optimizer.sharded_state_dict(model)["state"]
    for name, param in model.named_parameters():
        for key, live in optimizer.state[param].items():
            if live.dim():
                assert isinstance(saved[name][key], DTensor)
                assert saved[name][key].to_local().data_ptr() == live.data_ptr()
    return count()


def test_whole_rows_are_saved_without_a_copy_or_a_collective():
    assert on_ranks(2, saved_without_copies, Setup("AdamW", LEAN, [(1601, 128), (7,)])) == [0, 0]


def refuse_to_load(setup, path, flavour, error, match):
    with pytest.raises(error, match=match):
        restore(*setup.build(), path, flavour)


@pytest.mark.parametrize("flavour", ["sharded", "named"])
@pytest.mark.parametrize(
    ("saved", "loaded", "error", "match"),
    [
        ("int8", "fp32", ValueError, "has 'exp_avg_scale' for 1"),
        ("fp16", "bf16", ValueError, "has 'exp_avg_scale' for 1"),
        ("fp32", "int8", dcp.CheckpointException, "Missing key"),
        ("int8", "int4", dcp.CheckpointException, "Size mismatch"),
    ],
)
def test_another_format_is_never_cast(tmp_path, flavour, saved, loaded, error, match):
    setups = [Setup("AdamW", Storage(torch.float32, m), [(33, 131)]) for m in (saved, loaded)]
    on_ranks(2, save, setups[0], tmp_path, flavour)
    if flavour == "sharded":  # whose keys name the format
        error, match = dcp.CheckpointException, "Missing key"
    on_ranks(2, refuse_to_load, setups[1], tmp_path, flavour, error, match)


def broadcast_the_state_of_torch():
    setup = Setup("AdamW", Storage(torch.float32, "int8"), [(33, 131)])
    model, ours = setup.build()
    theirs = train(torch.optim.AdamW(model.parameters()), 2)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state = get_optimizer_state_dict(model, theirs, options=options)
    with pytest.raises(ValueError, match="were cast on the way"):
        set_optimizer_state_dict(model, ours, state, options=options)

    ours.load_state_dict(theirs.state_dict())
    decoded, exact = gathered(
        [o["state"][0] for o in (ours.export_state_dict(), theirs.state_dict())]
    )
    assert (decoded["exp_avg"] - exact["exp_avg"]).norm() < 0.03 * exact["exp_avg"].norm()


def test_the_state_of_torch_is_converted_or_refused():
    on_ranks(2, broadcast_the_state_of_torch)


def first_step_after_a_state_dict(leftover):
    model = nn.ParameterList([place(torch.zeros(1, 4), "rows")])
    optimizer = leanstep.AdamW(model.parameters(), lr=0.1, max_grad_norm=10.0)
    if leftover:
        set_gradients(optimizer, 0)
    elif dist.get_rank() == 0:
        optimizer.memory()  # so torch takes its hidden step on the other rank alone
    assert int(get_optimizer_state_dict(model, optimizer)["state"]["0"]["step"]) == 0
    model[0].grad = torch.ones_like(model[0])
    optimizer.step()
    torch.testing.assert_close(gathered(model[0]), torch.full((1, 4), -0.1))


@pytest.mark.parametrize("leftover", [False, True], ids=["no gradient", "leftover gradient"])
def test_the_hidden_step_is_not_counted(leftover):
    on_ranks(2, first_step_after_a_state_dict, leftover)


def with_an_unused_parameter(how, path, saves):
    model, optimizer = Setup("AdamW", LEAN, [(33, 131), (32771,)], how).build()
    if saves:
        set_gradients(optimizer, 0)
        model[1].grad = None
        optimizer.step()
        dcp.save(contents(model, optimizer, "sharded"), checkpoint_id=path)
    else:
        restore(model, optimizer, path, "sharded")
    return outcome(train(optimizer, 1, start=1))


def test_an_unused_parameter_later_starts_at_step_one(tmp_path):
    expected = on_ranks(2, with_an_unused_parameter, "rows", tmp_path, True)[0]
    assert [int(entry["step"]) for entry in expected["state"].values()] == [2, 1]
    assert_same_bits(on_ranks(3, with_an_unused_parameter, "rows", tmp_path, False)[0], expected)


def small_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 5, bias=False))
    model[2].weight = model[0].weight
    for seed, param in enumerate(model.parameters()):
        param.data = normal(param.shape, seed)
    return model


def test_names_leave_out_wrappers_and_tied_weights():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = small_model()
    model[1] = checkpoint_wrapper(model[1])
    named = leanstep.AdamW(model.parameters()).sharded_state_dict(torch.compile(model))
    assert list(named["state"]) == ["0.weight", "1.weight", "1.bias"]


def test_loading_by_name_ignores_the_order_and_keeps_a_schedulers_keys(tmp_path):
    saved_model, model = small_model(), small_model()
    saved = leanstep.AdamW(saved_model.parameters(), lr=0.5, lr_ratio=[1, 2, 3])
    torch.optim.lr_scheduler.ConstantLR(saved, factor=0.5)
    dcp.save(contents(saved_model, train(saved, 2), "named"), checkpoint_id=tmp_path)
    optimizer = leanstep.AdamW([{"params": list(model.parameters())[::-1]}, {"params": []}])
    restore(model, optimizer, tmp_path, "named")
    group = optimizer.param_groups[0]
    assert (group["lr"], group["initial_lr"], group["lr_ratio"]) == (0.25, 0.5, [3, 2, 1])
    for ours, theirs in zip(weights_of(optimizer)[::-1], weights_of(saved), strict=True):
        assert_same_bits(optimizer.state[ours], saved.state[theirs])


def test_named_state_that_does_not_fit_is_refused():
    model = small_model()
    named = leanstep.create_optimizer(model, weight_decay=0.1).sharded_state_dict(model)
    optimizer = leanstep.AdamW(model.parameters())
    with pytest.raises(ValueError, match="are in one group, but were saved with"):
        optimizer.load_sharded_state_dict(model, named)
    with pytest.raises(ValueError, match=r"nothing for parameter '0\.0\.weight'"):
        optimizer.load_sharded_state_dict(nn.Sequential(model), named)
    with pytest.raises(ValueError, match="use load_state_dict"):
        optimizer.load_sharded_state_dict(model, optimizer.state_dict())
    with pytest.raises(ValueError, match="is not in the model"):
        optimizer.sharded_state_dict(small_model())
    with pytest.raises(TypeError, match="must be a torch"):
        optimizer.sharded_state_dict(named)
