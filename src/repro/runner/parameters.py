"""A notebook's parameters: declared by its tagged cell, and checked before anything is measured.

Each line of that cell reads `name: type = default  # help`.
"""

import ast
import contextlib
import difflib
import shlex
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from repro.errors import InputError
from repro.report.privacy import texts

_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, tuple)}
# The one free-text parameter that is public: it describes files without naming them.
LIKE = "like"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any
    kind_text: str
    default: Any
    help: str

    def check(self, value: Any) -> Any:
        """The value in this parameter's type. Text, as typed on a command line, is converted."""
        given = value
        options = get_args(self.kind) if isinstance(self.kind, types.UnionType) else (self.kind,)
        if isinstance(value, Path) or (value is None and self.kind is str):
            value = str(value or "")
        if isinstance(value, str) and type(None) in options and value.lower() in ("none", "null"):
            return None
        if isinstance(value, str) and self.kind is Any:
            with contextlib.suppress(ValueError, SyntaxError):
                value = ast.literal_eval(value)
        if any(get_origin(option) is list for option in options) and value is not None:
            if isinstance(value, str):
                value = [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
            elif not isinstance(value, list | tuple):
                value = [value]
        config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
        try:
            return TypeAdapter(self.kind, config=config).validate_python(value)
        except ValidationError as error:
            raise InputError(
                f"parameter {self.name} is {given!r}, but takes {self.kind_text}: "
                f"{error.errors()[0]['msg'].lower()}"
            ) from error

    def is_private(self, value: Any) -> bool:
        """Free text may be a path, so it is never written to a run's folder."""
        is_free = self.name != LIKE and "Literal" not in self.kind_text
        return is_free and any(texts(value))


def _kind(node: ast.expr) -> Any:
    """The type that an annotation names, without running any of the notebook's code."""
    match node:
        case ast.Constant(value=None):
            return None
        case ast.Name(id=name) if name in _TYPES:
            return _TYPES[name]
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _kind(left) | _kind(right)
        case ast.Subscript(value=ast.Name(id="Literal"), slice=values):
            return Literal[ast.literal_eval(values)]
        case ast.Subscript(value=ast.Name(id="list"), slice=item):
            return types.GenericAlias(list, _kind(item))
    raise ValueError(f"{ast.unparse(node)} is not a type that a parameter can have")


def declared(source: str) -> dict[str, Parameter]:
    found, lines = {}, source.splitlines()
    try:
        for node in ast.parse(source).body:
            match node:
                case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                    default = ast.literal_eval(value)
                    kind, kind_text = _kind(node.annotation), ast.unparse(node.annotation)
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    default = ast.literal_eval(value)
                    kind = Any if default is None else type(default)
                    kind_text = kind.__name__
                case _:
                    raise ValueError(f"line {node.lineno} is not `name: type = default`")
            comment = lines[(node.end_lineno or 1) - 1].encode()[node.end_col_offset :].decode()
            found[name] = Parameter(name, kind, kind_text, default, comment.strip("# "))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"the parameters cell can't be read: {error}") from error
    return found


def check(parameters: Mapping[str, Parameter], given: Mapping[str, Any]) -> dict[str, Any]:
    for name in given:
        if name not in parameters:
            close = difflib.get_close_matches(str(name), parameters, 1)
            hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(parameters)}."
            raise InputError(f"the notebook has no parameter {name!r}. {hint}")
    return {name: parameters[name].check(value) for name, value in given.items()}


class _AsTyped(yaml.SafeLoader):
    """Leaves a plain value as text, for its parameter to convert as it does after `-p`.

    YAML itself would read the folder `0123` as the number 83, and let a repeated name pass.
    """

    def construct_document(self, node: yaml.Node) -> Any:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        names = [name.value for name, _ in pairs]
        for name, value in pairs:
            if names.count(name.value) > 1:
                raise yaml.YAMLError(f"{name.value} is set twice")
            if isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
                value.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_document(node)


def from_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _AsTyped) or {}
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not text in UTF-8: save it in that encoding") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold one `name: value` a line")
    return values


def public(parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with a placeholder such as `$IMAGES` for each private one."""
    return {
        name: f"${name.upper()}" if parameters[name].is_private(value) else value
        for name, value in values.items()
    }


def command(target: str, parameters: Mapping[str, Parameter], values: Mapping[str, Any]) -> str:
    """The `repro run` command for the values that differ from their defaults."""
    words = ["repro", "run", target]
    for name, value in public(parameters, values).items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if name == "size":
            words += ["--size", shlex.quote(text)]
        elif values[name] != parameters[name].default:
            private = parameters[name].is_private(values[name])
            words += ["-p", name, f'"{text}"' if private else shlex.quote(text)]
    return " ".join(words)
