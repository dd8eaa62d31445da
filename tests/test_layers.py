"""The source's layers import only downwards, and torch's private names stay in one module."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from support.pages import ROOT
from support.simulated_device.planned_waits import named_functions

import leanstep

PACKAGE = Path(leanstep.__file__).parent
LAYERS = [
    *("_version", "_legacy", "_printing", "_torch", "_ir", "rules", "_transforms", "_formats"),
    *("_backends", "_distributed", "_schedule", "_frameworks", "_options", "_state", "_offload"),
    *("_step", "_backward", "_casting", "_checkpoint", "_optimizer", "_algorithms", "_paddle"),
    *("_launcher", "_cli", "axolotl", "__init__", "__main__"),
]
MODULES = {
    ".".join(("leanstep", *path.relative_to(PACKAGE).with_suffix("").parts)): ast.parse(
        path.read_text()
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}


def running_nodes(node):
    """All of a tree but what only a type checker reads."""
    yield node
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from running_nodes(child)


def imports(tree):
    """Each imported name in full, wherever the statement stands."""
    for node in running_nodes(tree):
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
    # Those of Python, and of Triton.
    not_torchs = {
        "_replace",
        "_make",
        "_exit",
        "_getframe",
        "_current_frames",
        "_fields",
        "_normal_accessor",
        "_sum_combine",
        "_elementwise_max",
    }
    assert set(filter(is_private, used)) - own == not_torchs


READS_FRAMES = {
    *("_getframe", "_current_frames", "f_back", "f_locals", "f_globals", "f_code", "currentframe"),
    *("walk_stack", "extract_stack", "getouterframes", "tb_frame"),
}
SEARCHES_THE_HEAP = {"get_objects", "get_referents", "get_referrers"}


def names_used(module):
    nodes = ast.walk(MODULES[module])
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return attributes | {name.rpartition(".")[2] for name in imports(MODULES[module])}


def looks_at_the_stack(module):
    names = names_used(module)
    has_inspect_stack = "inspect" in names and "inspect.stack" in ast.unparse(MODULES[module])
    has_helper = "leanstep._frameworks.stack" in set(imported_modules(module))
    return bool(names & READS_FRAMES) or has_inspect_stack or has_helper


def test_only_the_frameworks_files_look_at_the_call_stack():
    folders = {module.split(".")[1] for module in MODULES if looks_at_the_stack(module)}
    assert folders - {"_launcher"} == {"_frameworks"}


def test_nothing_searches_the_heap():
    assert [module for module in MODULES if names_used(module) & SEARCHES_THE_HEAP] == []


def test_tests_import_nothing_from_the_benchmarks():
    benchmarks = {path.stem for path in (ROOT / "benchmarks").iterdir()} | {"benchmarks"}
    for path in (ROOT / "tests").rglob("*.py"):
        packages = {name.split(".")[0] for name in imports(ast.parse(path.read_text()))}
        assert packages.isdisjoint(benchmarks), path


def test_public_classes_name_the_package_as_their_module():
    public = (getattr(leanstep, name) for name in leanstep.__all__)
    assert {kind.__module__ for kind in public if isinstance(kind, type)} == {"leanstep"}


@pytest.mark.parametrize("name", sorted(named_functions()))
def test_the_simulated_device_watches_only_functions_that_exist(name):
    """After a rename, it would silently stop looking for waits there."""
    module, _, function = f"leanstep.{name}".rpartition(".")
    nodes = ast.walk(MODULES[module])
    assert function in {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
