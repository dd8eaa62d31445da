"""Reads a ``torch.distributed.checkpoint`` by its own metadata, and runs none of its code."""

import io
import math
import pickle
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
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
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # where it was saved, perhaps on another system
            return PurePosixPath
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not part of a checkpoint")
        return super().find_class(module, name)


class Reader(FileSystemReader):
    """Each rank reads on its own, so that ranks may ask for different items."""

    def __init__(self, directory: str | Path) -> None:
        super().__init__(directory)
        with Path(directory, ".metadata").open("rb") as file:
            limits.check_pickle(file)
            file.seek(0)
            self.metadata: Metadata = _MetadataUnpickler(file).load()
        items = self.metadata.state_dict_metadata.values()
        tensors = (x for x in items if isinstance(x, TensorStorageMetadata))
        size = sum(file.stat().st_size for file in Path(directory).iterdir())
        limits.check_bytes(
            sum(math.prod(x.size) * x.properties.dtype.itemsize for x in tensors), size
        )
        nesting = self.metadata.planner_data or {}
        self.keys = {x: tuple(nesting.get(x, [x])) for x in self.metadata.state_dict_metadata}

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def optimizer(self, key: str) -> Group:
        """The outline of the state dict under a key, in which dots join nested keys."""
        depths = {
            name: depth
            for name, keys in self.keys.items()
            for depth in range(len(keys))
            if ".".join(map(str, keys[:depth])) == key
        }
        saved = self.nested(self.outline(depths), max(depths.values(), default=0))
        if form_of(saved) is None:
            found = sorted({str(keys[0]) for keys in self.keys.values()})[:10]
            raise ValueError(
                f"{self.path} has no optimizer under key={key!r}; its keys are {found}"
            )
        return grouped(saved)

    def outline(self, names: Iterable[str]) -> dict[str, Any]:
        """These items, but for tensors of more than one element, which come as `Unread`."""
        saved, items = self.metadata.state_dict_metadata, dict[str, Any]()
        for name in names:
            own = saved[name]
            is_tensor = isinstance(own, TensorStorageMetadata)
            items[name] = Unread(name, own.size, own.properties.dtype) if is_tensor else None  # type: ignore[union-attr]
        small = {name: x and x.empty() for name, x in items.items() if not (x and x.shape)}
        return items | self.read(small)

    def read(self, items: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors of `items`, and replace each other value."""
        planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(items, self.metadata)
        self.set_up_storage_reader(self.metadata, is_coordinator=True)
        self.read_data(planner.create_local_plan(), planner).wait()
        return items

    def nested(self, items: Mapping[str, Any], depth: int = 0) -> dict[Any, Any]:
        """`items` in the dicts and lists that they were saved from, less `depth` outer levels."""
        tree: dict[Any, Any] = {}
        for name, value in items.items():
            *outer, last = self.keys[name][depth:]
            branch = tree
            for key in outer:
                branch = branch.setdefault(key, _Branch())
            branch[last] = value
        return {key: _with_lists(x) for key, x in tree.items()}


class _Planner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        value = io.BytesIO(content := value.read())
        limits.check_saved(value)
        self.state_dict[read_item.dest_index.fqn] = item = torch.load(value, CPU, weights_only=True)
        limits.check_tensors(item, len(content))


class Unread:
    """A saved tensor."""

    def __init__(self, name: str, shape: torch.Size, dtype: torch.dtype) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    def empty(self, info: ParamInfo | None = None) -> Tensor:
        """Memory on the host for the part that a parameter's rank needs, or for all of it."""
        if info is None or (sharding := info.sharding) is None:
            return torch.empty(self.shape, dtype=self.dtype, device=CPU)
        # State that lacks the weight's shape, such as scales, still has its rows.
        has_rows = len(sharding.shape) > 1 and self.shape[0] == sharding.shape[0]
        cuts = [d for d, dim in sharding.cut_dims.items() if dim == 0 and has_rows]
        is_like = self.shape == info.param.shape
        placements = (
            x if is_like or d in cuts else Replicate() for d, x in enumerate(sharding.placements)
        )
        shape = (*self.shape, *[2] * self.dtype.is_complex)
        own = Sharding(sharding.mesh, tuple(placements), shape)
        return own.wrap(
            torch.empty(own.local_shape[: len(self.shape)], dtype=self.dtype, device=CPU)
        )


class _Branch(dict[Any, Any]):
    """A dict or a list that the checkpoint took apart, and not one that it saved whole."""


def _with_lists(value: Any) -> Any:
    """A list's items have numbers for keys, and a dict's have strings."""
    if not isinstance(value, _Branch):
        return value
    items = {key: _with_lists(x) for key, x in value.items()}
    return [*map(items.get, range(len(items)))] if items.keys() == {*range(len(items))} else items


def read_all(directory: str | Path) -> dict[Any, Any]:
    """The whole checkpoint, in the host's memory."""
    reader = Reader(directory)
    items = reader.outline(reader.keys)
    large = {name: x.empty() for name, x in items.items() if isinstance(x, Unread)}
    return reader.nested(items | reader.read(large))


def write_all(checkpoint: dict[str, Any], directory: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the missing process group
            save(checkpoint, checkpoint_id=directory, no_dist=True)
    except CheckpointException as error:
        raise error.failures[0][0] from None


def read_for(settings: Settings, model: nn.Module, directory: str, key: str) -> Group:
    """A state dict for an optimizer with these settings. Only this rank's tensors are read."""
    infos = settings.infos_of_every_group()
    names, reader = parameter_names(model, infos), Reader(directory)
    saved = reader.optimizer(key)
    if all(isinstance(saved_id, str) for saved_id in saved_ids(saved)):
        _refuse_left_out(saved, model, names, settings)
        unowned = {k: saved["state"][k] for k in saved["state"].keys() - saved_ids(saved)}
        saved = by_group(as_named(saved), infos, names, settings.groups)
        saved["state"] |= unowned
    else:
        check_groups(settings.groups, saved)
        saved = in_order_of(settings.groups, saved)
    owners, items = dict(zip(saved_ids(saved), settings.infos, strict=True)), dict[str, Tensor]()

    def allocated(info: ParamInfo | None, unread: Unread) -> Tensor:
        return items.setdefault(unread.name, unread.empty(info))

    state = {k: _mapped(x, partial(allocated, owners.get(k))) for k, x in saved["state"].items()}
    groups = _mapped(saved["param_groups"], partial(allocated, None))
    reader.read(items)
    return {"state": state, "param_groups": groups}


def _mapped(value: Any, function: Callable[[Unread], Tensor]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(x, function) for key, x in value.items()}
    if isinstance(value, list):
        return [_mapped(x, function) for x in value]
    return function(value) if isinstance(value, Unread) else value


def _refuse_left_out(saved: Group, model: nn.Module, names: list[str], settings: Settings) -> None:
    """Parameters that this optimizer lacks may be another's or another rank's, unless frozen."""
    own = {id(p) for group in settings.partition.whole_groups() for p in group["params"]}
    frozen = [p for p in model.parameters() if not p.requires_grad and id(p) not in own]
    known = names_in(model)
    for name in {known[id(param)] for param in frozen} & saved["state"].keys() - {*names}:
        raise ValueError(
            f"the checkpoint has state for {name!r}, which is frozen and not in this optimizer. To "
            "keep it, give the optimizer that parameter too"
        )
