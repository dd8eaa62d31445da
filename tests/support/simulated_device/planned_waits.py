"""Where leanstep may make the host wait for a GPU in a training loop. The manual lists the same.

Outside the loop, as in saving and loading, it may wait anywhere.
"""

_IN_THE_LOOP = {
    "_optimizer.stepping._take_step",
    "_optimizer.stepping.scale",
    "_algorithms.qadam.hook._exchange",
    "_backward.stepping._end",
    "_backward.hooks.__call__",
    "_backward.offloading._end_backward",
    "_offload.stand_ins._add",
    "_offload.stand_ins._norm",
    "_offload.stand_ins._scale",
    "_offload.stand_ins._unscale",
}

_PLANNED = {
    "the trial of a new kernel": ["_backends.triton_kernels.trial.check_against_torch"],
    "looking for edits of the weights": ["_backward.late_edits._with_other_sums"],
    "making or converting state": ["_step.plan.conform"],
    "the first step after saving blank state": ["_state.blank.recall"],
    "the end of a step with offloaded state": ["_offload.transfers.finish"],
    "growing the ring": ["_offload.transfers.reserve"],
    "freeing pinned memory": ["_torch.pinned.__del__"],
    "an option in a tensor": ["_optimizer.reader.read_group"],
    "moving the loss scale": ["_step.step_state.operands"],
    "sparse gradients": [
        "_backends.sparse.as_sparse_rows",
        "_backends.sparse.dense_span",
        "_backends.staging._batches",
        "_backends.staging.checked_operands",
    ],
    "parameters on the CPU too": ["_step.binder._run_elsewhere"],
    "FSDP's own offload": ["_offload.transfers.await_download"],
    "ranks that compare their steps": ["_distributed.agreement._refuse"],
    "QAdam's exchange": [
        "_algorithms.qadam.hook._check_agreement",
        "_algorithms.qadam.optimizer._steps_taken",
    ],
}


def named_functions():
    return _IN_THE_LOOP.union(*_PLANNED.values())


def is_planned(callers):
    """`callers` are the full names of the running functions."""
    names = {name.removeprefix("leanstep.") for name in callers}
    return names.isdisjoint(_IN_THE_LOOP) or any(map(names.intersection, _PLANNED.values()))
