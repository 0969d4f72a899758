"""Say from a thread's stack whose code is running, and whether it reads, copies or computes.

Nothing is patched for this, so any function of the user's and any reader gets its name.
"""

from __future__ import annotations

import dis
import functools
import re
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .facts import frame_text, library_file

_DEPTH = 6
# These hand data on, or have stages of their own. What they call is what tells.
_PLUMBING = re.compile(
    r"(monai|torchio|repro|batchgeneratorsv2|contextlib|functools|typing)(\.|$)"
    r"|torch\.(utils|nn\.modules|overrides|autograd)\b|torch\._tensor\.(?!__deepcopy__|clone)"
)
_NUMERIC = {"numpy", "scipy", "skimage", "torch", "pandas", "numba", "SimpleITK", "PIL"}
# In any other library these are a transform's or a data set's way in.
_ENTRIES = {"__call__", "forward", "__getitem__", "generate_train_batch"}
# Matched against `module.function`.
_READERS = re.compile(
    r"(tifffile|imagecodecs|openslide|tiffslide|cucim|fastslide|pyvips|h5py|zarr|blosc2|pydicom"
    r"|nrrd|imageio|lmdb|safetensors|pyarrow|netCDF4|soundfile|fsspec|s3fs|botocore|requests"
    r"|urllib3?|http|gzip|bz2|lzma|zipfile|tarfile|json\.decoder|skimage\.io|scipy\.io|pandas\.io"
    r"|torchvision\.io|torch\.serialization|monai\.data\.(image|wsi)_reader)\."
    r"|nibabel\.(?!processing|orientations|affines)"
    r"|numpy\.(lib\.(_?npyio|_?format)|_?core\.memmap\.__new__)"
    r"|PIL\.(ImageFile\.|\w+ImagePlugin\.|Image\.open$)|pathlib\.(\w+\.)?read_"
    r"|SimpleITK\..*(ReadImage|Reader\.)|torchio\.data\.io\.|repro\.remedies\.slides\."
    r"|repro\.remedies\.patch_queue\.loading\.(read|_inflate)$"
)
_COPIERS = re.compile(r"copy\.|.*\.(__deepcopy__|clone|copy)$")
_WAITS = re.compile(r"(threading|queue|selectors|concurrent|multiprocessing)\.")
# Functions written in C have no frame, and are known by the name that they were called by.
_READ_CALL = re.compile(r"_?(p?read\w*|im(read|decode)|fromfile|open|loads?|decompress|recv\w*)$")
_COPY_CALLS = {"copy", "clone", "astype", "array", "ascontiguousarray", "contiguous", "float"}
_READ_NAME = re.compile(r"(?:\b|_)(?:read|(?:down)?load|fetch|decode)(?:_|$)")


class _Code(NamedTuple):
    name: str
    # `owner` is the user's, or a transform of a library that the probe has no stage for.
    role: str
    kind: str = "compute"


_described: dict[CodeType, _Code] = {}


def _qualified(frame: FrameType) -> str:
    code = frame.f_code
    if name := getattr(code, "co_qualname", None):
        return str(name).rpartition("<locals>.")[2]
    # Before Python 3.11 a code object does not know its class.
    for owner in list(frame.f_globals.values()):
        if issubclass(type(owner), type):
            method = vars(owner).get(code.co_name)
            if getattr(method, "__code__", None) is code:
                return f"{owner.__name__}.{code.co_name}"
    return code.co_name


def _describe(frame: FrameType) -> _Code:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    package, name = module.partition(".")[0], _qualified(frame)
    whole, short = f"{module}.{name}", f"{package}.{code.co_name}"
    installed = library_file(code.co_filename)
    if code.co_name.endswith(("comp>", "<genexpr>")):
        return _Code(name, "plumbing")
    if module.startswith(("importlib._bootstrap", "_frozen_importlib")):
        return _Code("import", "library", "import")
    if module == "torch.utils.data.dataloader":
        return _Code("inner loader", "library", "wait")
    if installed or package == "repro":
        for pattern, kind in ((_READERS, "read"), (_COPIERS, "copy"), (_WAITS, "wait")):
            if pattern.match(whole):
                return _Code(short, "library", kind)
    if _PLUMBING.match(f"{module}.{code.co_name}"):
        return _Code(name, "plumbing")
    if not installed or (code.co_name in _ENTRIES and "/" in installed and package not in _NUMERIC):
        return _Code(name, "owner")
    return _Code(short, "library")


@functools.lru_cache(maxsize=512)
def _calls(code: CodeType) -> dict[int, str]:
    """The name that each call instruction calls, by offset."""
    found: dict[int, str] = {}
    named: dict[Any, str] = {}
    depth = 0
    for each in dis.get_instructions(code):
        # A call starts where its function does in the source. Before Python 3.11 there are no
        # columns, but its result takes the function's place on the stack.
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
        at = getattr(each, "positions", None)
        place = (at.lineno, at.col_offset) if at else depth - (each.opname == "LOAD_METHOD")
        if each.opname in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_GLOBAL"):
            named[place] = each.argval
        elif each.opname in ("LOAD_FAST", "LOAD_DEREF"):
            named.pop(place, None)
        elif each.opname.startswith(("CALL", "PRECALL")):
            found[each.offset] = named.get(place, "")
    return found


def frames_from(frame: FrameType | None, top: FrameType | None = None) -> list[FrameType]:
    """The frames inside `top`, outermost first."""
    frames = []
    while frame is not None and frame is not top:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def spot(frames: list[FrameType], stages: dict[FrameType, str]) -> tuple[tuple[str, ...], str, str]:
    """The `path`, `call` and `kind` of a `Spot`. `stages` names the frames that opened one."""
    path: list[str] = []
    call, kind = "", "compute"
    for frame in frames:
        if (code := _described.get(frame.f_code)) is None:
            if len(_described) > 5000:
                _described.clear()
            code = _described[frame.f_code] = _describe(frame)
        stage = stages.get(frame)
        if stage == "collate":
            kind = "collate"
        for name in (code.role == "owner" and code.name, stage != "collate" and stage):
            if name and name.partition(".")[0] != "Compose":
                if not path or path[-1] not in (name, name.partition(".")[0]):
                    path.append(name)
                call = call if kind == "read" else ""
        if code.kind != "compute" and (kind == "compute" or code.kind == "import"):
            call, kind = code.name, code.kind
        elif code.role == "library":
            call = call or code.name
        if call in ("import", "inner loader"):
            break
    if frames and not call and frames[-1].f_globals.get("__package__") != __package__:
        call = _calls(frames[-1].f_code).get(frames[-1].f_lasti, "")
        if kind == "compute":
            kind = _kind_of_call(call, path[-1] if path else "")
    return tuple(path[-_DEPTH:]), call, kind


def _kind_of_call(call: str, caller: str) -> str:
    if _READ_CALL.match(call) or (call == "sleep" and _READ_NAME.search(caller)):
        return "read"
    return "copy" if call in _COPY_CALLS else "wait" if call == "acquire" else "compute"


def stack(frame: FrameType | None) -> list[str]:
    """A thread's innermost frames, without the probe's, and without the user's file names."""
    return [
        frame_text(each.f_code.co_filename, each.f_lineno, _qualified(each))
        for each in frames_from(frame)
        if each.f_globals.get("__package__") != __package__
    ][-12:]
