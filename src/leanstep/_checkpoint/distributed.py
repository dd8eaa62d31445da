"""Reads a ``torch.distributed.checkpoint`` by its own metadata, and runs none of its code."""

import io
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import Replicate

from leanstep._checkpoint import limits
from leanstep._checkpoint.forms import as_named, form_of, grouped
from leanstep._checkpoint.groups import check_groups, in_order_of
from leanstep._checkpoint.loading import saved_ids
from leanstep._checkpoint.naming import by_group, names_in, parameter_names
from leanstep._distributed.sharding import Sharding
from leanstep._state.params import ParamInfo
from leanstep._step.settings import Group, Settings
from leanstep._torch.devices import CPU

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, x in vars(torch).items() if isinstance(x, torch.dtype))},
}


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the classes that a checkpoint's metadata consists of."""

    def find_class(self, module: str, name: str) -> Any:
        # The metadata has the path that it was saved under, perhaps on another operating system.
        if module.startswith("pathlib"):
            return PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not part of a checkpoint")
        return super().find_class(module, name)


Load = Callable[[IO[bytes]], Any]
Save = Callable[[Any, IO[bytes]], None]
"""These read and write an item that is no tensor, in the format of `torch.save`."""


def _load_plain(file: IO[bytes]) -> Any:
    return torch.load(file, CPU, weights_only=True)


class Reader(FileSystemReader):
    """Reads items of a checkpoint without collectives, so that ranks may ask for different ones."""

    def __init__(self, directory: str | Path, load: Load = _load_plain) -> None:
        super().__init__(directory)
        self._load = load
        with Path(directory, ".metadata").open("rb") as file:
            limits.check_pickle(file)
            file.seek(0)
            self.metadata: Metadata = _MetadataUnpickler(file).load()
        items = self.metadata.state_dict_metadata
        claimed_bytes = sum(
            math.prod(item.size) * item.properties.dtype.itemsize
            for item in items.values()
            if isinstance(item, TensorStorageMetadata)
        )
        size_on_disk = sum(file.stat().st_size for file in Path(directory).iterdir())
        limits.check_bytes(claimed_bytes, size_on_disk)
        nesting = self.metadata.planner_data or {}
        self.keys = {name: tuple(nesting.get(name, [name])) for name in items}
        """Maps an item's name in the checkpoint to its path of keys in the saved, nested dict."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def optimizer(self, key: str) -> Group:
        """The `outline` of the optimizer's state dict under `key`. Dots in it join nested keys."""
        depths = {}
        for name, keys in self.keys.items():
            for depth in range(len(keys)):
                if ".".join(map(str, keys[:depth])) == key:
                    depths[name] = depth
        saved = self.nested(self.outline(depths), max(depths.values(), default=0))
        if form_of(saved) is None:
            found = sorted({str(keys[0]) for keys in self.keys.values()})[:10]
            raise ValueError(
                f"{self.path} has no optimizer under key={key!r}; its keys are {found}"
            )
        return grouped(saved)

    def outline(self, names: Iterable[str]) -> dict[str, Any]:
        """Read these items, but give an `Unread` for each tensor that has dimensions."""
        items: dict[str, Any] = {}
        to_read: dict[str, Any] = {}
        for name in names:
            saved = self.metadata.state_dict_metadata[name]
            if isinstance(saved, TensorStorageMetadata):
                items[name] = Unread(name, saved.size, saved.properties.dtype)
                if not saved.size:
                    to_read[name] = items[name].empty()
            else:
                items[name] = None
                to_read[name] = None
        return items | self.read(to_read)

    def read(self, items: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors of `items` in place, and replace its other values by reading them."""
        planner = _Planner(self._load)
        planner.set_up_planner(items, self.metadata)
        self.set_up_storage_reader(self.metadata, is_coordinator=True)
        self.read_data(planner.create_local_plan(), planner).wait()
        return items

    def nested(self, items: Mapping[str, Any], depth: int = 0) -> dict[Any, Any]:
        """Put `items` back in the dicts and lists that held them, less `depth` outer levels."""
        tree: dict[Any, Any] = {}
        for name, value in items.items():
            *outer, last = self.keys[name][depth:]
            branch = tree
            for key in outer:
                branch = branch.setdefault(key, _Branch())
            branch[last] = value
        return {key: _with_lists(x) for key, x in tree.items()}


class _Planner(DefaultLoadPlanner):
    """Loads the items that are not tensors safely: within `limits`, and with ``weights_only``."""

    def __init__(self, load: Load) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._load = load

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        content = value.read()
        file = io.BytesIO(content)
        limits.check_saved(file)
        item = self._load(file)
        self.state_dict[read_item.dest_index.fqn] = item
        limits.check_tensors(item, len(content))


class _SavePlanner(DefaultSavePlanner):
    """Writes the items that are not tensors with a given function."""

    def __init__(self, save_item: Save) -> None:
        super().__init__()
        self._save_item = save_item

    def transform_object(self, write_item: Any, item: Any) -> Any:
        if write_item.type != WriteItemType.BYTE_IO:
            return item
        file = io.BytesIO()
        self._save_item(item, file)
        return file


class Unread:
    """A saved tensor whose values have not been read yet."""

    def __init__(self, name: str, shape: torch.Size, dtype: torch.dtype) -> None:
        self.name = name
        self.shape = shape
        self.dtype = dtype

    def empty(self, info: ParamInfo | None = None) -> Tensor:
        """Host memory to read it into: this rank's part if `info` is sharded, or else all of it."""
        if info is None or info.sharding is None:
            return torch.empty(self.shape, dtype=self.dtype, device=CPU)
        of_weight = info.sharding
        has_weights_shape = self.shape == info.param.shape
        # State of another shape, such as scales, may still have the weight's rows.
        has_weights_rows = len(of_weight.shape) > 1 and self.shape[0] == of_weight.shape[0]
        placements = []
        for mesh_dim, placement in enumerate(of_weight.placements):
            cuts_rows = of_weight.cut_dims.get(mesh_dim) == 0
            if has_weights_shape or (has_weights_rows and cuts_rows):
                placements.append(placement)
            else:
                placements.append(Replicate())
        real_shape = (*self.shape, 2) if self.dtype.is_complex else tuple(self.shape)
        sharding = Sharding(of_weight.mesh, tuple(placements), real_shape)
        local_shape = sharding.local_shape[: len(self.shape)]
        return sharding.wrap(torch.empty(local_shape, dtype=self.dtype, device=CPU))


class _Branch(dict[Any, Any]):
    """A dict or a list that the checkpoint took apart, and not one that it saved whole."""


def _with_lists(value: Any) -> Any:
    """Turn each `_Branch` into a list if its keys count from 0, and otherwise into a dict.

    A checkpoint makes strings of a dict's keys, so only a list's items have numbers for keys.
    """
    if not isinstance(value, _Branch):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    if items.keys() == set(range(len(items))):
        return [items[index] for index in range(len(items))]
    return items


def read_all(directory: str | Path, load: Load = _load_plain) -> dict[Any, Any]:
    """Read the whole checkpoint into host memory."""
    reader = Reader(directory, load)
    items = reader.outline(reader.keys)
    large = {name: x.empty() for name, x in items.items() if isinstance(x, Unread)}
    return reader.nested(items | reader.read(large))


def write_all(checkpoint: dict[str, Any], directory: Path, save_item: Save = torch.save) -> None:
    """Write a distributed checkpoint from this process alone."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that there is no process group
            save(checkpoint, checkpoint_id=directory, planner=_SavePlanner(save_item), no_dist=True)
    except CheckpointException as error:
        raise error.failures[0][0] from None


def read_for(settings: Settings, model: nn.Module, directory: str, key: str) -> Group:
    """A state dict for an optimizer with these settings. Only this rank's tensors are read."""
    infos = settings.infos_of_every_group()
    names = parameter_names(model, infos)
    reader = Reader(directory)
    saved = reader.optimizer(key)
    if all(isinstance(saved_id, str) for saved_id in saved_ids(saved)):
        _refuse_left_out(saved, model, names, settings)
        unowned = {k: saved["state"][k] for k in saved["state"].keys() - saved_ids(saved)}
        saved = by_group(as_named(saved), infos, names, settings.groups)
        saved["state"] |= unowned
    else:
        check_groups(settings.groups, saved)
        saved = in_order_of(settings.groups, saved)
    owners = dict(zip(saved_ids(saved), settings.infos, strict=True))
    to_read: dict[str, Tensor] = {}

    def allocated(info: ParamInfo | None, unread: Unread) -> Tensor:
        return to_read.setdefault(unread.name, unread.empty(info))

    state = {
        saved_id: _replace_unread(entry, partial(allocated, owners.get(saved_id)))
        for saved_id, entry in saved["state"].items()
    }
    groups = _replace_unread(saved["param_groups"], partial(allocated, None))
    reader.read(to_read)
    return {"state": state, "param_groups": groups}


def _replace_unread(value: Any, function: Callable[[Unread], Tensor]) -> Any:
    """A copy of nested dicts and lists, with the result of `function` in place of each `Unread`."""
    if isinstance(value, dict):
        return {key: _replace_unread(item, function) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_unread(item, function) for item in value]
    return function(value) if isinstance(value, Unread) else value


def _refuse_left_out(saved: Group, model: nn.Module, names: list[str], settings: Settings) -> None:
    """Raise if the checkpoint has state for a frozen parameter that this optimizer lacks.

    The state of a trainable one may be meant for another optimizer or another rank.
    """
    of_any_rank = {id(p) for group in settings.partition.whole_groups() for p in group["params"]}
    frozen = [p for p in model.parameters() if not p.requires_grad and id(p) not in of_any_rank]
    name_of = names_in(model)
    unclaimed = saved["state"].keys() - set(names)
    left_out = {name_of[id(param)] for param in frozen} & unclaimed
    if left_out:
        name = next(iter(left_out))
        raise ValueError(
            f"the checkpoint has state for {name!r}, which is frozen and not in this optimizer. To "
            "keep it, give the optimizer that parameter too"
        )
