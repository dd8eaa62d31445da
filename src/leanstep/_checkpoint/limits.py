"""Refuses a small file that would take unbounded time or memory to open."""

import io
import pickletools
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import torch
from torch import Tensor

DEEPEST = 100
GROWTH = 100
"""How many times its own size a file may expand to, beyond what is always allowed."""
_ITEMS_ALLOWED = 1 << 20
_BYTES_ALLOWED = 1 << 28
# Pickle's opcodes that add to an object on the stack, that take keys and values in turn, and that
# take the members of a set.
_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_PAIRS = {"DICT", "SETITEM", "SETITEMS"}
_SETS = {"ADDITEMS", "FROZENSET"}
_LEGACY_PICKLES = 5  # torch's older format has three small ones before the object's, and one after

_Node = list[Any]
"""A pickled object, reduced to the list of the nodes that it is made of."""


class TooLarge(ValueError):
    """A file exceeds a limit. The message calls the file "it", so the caller must name it."""


def check_pickle(file: IO[bytes], only_keys: bool = False) -> None:
    """Raise if a pickle is nested too deeply or repeats its parts too often. Reads to its end.

    Call it before unpickling, which would itself hash a key of any depth. With `only_keys`, only
    what is hashed is checked: the keys of dicts and the members of sets.
    """
    root, keys, opcode_count = _outline(file)
    measured: dict[int, tuple[int, int]] = {}

    def measure(node: _Node, depth: int) -> tuple[int, int]:
        """The node's number of items, in which a shared part counts each time, and its height."""
        if id(node) not in measured and depth <= DEEPEST:
            measured[id(node)] = 0, 0  # ends the recursion if the node contains itself
            parts = [measure(part, depth + 1) for part in node if part]
            height = 1 + max((height for _, height in parts), default=0)
            measured[id(node)] = len(node) + sum(items for items, _ in parts), height
        if depth > DEEPEST or measured[id(node)][1] > DEEPEST:
            raise TooLarge(f"it is nested more than {DEEPEST} deep")
        return measured[id(node)]

    item_count, _ = measure(keys if only_keys else root + keys, 0)
    if item_count > _ITEMS_ALLOWED + GROWTH * opcode_count:
        raise TooLarge(f"it repeats its own parts more than {GROWTH} times over")


def _outline(file: IO[bytes]) -> tuple[list[_Node], list[_Node], int]:
    """Run a pickle's stack machine on nodes in place of objects.

    Returns the final stack, the nodes of all that would be hashed, and the number of opcodes.
    """
    stack: list[_Node] = []
    keys: list[_Node] = []
    marks: list[int] = []
    memo: dict[Any, _Node] = {}
    opcode_count = 0
    for opcode, argument, _ in pickletools.genops(file):
        opcode_count += 1
        name = opcode.name
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name != "STOP":
            if pickletools.markobject in opcode.stack_before:
                start = marks.pop()
            else:
                start = len(stack) - len(opcode.stack_before)
                if name in _FILLS:
                    start += 1  # the object that is filled stays on the stack
            parts = stack[start:]
            del stack[start:]
            if name in _PAIRS:
                keys += parts[::2]
            elif name in _SETS:
                keys += parts
            if name in _FILLS:
                stack[-1] += parts
            elif opcode.stack_after:
                stack.append(parts)
    return stack, keys, opcode_count


def check_saved(file: IO[bytes]) -> None:
    """Raise if a file from `torch.save` exceeds a limit. Leaves `file` at its start."""
    size = file.seek(0, io.SEEK_END)
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_bytes(sum(record.file_size for record in archive.infolist()), size)
            for record in archive.infolist():
                if record.filename.lower().endswith("data.pkl"):
                    del record.CRC  # so that zipfile skips it: torch may not have written one
                    check_pickle(io.BytesIO(archive.read(record)))
    else:
        file.seek(0)
        for _ in range(_LEGACY_PICKLES):
            if file.tell() < size:
                check_pickle(file)
    file.seek(0)


def check_tensors(saved: object, size: int) -> None:
    """Raise if the tensors in `saved` have far more elements than a file of `size` bytes holds.

    A stride of 0 lets a few bytes stand for any number of elements.
    """
    check_bytes(sum(map(_dense_bytes, _tensors([saved], set()))), size)


def check_bytes(claimed: int, size: int) -> None:
    if claimed > _BYTES_ALLOWED + GROWTH * size:
        raise TooLarge(f"it claims {claimed:,} bytes, more than {GROWTH} times its own size")


def _dense_bytes(tensor: Tensor) -> int:
    """The bytes that the tensor's shape claims, with an allowance if it is sparse."""
    nbytes = tensor.numel() * tensor.element_size()
    if tensor.layout is torch.strided:
        return nbytes
    return nbytes // 1024  # a sparse tensor is meant to be far smaller than its shape


def _tensors(values: Iterable[Any], outer: set[int]) -> Iterable[Tensor]:
    """All tensors in nested containers, and in the attributes of tensors.

    `outer` has the ids of the containers around `values`, so that a cycle is followed only once.
    """
    for value in values:
        if id(value) in outer:
            continue
        if isinstance(value, Tensor):
            yield value
        inner = vars(value) if isinstance(value, Tensor) else value
        if isinstance(inner, dict | list | tuple) and inner:
            parts = inner.values() if isinstance(inner, dict) else inner
            yield from _tensors(parts, outer | {id(value)})
