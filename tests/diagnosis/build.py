"""Constructed records, for machines and faults that a test can't have."""

from repro.analysis.diagnosis import diagnose
from repro.analysis.units import GIB, MIB
from repro.records import (
    Batch,
    Environment,
    Epoch,
    Fetch,
    Loader,
    Memory,
    Process,
    Sample,
    Spot,
    Stage,
    Trial,
    Use,
)

TRAINER, WORKER = 100, 101


def machine(cores=8, **changes):
    fields = {"memory_bytes": 64 * GIB, "dev_shm_bytes": 32 * GIB, "open_files_limit": 1024}
    return Environment(system="Linux", python="3.11", cpu="", cores=cores, **fields | changes)


def loader(
    *, cost=lambda item: 0.01, step_s=0.1, workers=2, epochs=4, batches=50, start_s=0, **fields
):
    """Played through with a core for each worker. `cost(item)` is a batch's time in seconds."""
    startup_s, cpu_share = fields.pop("startup_s", 0), fields.pop("cpu_share", 1)
    defaults = {"pid": TRAINER, "number": 0, "name": "DataLoader", "library": "torch"}
    defaults |= {"dataset": "Scans", "batch_size": 1, "batch_bytes": MIB, "prefetch": 2}
    defaults |= {"persistent": not startup_s, "start_method": "fork"}
    made, now_s = Loader(workers=workers, **defaults | fields), start_s
    for number in range(epochs):
        epoch = Epoch(start_s=now_s, batches=batches, samples=batches, step_s=batches * step_s)
        free_s, taken_s = [now_s + startup_s] * max(1, workers), []
        for item in range(batches):
            lane, wall_s = item % len(free_s), cost(item)
            allowed_s = taken_s[item - 2 * workers] if item >= 2 * workers > 0 else 0
            begin_s = max(free_s[lane], allowed_s) if workers else now_s
            free_s[lane] = begin_s + wall_s
            made.fetches.append(
                Fetch(
                    pid=WORKER + lane if workers else made.pid,
                    start_s=begin_s,
                    wall_s=wall_s,
                    cpu_s=wall_s * cpu_share,
                    own_cpu_s=wall_s * cpu_share,
                    queued_s=0,
                    items=[item],
                    first=item < len(free_s),
                )
            )
            wait_s = max(0, free_s[lane] - now_s)
            made.batches.append(
                Batch(epoch=number, index=item, start_s=now_s, wait_s=wait_s, step_s=step_s)
            )
            epoch.wait_s += wait_s
            epoch.first_wait_s += wait_s * (item == 0)
            taken_s.append(now_s + wait_s)
            now_s += wait_s + step_s
        made.epochs.append(epoch)
    total_s = sum(fetch.wall_s for fetch in made.fetches)
    made.fetched = Stage(calls=len(made.fetches), wall_s=total_s, cpu_s=total_s * cpu_share)
    made.profile = made.profile or [Spot(path=["Scans.__getitem__"], wall_s=total_s)]
    return made


def spot(*path, wall_s=1, **fields):
    return Spot(path=["Scans.__getitem__", *path], wall_s=wall_s, **fields)


def trial(*loaders, trainer=None, worker=None, sample=None, memory=None, end_s=None, **fields):
    """`trainer`, `worker`, `sample` and `memory` map a time to the fields that differ then."""
    loaders = loaders or (loader(),)
    end_s = end_s or max(e.start_s + e.duration_s for one in loaders for e in one.epochs)
    load = sum(one.fetched.cpu_s for one in loaders) / end_s

    def at(t_s, changes, **usual):
        return usual | (changes(t_s) if changes else {})

    times_s = [end_s * i / 200 for i in range(201)]
    samples = [
        Sample(
            t_s=t_s,
            processes=2,
            threads=2,
            rss_sum_bytes=GIB,
            each={
                pid: Use(**at(t_s, changes, anon_bytes=GIB, open_files=20))
                for pid, changes in ((TRAINER, trainer), (WORKER, worker))
            },
            **at(
                t_s,
                sample,
                cpu_user_s=load * t_s,
                cpu_system_s=0,
                available_bytes=32 * GIB,
                dev_shm_bytes=0,
            ),
        )
        for t_s in times_s
    ]
    usual = {"private_bytes": GIB, "shared_bytes": 0, "file_bytes": 0, "in_flight_bytes": 0}
    processes = [
        Process(pid=TRAINER, role="main", start_s=0),
        Process(pid=WORKER, role="worker", start_s=0, parent=TRAINER, loader=(TRAINER, 0)),
    ]
    return Trial(
        loaders=list(loaders),
        duration_s=end_s,
        samples=samples,
        memory=[Memory(t_s=t_s, **at(t_s, memory, **usual)) for t_s in times_s[::10]],
        processes=processes,
        **fields,
    )


def causes(record, environment=None):
    return [finding.cause for finding in diagnose(record, environment or machine())]


def top(record, environment=None):
    return diagnose(record, environment or machine())[0]
