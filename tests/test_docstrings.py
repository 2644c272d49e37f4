"""Every public function and class documents its arguments, its result and an example."""

import ast
import inspect
import re
import textwrap

import pytest

import calib
from tests.test_structure import MEMBERS

TOP_LEVEL = [name for name in calib.__all__ if name not in ("plot", "CalibError", "CalibWarning")]
TOP_LEVEL += [f"plot.{name}" for name in calib.plot.__all__]
METHODS = [f"{owner}.{name}" for owner, names in MEMBERS.items() for name in names.split()]


def public(name):
    owner, _, member = name.rpartition(".")
    return getattr(getattr(calib, owner) if owner else calib, member)


@pytest.mark.parametrize("name", [name for name in TOP_LEVEL + METHODS if callable(public(name))])
def test_the_arguments_and_the_result_are_documented(name):
    thing = public(name)
    text, signature = inspect.getdoc(thing) or "", inspect.signature(thing)
    # Statistics come from collect, merge and read. Their constructor is private.
    arguments = [] if name == "Statistics" else [each for each in signature.parameters if each != "self"]
    assert [each for each in arguments if not re.search(rf"`{each}`|\b{each}(, \w+)*:", text)] == []
    if not inspect.isclass(thing) and signature.return_annotation not in (None, "None"):
        assert "Returns" in text


@pytest.mark.parametrize("name", TOP_LEVEL)
def test_there_is_an_example_that_uses_the_real_arguments(name):
    _, _, example = inspect.getdoc(public(name)).partition("Example:")
    tree = ast.parse(textwrap.dedent(example).strip())
    assert f"calib.{name}" in example or (name == "Statistics" and "calib.collect" in example)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if ast.unparse(call.func) == f"calib.{name}":
            inspect.signature(public(name)).bind(*call.args, **{each.arg: None for each in call.keywords})
