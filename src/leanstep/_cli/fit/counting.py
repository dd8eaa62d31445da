"""The settings that a model can be trained in, and the bytes that each of them takes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from leanstep._algorithms.qadam.optimizer import QAdam
from leanstep._casting.models import weights_that_set_a_dtype
from leanstep._casting.refusals import refuse_unsupported
from leanstep._casting.survey import can_be_cast
from leanstep._cli.fit.subject import Subject
from leanstep._cli.fit.tracing import Trace, trace
from leanstep._offload import transfers
from leanstep._optimizer.groups import create_optimizer, find_blocks
from leanstep._printing import first_sentence

CAST = "cast"
FOUR_BIT, FOUR_BIT_AND_FP32 = "4bit", "4bit+fp32"
_LEAN = {"moments": "int8", "master_bits": 24}
_INT8 = {"moments": "int8"}
_QADAM_EXCHANGE_BYTES = 7
"""For each parameter, QAdam's error feedback, scratch and messages, which come with DDP."""


class Untraceable(Exception):
    """The model's forward or backward pass cannot run on fake tensors."""


@dataclass(frozen=True)
class Setting:
    weights: str
    options: dict[str, Any]

    @property
    def offloads(self) -> int:
        return sum(self.options.get(name, False) for name in ("offload", "offload_gradients"))


@dataclass(frozen=True)
class Row:
    """The peak of one setting on each rank."""

    setting: Setting
    lasting_bytes: int
    """What stays on the device: weights, gradients, state and buffers."""
    host_bytes: int
    first_pass_bytes: int = 0
    """For cast weights, the peak of the first pass, which is still in fp32 but has no state."""
    activation_bytes: int = 0
    is_checkpointed: bool = False
    cast_parameters: int = 0
    gradient_bytes: int = 0
    output_bytes: int = 0

    @property
    def device_bytes(self) -> int:
        return max(self.lasting_bytes + self.activation_bytes, self.first_pass_bytes)

    @property
    def worst_bytes(self) -> int:
        """The peak of a script that also does what the plainest loop does not.

        It may keep the model's outputs through the backward pass. A long sum of cast weights'
        gradients goes on in fp32, and their state dict holds fp32 values beside them.
        """
        long_sum = self.lasting_bytes + 2 * self.cast_parameters + self.activation_bytes
        saving = self.lasting_bytes - self.gradient_bytes + 4 * self.cast_parameters
        return max(max(self.device_bytes, long_sum) + self.output_bytes, saving)


def settings_for(subject: Subject) -> list[Setting]:
    """From the most exact to the smallest. All of them allow gradient accumulation and clipping."""
    if subject.four_bit:
        return [Setting(FOUR_BIT_AND_FP32, {}), Setting(FOUR_BIT, {}), Setting(FOUR_BIT, _INT8)]
    if subject.adapter:
        return [Setting("fp32", {}), Setting("bf16", {}), Setting("bf16", _INT8)]
    return [
        Setting("fp32", {}),
        Setting("fp32", _INT8),
        Setting(CAST, _LEAN),
        Setting("bf16", _LEAN),
        Setting("bf16", {"moments": "int8", "master_bits": 16}),
        Setting("bf16", _LEAN | {"offload": True}),
        Setting("bf16", _LEAN | {"offload": True, "offload_gradients": True}),
    ]


class Counter:
    """Counts the settings of one model, and traces each kind of pass only once."""

    def __init__(
        self, subject: Subject, rule: str, ranks: int, batch_size: int, tokens: int
    ) -> None:
        self._subject = subject
        self._rule = rule
        self._ranks = ranks
        self._batch_size = batch_size
        self._tokens = tokens
        self._traces: dict[tuple[str, bool], Trace] = {}

    def without_activations(self, setting: Setting) -> Row:
        """Raises `ValueError` if the rule or the ranks do not allow the setting."""
        if setting.weights == CAST and self._ranks > 1:
            raise ValueError("weights cannot be cast under FSDP2")
        model = self._stored_as(setting.weights)
        optimizer = create_optimizer(model, self._rule, **setting.options)
        if isinstance(optimizer, QAdam) and (self._ranks > 1 or setting.weights == CAST):
            raise ValueError("QAdam works with DDP, where each rank has all weights; drop --ranks")
        if setting.weights == CAST:
            refuse_unsupported(optimizer)
        state = optimizer.memory()
        ranks = self._ranks
        trained = [param for param in model.parameters() if param.requires_grad]
        gradients = sum(param.nbytes for param in trained) / ranks
        device = (self._weight_bytes(model) + state.device) / ranks + self._unsharded_bytes()
        host = state.host / ranks
        # An offload also takes buffers on the device, which are never larger than what it moves.
        if setting.options.get("offload_gradients"):
            host += gradients
            largest_gradient = max(param.nbytes for param in trained) / ranks
            waiting = max(largest_gradient, min(transfers.WAITING_GRADIENT_BYTES, gradients))
            device += waiting + min(transfers.ring_bytes_for_gradients(), host)
        else:
            device += gradients + min(transfers.BUFFER_BYTES, host)
        if ranks > 1:
            device += self._gathered_bytes(model)
        if isinstance(optimizer, QAdam):  # DDP's buckets hold the gradients once more
            device += gradients + _QADAM_EXCHANGE_BYTES * sum(p.numel() for p in trained)
        row = Row(setting, round(device), round(host))
        if setting.weights == CAST:
            fp32_gradients = 4 * sum(param.numel() for param in trained)
            return replace(
                row,
                first_pass_bytes=self._fp32_bytes() + fp32_gradients,
                cast_parameters=sum(p.numel() for p in trained if p.dtype == torch.bfloat16),
                gradient_bytes=round(gradients),
            )
        return row

    def with_activations(self, row: Row, is_checkpointed: bool) -> Row:
        """Add the activations to a row of `without_activations`."""
        traced = self._trace(row.setting.weights, is_checkpointed)
        if row.setting.weights == CAST:
            first_pass = self._trace("fp32", is_checkpointed).with_gradients
            row = replace(row, first_pass_bytes=self._fp32_bytes() + first_pass)
        return replace(
            row,
            activation_bytes=traced.activations,
            output_bytes=traced.outputs,
            is_checkpointed=is_checkpointed,
        )

    def _trace(self, weights: str, is_checkpointed: bool) -> Trace:
        key = weights, is_checkpointed
        if key not in self._traces:
            model, four_bit = self._stored_as(weights), self._subject.four_bit
            try:
                traced = trace(model, four_bit, self._batch_size, self._tokens, is_checkpointed)
            except Exception as error:  # a model can raise nearly anything
                raise Untraceable(first_sentence(error)) from error
            self._traces[key] = traced
        return self._traces[key]

    def _stored_as(self, weights: str) -> nn.Module:
        """The model, after giving each weight its dtype. An adapter stays in fp32, as in peft."""
        model = self._subject.model
        params = dict(model.named_parameters())
        if weights == CAST:
            rounded = self._trace("fp32", is_checkpointed=False).rounded
            kept = set(weights_that_set_a_dtype(self._stored_as("fp32")))
            narrow = {name for name in rounded if can_be_cast(params[name])}
            narrow -= {name for name, param in params.items() if param in kept}
        elif weights in ("bf16", FOUR_BIT):
            has_adapter = self._subject.adapter is not None
            narrow = {name for name, p in params.items() if not (has_adapter and p.requires_grad)}
        else:
            narrow = set()
        for name, param in params.items():
            if param.is_floating_point():
                param.data = param.data.to(torch.bfloat16 if name in narrow else torch.float32)
        return model

    def _weight_bytes(self, module: nn.Module) -> float:
        """A 4-bit weight has a scale for every 64 elements, in fp32 or else in a byte."""
        subject = self._subject
        four_bit = {subject.model.get_parameter(name) for name in subject.four_bit}
        per_element = 1 / 2 + ((1 + 4 / 256) if subject.has_nested_scales else 4) / 64
        return sum(
            param.numel() * (per_element if param in four_bit else param.itemsize)
            for param in module.parameters()
        )

    def _unsharded_bytes(self) -> int:
        """The model's buffers, and a pipeline's other models in bf16."""
        buffers = sum(buffer.nbytes for buffer in self._subject.model.buffers())
        return buffers + 2 * self._subject.companions

    def _fp32_bytes(self) -> int:
        weights = sum(4 * param.numel() for param in self._subject.model.parameters())
        return weights + self._unsharded_bytes()

    def _gathered_bytes(self, model: nn.Module) -> float:
        """FSDP2 gathers two blocks and all that lies outside them, each with its gradients."""

        def with_gradients(module: nn.Module) -> float:
            gradients = sum(param.nbytes for param in module.parameters() if param.requires_grad)
            return self._weight_bytes(module) + gradients

        blocks = list(map(with_gradients, find_blocks(model)))
        return 2 * max(blocks, default=0) + max(0, with_gradients(model) - sum(blocks))
