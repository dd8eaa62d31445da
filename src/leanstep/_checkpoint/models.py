"""A model and its state dict, with the weights as the optimizer knows them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._backends.tensors import real_view
from leanstep._compat import fsdp_modules
from leanstep._distributed.sharding import has_dtensors, local_part
from leanstep._runtime.modes import Uninterrupted, outside_autograd
from leanstep._state.params import ParamInfo


def state_dict_with(
    model: nn.Module, trained: Sequence[ParamInfo], value_of: Callable[[ParamInfo], Tensor]
) -> dict[str, Any]:
    """A tied weight is one tensor under all its names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    infos = {id(info.param): info for info in trained}
    result, values = model.state_dict(keep_vars=True), dict[int, Tensor]()
    for name, tensor in result.items():
        if id(tensor) in infos and id(tensor) not in values:
            values[id(tensor)] = value_of(infos[id(tensor)])
        if isinstance(tensor, Tensor):
            result[name] = values[id(tensor)] if id(tensor) in values else tensor.detach()
    if infos and not values:
        raise ValueError("the model's state dict has none of this optimizer's parameters")
    return result


def swap_in(
    infos: Sequence[ParamInfo], value_of: Callable[[ParamInfo], Tensor], own: dict[Tensor, Tensor]
) -> None:
    """Give each weight another value. `own` gets all that `swap_back` needs, even if this fails."""
    _drop_copies([info.param for info in infos])
    with outside_autograd():
        for info in infos:
            value = local_part(value_of(info))
            own[info.param] = info.local.to(info.state_device, copy=True)
            _write(info.param, value)


def swap_back(own: dict[Tensor, Tensor]) -> None:
    with Uninterrupted(), outside_autograd():
        _drop_copies(list(own))
        while own:
            _write(*own.popitem())


def _write(param: Tensor, local: Tensor) -> None:
    with torch.inference_mode():
        local_part(param).data.copy_(local)
        torch.autograd.graph.increment_version(param)


def _drop_copies(params: Sequence[Tensor]) -> None:
    """Autocast keeps cast weights, and FSDP gathered ones until a backward pass."""
    torch.clear_autocast_cache()
    if has_dtensors(params):
        for module in fsdp_modules():
            module.reshard()


def without_ties(info: ParamInfo, master: Tensor) -> Tensor:
    """Move a master weight by its last bit wherever a cast would not give the model's weight.

    Half-way between two 16-bit values, torch takes the even one and we the one further from zero.
    """
    wide = real_view(local_part(master))
    visible = real_view(info.local).to(wide.device)
    if wide.dtype == visible.dtype:
        return master
    wide *= visible.any()  # beside a weight that was zeroed, master bits are stale
    is_tie = wide.to(visible.dtype) != visible
    wide[is_tie] = torch.nextafter(wide[is_tie], visible[is_tie].to(wide.dtype))
    return master
