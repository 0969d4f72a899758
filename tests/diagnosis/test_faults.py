"""Deaths, hangs and repeated draws, on constructed records."""

import pytest

from repro.analysis.units import GIB
from repro.records import Draws
from tests.diagnosis.build import TRAINER, WORKER, causes, loader, top, trial


def test_a_killed_worker_comes_first_with_its_signal_and_last_memory():
    record = trial(worker=lambda t: {"anon_bytes": int((1 + t) * GIB)})
    record.processes[1].signal, record.processes[1].end_s = "SIGKILL", record.duration_s
    assert causes(record) == ["worker-killed", "memory-leak"]
    assert "killed by SIGKILL. Just before, it held 21.0 GiB" in top(record).evidence


def test_a_worker_that_ends_with_its_epoch_was_not_killed():
    record = trial()
    record.processes[1].exit_code, record.processes[1].end_s = 0, 5
    assert causes(record) == []


def silent(waiting_s, worker_cores):
    return trial(
        loader(waiting_since_s=20, waiting_s=waiting_s),
        worker=lambda t: {"cpu_s": t * worker_cores},
        end_s=20 + waiting_s,
        stacks={TRAINER: ["train", "queue.get"], WORKER: ["Scans.__getitem__", "acquire"]},
    )


def test_a_hang_gives_each_stack():
    finding = top(silent(60, worker_cores=0))
    assert finding.cause == "hang"
    assert "worker 101 of Scans: acquire < Scans.__getitem__" in finding.evidence
    assert "queue.get" in finding.evidence


def test_a_busy_worker_or_a_short_silence_is_no_hang():
    assert causes(silent(60, worker_cores=1)) == []
    assert causes(silent(2, worker_cores=0)) == []


def drawing(state, moves=4, **options):
    """`state(worker, epoch, batch)` is the generator's before that batch."""
    draws = [
        Draws(
            pid=WORKER + worker,
            epoch=epoch,
            generator="Scans.rng",
            states=[str(state(worker, epoch, batch)) for batch in range(5)],
            moves=moves,
        )
        for epoch in range(3)
        for worker in range(2)
    ]
    return loader(draws=draws, **options)


def fresh(*where):
    return where


def copied(worker, epoch, batch):
    return batch


@pytest.mark.parametrize(
    ("state", "where"),
    [
        (lambda worker, epoch, batch: (epoch, batch), "numbers in 2 workers."),
        (lambda worker, epoch, batch: (worker, batch), "numbers in each of the 3 epochs"),
        (copied, "in 2 workers, and in each of the 3 epochs"),
    ],
)
def test_repeated_draws_say_who_repeats(state, where):
    finding = top(trial(drawing(state)))
    assert (finding.cause, finding.culprit) == ("duplicate-augmentation", "Scans.rng")
    assert where in finding.evidence


@pytest.mark.parametrize(
    "one",
    [
        pytest.param(drawing(fresh), id="fresh draws"),
        pytest.param(drawing(copied, trains=False), id="validation"),
        pytest.param(drawing(copied, grad_enabled=False), id="inference"),
        pytest.param(drawing(copied, moves=1), id="one shuffle of the shards"),
    ],
)
def test_what_rightly_repeats_or_does_not(one):
    assert causes(trial(one)) == []


def test_a_seed_set_for_each_item_counts_only_in_training():
    def by_item(worker, epoch, batch):
        return (worker, batch) if batch else (worker, epoch, "as seeded")

    assert causes(trial(drawing(by_item, trains=True))) == ["duplicate-augmentation"]
    assert causes(trial(drawing(by_item))) == []


def test_ranks_that_share_a_seed():
    ranks = [drawing(fresh, pid=TRAINER + 10 * rank, rank=rank) for rank in range(2)]
    assert "2 ranks draw the same numbers" in top(trial(*ranks)).evidence
