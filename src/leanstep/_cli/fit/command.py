"""Prints the memory of each setting, and recommends the first that leaves room to spare."""

import argparse
import json
import logging
import re
import shlex
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from leanstep._cli.fit.counting import (
    CAST,
    FOUR_BIT,
    FOUR_BIT_AND_FP32,
    Counter,
    Row,
    Setting,
    Untraceable,
    settings_for,
)
from leanstep._cli.fit.inputs import sample_shape, usual_tokens
from leanstep._cli.fit.subject import Subject, load_subject
from leanstep._cli.fit.tracing import can_checkpoint
from leanstep._printing import Refusal, first_sentence, printable, table

_UNITS = {"": 10**9, "m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SPARE_MEMORY = 0.05
"""A recommended setting leaves this share of the memory to the driver and the allocator."""
_SPARE_ACTIVATIONS = 0.1
"""It also leaves this share of its activations, which other kernels may add."""
_WEIGHTS_IN_WORDS = {
    "fp32": "fp32 weights",
    CAST: "fp32 weights under bf16 autocast",
    "bf16": "bf16 weights",
    FOUR_BIT: "4-bit layers and the other weights in bf16",
    FOUR_BIT_AND_FP32: "4-bit layers and the other weights in fp32",
}


@dataclass(frozen=True)
class Question:
    """The command's arguments."""

    source: str
    """A Hugging Face folder or model name."""
    memory: float
    """The bytes of each device."""
    ranks: int
    """The number of ranks that FSDP2 shards the model over."""
    optimizer: str
    tokens: int | None
    batch_size: int
    lora: int | None
    load_in_4bit: bool


@dataclass
class Answer:
    subject: Subject
    tokens: int
    """Those that were asked for, or else those that the recommendation assumes."""
    rows: list[Row]
    recommended: Row | None = None
    why_untraced: str | None = None


def memory_size(text: str) -> float:
    """Parse a size such as "24GB" or "80GiB" into bytes. A bare number means gigabytes."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([mgt]i?)b?)?", text.strip().lower())
    if not (found and float(found[1])):
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 80GiB, not {text!r}")
    return float(found[1]) * _UNITS[found[2] or ""]


def fit(question: Question, as_json: bool) -> None:
    with _quiet_libraries():
        answer = _answer(question)
    if as_json:
        print(json.dumps(_as_json(question, answer), indent=2))
    else:
        print(printable(_title(question, answer)))
        print(_table(question, answer))
        print(*map(printable, _advice(question, answer)), sep="\n")


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Their warnings and logs concern a run with real weights."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _answer(question: Question) -> Answer:
    try:
        subject = load_subject(question.source, question.lora, question.load_in_4bit)
    except Exception as error:  # a configuration can raise nearly anything
        raise Refusal(f"cannot build the model of {question.source}: {_cause(error)}") from None
    answer = Answer(subject, question.tokens or usual_tokens(subject.model), [])
    counter = Counter(
        subject, question.optimizer, question.ranks, question.batch_size, answer.tokens
    )

    refusals = []
    for setting in settings_for(subject):
        try:
            answer.rows.append(counter.without_activations(setting))
        except ValueError as error:
            refusals.append(error)
        except Untraceable as error:  # only a trace tells which weights would be cast
            answer.why_untraced = str(error)
    if not answer.rows:
        raise Refusal(f"--optimizer: {refusals[0]}")

    ways = (False, True) if can_checkpoint(subject.model) else (False,)
    candidates = [(row, is_checkpointed) for row in answer.rows for is_checkpointed in ways]
    try:
        if question.tokens:
            answer.rows = [counter.with_activations(*candidate) for candidate in candidates]
        # Checkpointing costs more time than a smaller format, and less than an offload.
        candidates.sort(key=lambda candidate: (candidate[0].setting.offloads, candidate[1]))
        traced = (
            counter.with_activations(row, is_checkpointed)
            for row, is_checkpointed in candidates
            if _leaves_room(row, question.memory)
        )
        answer.recommended = next((x for x in traced if _leaves_room(x, question.memory)), None)
    except Untraceable as error:
        answer.why_untraced = str(error)
    if question.tokens and answer.why_untraced:
        raise Refusal(f"cannot trace the activations of {question.source}: {answer.why_untraced}")
    return answer


def _cause(error: Exception) -> str:
    """What a library's error says of the configuration."""
    if isinstance(error, KeyError):
        return f"its configuration lacks, or has the unknown value, {error}"
    if isinstance(error, TypeError):
        return f"a value in its configuration has the wrong type: {first_sentence(error)}"
    sentence = first_sentence(error)
    if sentence.endswith(":") and error.__cause__ is not None:
        return f"{sentence} {first_sentence(error.__cause__)}"
    return sentence


def _leaves_room(row: Row, memory: float) -> bool:
    spare = _SPARE_MEMORY * memory + _SPARE_ACTIVATIONS * row.activation_bytes
    return row.worst_bytes + spare <= memory


def _parameters(subject: Subject) -> tuple[int, int]:
    """How many the model has, and how many of them are trained."""
    params = list(subject.model.parameters())
    return sum(p.numel() for p in params), sum(p.numel() for p in params if p.requires_grad)


def _as_json(question: Question, answer: Answer) -> dict[str, Any]:
    def described(row: Row) -> dict[str, Any]:
        return {
            "weights": row.setting.weights,
            "options": row.setting.options,
            "activation_checkpointing": row.is_checkpointed,
            "device_bytes": row.device_bytes,
            "host_bytes": row.host_bytes,
            "activation_bytes": row.activation_bytes,
            "fits": row.device_bytes <= question.memory,
        }

    count, trained = _parameters(answer.subject)
    recommended = None
    if answer.recommended is not None:
        recommended = described(answer.recommended) | {"tokens": answer.tokens}
    return {
        "parameters": count,
        "trained_parameters": trained,
        "settings": list(map(described, answer.rows)),
        "recommended": recommended,
    }


def _title(question: Question, answer: Answer) -> str:
    subject = answer.subject
    count, trained = _parameters(subject)
    share = "all" if trained == count else f"{trained:,}"
    if subject.adapter:
        share += f" of them in {subject.adapter},"
    title = f"{question.source}: {count:,} parameters, {share} trained by {question.optimizer}"
    if subject.companions:
        title += f", beside {subject.companions:,} of its other models in bf16"
    title += f", in {question.memory / 1e9:.1f} GB"
    if question.ranks > 1:
        title += f" on each of {question.ranks} ranks of FSDP2"
    return title


def _table(question: Question, answer: Answer) -> str:
    has_activations = question.tokens is not None
    traced_columns = ["checkpointing", "activations GB"] if has_activations else []
    lines = [["weights", "options", *traced_columns, "device GB", "host GB", "left GB"]]
    for row in answer.rows:
        line = [row.setting.weights, _flags(row.setting) or "none"]
        if has_activations:
            line += ["yes" if row.is_checkpointed else "no", _gigabytes(row.activation_bytes)]
        left = question.memory - row.device_bytes
        line += [_gigabytes(row.device_bytes), _gigabytes(row.host_bytes)]
        lines.append([*line, _gigabytes(left) if left >= 0 else "too big"])
    return table(lines, text_columns=2)


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.1f}"


def _flags(setting: Setting) -> str:
    flags = ["--weights bf16"] if setting.weights == CAST else []
    flags += [f"--set {key}={str(value).lower()}" for key, value in setting.options.items()]
    return " ".join(flags)


def _advice(question: Question, answer: Answer) -> list[str]:
    batches = f"batches of {question.batch_size} x {answer.tokens:,} tokens"
    if question.tokens:
        note = f"The device's figure includes the activations of {batches}."
    else:
        note = "What is left must hold the activations, which --tokens adds."
    lines = [f"{note} Every row allows accumulation and a clip."]
    row = answer.recommended
    if answer.why_untraced:
        return [
            *lines,
            f"No setting is recommended, since no pass could be traced: {answer.why_untraced}",
        ]
    if shape := sample_shape(answer.subject.model, answer.tokens):
        lines.append(f"Each sample has an input of {' x '.join(map(str, shape))} numbers.")
    if row is None:
        return [*lines, f"No setting leaves room for {batches}; {_remedy(answer.subject)}."]
    needs = _WEIGHTS_IN_WORDS[row.setting.weights]
    if row.is_checkpointed:
        needs += " and activation checkpointing"
    rule = "" if question.optimizer == "adamw" else f"--optimizer {shlex.quote(question.optimizer)}"
    command = " ".join(filter(None, ("leanstep run", rule, _flags(row.setting), "SCRIPT")))
    return [*lines, f"For {batches}, with {needs}: {command}"]


def _remedy(subject: Subject) -> str:
    if subject.four_bit:
        return "take fewer tokens, or add ranks"
    flag = "--load-in-4bit" if subject.adapter else "--lora"
    return f"take fewer tokens, add ranks, or try {flag}"
