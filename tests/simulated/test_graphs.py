"""Steps in CUDA graphs, on the simulated device."""

import pytest
import torch
from support.gpu_checks import GUARDED, assert_same, build, captured, set_gradients, train

GPU = torch.device("cuda", 0)


def warmed_up(**options):
    return train(build(GPU, "triton", "SGD", **options), range(1))


def test_a_graph_and_ordinary_steps_each_keep_their_own_numbers(gpu):
    ours, reference = warmed_up(lr=0.5), warmed_up(lr=0.5)
    replay = captured(ours.step)
    ours.param_groups[0]["lr"] = 0.125
    for run, lr in [(ours.step, 0.125), (replay, 0.5), (ours.step, 0.125)]:
        run()
        reference.param_groups[0]["lr"] = lr
        reference.step()
    assert_same(ours, reference)


def test_a_first_step_cannot_be_captured(gpu):
    optimizer = build(GPU, "triton")
    set_gradients(optimizer, 0)
    with pytest.raises(RuntimeError, match="ordinary step just before the capture"):
        captured(optimizer.step)
    assert not optimizer.state


def test_an_edited_loss_scale_is_not_captured_to_be_restored_at_every_replay(gpu):
    optimizer = warmed_up(**GUARDED)
    optimizer.param_groups[0]["dynamic_scale"] = 4.0
    with pytest.raises(RuntimeError, match="edited loss scale"):
        captured(optimizer.step)


@pytest.mark.parametrize("change", ["load", "options"])
def test_a_change_that_leaves_a_graph_behind_warns(gpu, change):
    optimizer = warmed_up()
    captured(optimizer.step)
    with pytest.warns(RuntimeWarning, match="capture it again"):
        if change == "load":
            optimizer.load_state_dict(optimizer.state_dict())
        else:
            optimizer.param_groups[0]["momentum"] = 0.9
            optimizer.step()


def test_last_step_follows_replays_and_an_earlier_one_stays(gpu):
    optimizer = warmed_up(max_grad_norm=1.0)
    replay, earlier = captured(optimizer.step), optimizer.last_step
    optimizer.param_groups[0]["params"][0].grad[0, 0] = torch.inf
    replay()
    assert (earlier.skipped, optimizer.last_step.skipped) == (False, True)
