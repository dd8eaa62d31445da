"""Graph capture, with a recorder on the CPU in the place of CUDA's."""

import sys

import pytest
import torch
from gpu_checks import CPU, GUARDED, assert_same, build, graph_capture, set_gradients, train
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from leanstep._backends import devices
from leanstep._optimizers import options as shared

pytest.importorskip("triton")

from leanstep._backends.triton_kernels.launch import TritonBackend
from leanstep._backends.triton_kernels.runtime import Interpreted

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    """As in CUDA, a capture writes nothing and may read nothing, and a replay runs no host code."""

    recording = None

    def __init__(self, action):
        super().__init__()
        self.work = []
        Graph.recording = self
        try:
            with self:
                action()
        finally:
            Graph.recording = None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        def run():
            return operation(*args, **(kwargs or {}))

        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert operation is aten.index.Tensor or not waits & {*operation.tags}, operation
        if operation._schema.is_mutable:
            self.work.append(run)
            return args[0]
        result = run()
        if operation is aten.lift_fresh.default:  # host numbers, which a replay uploads again
            numbers = result.clone()
            self.work.append(lambda: result.copy_(numbers))
        elif isinstance(result, Tensor) and not operation.is_view:
            self.work.append(lambda: result.copy_(run()))
        return result

    @torch.inference_mode()  # as the step that was recorded
    def __call__(self):
        for run in self.work:
            run()


class Recordable(Interpreted):
    def kernel(self, name, source):
        kernel = super().kernel(name, source)

        def launch(*args, **tiles):
            def run():
                with self.active():
                    kernel(*args, **tiles)

            if Graph.recording is None:
                kernel(*args, **tiles)
            else:
                Graph.recording.work.append(run)

        return launch


@pytest.fixture(autouse=True)
def cpu_as_a_gpu(monkeypatch, use_backend):
    use_backend(TritonBackend(Recordable(), checks=False))
    original, checked = devices.is_capturing, shared.scheduled
    for name, module in list(sys.modules.items()):
        if name.startswith("leanstep.") and vars(module).get("is_capturing") is original:
            monkeypatch.setattr(module, "is_capturing", lambda device: Graph.recording is not None)
    # On a GPU a tensor lr is passed on unread.
    monkeypatch.setattr(
        shared, "scheduled", lambda lr, *rest: lr if torch.is_tensor(lr) else checked(lr, *rest)
    )


def warmed_up(**options):
    return train(build(CPU, "triton", "SGD", **options), range(1))


def test_replays_follow_a_tensor_lr_between_ordinary_steps():
    graph_capture(CPU, Graph)


def test_a_graph_and_ordinary_steps_each_keep_their_own_numbers():
    ours, reference = warmed_up(lr=0.5), warmed_up(lr=0.5)
    replay = Graph(ours.step)
    ours.param_groups[0]["lr"] = 0.125
    for run, lr in [(ours.step, 0.125), (replay, 0.5), (ours.step, 0.125)]:
        run()
        reference.param_groups[0]["lr"] = lr
        reference.step()
    assert_same(ours, reference)


def test_a_first_step_cannot_be_captured():
    optimizer = build(CPU, "triton")
    set_gradients(optimizer, 0)
    with pytest.raises(RuntimeError, match="ordinary step just before the capture"):
        Graph(optimizer.step)
    assert not optimizer.state


def test_an_edited_loss_scale_is_not_captured_to_be_restored_at_every_replay():
    optimizer = warmed_up(**GUARDED)
    optimizer.param_groups[0]["dynamic_scale"] = 4.0
    with pytest.raises(RuntimeError, match="edited loss scale"):
        Graph(optimizer.step)


@pytest.mark.parametrize("change", ["load", "options"])
def test_a_change_that_leaves_a_graph_behind_warns(change):
    optimizer = warmed_up()
    Graph(optimizer.step)
    with pytest.warns(RuntimeWarning, match="capture it again"):
        if change == "load":
            optimizer.load_state_dict(optimizer.state_dict())
        else:
            optimizer.param_groups[0]["momentum"] = 0.9
            optimizer.step()


def test_last_step_follows_replays_and_an_earlier_one_stays():
    optimizer = warmed_up(max_grad_norm=1.0)
    replay, earlier = Graph(optimizer.step), optimizer.last_step
    optimizer.param_groups[0]["params"][0].grad[0, 0] = torch.inf
    replay()
    assert (earlier.skipped, optimizer.last_step.skipped) == (False, True)
