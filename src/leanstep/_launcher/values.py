"""Options as they are typed on a command line."""

import argparse
import ast
from typing import Any

_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "false": False,
    "no": False,
    "off": False,
    "none": None,
    "null": None,
    "inf": float("inf"),
}


def read_setting(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE into the key and the value, which is written as in Python or YAML.

    A word needs no quotes, and a pair needs no brackets. A value that cannot be parsed stays text.
    """
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise ValueError(f"expected KEY=VALUE, not {text!r}")
    try:
        return key, _value(ast.parse(value, mode="eval").body)
    except (SyntaxError, ValueError):
        return key, value


def setting(text: str) -> tuple[str, Any]:
    """`read_setting` as a type for argparse."""
    try:
        return read_setting(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_value, node.elts))
    if isinstance(node, ast.Name):
        return _WORDS.get(node.id.lower(), node.id)
    return ast.literal_eval(node)
