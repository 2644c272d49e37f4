"""The shape of the package: layers, and no circles."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import calib

PACKAGE = Path(calib.__file__).parent
# The modules at the root are beneath all of these.
LAYERS = [
    "graph",
    "table",
    "data",
    "runtime",
    "stats",
    "judge",
    "quantize",
    "audit",
    "plot",
    "report",
    "trt",
    "cli",
]


def imports():
    """For each module, those of calib that it imports anywhere, but for its annotations."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    found = {}
    for module, path in paths.items():
        tree = ast.parse(path.read_text())
        tree.body = [
            node
            for node in tree.body
            if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test))
        ]
        statements = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        named = {
            name
            for node in statements
            for name in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
        found[module] = named & paths.keys()
    return found


def test_packages_import_only_the_layers_beneath_them():
    def layer(module):
        package = module.split(".")[1].replace("__main__", "cli")
        return LAYERS.index(package) if package in LAYERS else -1

    for module, imported in imports().items():
        for other in imported:
            assert layer(other) <= layer(module), f"{module} imports {other}"


def test_no_modules_import_each_other_in_a_circle():
    modules = imports()
    assert len(list(TopologicalSorter(modules).static_order())) == len(modules)
