"""Other releases of a library, installed aside and put first on a run's import path.

A release is installed alone, and runs on the dependencies that the environment already has. That
leaves one difference between two runs, and keeps an old pin from fetching another torch. A
dependency that the environment lacks altogether is installed aside in the same way.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from repro.errors import InputError
from repro.inputs.store import generated
from repro.probe.facts import WITH_VARIABLE

Tell = Callable[[str], object]
# How pip, newer pip and uv are given constraints for building a source release.
_CONSTRAINTS = ("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT", "UV_BUILD_CONSTRAINT")
_CAUSE = r"(?i)\s*(error|the user requested)"


@dataclass(frozen=True)
class Release:
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def is_installed(self) -> bool:
        have = installed_version(self.name)
        return have is not None and Requirement(str(self)).specifier.contains(have, True)


def installed_version(name: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=name)), None)


def parse_release(text: str) -> Release:
    name, _, version = (part.strip() for part in text.partition("=="))
    try:
        release = Release(canonicalize_name(name, validate=True), str(Version(version)))
    except (InvalidVersion, ValueError) as error:
        raise InputError(
            f"{text!r} is not a release: write PKG==VERSION, such as monai==1.1.0"
        ) from error
    if release.name == "torch" and not release.is_installed:
        raise InputError(
            f"{release} can't be installed aside: it needs gigabytes of other libraries. Run the "
            "case in an environment that has it, and set the runs side by side with `repro compare`"
        )
    return release


def parse_releases(texts: Iterable[str]) -> list[Release]:
    releases = list(dict.fromkeys(map(parse_release, texts)))
    names = [release.name for release in releases]
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f"a run can have one release of {name}. For several: "
                f"repro sweep CASE --versions {name}=V1,V2"
            )
    return releases


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-input", "--no-user"]
    # An environment made by uv has no pip.
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--python", sys.executable]
    raise InputError("installing another release needs pip or uv: run `python -m ensurepip`")


def _install(requirement: str, target: Path) -> None:
    prefix = f"{target.name}-work-"
    # The caller holds this release's lock, so these were left by an install that was killed.
    for stale in (target, *target.parent.glob(f"{prefix}*")):
        shutil.rmtree(stale, ignore_errors=True)
    # A folder of its own, since the installer of a killed run may still be writing to the last.
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as work:
        no_torch, whole = Path(work, "constraints.txt"), Path(work, "release")
        no_torch.write_text("torch<0\n")
        done = subprocess.run(
            [*_installer(), "--no-deps", "--target", whole / "site-packages", requirement],
            env={**os.environ, **dict.fromkeys(_CONSTRAINTS, no_torch.as_uri())},
            cwd=work,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            lines = done.stdout.strip().splitlines()
            causes = [line for line in lines if re.match(_CAUSE, line)] or lines
            raise InputError("\n".join([f"{requirement} could not be installed:", *causes[-6:]]))
        whole.rename(target)


def _aside(requirement: str, label: str, tell: Tell) -> Path:
    def install(target: Path) -> None:
        tell(f"Installing {requirement} in {target.parent}")
        _install(requirement, target)

    platform = f"{sys.implementation.cache_tag}-{sysconfig.get_platform()}"
    return generated(f"releases/{label}-{platform}", install) / "site-packages"


def side_install(release: Release, tell: Tell) -> Path:
    """The folder to import it from. It is installed on first use, and appears only once whole."""
    return _aside(str(release), f"{release.name}-{release.version}", tell)


def _requirements(folder: Path) -> Iterator[Requirement]:
    for distribution in metadata.distributions(path=[str(folder)]):
        for line in distribution.requires or ():
            try:
                needed = Requirement(line)
            except InvalidRequirement:  # Old releases predate the standard.
                continue
            if not needed.marker or needed.marker.evaluate({"extra": ""}):
                yield needed


def _lacking(release: Release, folder: Path, given: Set[str], tell: Tell) -> Iterator[Path]:
    """Side installs of what `release` asks for, where the environment has no version of it."""
    for needed in _requirements(folder):
        name = canonicalize_name(needed.name)
        if name in {*given, "torch"} or installed_version(name):
            continue
        wanted = f"{name}{needed.specifier}"
        try:
            yield _aside(wanted, f"{name}-{hashlib.sha256(wanted.encode()).hexdigest()[:8]}", tell)
        except InputError:  # Old releases list their test tools too, so the run may not need it.
            tell(
                f"{release} asks for {wanted}, which could not be installed. If the run needs "
                f"it, choose a release with --with {name}==VERSION"
            )


def release_environment(releases: Sequence[Release], tell: Tell) -> dict[str, str]:
    """The variables that make a notebook's kernel, and all that it starts, use these releases."""
    if not releases:
        return {}
    folders = {one: side_install(one, tell) for one in releases if not one.is_installed}
    given = {release.name for release in releases}
    lacking = [path for each in folders.items() for path in _lacking(*each, given, tell)]
    paths = [*map(str, [*folders.values(), *lacking]), os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        WITH_VARIABLE: " ".join(map(str, releases)),
    }


def not_imported(releases: Iterable[Release], versions: Iterable[str]) -> list[Release]:
    """Those whose library is not among the ones that a run's measured processes imported."""
    imported = set(map(canonicalize_name, versions))
    return [release for release in releases if release.name not in imported]
