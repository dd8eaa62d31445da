"""Hugging Face Accelerate, which saves and loads an optimizer while it prepares a run."""

from leanstep._frameworks import stack


def is_moving_state() -> bool:
    """Whether Accelerate wants the state only to move it to a device.

    It does that before it shards the model. State that was made for it would have the size of the
    whole model on every rank.
    """
    return stack.is_running("accelerate.optimizer", "__init__")


def is_swapping_parameters() -> bool:
    """Whether Accelerate is about to put FSDP's parameters into the groups. It tells nobody."""
    if not is_moving_state():
        return False
    from accelerate.state import AcceleratorState

    return bool(getattr(AcceleratorState(), "is_fsdp2", False))  # FSDP2 came with Accelerate 1.6
