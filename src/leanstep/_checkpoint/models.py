"""Puts master weights or their average into a model, or into the model's state dict."""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._distributed.sharding import has_dtensors, is_dtensor, local_part
from leanstep._frameworks.checks import flattened_by
from leanstep._offload.stand_ins import HostValues, StandIn
from leanstep._state.masters import write_weight
from leanstep._state.params import ParamInfo
from leanstep._torch.modes import Uninterrupted, outside_autograd
from leanstep._torch.private import device_types, fsdp_modules, replace_local
from leanstep._torch.tensors import real_view, why_unreadable


def state_dict_with(
    model: nn.Module, trained: Sequence[ParamInfo], value_of: Callable[[ParamInfo], Tensor]
) -> dict[str, Any]:
    """The model's state dict, with the result of `value_of` in place of each trained weight.

    A tied weight is one tensor under all its names.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if framework := flattened_by([info.param for info in trained]):
        raise ValueError(f"under {framework} the optimizer has only pieces of the model's weights")
    infos = {id(info.param): info for info in trained}
    saved = model.state_dict(keep_vars=True)
    names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    # State-dict hooks may save copies and parts of weights. Then any weight may be needed.
    has_derived = any(isinstance(x, Tensor) and id(x) not in names for x in saved.values())
    wanted = infos.keys() & (names if has_derived else map(id, saved.values()))
    if infos and not wanted:
        raise ValueError("the model's state dict has none of this optimizer's parameters")
    values = {key: gatherable(value_of(info)) for key, info in infos.items() if key in wanted}
    if has_derived:  # run the hooks again, on the new values
        replaced = {f"model.{names[key]}": value for key, value in values.items()}
        saved = torch.func.functional_call(_Saver(model), replaced, ())
        _refuse_live_weights(saved, [infos[key] for key in values], names)
    for name, tensor in saved.items():
        if isinstance(tensor, Tensor):
            saved[name] = values[id(tensor)] if id(tensor) in values else tensor.detach()
    return saved


def gatherable(value: Tensor) -> Tensor:
    """The same value, in a form whose ``full_tensor()`` works even if its shard lies on the host.

    NCCL carries only GPU tensors. Moving all shards there would take the memory that offloading has
    saved, so each is fetched when it is used.
    """
    if not is_dtensor(value):
        return value
    local = local_part(value)
    if not local.is_cpu:
        return value
    mesh = value.device_mesh
    if all("cpu" in device_types(group) for group in mesh.get_all_groups()):
        return value
    index = torch.get_device_module(mesh.device_type).current_device()
    device = torch.device(mesh.device_type, index)
    return replace_local(value, StandIn.of(HostValues(local, device), local, device))  # type: ignore[no-any-return]


class _Saver(nn.Module):
    """Returns a model's state dict from `forward`, so that `functional_call` can run it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> dict[str, Any]:
        return self.model.state_dict(keep_vars=True)


def _refuse_live_weights(
    saved: dict[str, Any], infos: list[ParamInfo], registered: Container[int]
) -> None:
    """Raise if a hook has saved a view of a live weight, and so has missed the new value.

    That happens if the hook holds the weight itself, and does not look it up in its module.
    `registered` has the ids of the model's parameters and buffers.
    """
    live = {_address(info.local) for info in infos if info.local.numel()}
    for name, tensor in saved.items():
        is_derived = isinstance(tensor, Tensor) and id(tensor) not in registered
        if is_derived and not why_unreadable(tensor) and _address(tensor) in live:
            raise ValueError(f"a hook saves {name!r} from a weight that it holds on its own")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def swap_in(
    infos: Sequence[ParamInfo],
    value_of: Callable[[ParamInfo], Tensor],
    set_aside: dict[Tensor, Tensor],
) -> None:
    """Overwrite each weight with the result of `value_of`, and keep the old one in `set_aside`.

    `set_aside` is filled along the way, so `swap_back` can undo even a call that has failed.
    """
    drop_copies([info.param for info in infos])
    with outside_autograd():
        for info in infos:
            value = local_part(value_of(info))
            set_aside[info.param] = info.local.to(info.state_device, copy=True)
            write_weight(info.param, value)


def swap_back(set_aside: dict[Tensor, Tensor]) -> None:
    """Restore the weights that `swap_in` has set aside, and empty the dict."""
    with Uninterrupted(), outside_autograd():
        drop_copies(list(set_aside))
        while set_aside:
            write_weight(*set_aside.popitem())


def drop_copies(params: Sequence[Tensor]) -> None:
    """Drop the copies of weights that would go stale when the weights are overwritten.

    Autocast caches cast weights, and FSDP keeps gathered ones until a backward pass.
    """
    torch.clear_autocast_cache()
    if has_dtensors(params):
        for module in fsdp_modules():
            module.reshard()


def without_ties(info: ParamInfo, master: Tensor) -> Tensor:
    """Move a master weight by its last bit wherever a cast would not give the model's weight.

    Half-way between two 16-bit values, torch rounds to the even one and leanstep away from zero.
    """
    wide = real_view(local_part(master))
    visible = real_view(info.local).to(wide.device)
    if wide.dtype == visible.dtype:
        return master
    wide.masked_fill_(visible == 0, 0)  # the master bits of a weight that was zeroed are stale
    is_tie = wide.to(visible.dtype) != visible
    wide[is_tie] = torch.nextafter(wide[is_tie], visible[is_tie].to(wide.dtype))
    return master
