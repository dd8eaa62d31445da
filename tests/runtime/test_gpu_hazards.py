"""Races and limits that only a GPU has, each shown with a stand-in."""

import contextlib
import types
from itertools import pairwise
from unittest import mock

import pytest
import torch
from lightning.fabric.utilities import optimizer as lightning
from offloading import Event, Stream, stand_in
from ranks import on_ranks
from sharded import place
from support import MATRIX, assert_same_bits, make_weights, normal, train
from torch.distributed.checkpoint import state_dict as dcp

import leanstep
from leanstep._backends import devices, pinned
from leanstep._checkpoint import resharding
from leanstep._distributed import agreement
from leanstep._runtime import transfers

CPU = torch.device("cpu")


def test_a_gradient_on_its_way_to_the_host_is_waited_for(monkeypatch):
    optimizer = leanstep.SGD([weight := torch.zeros(3, requires_grad=True)], lr=1.0)
    copying = types.SimpleNamespace(synchronize=lambda: weight.grad.fill_(5))
    api = types.SimpleNamespace(current_stream=lambda _: copying)
    monkeypatch.setattr(transfers, "_device_api", lambda _: api)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    with optimizer.step_in_backward():
        weight.sum().backward()
    assert weight.tolist() == [-5] * 3


def test_a_gradient_is_dropped_only_after_its_own_stream_has_waited(monkeypatch):
    waits, streams = [], [Stream(), Stream()]
    monkeypatch.setattr(transfers, "WAITING_GRADIENT_BYTES", 40)
    with stand_in():
        side = transfers.SideStream(CPU)
        monkeypatch.setattr(Event, "wait", lambda event, stream: waits.append(stream))
        for stream in streams:
            with transfers._device_api(CPU).stream(stream):
                side.run(lambda: None, 40, None)
    assert streams[0] in waits and streams[1] not in waits


def test_no_event_is_queried_during_a_capture(monkeypatch):
    copy = devices.HostCopy(torch.ones(1))
    copy._event = mock.Mock(query=mock.Mock(side_effect=RuntimeError("illegal in a capture")))
    monkeypatch.setattr(devices, "is_capturing", lambda _: True)
    assert copy.arrived() is None


def test_a_step_waits_for_no_other_optimizers_transfers():
    with stand_in():
        other = train(leanstep.AdamW(make_weights(), offload=True), 1)
        with mock.patch.object(Event, "synchronize") as synchronize:
            train(leanstep.AdamW(make_weights()), 1)
        assert other.state and not synchronize.called


def with_other_matrices():
    weights = [torch.nn.Parameter(place(normal((8, 8 * n), n), "rows")) for n in (1, 2)]
    optimizer, original = leanstep.Muon(weights), agreement.Agreement.all_reduce

    def as_on_a_gpu(self, tensor, group):
        """Nothing is refused at once."""
        with mock.patch.object(self, "_refuse"):
            return original(self, tensor, group)

    for step in range(2):
        for n, weight in enumerate(weights):
            is_absent = step and n == torch.distributed.get_rank()
            weight.grad = None if is_absent else torch.ones_like(weight)
        refused = (
            pytest.raises(RuntimeError, match="differ in") if step else contextlib.nullcontext()
        )
        with mock.patch.object(agreement.Agreement, "all_reduce", as_on_a_gpu), refused:
            optimizer.step()


def test_ranks_with_other_matrices_never_enter_an_all_to_all():
    on_ranks(2, with_other_matrices)


def test_lightnings_resume_leaves_offloaded_state_on_the_host(monkeypatch):
    moved = []
    monkeypatch.setattr(lightning, "move_data_to_device", lambda x, *_, **__: moved.append(x) or x)
    with stand_in():
        weights = make_weights([MATRIX, (7,)])
        groups = [{"params": weights[:1], "offload": True}, {"params": weights[1:]}]
        optimizer = train(leanstep.AdamW(groups), 1)
        optimizer.load_state_dict(optimizer.state_dict())
        lightning._optimizer_to_device(optimizer, CPU)
        assert {x.shape for x in moved if x.dim()} == {(7,)}
        assert len(optimizer.state.items()) == 2


def test_pinned_memory_outlasts_copies_from_it():
    with stand_in() as device:
        tensor, seen = pinned.pinned_zeros(torch.Size([9]), torch.uint8, CPU), []
        with mock.patch.object(pinned, "_synchronize", lambda _: seen.append(len(device.pinned))):
            del tensor
        assert seen == [1] and not device.pinned


class OnTheDevice(torch.Tensor):
    device, is_cpu = torch.device("cuda"), False

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def test_a_full_state_dict_loads_beside_offloaded_state():
    def built():
        model = torch.nn.Linear(130, 33)
        groups = [{"params": [model.weight], "offload": True}, {"params": [model.bias]}]
        return model, leanstep.AdamW(groups)

    def saved_entry(info, *args, original=resharding.saved_entry):
        entry = original(info, *args)
        return {
            k: x if info.offloaded or not x.dim() else x.as_subclass(OnTheDevice)
            for k, x in entry.items()
        }

    options = dcp.StateDictOptions(full_state_dict=True)
    with stand_in():
        (model, first), second = built(), built()
        saved = dcp.get_optimizer_state_dict(model, train(first, 2), options=options)
        with mock.patch.object(resharding, "saved_entry", saved_entry):
            dcp.set_optimizer_state_dict(*second, saved, options=options)
        assert_same_bits(second[1].state_dict()["state"], first.state_dict()["state"])


def test_many_tensors_take_few_mappings_and_little_more_memory():
    with stand_in() as device:
        sizes = [256 << n % 7 for n in range(70_000)]
        tensors = [pinned.pinned_zeros(torch.Size([n]), torch.uint8, CPU) for n in sizes]
        assert len(device.pinned) < 4000 and sum(device.pinned.values()) < 1.05 * sum(sizes)
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in tensors)
        assert all(map(pinned.is_pinned, tensors))
        starts = sorted((x.data_ptr(), x.nbytes) for x in tensors)
        assert all(at + size <= following for (at, size), (following, _) in pairwise(starts))
        del tensors
        assert not device.pinned
