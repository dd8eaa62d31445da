"""How a rule declares what it keeps from step to step."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias, get_args

Extent: TypeAlias = Literal["element", "row", "column", "tensor", "group", "step"]

FORMATS_BY_PRECISION = ("int4", "int8", "bf16", "fp16", "int16", "weight", "fp32")
FACTORED = "factored"


@dataclass(frozen=True)
class State:
    """Something that a rule keeps. Its memory, sharding, offload and saving follow from this.

    Attributes:
        key: Its key in a parameter's state or, if it `is_in_groups`, in the parameter groups.
        per: Whether it has one value for each ``"element"``, ``"row"``, ``"column"``, ``"tensor"``
            or ``"group"``, or one for the whole ``"step"``.
        first: The value that the first step reads. It is a number or, with ``per="element"``, may
            be ``"weight"``.
        formats: With ``per="element"``, the formats in which it may be stored. It gets the one that
            ``moments`` asks for, or else the next more precise one. Rows and columns are kept in
            fp32, and single numbers in fp64.
    """

    key: str
    _: KW_ONLY
    per: Extent = "element"
    first: float | Literal["weight"] = 0.0
    formats: tuple[str, ...] = ("fp32",)

    def __post_init__(self) -> None:
        if not (isinstance(self.key, str) and self.key.isidentifier()):
            raise ValueError(f"the key of a rule's state must be a Python name, not {self.key!r}")
        if self.per not in get_args(Extent):
            raise ValueError(f"per must be one of {get_args(Extent)}, not {self.per!r}")
        is_number = isinstance(self.first, int | float) and math.isfinite(self.first)
        if not (is_number or (self.first, self.per) == ("weight", "element")):
            raise ValueError(f"{self.key!r} cannot start at {self.first!r} for each {self.per}")
        known = (*FORMATS_BY_PRECISION, FACTORED) if self.per == "element" else ("fp32",)
        if not (isinstance(self.formats, tuple) and set(self.formats) <= set(known)):
            raise ValueError(f"the formats of {self.key!r} must be a tuple out of {known}")

    @property
    def is_in_groups(self) -> bool:
        """Whether the parameter groups hold it, and not the parameters' state."""
        return self.per in ("group", "step")


@dataclass(frozen=True)
class Moment(State):
    """An average over gradients, for each element. By default it takes any plain or compact format.

    Attributes:
        second: Whether it is an average of squares, and so never negative. It then gets the second
            format of ``moments``, which may be ``"factored"`` if `formats` lists that.
        scaled_by: The second moment whose root the rule divides this one by. Integer formats then
            store the quotient, which is more accurate.
    """

    second: bool = False
    scaled_by: Moment | None = None
    _: KW_ONLY
    formats: tuple[str, ...] = ("fp32", "bf16", "fp16", "int8", "int4")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per != "element":
            raise ValueError(f"a Moment is kept for each element; make {self.key!r} a State")
        if self.scaled_by is not None and (self.second or not is_second(self.scaled_by)):
            raise ValueError(f"{self.key!r} must be a first moment, and scaled_by a second Moment")


def is_second(state: State) -> bool:
    """Whether `state` is a second moment."""
    return isinstance(state, Moment) and state.second


def divisor_of(state: State) -> Moment | None:
    """The second moment by whose root the rule divides `state`, if there is one."""
    return state.scaled_by if isinstance(state, Moment) else None
