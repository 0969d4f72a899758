"""Which code is an installed library, known by its release, and which is the user's own."""

import site
import sys
import sysconfig
from functools import cache
from importlib import metadata
from pathlib import Path

# What MONAI's readers and transforms can call without holding a reference to it.
_BACKENDS = (
    "itk", "nibabel", "opencv-python", "pillow", "pydicom", "pynrrd", "scikit-image", "scipy",
    "SimpleITK", "tifffile", "imagecodecs", "openslide-python", "python-gdcm", "pylibjpeg",
)  # fmt: skip
# Libraries even when run from a checkout, where their version names the commit.
_CORE = ("monai", "numpy", "torch")

INSTALL_FOLDERS = tuple(
    f"{Path(folder)}/"
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)


def stack_versions() -> list[str | None]:
    """The versions that every cached result depends on, whatever its transforms are."""
    core = [str(sys.modules[name].__version__) for name in _CORE]
    return [sys.version.split()[0], *core, *map(_version, _BACKENDS)]


def release(module: str | None) -> str | None:
    """What identifies a library module's contents, or None if the module is the user's own."""
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    installed = isinstance(file, str) and file.startswith(INSTALL_FOLDERS)
    if package in _CORE or (package in sys.stdlib_module_names and (installed or not file)):
        return package
    return _installed_files(package) if installed and package != "__main__" else None


@cache
def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


@cache
def _installed_files(package: str) -> str | None:
    """Versions and file hashes: people reinstall their own packages under an unchanged version."""
    parts = []
    for name in sorted(set(_distributions().get(package, ()))):
        distribution = metadata.distribution(name)
        record = (distribution.read_text("RECORD") or "").splitlines()
        parts += [name, distribution.version]
        parts += sorted(line for line in record if line.startswith(package) and ".pyc" not in line)
    return "\n".join(parts) or None


_distributions = cache(metadata.packages_distributions)
