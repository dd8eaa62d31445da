"""The source's layers import only downwards, and torch's private names stay in one module."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import leanstep

PACKAGE = Path(leanstep.__file__).parent
LAYERS = [
    *("_version", "_torch", "_ir", "rules", "_transforms", "_formats", "_backends"),
    *("_distributed", "_schedule", "_options", "_state", "_offload", "_step", "_frameworks"),
    *("_backward", "_checkpoint", "_optimizer", "_algorithms", "_paddle", "_launcher", "_cli"),
    *("axolotl", "__init__", "__main__"),
]
MODULES = {
    ".".join(("leanstep", *path.relative_to(PACKAGE).with_suffix("").parts)): ast.parse(
        path.read_text()
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}


def imports(tree):
    """Each imported name in full, wherever the statement stands."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(module):
    for name in imports(MODULES[module]):
        if name.split(".")[0] == "leanstep":
            parent = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", parent, f"{parent}.__init__")
            yield next(candidate for candidate in candidates if candidate in MODULES)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@pytest.mark.parametrize("module", MODULES)
def test_a_module_imports_no_later_layer(module):
    own = LAYERS.index(module.split(".")[1])
    assert [m for m in imported_modules(module) if LAYERS.index(m.split(".")[1]) > own] == []


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({module: set(imported_modules(module)) for module in MODULES}).prepare()


def test_only_one_module_uses_private_names_of_others():
    trees = [tree for module, tree in MODULES.items() if module != "leanstep._torch.private"]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name)}
    own |= {
        a.attr
        for a in attributes
        if isinstance(a.ctx, ast.Store) and ast.unparse(a.value) == "self"
    }
    used = {attribute.attr for attribute in attributes}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            used.add(
                getattr(node.args[1], "value", "") if isinstance(node.args[1], ast.Constant) else ""
            )
    for name in (name for tree in trees for name in imports(tree)):
        used.update(name.split(".") if name.startswith("torch") else ())
    # Those of named tuples, and of Triton.
    not_torchs = {
        "_replace",
        "_make",
        "_fields",
        "_sum_combine",
        "_elementwise_max",
    }
    assert set(filter(is_private, used)) - own == not_torchs
