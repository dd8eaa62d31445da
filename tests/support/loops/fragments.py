"""What a training loop may do besides forward, backward and step.

A fragment acts alike in every mode. Its keywords name the modes that may refuse a loop because of
it, each with a pattern for the error.
"""

import contextlib
import copy
import io
import math
import pickle

import torch
from torch import nn

from support.loops.training import FRAGMENTS, LAYERS, Fragment

APPLIED = "has applied this gradient already"
LATE_GRADIENT = r"\.grad of .* between backward\(\) and step\(\)"
EDITED = f"{APPLIED}|{LATE_GRADIENT}"
EDITED_ALIAS = f"{EDITED}|was edited through another tensor"
LATE_HOOK = "by a hook after step_in_backward had applied it"
SEVERAL_PASSES = r"ran \d+ times before this step"
READ_LATE = "was read after step_in_backward had updated it"


def fragment(phase, **refusals):
    def register(action):
        FRAGMENTS[action.__name__] = Fragment(action, phase, refusals)
        return action

    return register


def layer_of(use):
    return 0 if use.weight == "gain" else int(use.weight[-1])


def place_of(run, weight):
    """The weight's group and its position there, or two Nones."""
    for group in run.optimizer.param_groups:
        for position, member in enumerate(group["params"]):
            if member is weight:
                return group, position
    return None, None


def group_of(run, use):
    return place_of(run, run.weights[use.weight])[0] or run.optimizer.param_groups[0]


# Accumulation, and other shapes of an iteration


@fragment("start")
def accumulate(run, use):
    run.now.micro_batches += 1
    run.now.declared_micro_batches += 1


@fragment("start")
def accumulate_until_step(run, use):
    run.now.declared_micro_batches += 1


@fragment("start", step_in_backward=f"{SEVERAL_PASSES}|a graph from before an earlier backward")
def accumulate_undeclared(run, use):
    run.now.micro_batches += 1


@fragment("start")
def two_passes_over_one_graph(run, use):
    accumulate(run, use)
    run.now.shares_graph = True


@fragment("start")
def closure(run, use):
    run.now.has_closure = True


@fragment("start", step_in_backward=SEVERAL_PASSES)  # once a later iteration calls step()
def no_step(run, use):
    run.now.needs_step = False


@fragment("start")
def backward_to_some_inputs(run, use):
    run.now.not_among_inputs = use.weight


@fragment("start")
def gradient_penalty(run, use):
    def penalty(loss):
        weight = run.weights[use.weight]
        if not weight.requires_grad or any(run.now.checkpoints.values()):
            return 0
        (grad,) = torch.autograd.grad(loss, weight, create_graph=True, materialize_grads=True)
        return 0.1 * grad.square().sum()

    run.now.penalties.append(penalty)


@fragment("start")
def backward_with_graph(run, use):
    run.now.backward_options["create_graph"] = True


@fragment("before step")
def unrelated_backward(run, use):
    torch.ones((), requires_grad=True).cos().backward()


@fragment("start")
def discard_a_pass(run, use):
    with run.mode.accumulating(run), run.mode.forward_context():
        run.weights[use.weight].cos().add(torch.ones((), requires_grad=True)).sum().backward()
    run.optimizer.zero_grad(set_to_none=not run.zeroes_in_place)


@fragment("start", step_in_backward="some weights and not the others")
def survive_a_failed_pass(run, use):
    def fail(grad):
        raise MemoryError

    early = torch.ones((), requires_grad=True).cos()
    early.register_hook(fail)
    with contextlib.suppress(MemoryError):
        sum((weight * early).sum() for weight in run.weights.values()).backward()
    run.optimizer.zero_grad(set_to_none=not run.zeroes_in_place)


@fragment("end")
def evaluate(run, use):
    with torch.inference_mode():
        run.now.penalties.clear()
        run.now.checkpoints.clear()
        run.now.loss_factor = 1.0
        with run.mode.forward_context():
            run.see("evaluation", run.loss(0))


# Zeroing


@fragment("start")
def zero_in_place(run, use):
    run.now.zero_grad = lambda: run.optimizer.zero_grad(set_to_none=False)


@fragment("before optimizer")
def always_zero_in_place(run, use):
    run.zeroes_in_place = True


@fragment("start")
def zero_through_data(run, use):
    run.now.zero_grad = lambda: [grad.data.zero_() for grad in run.gradients()]


@fragment("start")
def zero_through_the_model(run, use):
    run.now.zero_grad = lambda: nn.ParameterList(run.weights.values()).zero_grad()


@fragment("start")
def zero_at_the_start(run, use):
    run.optimizer.zero_grad(set_to_none=use.weight.startswith("bias"))


@fragment("start")
def zero_flat_gradients(run, use):
    def zero_grad():
        run.kept["flat"].zero_()
        run.optimizer.zero_grad(set_to_none=False)

    if "flat" in run.kept:
        run.now.zero_grad = zero_grad


@fragment("start")
def never_zero(run, use):
    run.now.zero_grad = lambda: None


# The model


@fragment("start")
def checkpoint(run, use):
    run.now.checkpoints[layer_of(use)] = False


@fragment("start", step_in_backward=f"(got more gradient|{READ_LATE}).*use_reentrant=False")
def reentrant_checkpoint(run, use):
    run.now.checkpoints[layer_of(use)] = True


@fragment("start")
def unused_layer(run, use):
    run.now.skipped.update((layer_of(use), micro_batch) for micro_batch in range(9))


@fragment("start")
def layer_only_in_first_pass(run, use):
    run.now.skipped.update((layer_of(use), micro_batch) for micro_batch in range(1, 9))


def _layer_before(use):
    return (layer_of(use) - 1) % LAYERS


def _use_again(run, use, read):
    """Let the layer before the weight's own multiply by `read(weight)`."""
    extras = run.now.extras[_layer_before(use)]
    extras.append(lambda hidden: hidden * read(run.weights[use.weight]))


@fragment("start")
def tied_weight(run, use):
    _use_again(run, use, lambda weight: weight)


def _read_outside_autograd(run, use, read):
    """The read itself explains no refusal, but it does once its layer has a checkpoint."""

    def read_and_note(weight):
        if _layer_before(use) in run.now.checkpoints:
            run.begun.add("checkpointed_read_outside_autograd")
        return read(weight)

    _use_again(run, use, read_and_note)


@fragment("start")
def read_through_data(run, use):
    _read_outside_autograd(run, use, lambda weight: weight.data)


@fragment("start")
def read_through_detach(run, use):
    _read_outside_autograd(run, use, lambda weight: weight.detach())


@fragment("start", step_in_backward=READ_LATE)
def checkpointed_read_outside_autograd(run, use):
    _use_again(run, use, torch.no_grad()(torch.cos))
    run.now.checkpoints.setdefault(_layer_before(use), False)


class _DoublesInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(2)


@fragment("start")
def backward_overwrites_its_gradient(run, use):
    layer = layer_of(use)
    name = f"matrix{layer}"
    run.now.extras[layer].append(lambda x: (_DoublesInPlace.apply(x) + run.weights[name]) * 0.5)


@fragment("start")
def concatenated_weights(run, use):
    def penalty(_):
        return torch.cat([run.weights[f"bias{x}"] for x in range(LAYERS)]).square().mean()

    run.now.penalties.append(penalty)


@fragment("start")
def freeze(run, use):
    run.weights[use.weight].requires_grad_(False)


@fragment("before optimizer")
def frozen_at_first(run, use):
    freeze(run, use)


@fragment("rebuild")
def thaw(run, use):
    for weight in run.weights.values():
        weight.requires_grad_(True)


# Weights and their aliases


@fragment("after step")
def clamp_weight(run, use):
    run.weights[use.weight].data.clamp_(-0.5, 0.5)


@fragment("before step", step_in_backward=r"\) was edited between backward")
def decay_weight_late(run, use):
    with torch.no_grad():
        run.weights[use.weight].mul_(0.9)


@fragment("start")
def assign_weight_data(run, use):
    weight = run.weights[use.weight]
    weight.data = weight.data * 0.9


@fragment("start")
def transpose_weight_memory(run, use):
    weight = run.weights[f"matrix{layer_of(use)}"]
    weight.data = weight.data.t().contiguous().t()


@fragment("start")
def cast_there_and_back(run, use):
    model = nn.ParameterList(run.weights.values())
    dtype = run.weights["gain"].dtype
    model.double().to(dtype)


@fragment("end")
def keep_weight_alias(run, use):
    if use not in run.kept:
        run.kept[use] = run.weights[use.weight].detach()
    run.see("weight's alias", run.kept[use])


@fragment("start")
def flat_weights(run, use):
    weights = list(run.weights.values())
    nn.utils.vector_to_parameters(torch.cat([x.detach().flatten() for x in weights]), weights)


# Parameters and groups


def _successor(run, old, keeps_state):
    new = nn.Parameter(old.detach() * 0.9, old.requires_grad)
    state = run.optimizer.state.pop(old, None)
    if state and keeps_state:
        run.optimizer.state[new] = state
    run.weights.update({name: new for name, weight in run.weights.items() if weight is old})
    return new


@fragment("rebuild")
def replace_one(run, use):
    group, position = place_of(run, run.weights[use.weight])
    if group is not None:
        group["params"][position] = _successor(run, group["params"][position], keeps_state=True)


@fragment("rebuild")
def replace_all_in_their_lists(run, use):
    for group in run.optimizer.param_groups:
        group["params"][:] = [_successor(run, x, keeps_state=False) for x in group["params"]]


@fragment("rebuild")
def replace_all_lists(run, use):
    for group in run.optimizer.param_groups:
        old = group["params"]
        group["params"] = [_successor(run, x, keeps_state=True) for x in old]
        run.kept.setdefault("lists", []).extend([old, group["params"]])


@fragment("rebuild")
def reverse_group(run, use):
    group_of(run, use)["params"].reverse()


@fragment("rebuild")
def leave_or_join(run, use):
    """Take a weight out of its group, or else put it in a new group."""
    weight = run.weights[use.weight]
    group, position = place_of(run, weight)
    weight.grad = None
    if group is None:
        run.optimizer.add_param_group({"params": [weight], "lr": 0.03})
    elif len(group["params"]) > 1:
        del group["params"][position]
        run.optimizer.state.pop(weight, None)


# Options


@fragment("start")
def set_rate(run, use):
    group_of(run, use)["lr"] = 0.02 * run.step


@fragment("start")
def set_decay(run, use):
    group_of(run, use)["weight_decay"] = 0.1 * (run.step % 3)


@fragment("start")
def set_momentum(run, use):
    group = group_of(run, use)
    if "betas" in group:
        group["betas"] = (0.5 + 0.05 * run.step, 0.9)
    elif group["momentum"]:
        group["momentum"] = 0.5 + 0.05 * run.step


@fragment("start")
def flip_maximize(run, use):
    group = group_of(run, use)
    group["maximize"] = not group["maximize"]


@fragment("before step", step_in_backward="'lr' of group . was changed between backward")
def set_rate_late(run, use):
    group_of(run, use)["lr"] *= 0.5


@fragment("before step", step_in_backward="'weight_decay' of group . was changed between backward")
def set_decay_late(run, use):
    group_of(run, use)["weight_decay"] += 0.1


@fragment("end")
def scheduler(run, use):
    if use not in run.kept or run.kept[use].optimizer is not run.optimizer:
        run.kept[use] = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.7)
    run.kept[use].step()


@fragment("rebuild")
def switch_mode(run, use):
    """Turn the mode's own options off, or on again."""
    for name in run.mode.options:
        is_on = run.optimizer.param_groups[0][name]
        for group in run.optimizer.param_groups:
            group[name] = not is_on


# Clips and scalers


@fragment("before step", step_in_backward=APPLIED)
def clip_norm(run, use):
    is_foreach = use.weight.startswith("matrix")
    run.see("norm", nn.utils.clip_grad_norm_(run.weights.values(), 0.3, foreach=is_foreach))


@fragment("before step", step_in_backward=APPLIED)
def clip_largest(run, use):
    run.see("largest", nn.utils.clip_grad_norm_(run.weights.values(), 0.1, math.inf))


@fragment("before step", step_in_backward=APPLIED)
def clip_value(run, use):
    if run.gradients():
        nn.utils.clip_grad_value_(run.weights.values(), 0.05)


def _own_option(run, **options):
    if not run.scaler.is_enabled():
        run.options.update(options, skip_nonfinite=False)


@fragment("before optimizer")
def own_value_clip(run, use):
    if "max_grad_norm" not in run.options:
        _own_option(run, max_grad_value=0.05)


@fragment("before optimizer", step_in_backward="cannot clip by a global norm")
def own_norm_clip(run, use):
    if "max_grad_value" not in run.options:
        _own_option(run, max_grad_norm=0.3)


@fragment("before optimizer")
def own_loss_scale(run, use):
    _own_option(run, loss_scale=4.0)


@fragment("before optimizer", step_in_backward="cannot work with a GradScaler")
def grad_scaler(run, use):
    if not run.options:
        run.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        run.unscales = use.weight.startswith("matrix")


@fragment("start", step_in_backward="cannot work with a GradScaler")
def overflow(run, use):
    if run.scaler.is_enabled():
        run.now.loss_factor = math.inf


# Reading and editing gradients


def _with_gradient(phase, name, edit, **refusals):
    """Register a fragment that calls `edit` with the run and the weight, if that has a gradient."""

    def action(run, use):
        weight = run.weights[use.weight]
        if weight.grad is not None:
            with torch.no_grad():
                edit(run, weight)

    FRAGMENTS[name] = Fragment(action, phase, refusals)


_EDITS = {
    "scale": lambda run, weight: weight.grad.mul_(0.5),
    "divide_data": lambda run, weight: weight.grad.data.div_(3),
    "add_noise": lambda run, weight: weight.grad.add_(run.random(weight.shape), alpha=0.1),
    "add_constant": lambda run, weight: weight.grad.add_(torch.full_like(weight, 0.1)),
    "mask": lambda run, weight: weight.grad[..., None][..., 0].masked_fill_(weight.grad > 0, 0),
    "zero": lambda run, weight: weight.grad.zero_(),
    "drop": lambda run, weight: setattr(weight, "grad", None),
    "reassign": lambda run, weight: setattr(weight, "grad", weight.grad * 2),
    "assign_data": lambda run, weight: setattr(weight.grad, "data", torch.ones_like(weight)),
    "log": lambda run, weight: run.see("gradient", weight.grad.clone()),
}
for _name, _edit in _EDITS.items():
    _with_gradient("before step", f"{_name}_gradient", _edit, step_in_backward=EDITED)
    _with_gradient("between passes", f"{_name}_partial_sum", _edit, step_in_backward=EDITED)


@fragment("before step", step_in_backward=LATE_GRADIENT)
def assign_gradient(run, use):
    weight = run.weights[use.weight]
    weight.grad = torch.full_like(weight, 0.1)


@fragment("start")
def preset_gradient(run, use):
    assign_gradient(run, use)


@fragment("before step")
def log_norms(run, use):
    run.see("norms", [float(grad.norm()) for grad in run.gradients()])


@fragment("before step")
def log_total_norm(run, use):
    run.see("total norm", nn.utils.clip_grad_norm_(run.weights.values(), math.inf))


# Aliases of gradients


def _kept_alias(run, use, alias_of):
    """An alias of the weight's first gradient, which the loop holds from then on."""
    grad = run.weights[use.weight].grad
    if use not in run.kept and grad is not None:
        run.kept[use] = alias_of(grad)
    return run.kept.get(use)


@fragment("before step")
def log_kept_gradient(run, use):
    if (alias := _kept_alias(run, use, lambda grad: grad)) is not None:
        run.see("kept norm", alias.norm())


@fragment("before step", step_in_backward=EDITED_ALIAS)
def scale_kept_data(run, use):
    if (alias := _kept_alias(run, use, lambda grad: grad.data)) is not None:
        alias.mul_(0.5)


@fragment("before step", step_in_backward=EDITED_ALIAS)
def assign_kept_data_later(run, use):
    is_later = use in run.kept
    alias = _kept_alias(run, use, lambda grad: grad)
    if is_later:
        alias.data = torch.full(alias.shape, 0.1, dtype=alias.dtype)


@fragment("before step", step_in_backward=EDITED_ALIAS)
def zero_kept_data_later(run, use):
    is_later = use in run.kept
    alias = _kept_alias(run, use, lambda grad: grad.detach())
    if is_later:
        alias.zero_()


@fragment("between passes")
def keep_partial_sum(run, use):
    if (grad := run.weights[use.weight].grad) is not None:
        run.kept["alias"] = grad.data if use.weight.startswith("bias") else grad


@fragment("start")
def flat_gradients(run, use):
    weights = run.weights.values()
    sizes = [weight.numel() for weight in weights]
    if "flat" not in run.kept:
        run.kept["flat"] = torch.zeros(sum(sizes), dtype=run.weights["gain"].dtype)
        for weight, piece in zip(weights, run.kept["flat"].split(sizes), strict=True):
            weight.grad = piece.view_as(weight)
    run.zeroes_in_place = True


@fragment("before step")
def flat_gradients_are_logged(run, use):
    if "flat" in run.kept:
        run.see("flat gradients", run.kept["flat"])


@fragment("before step", step_in_backward=EDITED_ALIAS)
def flat_gradients_are_negated(run, use):
    if "flat" in run.kept:
        run.kept["flat"].neg_()


# Hooks. One that is set before the optimizer runs before the optimizer's own.


def _hook_fragments(name, on_gradient, first=None, last=None):
    """Register fragments whose hooks call `on_gradient` with the run, the use and the weight."""

    def action(run, use):
        def hook(weight):
            if run.step in use.steps and weight.grad is not None:
                on_gradient(run, use, weight)

        if run.weights[use.weight].requires_grad:
            run.weights[use.weight].register_post_accumulate_grad_hook(hook)

    for place, phase, refusal in (("first", "before", first), ("last", "after", last)):
        refusals = {"step_in_backward": refusal} if refusal else {}
        FRAGMENTS[f"{place}_hook_{name}"] = Fragment(action, f"{phase} optimizer", refusals)


def _keep_data(run, use, weight):
    run.kept["alias"] = weight.grad.data


def _replace_gradient(run, use, weight):
    weight.grad = weight.grad.clamp(-0.05, 0.05)


def _assign_gradient(run, use, weight):
    weight.grad = torch.full_like(weight, 0.1)


def _add_to_gradient(run, use, weight):
    weight.grad.add_(torch.full_like(weight, 0.1))


def _drop_gradient(run, use, weight):
    weight.grad = None


_hook_fragments("scales", lambda run, use, weight: weight.grad.mul_(0.5), last=APPLIED)
_hook_fragments("replaces", _replace_gradient, last=APPLIED)
_hook_fragments("assigns", _assign_gradient, last=LATE_HOOK)
_hook_fragments("drops", _drop_gradient, last=LATE_HOOK)
# If other code holds the gradient's memory, an addition may be noticed there first.
_hook_fragments("adds", _add_to_gradient, last=f"{LATE_HOOK}|was edited through another tensor")
_hook_fragments("zeroes", lambda run, use, weight: weight.grad.zero_(), last=LATE_HOOK)
_hook_fragments("logs", lambda run, use, weight: run.see("hook's norm", weight.grad.norm()))
_hook_fragments("keeps_data", _keep_data)


@fragment("before step", step_in_backward=EDITED_ALIAS)
def divide_kept_alias(run, use):
    if "alias" in run.kept:
        run.kept["alias"].detach().div_(8)


@fragment("after optimizer")
def tensor_hook_scales(run, use):
    if run.weights[use.weight].requires_grad:
        run.weights[use.weight].register_hook(lambda grad: None if grad is None else grad * 0.5)


@fragment("after optimizer", step_in_backward=READ_LATE)
def tensor_hook_reads_another_weight(run, use):
    def hook(grad):
        return None if grad is None else grad * run.weights["gain"].detach().cos()

    if run.weights[use.weight].requires_grad:
        run.weights[use.weight].register_hook(hook)


# Saving and loading


def _through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@fragment("rebuild")
def save(run, use):
    run.kept["saved"] = run.optimizer.state_dict()


@fragment("rebuild")
def reload(run, use):
    run.optimizer.load_state_dict(_through_a_file(run.optimizer.state_dict()))


@fragment("before step", step_in_backward="a checkpoint was loaded between")
def reload_before_step(run, use):
    reload(run, use)


@fragment("between passes")
def reload_between_passes(run, use):
    reload(run, use)


@fragment("rebuild")
def resume_in_new_optimizer(run, use):
    """The earlier optimizer lives on, as it does when a notebook's cell runs again."""
    earlier = run.kept[use] = run.optimizer
    saved = _through_a_file(earlier.state_dict())
    run.build_optimizer([{"params": list(group["params"])} for group in earlier.param_groups])
    run.optimizer.load_state_dict(saved)


@fragment("rebuild")
def rewind(run, use):
    """Save at the first call, and go back to that at the later ones."""
    order = [[id(x) for x in group["params"]] for group in run.optimizer.param_groups]
    if use not in run.kept:
        weights = {name: weight.detach() for name, weight in run.weights.items()}
        saved = _through_a_file((weights, run.optimizer.state_dict()))
        run.kept[use] = order, saved, list(run.weights.values())
    saved_order, (weights, state), _ = run.kept[use]
    if order == saved_order:
        with torch.no_grad():
            for name, values in weights.items():
                run.weights[name].copy_(values)
        run.optimizer.load_state_dict(copy.deepcopy(state))


def _continue_with_copy(run, copy_of):
    for weight in run.weights.values():
        weight.grad = None
    run.weights, run.optimizer = copy_of((run.weights, run.optimizer))


@fragment("rebuild")
def deep_copy(run, use):
    _continue_with_copy(run, copy.deepcopy)


@fragment("rebuild")
def pickled_copy(run, use):
    _continue_with_copy(run, lambda value: pickle.loads(pickle.dumps(value)))


COMPANIONS = {
    "flat_gradients_are_logged": ["flat_gradients"],
    "flat_gradients_are_negated": ["flat_gradients"],
    "zero_flat_gradients": ["flat_gradients"],
    "divide_kept_alias": ["keep_partial_sum", "first_hook_keeps_data", "last_hook_keeps_data"],
    "unused_layer": ["always_zero_in_place", "zero_in_place", "accumulate"],
    "overflow": ["grad_scaler"],
    "thaw": ["freeze", "frozen_at_first"],
    "layer_only_in_first_pass": ["accumulate"],
    "log_kept_gradient": ["always_zero_in_place"],
    "zero_kept_data_later": ["always_zero_in_place"],
    "assign_kept_data_later": ["always_zero_in_place"],
    "replace_all_lists": ["no_step"],
    "replace_all_in_their_lists": ["no_step"],
    **{
        name: ["accumulate"]
        for name, fragment in FRAGMENTS.items()
        if fragment.phase == "between passes"
    },
}
"""Fragments that do little alone, each with those of which one usually comes with it."""
