"""How findings refer to loaders and processes."""

from repro.records import Loader, Process, Trial


def loader_name(loader: Loader) -> str:
    role = {True: "training ", False: "validation ", None: ""}[loader.trains]
    source = f" of {loader.dataset}" if loader.dataset else ""
    return f"{role}{loader.name or 'loader'}{source}"


def loader_of(trial: Trial, process: Process) -> Loader | None:
    """The loader that a worker works for."""
    return next((one for one in trial.loaders if (one.pid, one.number) == process.loader), None)


def process_name(trial: Trial, pid: int) -> str:
    process = next((one for one in trial.processes if one.pid == pid), None)
    if process and process.role == "worker":
        loader = loader_of(trial, process)
        return f"worker {pid}" + (f" of {loader.dataset}" if loader and loader.dataset else "")
    if any(loader.pid == pid for loader in trial.loaders):
        rank = f"rank {process.rank}, " if process and process.rank is not None else ""
        return f"the trainer ({rank}process {pid})"
    return f"process {pid}"


def library_of(trial: Trial, loader: Loader) -> str:
    """The library whose words a fix should use. Its data sets also run in PyTorch's loader."""
    if loader.library in ("monai", "torchio", "batchgenerators"):
        return loader.library
    if loader.dataset in ("SubjectsDataset", "Queue"):
        return "torchio"
    dictionary_transforms = any(name[0].isupper() and name.endswith("d") for name in loader.stages)
    return "monai" if dictionary_transforms and "monai" in trial.versions else "torch"


def counted(count: float, noun: str) -> str:
    return f"{count:g} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"
