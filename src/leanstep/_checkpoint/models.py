"""A model and its state dict, with the weights as the optimizer knows them."""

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
    """A tied weight is one tensor under all its names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if framework := flattened_by([info.param for info in trained]):
        raise ValueError(f"under {framework} the optimizer has only pieces of the model's weights")
    infos, saved = {id(x.param): x for x in trained}, model.state_dict(keep_vars=True)
    own = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    is_derived = any(isinstance(x, Tensor) and id(x) not in own for x in saved.values())
    wanted = infos.keys() & (own if is_derived else map(id, saved.values()))
    if infos and not wanted:
        raise ValueError("the model's state dict has none of this optimizer's parameters")
    values = {key: gatherable(value_of(info)) for key, info in infos.items() if key in wanted}
    if is_derived:  # hooks make copies and parts of weights, so they must see the new values
        replaced = {f"model.{own[key]}": value for key, value in values.items()}
        saved = torch.func.functional_call(_Saver(model), replaced, ())
        _refuse_live_weights(saved, [infos[key] for key in values], own)
    for name, tensor in saved.items():
        if isinstance(tensor, Tensor):
            saved[name] = values[id(tensor)] if id(tensor) in values else tensor.detach()
    return saved


def gatherable(value: Tensor) -> Tensor:
    """The same value, in a form whose ``full_tensor()`` works even if its shard lies on the host.

    NCCL carries only GPU tensors. Moving all shards there would take the memory that offloading has
    saved, so each is fetched when it is used.
    """
    if not is_dtensor(value) or not (local := local_part(value)).is_cpu:
        return value
    mesh = value.device_mesh
    if all("cpu" in device_types(group) for group in mesh.get_all_groups()):
        return value
    index = torch.get_device_module(mesh.device_type).current_device()
    device = torch.device(mesh.device_type, index)
    return replace_local(value, StandIn.of(HostValues(local, device), local, device))  # type: ignore[no-any-return]


class _Saver(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self) -> dict[str, Any]:
        return self.model.state_dict(keep_vars=True)


def _refuse_live_weights(
    saved: dict[str, Any], infos: list[ParamInfo], own: Container[int]
) -> None:
    """A hook may hold a weight itself, and not look it up in its module."""
    live = {_address(info.local) for info in infos if info.local.numel()}
    for name, tensor in saved.items():
        is_derived = isinstance(tensor, Tensor) and id(tensor) not in own
        if is_derived and not why_unreadable(tensor) and _address(tensor) in live:
            raise ValueError(f"a hook saves {name!r} from a weight that it holds on its own")


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def swap_in(
    infos: Sequence[ParamInfo], value_of: Callable[[ParamInfo], Tensor], own: dict[Tensor, Tensor]
) -> None:
    """Give each weight another value. `own` gets all that `swap_back` needs, even if this fails."""
    drop_copies([info.param for info in infos])
    with outside_autograd():
        for info in infos:
            value = local_part(value_of(info))
            own[info.param] = info.local.to(info.state_device, copy=True)
            write_weight(info.param, value)


def swap_back(own: dict[Tensor, Tensor]) -> None:
    with Uninterrupted(), outside_autograd():
        drop_copies(list(own))
        while own:
            write_weight(*own.popitem())


def drop_copies(params: Sequence[Tensor]) -> None:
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
    wide.masked_fill_(visible == 0, 0)  # beside a weight that was zeroed, master bits are stale
    is_tie = wide.to(visible.dtype) != visible
    wide[is_tie] = torch.nextafter(wide[is_tie], visible[is_tie].to(wide.dtype))
    return master
