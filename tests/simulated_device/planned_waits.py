"""Where leanstep may make the host wait for a GPU in a training loop. The manual lists the same.

Outside the loop, as in saving and loading, it may wait anywhere.
"""

_IN_THE_LOOP = {
    "_optimizers.core._take_step",
    "_optimizers.core.scale",
    "_qadam.hook._exchange",
    "_runtime.backward._end",
    "_runtime.hooks.__call__",
    "_runtime.offload_gradients._send_waiting",
    "_runtime.stand_ins._add",
    "_runtime.stand_ins._norm",
    "_runtime.stand_ins._scale",
    "_runtime.stand_ins._unscale",
}

_PLANNED = {
    "the trial of a new kernel": ["_backends.triton_kernels.trial.check_against_torch"],
    "making or converting state": ["_runtime.plan.conform"],
    "the first step after saving blank state": ["_state.blank.recall"],
    "the end of a step with offloaded state": ["_runtime.transfers.finish"],
    "growing the ring": ["_runtime.transfers.reserve"],
    "freeing pinned memory": ["_backends.pinned.__del__"],
    "a first step at lr 0": ["_optimizers.core._only_initializes"],
    "an option in a tensor": ["_optimizers.reader.read_group"],
    "moving the loss scale": ["_runtime.step_state.operands"],
    "sparse gradients": [
        "_backends.sparse.as_sparse_rows",
        "_backends.sparse.dense_span",
        "_backends.staging._batches",
        "_backends.staging.checked_operands",
    ],
    "parameters on the CPU too": ["_runtime.binder._run_elsewhere"],
    "FSDP's own offload": ["_runtime.transfers.await_download"],
    "ranks that compare their steps": ["_distributed.agreement._refuse"],
    "QAdam's exchange": ["_qadam.hook._check_agreement", "_qadam.optimizer._steps_taken"],
}


def is_planned(callers):
    """`callers` are the full names of the running functions."""
    names = {name.removeprefix("leanstep.") for name in callers}
    return names.isdisjoint(_IN_THE_LOOP) or any(map(names.intersection, _PLANNED.values()))
