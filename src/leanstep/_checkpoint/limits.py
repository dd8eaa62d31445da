"""Refuses a small file that would unfold into endless work."""

import io
import pickletools
import zipfile
from collections.abc import Iterable
from typing import IO, Any

import torch
from torch import Tensor

DEEPEST = 100
GROWTH = 100
"""How many times its own size a file may stand for, beyond what is always allowed."""
_ITEMS_ALLOWED, _BYTES_ALLOWED = 1 << 20, 1 << 28
_FILLS = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_PAIRS, _SETS = {"DICT", "SETITEM", "SETITEMS"}, {"ADDITEMS", "FROZENSET"}
_LEGACY_PICKLES = 4  # torch's older format has three small ones before the object's


class TooLarge(ValueError):
    """The message speaks of the file as "it"."""


def check_pickle(file: IO[bytes], only_keys: bool = False) -> None:
    """Before unpickling, which would itself hash a key of any depth. Reads to the pickle's end."""
    root, keys, count = _outline(file)
    unfolded: dict[int, tuple[int, int]] = {}

    def measure(node: list[Any], depth: int) -> tuple[int, int]:
        if id(node) not in unfolded and depth <= DEEPEST:
            unfolded[id(node)] = 0, 0  # where it holds itself
            parts = [measure(part, depth + 1) for part in node if part]
            height = 1 + max((height for _, height in parts), default=0)
            unfolded[id(node)] = len(node) + sum(items for items, _ in parts), height
        if depth > DEEPEST or unfolded[id(node)][1] > DEEPEST:
            raise TooLarge(f"it is nested more than {DEEPEST} deep")
        return unfolded[id(node)]

    if measure(keys if only_keys else root + keys, 0)[0] > _ITEMS_ALLOWED + GROWTH * count:
        raise TooLarge(f"it repeats its own parts more than {GROWTH} times over")


def _outline(file: IO[bytes]) -> tuple[list[Any], list[Any], int]:
    """Each object as the list of its parts: the whole and all keys. Also the number of opcodes."""
    stack, keys = list[list[Any]](), list[list[Any]]()
    marks, memo, count = list[int](), dict[Any, list[Any]](), 0
    for opcode, argument, _ in pickletools.genops(file):
        name, taken, count = opcode.name, opcode.stack_before, count + 1
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        elif name != "STOP":
            has_mark = pickletools.markobject in taken
            start = marks.pop() if has_mark else len(stack) - len(taken) + (name in _FILLS)
            parts, stack[start:] = stack[start:], []
            keys += parts[::2] if name in _PAIRS else parts if name in _SETS else ()
            if name in _FILLS:
                stack[-1] += parts
            elif opcode.stack_after:
                stack.append(parts)
    return stack, keys, count


def check_saved(file: IO[bytes]) -> None:
    """For what `torch.save` wrote. Leaves `file` at its start."""
    size = file.seek(0, 2)
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_bytes(sum(record.file_size for record in archive.infolist()), size)
            for record in archive.infolist():
                if record.filename.lower().endswith("data.pkl"):
                    del record.CRC  # which torch may have left out
                    check_pickle(io.BytesIO(archive.read(record)))
    else:
        file.seek(0)
        for _ in range(_LEGACY_PICKLES):
            if file.tell() < size:
                check_pickle(file)
    file.seek(0)


def check_tensors(saved: object, size: int) -> None:
    """A stride of 0 lets a few bytes stand for any number of elements."""
    check_bytes(sum(map(_dense_bytes, _tensors([saved], set()))), size)


def check_bytes(claimed: int, size: int) -> None:
    if claimed > _BYTES_ALLOWED + GROWTH * size:
        raise TooLarge(f"it claims {claimed:,} bytes, more than {GROWTH} times its own size")


def _dense_bytes(tensor: Tensor) -> int:
    """A sparse tensor is meant to be far smaller than its shape."""
    return tensor.numel() * tensor.element_size() // (1 if tensor.layout is torch.strided else 1024)


def _tensors(values: Iterable[Any], outer: set[int]) -> Iterable[Tensor]:
    for value in (x for x in values if id(x) not in outer):
        if isinstance(value, Tensor):
            yield value
        inner = vars(value) if isinstance(value, Tensor) else value
        if isinstance(inner, dict | list | tuple) and inner:
            parts = inner.values() if isinstance(inner, dict) else inner
            yield from _tensors(parts, outer | {id(value)})
