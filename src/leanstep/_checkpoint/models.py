"""A model's state dict with the weights as the optimizer knows them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._backends.tensors import real_view
from leanstep._distributed.sharding import local_part
from leanstep._state.params import ParamInfo


def state_dict_with(
    model: nn.Module, infos: Mapping[int, ParamInfo], value_of: Callable[[ParamInfo], Tensor]
) -> dict[str, Any]:
    """`infos` go by their parameters' ids. A tied weight is one tensor under all its names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    result, values = model.state_dict(keep_vars=True), dict[int, Tensor]()
    for name, tensor in result.items():
        if id(tensor) in infos and id(tensor) not in values:
            values[id(tensor)] = value_of(infos[id(tensor)])
        if isinstance(tensor, Tensor):
            result[name] = values[id(tensor)] if id(tensor) in values else tensor.detach()
    if infos and not values:
        raise ValueError("the model's state dict has none of this optimizer's parameters")
    return result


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
