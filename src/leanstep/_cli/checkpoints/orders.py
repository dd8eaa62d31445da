"""Gives converted moments the order in memory that their weights have."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint.saved_groups import described_at
from leanstep._cli.checkpoints import files
from leanstep._cli.checkpoints.saved import SavedOptimizer, SavedParameter
from leanstep._legacy import ORDERS_KEY
from leanstep._state.recognize import recognize
from leanstep._torch.tensors import Order, may_be_channels_last, memory_order


def orders_by_shape(checkpoints: list[Any]) -> dict[files.Shape, set[Order]]:
    """Map each shape in the checkpoints to the memory orders of the tensors with that shape."""
    orders = defaultdict(set)
    for _, weight in files.contents(checkpoints):
        if isinstance(weight, Tensor) and weight.layout is torch.strided and not weight.is_nested:
            orders[tuple(weight.shape)].add(memory_order(weight))
    return orders


def lay_out_like_weights(saved: SavedOptimizer, of_shape: dict[files.Shape, set[Order]]) -> None:
    """Give each moment in `saved.state_dict` its weight's order in memory, or raise if unknown.

    torch's fused steps misread moments that lie in another order than their weight. The order comes
    from the saved group, or else from the moment as it was saved, or else from `of_shape`.
    """
    for parameter in saved.parameters:
        info = parameter.info
        entry = saved.state_dict["state"][parameter.key]
        group = saved.state_dict["param_groups"][info.group]
        recorded = dict(group.get(ORDERS_KEY, ()))
        described = described_at(group, info.position)
        if described is not None and described.shape == info.param.shape:
            recorded[info.position] = described.order
        for moment in info.rule.moments:
            key = moment.key
            shape = tuple(entry[key].shape)
            old = parameter.stored.get(key)
            orders: set[Order]
            if info.position in recorded:
                order = recorded[info.position]
                if order:
                    order = tuple(order)
                orders = {order}
            elif isinstance(old, Tensor) and old.shape == shape and _tells_order(parameter, old):
                orders = {memory_order(old)}
            elif of_shape.get(shape):
                orders = of_shape[shape]
            else:
                orders = set() if may_be_channels_last(shape) else {None}
            if len(orders) != 1:
                raise ValueError(
                    f"the state of {info.name} does not record whether its weight is "
                    "channels_last, which torch's fused step must know; pass --weights with a file "
                    "from torch.save, or load the checkpoint and use export_state_dict()"
                )
            (order,) = orders
            if order:
                permuted = torch.empty_permuted(shape, order, dtype=entry[key].dtype)
                entry[key] = permuted.copy_(entry[key])


def _tells_order(parameter: SavedParameter, moment: Tensor) -> bool:
    """Whether a saved moment has its weight's order. Compact state is contiguous regardless."""
    held = recognize(parameter.info, parameter.entry)
    is_foreign = parameter.stored is not parameter.entry
    rounds = parameter.info.layout.stochastic or any(codec.stochastic for _, codec in held.codecs)
    is_compact = rounds or held.lines or is_foreign
    return not moment.is_sparse and not (is_compact and moment.is_contiguous())
