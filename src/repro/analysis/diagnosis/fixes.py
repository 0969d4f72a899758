"""Each fix as a few lines for the library in use: a setting first, and then a remedy of ours."""

from repro.records import Loader

_AUGMENTERS = ("batchgenerators", "batchgeneratorsv2")


def settings(loader: Loader, **options: object) -> str:
    """The loader's own constructor, with these options."""
    if loader.library in _AUGMENTERS:
        options = {"num_processes": options.get("num_workers", loader.workers)}
    name = loader.name if loader.name.isidentifier() else "DataLoader"
    return f"{name}(..., {', '.join(f'{key}={value}' for key, value in options.items())})"


def workers(loader: Loader, count: int) -> str:
    if loader.inner:
        return f"tio.Queue(..., num_workers={count})"
    return settings(loader, num_workers=count, persistent_workers=True)


def cache(library: str) -> str:
    if library == "monai":
        return (
            "# Either keeps what comes before the first random transform.\n"
            "dataset = monai.data.CacheDataset(data, transform)  # if it fits in memory\n"
            'dataset = repro.remedies.MappedCacheDataset(data, transform, "cache")  # if not'
        )
    if library == "torchio":
        return "for subject in subjects:  # before the workers start, if they fit in memory\n" + (
            "    subject.load()"
        )
    return (
        "np.save(cached, decode(path))  # once, uncompressed, on a local disk\n"
        'array = np.load(cached, mmap_mode="r")  # in __getitem__'
    )


def transform(library: str, name: str) -> str:
    if name == "RandomElasticDeformation" and library == "torchio":
        return (
            "tio.RandomElasticDeformation(..., p=0.2)  # less often, or as often and faster:\n"
            "from repro.remedies import RandomElasticDeformation"
        )
    if name.startswith("Rand") and library in ("monai", "torchio"):
        chance = "prob" if library == "monai" else "p"
        return (
            f"# This changes the augmentation: move {name} after any crop, or lower its {chance}."
        )
    if library == "monai":
        return f"# Put {name} before the first random transform.\n{cache(library)}"
    return (
        f"# If {name} gives the same result each epoch, run it once and keep that:\n"
        "prepared = [prepare(item) for item in items]\n"
        "# If it is random, crop first, or run it on the batch on the GPU."
    )


def only_the_patch(library: str, *, copied: bool, slide: bool) -> str:
    if slide:
        return (
            'LoadImaged("image", reader=WSIReader, dtype=np.uint8)  # not float32; or, by tiles:\n'
            "bag = repro.remedies.grid_patches(path, patch_size)"
        )
    if library == "monai":
        setting = "CacheDataset(data, transform, copy_cache=False)  # if nothing writes in place\n"
        return setting * copied + (
            'dataset = repro.remedies.MappedCacheDataset(data, transform, "cache")'
            "  # reads the crop alone"
        )
    if library == "torchio":
        return "tio.Queue(subjects, max_length, samples_per_volume=16, sampler=sampler)"
    if copied:
        return "patch = volume[window].copy()  # crop first, and copy the crop"
    return 'patch = np.array(np.load(path, mmap_mode="r")[window])  # an uncompressed .npy'


def transfer(loader: Loader, library: str) -> str:
    smaller = "# Crop in the worker, and send the smallest type; convert on the GPU.\n"
    if loader.library in _AUGMENTERS:
        return smaller + "Compose([..., NumpyToTensor()])  # tensors skip the pipe"
    if library == "monai":
        smaller += "Compose([..., ToTensord(keys, track_meta=False)])  # sends no header fields\n"
    return smaller + "loader = repro.remedies.SharedBatchLoader(loader)  # reuses its buffers"


def refill(torchio: bool) -> str:
    if not torchio:
        return "DataLoader(..., num_workers=2, prefetch_factor=8)  # refill beside the trainer"
    return (
        "tio.Queue(..., samples_per_volume=32, num_workers=4)  # fewer loads; or, with no stop:\n"
        "queue = repro.remedies.PatchQueue(\n"
        "    subjects, sampler=sampler, samples_per_volume=32, max_bytes=2**30, num_workers=4\n"
        ")"
    )


ONE_THREAD = {
    "torch": "torch.set_num_threads(1)",
    "SimpleITK": "SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)",
    "cv2": "cv2.setNumThreads(0)",
    "numba": "numba.set_num_threads(1)",
}


def one_thread(pools: list[str]) -> str:
    blas = "threadpoolctl.threadpool_limits(1)  # BLAS and OpenMP"
    lines = dict.fromkeys(ONE_THREAD.get(pool, blas) for pool in pools) or [blas]
    body = "".join(f"    {line}\n" for line in lines)
    return f"def one_thread(worker_id):\n{body}\nDataLoader(..., worker_init_fn=one_thread)"


def reseed(library: str, *, shared_generator: bool) -> str:
    if library == "monai" and not shared_generator:
        return "loader = monai.data.DataLoader(...)  # reseeds each worker's transforms"
    line = (
        "np.random.seed(worker.seed % 2**32)\n    random.seed(worker.seed)"
        if shared_generator
        else "worker.dataset.rng = np.random.default_rng(worker.seed)  # each generator it holds"
    )
    return (
        "def reseed(worker_id):  # in place of any fixed seed\n"
        f"    worker = torch.utils.data.get_worker_info()\n    {line}\n\n"
        "DataLoader(..., worker_init_fn=reseed)"
    )


PACKED = (
    "items = np.array(items)  # numbers or strings; or, for any objects:\n"
    "items = repro.remedies.PackedList(items)"
)
TRAINER_LEAK = "losses.append(loss.item())  # keep numbers, not tensors or batches"
WORKER_LEAK = (
    "@functools.lru_cache(maxsize=64)  # bound whatever the data set or a transform keeps\n"
    "def load(path): ..."
)
KEEP_A_COPY = 'kept.append(batch["label"].clone())  # a copy frees the shared file behind it'
CLOSE = 'with open(path, "rb") as file:  # likewise h5py.File and Image.open\n    ...'
MORE_SHM = "# docker run --shm-size=16g ...; or hold fewer batches:\n"
PINNED = (
    "DataLoader(..., pin_memory=False)  # or crop or pad every batch to one size\n"
    "# With torch 2.13, cap the blocks kept: PYTORCH_ALLOC_CONF=pinned_max_cached_size_mb:256"
)
SPAWN = 'DataLoader(..., multiprocessing_context="spawn", timeout=120)'
NO_WORKERS = "DataLoader(..., num_workers=0)  # with python -X faulthandler, to see where"
