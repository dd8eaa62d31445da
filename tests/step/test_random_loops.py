"""Loops that are composed of fragments give torch's result, or a refusal that they explain.

`make loops` runs more of them. CONTRIBUTING.md says how.
"""

from collections import Counter

import pytest
from support.loops.checking import check, draw, report
from support.loops.modes import MODES
from support.loops.training import FRAGMENTS, Loop, Use

SEEDS = range(260)


def test_random_loops():
    counts = {name: Counter() for name in MODES}
    for seed in SEEDS:
        for name, mode in MODES.items():
            outcome = check(draw(seed), mode)
            assert outcome.kind != "failed", report(seed, mode, outcome)
            counts[name][outcome.kind] += 1
    for name, mode in MODES.items():
        valid = len(SEEDS) - counts[name]["invalid"]
        assert valid >= 0.95 * len(SEEDS)
        assert counts[name]["equal"] >= mode.least_share * valid, name


def test_the_seeds_use_every_fragment():
    assert {use.fragment for seed in SEEDS for use in draw(seed).uses} == set(FRAGMENTS)


def loop(*fragments, weight="bias2", **settings):
    """A loop in which each fragment always acts, unless it comes with its iterations."""
    pairs = [(x, range(4)) if isinstance(x, str) else x for x in fragments]
    return Loop(tuple(Use(name, weight, tuple(steps)) for name, steps in pairs), **settings)


IN_BACKWARD = pytest.mark.parametrize("mode", ["step_in_backward", "both"])
EQUAL = {
    "an unused weight steps with its zeroed gradient": loop(
        "zero_in_place", ("unused_layer", [1, 2]), rule="adamw"
    ),
    "and so it does after micro-batches": loop(
        "zero_in_place", ("unused_layer", [1, 2]), "accumulate", rule="adamw"
    ),
    "and when step() applies the gradients": loop(
        "zero_in_place", ("unused_layer", [1, 2]), "accumulate_until_step", rule="adamw"
    ),
    "a gradient that is kept and zeroed follows the next one": loop(
        "zero_in_place", "log_kept_gradient"
    ),
    "and so it does after the model was cast": loop(
        "always_zero_in_place",
        ("cast_there_and_back", [2]),
        ("log_kept_gradient", [0, 2]),
        dtype="float32",
    ),
    "and after its data was assigned in an ordinary step": loop(
        "always_zero_in_place",
        ("log_kept_gradient", [1, 3]),
        ("assign_data_gradient", [2]),
        ("switch_mode", [0, 1, 2]),
        weight="gain",
    ),
    "an alias stays behind when the gradient gets other data": loop(
        "always_zero_in_place",
        ("accumulate_until_step", [1]),
        ("assign_data_gradient", [1]),
        ("zero_kept_data_later", [0, 1]),
        steps=2,
    ),
    "a flat buffer gets every step's gradients": loop(
        "flat_gradients", "flat_gradients_are_logged"
    ),
    "and so it does under a hook that replaces the first": loop(
        "flat_gradients", "flat_gradients_are_logged", "first_hook_replaces", weight="gain"
    ),
    "a hook keeps a gradient and leaves it alone": loop("first_hook_keeps_data"),
    "lists that the loop holds are replaced": loop("replace_all_lists", "no_step"),
    "a copy's parameters are replaced": loop(
        "pickled_copy", "replace_all_in_their_lists", "no_step"
    ),
    "a new optimizer takes a replaced parameter over": loop(
        "replace_one", "resume_in_new_optimizer"
    ),
    "an earlier optimizer leaves its successor's gradients alone": loop(
        ("resume_in_new_optimizer", [2]), ("flat_gradients", [3]), "unrelated_backward", "freeze"
    ),
    "the option is switched off before micro-batches": loop(("switch_mode", [1]), "accumulate"),
    "a hook drops a gradient that waits": loop("last_hook_drops", bucket=1 << 21),
    "a pass creates a graph": loop("zero_in_place", "backward_with_graph"),
    "a pass creates a graph in a loop without step()": loop("no_step", "backward_with_graph"),
}


@IN_BACKWARD
@pytest.mark.parametrize("case", EQUAL)
def test_a_loop_gives_torchs_result(case, mode):
    assert check(EQUAL[case], MODES[mode]) == ("equal", "")


def test_a_kept_gradient_with_other_data_outlives_a_cast_of_cast_weights():
    kept = loop(
        "always_zero_in_place",
        ("assign_data_gradient", [1]),
        ("cast_there_and_back", [2]),
        ("log_kept_gradient", [0, 2]),
        weight="matrix2",
    )
    assert check(kept, MODES["cast_weights"]) == ("equal", "")


THROUGH_ALIAS = "edited through another tensor"
READ_LATE = "was read after"
REFUSED = {
    "data that an earlier hook kept": (
        loop("first_hook_keeps_data", "divide_kept_alias"),
        THROUGH_ALIAS,
    ),
    "data that a later hook kept": (
        loop("last_hook_keeps_data", "divide_kept_alias", bucket=1 << 21),
        THROUGH_ALIAS,
    ),
    "a partial sum that was kept": (
        loop("accumulate", "keep_partial_sum", "divide_kept_alias"),
        THROUGH_ALIAS,
    ),
    "a flat buffer in a later step": (
        loop("flat_gradients", ("flat_gradients_are_negated", [2])),
        THROUGH_ALIAS,
    ),
    "an alias from an earlier step": (loop("zero_in_place", "zero_kept_data_later"), THROUGH_ALIAS),
    "the data of a gradient from an earlier step": (
        loop("zero_in_place", "assign_kept_data_later"),
        THROUGH_ALIAS,
    ),
    "the data of a sum of micro-batches from an earlier step": (
        loop("zero_in_place", ("accumulate_until_step", [0]), "assign_kept_data_later"),
        THROUGH_ALIAS,
    ),
    "the data of a flat buffer's piece": (
        loop("flat_gradients", "assign_kept_data_later"),
        THROUGH_ALIAS,
    ),
    "a hook adds too late": (loop("last_hook_adds"), "added to by a hook"),
    "a hook drops too late": (loop("last_hook_drops", "no_step"), "set to None by a hook"),
    "a checkpoint reads a weight": (loop("checkpointed_read_outside_autograd"), READ_LATE),
    "a reentrant checkpoint reads a weight": (
        Loop(
            (
                Use("reentrant_checkpoint", "bias1", (0, 1)),
                Use("read_through_detach", "bias2", (0, 1)),
            )
        ),
        READ_LATE,
    ),
    "a hook reads another weight": (loop("tensor_hook_reads_another_weight"), READ_LATE),
    "a graph that a step has outdated": (
        loop("two_passes_over_one_graph", "accumulate_undeclared"),
        "a graph from before an earlier backward()",
    ),
    "a weight is edited before step()": (loop("decay_weight_late"), "was edited between"),
    "micro-batches after a failed pass, and a step that is skipped": (
        loop("survive_a_failed_pass", "accumulate_until_step", "grad_scaler", "overflow", steps=1),
        "some weights and not the others",
    ),
    "a load before step()": (loop("reload_before_step"), "a checkpoint was loaded"),
}


@IN_BACKWARD
@pytest.mark.parametrize("case", REFUSED)
def test_a_loop_is_refused(case, mode):
    refused, cause = REFUSED[case]
    kind, message = check(refused, MODES[mode])
    assert kind == "refused", message
    assert cause in message
