"""Tells parameters that compute as torch's own do from other libraries' subclasses."""

from torch import Tensor, nn


class OrdinaryParameter(nn.Parameter):
    """The base of leanstep's subclasses that change nothing about a parameter's arithmetic."""


def is_ordinary_parameter(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or isinstance(tensor, OrdinaryParameter)


def is_ordinary_tensor(tensor: Tensor) -> bool:
    return type(tensor) is Tensor or is_ordinary_parameter(tensor)
