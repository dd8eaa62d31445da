"""Handles of torch's hooks."""

from torch.utils.hooks import RemovableHandle


def remove_hooks(handles: list[RemovableHandle]) -> None:
    """Remove each hook, and empty the list in place, since a finalizer may hold it too."""
    while handles:
        handles.pop().remove()
