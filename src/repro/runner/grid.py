"""What a sweep's options ask for: its points, all checked before any is run."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repro.analysis.across.sweep import Axis, positions, settings
from repro.errors import InputError
from repro.runner import parameters
from repro.runner.cases import Notebook
from repro.runner.releases import Release, installed_version, parse_release, parse_releases
from repro.runner.run import check_inputs

CURRENT = "current"


@dataclass(frozen=True)
class Point:
    number: int
    label: str
    values: dict[str, Any]
    releases: list[Release]


@dataclass(frozen=True)
class Grid:
    notebook: Notebook
    axes: list[Axis]
    points: list[Point]
    # The command that makes it, with placeholders for paths.
    command: str


def _split(option: str, text: str, example: str) -> tuple[str, list[str]]:
    name, _, rest = text.partition("=")
    # A comma inside brackets belongs to one value, which is a list.
    values = [value.strip() for value in re.split(r",(?![^\[]*\])", rest)]
    if not name or rest.startswith("=") or not all(values):
        raise InputError(f"{option} {text!r} is not NAME=V1,V2, such as {example}")
    return name.strip(), values


def _label(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    return str(value[0]) if len(value) == 1 else f"[{','.join(map(str, value))}]"


def _parameter_axis(notebook: Notebook, text: str) -> tuple[Axis, list[Any]]:
    name, given = _split("--grid", text, "workers=0,2,4")
    values = [parameters.check(notebook.parameters, {name: one})[name] for one in given]
    if any(values.count(value) > 1 for value in values):
        raise InputError(f"--grid {text} has a value twice")
    labels = [
        f"${name.upper()}_{n}" if notebook.parameters[name].is_private(value) else _label(value)
        for n, value in enumerate(values, 1)
    ]
    plain = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]
    numeric = all(type(value) in (int, float) for value in plain)
    return Axis(name, labels, plain if numeric else None), values


def _release_axis(text: str) -> tuple[Axis, list[Release]]:
    name, given = _split("--versions", text, f"monai=1.1.0,{CURRENT}")
    have = installed_version(name)
    if CURRENT in given and not have:
        raise InputError(f"{name} is not installed, so it has no {CURRENT} release")
    releases = [parse_release(f"{name}=={have if one == CURRENT else one}") for one in given]
    if len(set(releases)) < len(releases):
        raise InputError(f"--versions {text} has a release twice (the {CURRENT} one is {have})")
    return Axis(releases[0].name, [release.version for release in releases]), releases


def _option(flag: str, axis: Axis) -> str:
    text = f"{axis.name}={','.join(axis.labels)}"
    is_placeholder = axis.labels[0].startswith("$")
    return f' {flag} "{text}"' if is_placeholder else f" {flag} {shlex.quote(text)}"


def make_grid(
    notebook: Notebook,
    given: Mapping[str, Any],
    grids: Sequence[str],
    versions: Sequence[str],
    fixed_releases: Sequence[str],
) -> Grid:
    """Releases turn fastest, so that those which are compared are measured close in time."""
    if not grids and not versions:
        raise InputError("nothing to sweep: give --grid NAME=V1,V2 or --versions PKG=V1,V2")
    fixed, pinned = parameters.check(notebook.parameters, given), parse_releases(fixed_releases)
    swept = [_parameter_axis(notebook, text) for text in grids]
    released = [_release_axis(text) for text in versions]
    axes = [axis for axis, _ in (*swept, *released)]
    names = [*fixed, *(release.name for release in pinned), *(axis.name for axis in axes)]
    for axis in axes:
        if names.count(axis.name) > 1:
            raise InputError(f"{axis.name} is set twice: sweep it once, and don't also fix it")
    points = []
    for number, at in enumerate(positions(axes), 1):
        values = {axis.name: some[i] for (axis, some), i in zip(swept, at, strict=False)}
        releases = [some[i] for (_, some), i in zip(released, at[len(swept) :], strict=True)]
        label = ", ".join(f"{name} {value}" for name, value in settings(axes, at).items())
        points.append(
            Point(number, label, check_inputs(notebook, fixed | values), pinned + releases)
        )
    target = notebook.case.name if notebook.is_shipped else "points/1/notebook.ipynb"
    command = parameters.command(target, notebook.parameters, fixed).replace("run", "sweep", 1)
    command += "".join(f" --with {release}" for release in pinned)
    command += "".join(_option("--grid", axis) for axis, _ in swept)
    command += "".join(_option("--versions", axis) for axis, _ in released)
    return Grid(notebook, axes, points, command)
