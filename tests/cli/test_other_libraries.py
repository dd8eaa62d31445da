"""Checkpoints that bitsandbytes and torchao wrote, through `load_state_dict` and the command."""

import copy
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from data.peers import record
from support.common import assert_same_bits, assert_same_run, unchanged
from support.processes import installed, python
from support.references import reference

import leanstep
from leanstep._checkpoint.foreign import quantized_adam
from leanstep._cli.checkpoints import files

FOLDER = Path(record.__file__).parent
FORMATS = {
    "bitsandbytes-AdamW8bit": "bitsandbytes 8-bit - 2 8,256 16.8 kB 2.03",
    "bitsandbytes-PagedAdamW8bit": "bitsandbytes 8-bit - 2 8,256 16.8 kB 2.03",
    "bitsandbytes-AdamW32bit": "fp32/fp32 - 4 8,385 67.1 kB 8.00",
    "torchao-AdamW8bit": "torchao 8-bit - 1 4,096 8.3 kB 2.03",
    "torchao-AdamW4bit": "torchao 4-bit - 1 4,096 4.4 kB 1.06",
    "torchao-AdamWFp8": "torchao fp8 - 1 4,096 8.3 kB 2.03",
}
BNB = "bitsandbytes-AdamW8bit"
each_file = pytest.mark.parametrize("name", FORMATS)


def recorded(name):
    return files.read(FOLDER / f"{name}.pt")


def resumed(saved, kind=leanstep.AdamW, **options):
    model = record.new_model()
    model.load_state_dict(saved["model"])
    optimizer = kind(model.parameters(), **options)
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def codes_of(saved):
    return saved["optimizer"]["state"][0]["__bnb_optimizer_quant_state__"]


@each_file
def test_moments_are_the_librarys_own(name):
    saved = recorded(name)
    state = resumed(saved)[1].export_state_dict()["state"][0]
    ours = [state[key].flatten()[record.SAMPLED] for key in ("exp_avg", "exp_avg_sq")]
    assert_same_bits(torch.stack(ours), saved["moments"])
    assert state["step"] == record.HALF_WAY


@each_file
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_the_run_continues(request, name, moments):
    if name == "torchao-AdamW4bit":
        reason = "0.11% on this task: torchao's 4-bit steps are that far from exact AdamW's"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    saved = recorded(name)
    loss = record.train(*resumed(saved, moments=moments), record.HALF_WAY, record.END)
    assert loss == pytest.approx(saved["final_loss"], rel=0.001)


def test_the_run_would_not_continue_with_a_wrong_state():
    saved = recorded(BNB)
    model, optimizer = resumed(saved)
    for entry in optimizer.state.values():
        entry["exp_avg_sq"] *= 2
    loss = record.train(model, optimizer, record.HALF_WAY, record.END)
    assert loss != pytest.approx(saved["final_loss"], rel=0.002)


@pytest.mark.parametrize("name", [BNB, "torchao-AdamW8bit", "torchao-AdamWFp8"])
@pytest.mark.parametrize("moments", ["fp32", "int8"])
def test_a_second_moment_rounded_to_zero_gives_no_huge_step(name, moments):
    saved = recorded(name)
    second = quantized_adam.parsed(saved["optimizer"]["state"][0])["exp_avg_sq"]
    second.codes[:, ::2] = (second.table == 0).nonzero()[0, 0]
    model, optimizer = resumed(saved, moments=moments)
    optimizer.param_groups[0].update(lr=0.01, eps=1e-12, weight_decay=0)
    model[0].weight.grad = torch.zeros(64, 64)
    optimizer.step()
    assert (model[0].weight - saved["model"]["0.weight"]).abs().max() < 0.02


def test_an_older_bitsandbytes_has_larger_blocks_and_no_nesting():
    new, old = recorded(BNB), recorded(BNB)
    for key in ("absmax1", "absmax2"):
        codes_of(old)[key] = codes_of(old)[key][::8]
        codes_of(new)[key] = codes_of(old)[key].repeat_interleave(8)
    for entry in old["optimizer"]["state"].values():
        entry |= entry.pop("__bnb_optimizer_quant_state__")
    for key in ("alpha", "t_alpha", "t_beta3"):
        del old["optimizer"]["param_groups"][0][key]
    assert_same_run(resumed(old)[1], resumed(new)[1])


def test_adam_takes_the_decay_of_bitsandbytes_and_leaves_the_dict_alone():
    saved = recorded(BNB)
    before = copy.deepcopy(saved)
    (group,) = resumed(saved, leanstep.Adam)[1].param_groups
    assert group["decoupled_weight_decay"] and "alpha" not in group
    assert_same_bits(saved, before)


def test_one_parameter_is_decoded_at_a_time(monkeypatch):
    alive, most, decode = weakref.WeakSet(), [], quantized_adam.Quantized.decoded

    def counted(self):
        alive.add(values := decode(self))
        most.append(len(alive))
        return values

    monkeypatch.setattr(quantized_adam.Quantized, "decoded", counted)
    resumed(recorded(BNB), moments="int8")
    assert most == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda codes, _: codes.pop("state2"), "only Adam and AdamW"),
        (lambda codes, _: codes.pop("absmax1"), "lacks the codes, table or block scales"),
        (lambda codes, _: codes.update(absmax2=torch.ones(5)), "do not fit together"),
        (lambda codes, _: codes.update(qmap1=torch.ones(16)), "do not fit together"),
        (lambda codes, _: codes.update(state2=codes["state2"].view(32, 128)), "has shape"),
        (lambda codes, _: codes.update(unorm_vec=torch.ones(1)), "'unorm_vec'"),
        (lambda _, group: group.update(alpha=5.0), "AdEMAMix"),
    ],
)
def test_what_is_not_adams_state_is_refused(refused, edit, message):
    saved = recorded(BNB)
    optimizer = resumed(saved)[1]
    edit(codes_of(saved), saved["optimizer"]["param_groups"][0])
    with unchanged(optimizer), pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved["optimizer"])
    torch.save(saved, "a.pt")
    refused("convert a.pt b.pt --moments int8", message)


@each_file
def test_inspect_and_convert(run, name):
    shutil.copy(FOLDER / f"{name}.pt", "a.pt")
    out = run("inspect a.pt")
    assert f"AdamW, saved by {name.partition('-')[0]}\nsteps: 100\n" in out
    assert FORMATS[name] in out

    run("convert a.pt b.pt --moments int8")
    converted = torch.load("b.pt", weights_only=True)
    assert_same_run(*(resumed(x, moments="int8")[1] for x in (converted, recorded(name))))

    run("convert a.pt b.pt --to torch")
    converted = torch.load("b.pt", weights_only=True)
    loss = record.train(*resumed(converted, torch.optim.AdamW), record.HALF_WAY, record.END)
    ours = record.train(*resumed(recorded(name)), record.HALF_WAY, record.END)
    assert loss == pytest.approx(ours, rel=1e-5)


def test_inspect_finds_a_scale_that_is_not_finite(run):
    codes_of(saved := recorded(BNB))["absmax1"][3] = torch.nan
    torch.save(saved, "a.pt")
    assert "non-finite: 256 in 'exp_avg'" in run("inspect a.pt", status=3)


LIVE = """
import bitsandbytes.optim as bnb, torchao.optim as ao, torch, leanstep, tiny_gpt

torch.compiler.set_stance("force_eager")
corpus = tiny_gpt.Corpus(tiny_gpt.load_text())
batches = [batch for batch, _ in zip(corpus.batches(size=8), range(300))]

def train(optimizer, start):
    for step in range(start, start + 150):
        optimizer.param_groups[0]["lr"] *= (300 - step) / (301 - step)
        optimizer.zero_grad()
        model(batches[step]).backward()
        optimizer.step()
    return model(corpus.validation).item()

for kind in (bnb.AdamW8bit, bnb.AdamW32bit, ao.AdamW8bit, ao.AdamW4bit, ao.AdamWFp8):
    model = tiny_gpt.TinyGPT(layers=2, width=64)
    train(theirs := kind(model.parameters(), lr=3e-3, weight_decay=0.1), 0)
    ours = leanstep.AdamW(model.parameters(), moments="int8")
    ours.load_state_dict(theirs.state_dict())
    torch.save(model.state_dict(), "half.pt")
    unbroken = train(theirs, 150)
    model.load_state_dict(torch.load("half.pt"))
    print(train(ours, 150) / unbroken - 1)
"""


@pytest.mark.slow
def test_a_language_model_continues_from_the_real_libraries(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # bitsandbytes looks online for kernels
    out = python(
        "-c", LIVE, path=installed(tmp_path / "packages", "bitsandbytes", "torchao")
    ).stdout
    print(out)
    assert list(map(float, out.split())) == pytest.approx([0] * 5, abs=0.001)


def test_a_second_moment_that_ademamix_rounded_to_zero_makes_no_huge_step():
    weight = torch.nn.Parameter(torch.zeros(16, 256))
    stock = reference("AdEMAMix")([weight], optim_bits=8, weight_decay=0)
    weight.grad = torch.full_like(weight, 1e-4)
    weight.grad[:, 0] = 1
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes would compile for a minute
        stock.step()
    stock.state[weight]["state2"][:, 1:] = 0  # the nearest code, which its CPU kernel does not pick
    optimizer = leanstep.AdEMAMix([weight])
    keys = ("exp_avg", "exp_avg_slow", "exp_avg_sq")
    saved = quantized_adam.from_bitsandbytes(stock.state_dict(), keys, optimizer.defaults)
    optimizer.load_state_dict(saved)
    before = weight.detach().clone()
    weight.grad.zero_()
    optimizer.step()
    assert 0 < (weight - before).abs().max() < 2 * optimizer.defaults["lr"]
