"""Runs saved by PaddlePaddle 3.3.1 continue as they did there, and bad files change nothing."""

import copy
import functools
import json
import os
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.common import assert_same_bits, decoded, drift, normal, train, unchanged
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import leanstep

DATA = Path(__file__).parents[1] / "data" / "paddle"
NAMES = "StructuredToParameterName@@"

ADAMW = {"lr": 0.01, "weight_decay": 0.1}
MOMENTUM = {"lr": 0.01, "momentum": 0.9, "nesterov": True}
RUNS = {
    "adamw_scheduler": (leanstep.AdamW, ADAMW, torch.float32),
    "adamw_float64": (leanstep.AdamW, ADAMW, torch.float64),
    "adamw_underflow": (leanstep.AdamW, ADAMW | {"betas": (0.5, 0.7)}, torch.float32),
    "adamw_1500_steps": (leanstep.AdamW, ADAMW, torch.float32),
    "adam_amsgrad": (
        leanstep.Adam,
        {"lr": 0.01, "betas": (0.8, 0.9), "amsgrad": True},
        torch.float32,
    ),
    "lamb": (leanstep.Lamb, ADAMW, torch.float32),
    "momentum": (leanstep.SGD, MOMENTUM, torch.float32),
    "adamw_bfloat16": (leanstep.AdamW, ADAMW, torch.bfloat16),
    "adamw_float16": (leanstep.AdamW, ADAMW, torch.float16),
    "momentum_float16": (leanstep.SGD, MOMENTUM, torch.float16),
}
USUAL = "adamw_scheduler"


class Model(nn.Module):
    """The twin of the model in data/paddle/runs/record.py."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 4)
        self.conv = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4)
        self.square = nn.Linear(4, 4)
        self.again = self.square
        self.head = nn.Linear(4, 3)
        self.head.bias.requires_grad = False

    def forward(self, tokens):
        x = self.norm(self.conv(self.embedding(tokens).mT)).mean(-1)
        return self.head(self.again(self.square(x).tanh()))


def files(run):
    return DATA / "runs" / f"{run}.pdparams", DATA / "runs" / f"{run}.pdopt"


def build(run=USUAL, dtype=None, model=None, **changes):
    optimizer_class, options, saved_dtype = RUNS[run]
    model = (model or Model()).to(dtype or saved_dtype).eval()
    return model, optimizer_class(model.named_parameters(), **options | changes)


def recorded(run):
    with np.load(DATA / "runs" / f"{run}.npz") as arrays:
        return {key: torch.from_numpy(array) for key, array in arrays.items()}


def assert_continues(model, optimizer, run=USUAL, tolerance=1e-6):
    after = recorded(run)

    def oriented(kind, name):
        values = after[f"{kind}/{name}"]
        return values.mT if name in ("square.weight", "head.weight") else values

    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    for step in range(3):
        for name, weight in weights.items():
            weight.grad = oriented("grads", name)[step].to(weight.dtype).contiguous()
        optimizer.step()
    torch.testing.assert_close(
        {name: optimizer.master_weight(weight) for name, weight in weights.items()},
        {name: oriented("final", name) for name in weights},
        rtol=0,
        atol=tolerance,
    )


def write(directory, weights, state, protocol=4):
    paths = directory / "edited.pdparams", directory / "edited.pdopt"
    for path, content in zip(paths, (weights, state), strict=True):
        path.write_bytes(pickle.dumps(content, protocol))
    return paths


def contents(run=USUAL):
    return [pickle.loads(path.read_bytes()) for path in files(run)]


def assert_refused(model, optimizer, paths, message, **options):
    train(optimizer, 1)
    before = copy.deepcopy(model.state_dict())
    with unchanged(optimizer), pytest.raises(ValueError, match=message):
        leanstep.load_paddle(model, optimizer, *paths, **options)
    assert_same_bits(model.state_dict(), before)


def test_two_linear_layers_continue(backend):
    case = json.loads((DATA / "checkpoint" / "next_steps.json").read_text())
    model = nn.ModuleDict({"fc1": nn.Linear(7, 9), "fc2": nn.Linear(9, 9)})
    optimizer = leanstep.AdamW(model.parameters(), backend=backend, **ADAMW)
    paths = DATA / "checkpoint" / "model.pdparams", DATA / "checkpoint" / "model.pdopt"
    assert leanstep.load_paddle(model, optimizer, *paths) is None
    weights = [model.get_parameter(name) for name in case["names"]]
    for grads in case["grads"]:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = torch.tensor(grad).t().contiguous()
        optimizer.step()
    final = [torch.tensor(values).t() for values in case["final"]]
    torch.testing.assert_close(weights, final, rtol=0, atol=1e-5)


@pytest.mark.parametrize("run", RUNS)
def test_run_continues(run):
    model, optimizer = build(run)
    leanstep.load_paddle(model, optimizer, *files(run))
    assert_continues(model, optimizer, run)


def test_model_computes_what_it_did_in_paddle():
    model, optimizer = build()
    leanstep.load_paddle(model, optimizer, *files(USUAL))
    after = recorded(USUAL)
    torch.testing.assert_close(model(after["tokens"]), after["output"])


@pytest.mark.parametrize(
    ("run", "dtype", "master_bits", "tolerance"),
    [
        ("adamw_bfloat16", torch.float32, 32, 1e-6),
        ("adamw_bfloat16", torch.float16, 32, 1e-6),
        (USUAL, torch.bfloat16, 32, 1e-6),
        (USUAL, torch.bfloat16, 24, 2e-4),
    ],
)
def test_full_precision_survives_another_dtype(backend, run, dtype, master_bits, tolerance):
    model, optimizer = build(run, dtype, master_bits=master_bits, backend=backend)
    leanstep.load_paddle(model, optimizer, *files(run))
    assert_continues(model, optimizer, run, tolerance)


def test_bf16_weights_without_masters_keep_their_values():
    model, optimizer = build("adamw_bfloat16")
    leanstep.load_paddle(model, optimizer, *files("adamw_bfloat16"))
    bits = contents("adamw_bfloat16")[0]["norm._variance"].astype(np.uint32) << 16
    assert model.norm.running_var.tolist() == bits.view(np.float32).tolist()


def test_transposed_state_is_encoded_in_the_optimizers_format(tmp_path):
    first, second = normal((130, 33), 1), normal((130, 33), 2).square() + 0.5
    weights = {"weight": normal((130, 33), 0).numpy(), NAMES: {"weight": "w"}}
    state = {"w_moment1_0": first.numpy(), "w_moment2_0": second.numpy()}
    state |= {"w_beta1_pow_acc_0": np.float32([0.81]), "w_beta2_pow_acc_0": np.float32([0.998001])}
    model = nn.Linear(130, 33, bias=False)
    optimizer = leanstep.AdamW(model.parameters(), moments="int8")
    leanstep.load_paddle(model, optimizer, *write(tmp_path, weights, state))
    assert optimizer.memory().tensors[0].moments == ("int8", "int8")
    for key, saved in [("exp_avg", first), ("exp_avg_sq", second)]:
        assert drift(decoded(optimizer, key), saved.T, torch.zeros(())) < 0.05


@pytest.mark.parametrize(
    ("run", "steps"), [(USUAL, 4), ("adamw_float64", 4), ("adamw_1500_steps", 1500)]
)
def test_steps_are_counted(run, steps):
    model, optimizer = build(run)
    leanstep.load_paddle(model, optimizer, *files(run))
    assert {int(entry["step"]) for entry in optimizer.state.values()} == {steps}


def test_count_of_a_long_run_allows_for_the_rounding_of_beta(tmp_path):
    weights, state = contents()
    for kind, beta in [("beta1", 0.9), ("beta2", 0.999)]:
        power = np.full(80_001, beta, np.float32).cumprod()[-1:]
        state |= {key: power for key in state if kind in key}
    model, optimizer = build()
    leanstep.load_paddle(model, optimizer, *write(tmp_path, weights, state))
    assert optimizer.state[model.head.weight]["step"] == 80_000


def test_given_steps_replace_powers_too_coarse_to_count_by(tmp_path):
    weights, state = contents()
    state |= {key: state[key].astype(np.float16) for key in state if "pow_acc" in key}
    paths = write(tmp_path, weights, state)
    model, optimizer = build()
    assert_refused(model, optimizer, paths, "pow_acc_1' has too few bits.*steps=")
    leanstep.load_paddle(model, optimizer, *paths, steps=4)
    assert_continues(model, optimizer)


def test_scheduler_state_is_returned_and_hyperparameters_stay():
    model, optimizer = build(lr=0.5)
    scheduler = leanstep.load_paddle(model, optimizer, *files(USUAL))
    assert scheduler == {"last_epoch": 4, "last_lr": 0.01}
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_groups_in_any_order():
    model = Model()
    weights = list(model.parameters())
    optimizer = leanstep.AdamW([{"params": weights[:2:-1]}, {"params": weights[:3]}], **ADAMW)
    leanstep.load_paddle(model, optimizer, *files(USUAL))
    assert_continues(model, optimizer)


def test_other_names_and_a_tied_weight_saved_once(tmp_path):
    weights, state = contents()
    for table in (weights, weights[NAMES]):
        table["output.w"] = table.pop("head.weight")
        del table["square.weight"]
    paths = write(tmp_path, weights, state)
    model, optimizer = build()
    assert_refused(model, optimizer, paths, "'haed.weight'", names={"haed.weight": "output.w"})
    leanstep.load_paddle(model, optimizer, *paths, names={"head.weight": "output.w"})
    assert_continues(model, optimizer)


def test_scaled_fp16_moments(tmp_path):
    """Only Paddle's XPU build writes these, so a recorded file is put in that form."""
    weights, state = contents("adamw_float16")
    keys = [key for key in state if "moment" in key]
    for key in keys[1:]:
        scale = float(32752 / np.abs(state[key][1]).max())
        state[key] = key, (state[key][1] * scale).astype(np.float16)
        state[f"{key}.SCALE_VALUE"] = scale
    state[keys[0]] = keys[0], state[keys[0]][1].astype(np.float16)
    state[f"{keys[0]}.SCALE_VALUE"] = -1.0
    model, optimizer = build("adamw_float16")
    leanstep.load_paddle(model, optimizer, *write(tmp_path, weights, state))
    assert_continues(model, optimizer, "adamw_float16", 5e-5)

    state[keys[0]] = keys[0], np.full((4, 4), np.nan, np.float16)
    state[f"{keys[0]}.SCALE_VALUE"] = np.inf
    leanstep.load_paddle(model, optimizer, *write(tmp_path, weights, state))
    assert not decoded(optimizer, "exp_avg").any()


def test_arrays_cut_in_pieces_or_stored_in_another_order(tmp_path):
    weights, state = contents()
    flat = weights.pop("head.weight").flatten()
    pieces = {"head.weight@@.0": flat[:7], "head.weight@@.1": flat[7:]}
    cut = {"head.weight": {"OriginShape": (4, 3), "slices": list(pieces)}}
    weights |= {**pieces, "UnpackBigParamInfor@@": cut}
    weights["embedding.weight"] = np.asfortranarray(weights["embedding.weight"]).astype(">f4")
    state["LR_Scheduler"]["best"] = np.float32(0.5)
    model, optimizer = build()
    scheduler = leanstep.load_paddle(model, optimizer, *write(tmp_path, weights, state, 2))
    assert scheduler["best"] == 0.5
    assert_continues(model, optimizer)


def test_trainable_weight_without_state_is_reported():
    model, optimizer = build()
    model.head.bias.requires_grad = True
    with pytest.warns(UserWarning, match=r"no state for head\.bias"):
        leanstep.load_paddle(model, optimizer, *files(USUAL))


LAST = "linear_1.w_0_moment2_1"
EDITS = {
    "missing weight": (0, {"head.bias": None}, "'head.bias' is missing"),
    "extra weight": (0, {"tail.bias": np.zeros(3)}, "'tail.bias' is not in the model"),
    "torch's layout": (0, {"head.weight": np.zeros((3, 4))}, r"'head.weight' has shape \(3, 4\)"),
    "integer weight": (0, {"head.bias": np.zeros(3, int)}, "'head.bias' has dtype torch.int64"),
    "no array": (0, {"head.bias": [0, 0, 0]}, "'head.bias' is a list"),
    "no names": (0, {NAMES: None}, "'embedding.weight' has no inner name"),
    "missing moment": (1, {LAST: None}, "'linear_1.w_0_moment2' is missing"),
    "moment's shape": (1, {LAST: np.zeros(12)}, rf"'{LAST}' has shape \(12,\)"),
    "moment twice": (1, {"linear_1.w_0_moment2_0": np.zeros((4, 3))}, f"repeats '{LAST}'"),
    "other run": (1, {"linear_9.w_0_moment1_0": np.zeros(3)}, "'linear_9.w_0_moment1_0' is the"),
    "other rule": (1, {"linear_1.w_0_inf_norm_0": np.zeros(3)}, "inf_norm_0' is no state of"),
    "bad power": (1, {"linear_1.w_0_beta2_pow_acc_1": np.array([np.nan])}, "acc_1' is nan"),
    "bad scale": (1, {f"{LAST}.SCALE_VALUE": "2"}, "SCALE_VALUE' is not a number"),
    "bad master": (1, {"master_weights": {"linear_1.w_0": np.zeros(2)}}, r"w_0\]' has shape"),
}


@pytest.mark.parametrize(("which", "edit", "message"), EDITS.values(), ids=EDITS)
def test_file_that_does_not_fit(tmp_path, which, edit, message):
    saved = contents()
    saved[which] = {key: value for key, value in (saved[which] | edit).items() if value is not None}
    paths = write(tmp_path, *saved)
    assert_refused(*build(), paths, f"{re.escape(str(paths[which]))}: .*{message}")


@pytest.mark.parametrize(
    ("saved", "run", "changes", "message"),
    [
        ("momentum", USUAL, {}, "velocity_0' is not state that this optimizer keeps"),
        (USUAL, "momentum", {}, "moment1_1' is not state that this optimizer keeps"),
        (USUAL, USUAL, {"amsgrad": True}, "moment2_max' is missing"),
        ("adam_amsgrad", "adam_amsgrad", {"amsgrad": False}, "moment2_max_0' is not state"),
        (USUAL, USUAL, {"betas": (0.9, 0.95)}, r"does not fit betas=\(0.9, 0.95\)"),
    ],
)
def test_optimizer_that_does_not_fit(saved, run, changes, message):
    assert_refused(*build(run, **changes), files(saved), message)


def test_model_that_does_not_fit():
    untied = Model()
    untied.again = nn.Linear(4, 4)
    assert_refused(*build(model=untied), files(USUAL), "'again.weight' is tied to 'square.weight'")
    tied = Model()
    tied.conv.bias = tied.norm.bias
    assert_refused(*build(model=tied), files(USUAL), "'norm.bias' differs from 'conv.bias'")
    assert_refused(Model(), build()[1], files(USUAL), "in the optimizer, but not in the model")
    model = Model()
    partial = leanstep.AdamW(model.head.parameters())
    assert_refused(model, partial, files(USUAL), "parameter that the optimizer lacks")
    with pytest.raises(ValueError, match="meta device"):
        leanstep.load_paddle(Model().to("meta"), partial, *files(USUAL))
    with pytest.raises(TypeError, match=r"not torch\.optim"):
        leanstep.load_paddle(model, torch.optim.AdamW(model.parameters()), *files(USUAL))


def test_swapped_and_absent_files(tmp_path):
    pdparams, pdopt = files(USUAL)
    assert_refused(*build(), (pdopt, pdparams), r"pdopt: 'embedding.weight' is missing")
    with pytest.raises(FileNotFoundError, match="absent"):
        leanstep.load_paddle(*build(), pdparams, tmp_path / "absent")


def test_truncated_and_foreign_files(tmp_path):
    pdparams, pdopt = files(USUAL)
    whole, path = pdopt.read_bytes(), tmp_path / "bad.pdopt"
    torch.save({"state": {}}, path)
    foreign = [path.read_bytes(), b"some text", pickle.dumps([1]), pickle.dumps({1: 2})]
    model, optimizer = build()
    for content in [*foreign, *(whole[:end] for end in range(0, len(whole), 199)), whole[:-1]]:
        path.write_bytes(content)
        assert_refused(model, optimizer, (pdparams, path), "bad.pdopt is not a whole state dict")


def test_nothing_named_by_a_file_is_run(tmp_path):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    weights, _ = contents()
    paths = write(tmp_path, weights, {"x": MakesDirectory()})
    assert_refused(*build(), paths, "mkdir, which is not allowed")
    assert not (tmp_path / "made").exists()
    paths = write(tmp_path, weights, {"x": np.array([None])})
    assert_refused(*build(), paths, "array of dtype 'O8'")


def test_a_checkpointed_square_linear_is_transposed():
    plain, wrapped = Model(), Model()
    wrapped.square = wrapped.again = checkpoint_wrapper(wrapped.square)
    for model in (plain, wrapped):
        leanstep.load_paddle(model, leanstep.AdamW(model.parameters()), *files("adamw_scheduler"))
    assert torch.equal(wrapped.square.weight, plain.square.weight)


def test_nesting_is_limited_and_shared_dicts_are_read_once(tmp_path):
    weights, state = contents()

    def nested(depth, width):
        return functools.reduce(
            lambda inner, _: dict.fromkeys(range(width), inner), range(depth), {}
        )

    assert_refused(
        *build(), write(tmp_path, weights, state | {"x": nested(60, 2)}), "more than 8 deep"
    )
    assert_refused(
        *build(), write(tmp_path, weights, state | {"x": nested(7, 1000)}), "'x' is no state"
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_moments_that_are_not_finite(tmp_path, value):
    weights, state = contents()
    key = next(key for key in state if "moment2" in key)
    state[key] = np.full_like(state[key], value)
    assert_refused(*build(), write(tmp_path, weights, state), "holds inf or NaN")
