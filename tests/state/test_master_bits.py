"""Master bits survive what users do to the weights."""

import copy

import pytest
import torch
from support.common import MATRIX, assert_same_bits, gradient, make_weights, train, weights_of

import leanstep

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def trained_model(dtype, **options):
    model = torch.nn.ParameterList(make_weights(dtype=dtype))
    return model, train(leanstep.AdamW(model.parameters(), **options), 3)


def masters(optimizer):
    return list(map(optimizer.master_weight, weights_of(optimizer)))


@each_half
@pytest.mark.parametrize("master_bits", [32, 24])
def test_lamb_moves_a_zeroed_weight_as_in_fp32(backend, dtype, master_bits):
    (narrow,) = make_weights([MATRIX], dtype)
    wide = torch.nn.Parameter(narrow.detach().float())
    ours, reference = (
        leanstep.Lamb([w], lr=0.01, master_bits=master_bits, backend=backend)
        for w in (narrow, wide)
    )
    for step in range(6):
        for weight, optimizer in ((narrow, ours), (wide, reference)):
            if step == 3:
                weight.data.zero_()
            weight.grad = gradient(narrow, step).to(weight.dtype)
            optimizer.step()
    torch.testing.assert_close(ours.master_weight(narrow), wide.detach(), rtol=1e-3, atol=1e-6)


@each_half
@pytest.mark.parametrize("wider", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("saves", [False, True])
def test_a_widened_model_goes_on_from_its_master_weights(dtype, wider, saves):
    model, optimizer = trained_model(dtype)
    before = [master.to(wider) for master in masters(optimizer)]
    reference = leanstep.AdamW([torch.nn.Parameter(master.clone()) for master in before])
    reference.load_state_dict(optimizer.export_state_dict())
    model.to(wider)
    assert_same_bits(masters(optimizer), before)
    if saves:
        model = copy.deepcopy(model)
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), leanstep.AdamW(model.parameters())
        optimizer.load_state_dict(saved)
        assert_same_bits(masters(optimizer), before)
    assert_same_bits(*(train(o, 2, start=3).state_dict()["state"] for o in (optimizer, reference)))
    assert_same_bits(list(model), weights_of(reference))


@each_half
def test_widening_for_a_while_loses_nothing(dtype):
    (model, optimizer), (_, undisturbed) = trained_model(dtype), trained_model(dtype)
    model.float()
    optimizer.state_dict()
    model.to(dtype)
    assert_same_bits(masters(train(optimizer, 1)), masters(train(undisturbed, 1)))


def test_values_written_into_a_widened_weight_stand():
    model, optimizer = trained_model(torch.bfloat16)
    model.float()[0].data[0] = 0.1234567
    assert (optimizer.master_weight(model[0])[0] == torch.tensor(0.1234567)).all()


def test_a_model_with_both_halves_is_widened_rightly():
    model = torch.nn.ParameterList(
        [*make_weights(dtype=torch.bfloat16), *make_weights(dtype=torch.float16)]
    )
    optimizer = train(leanstep.AdamW(model.parameters()), 3)
    before = masters(optimizer)
    model.float()
    assert_same_bits(masters(optimizer), before)


@each_half
@pytest.mark.parametrize("master_bits", [32, 24])
def test_a_round_trip_through_an_fp32_file_keeps_the_masters(dtype, master_bits):
    model, optimizer = trained_model(dtype, master_bits=master_bits)
    optimizer.state[model[0]]["master_residual"][0] = -128  # ties
    if master_bits == 32:
        optimizer.state[model[0]]["master_residual_low"][0] = 0
    saved = optimizer.master_state_dict(model)
    torch.testing.assert_close(list(saved.values()), masters(optimizer), rtol=2**-23, atol=0)

    other, resumed = trained_model(dtype, master_bits=master_bits, lr=0.5)
    other.load_state_dict(saved)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same_bits(masters(resumed), masters(optimizer))


def test_master_state_dict_has_frozen_and_tied_weights_and_buffers():
    layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    model = torch.nn.Sequential(*layers).bfloat16()
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    optimizer = train(leanstep.AdamW(model.parameters()), 2)
    saved = optimizer.master_state_dict(model)
    assert list(saved) == list(model.state_dict())
    assert saved["2.weight"] is saved["0.weight"] and saved["0.weight"].dtype == torch.float32
    for name in ("2.bias", "1.running_var", "1.num_batches_tracked"):
        assert_same_bits(saved[name], model.state_dict()[name])
    assert not any(tensor.requires_grad for tensor in saved.values())
    with pytest.raises(ValueError, match="none of this optimizer's parameters"):
        optimizer.master_state_dict(copy.deepcopy(model))


@each_half
def test_a_widened_model_keeps_its_masters_in_copies_and_in_master_state_dict(dtype):
    model, optimizer = trained_model(dtype)
    before = masters(optimizer)
    model.float()
    assert_same_bits(masters(copy.deepcopy(optimizer)), before)
    assert_same_bits(list(optimizer.master_state_dict(model).values()), before)


@each_half
@pytest.mark.parametrize("widens", [False, True])
def test_a_zeroed_weight_leaves_as_zero(dtype, widens):
    model, optimizer = trained_model(dtype)
    model.to(torch.float32 if widens else dtype)[0].data.zero_()
    assert not optimizer.master_state_dict(model)["0"].any()
