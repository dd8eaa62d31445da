"""Turns the state dict that torch has made of the live state into its saved form."""

from collections.abc import Mapping
from typing import Any, Protocol

from leanstep._casting.saved import as_of_fp32_weight
from leanstep._checkpoint import identity, loading, resharding
from leanstep._checkpoint.saved_groups import (
    COUNTS_KEY,
    PARAMETERS_KEY,
    Described,
    count_state,
    packed,
)
from leanstep._formats.versions import as_saved, is_placeholder, saved_keys
from leanstep._state.bits import as_integers, may_have_bits
from leanstep._state.manager import StateManager
from leanstep._state.params import ParamInfo
from leanstep._state.parking import on_one_device
from leanstep._state.recode import Entry
from leanstep._step.settings import Settings


class Saver(Protocol):
    """What saving needs of the optimizer, whose class this layer may not import."""

    _manager: StateManager
    _later_options: Mapping[str, Any]

    def _saved_entry(self, info: ParamInfo, entry: Entry) -> Entry: ...
    def _float_keys(self, info: ParamInfo) -> frozenset[str]: ...


def saved_form(optimizer: Saver, live: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """The state dict that users get. `live` is torch's, and its state must have been conformed."""
    state = {key: entry for key, entry in live["state"].items() if not is_placeholder(entry)}
    infos = [info for info in settings.infos if info.index in state]
    entries = {}
    for info in infos:
        loading.mark_as_scaled(info, state[info.index])
        entry = resharding.saved_entry(info, state[info.index], settings.seed)
        entry = as_of_fp32_weight(info, optimizer._saved_entry(info, entry))
        if may_have_bits(entry):
            entry = as_integers(entry, optimizer._float_keys(info))
        entries[info.index] = optimizer._manager.lent.lend(info, entry)
    if not all(info.param.is_cpu for info in infos):
        entries = on_one_device(entries)

    infos_by_group: list[list[ParamInfo]] = [[] for _ in settings.configs]
    for info in infos:
        infos_by_group[info.group].append(info)
        state[info.index] = as_saved(entries[info.index], saved_keys(info.layout))
    groups = []
    for group, config, members in zip(
        live["param_groups"], settings.configs, infos_by_group, strict=True
    ):
        described = {info.position: Described.of(info) for info in members}
        record = {
            COUNTS_KEY: count_state((info, entries[info.index]) for info in members),
            PARAMETERS_KEY: [described.get(position) for position in range(len(group["params"]))],
            **identity.describe(config.rule, (info.rule for info in members)),
        }
        groups.append(packed(group | record, optimizer._later_options))
    return {"state": state, "param_groups": groups}
