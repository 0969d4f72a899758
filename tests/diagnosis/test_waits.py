"""The rules for waits, on constructed records, where the true epoch after a fix is known."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from repro.analysis.diagnosis import diagnose
from repro.analysis.units import GIB, MIB
from repro.records import Loader, Stage, Trial
from tests.diagnosis.build import WORKER, causes, loader, machine, spot, top, trial

BLUR = [spot("Compose", "Blur.__call__", call="scipy.gaussian_filter", wall_s=9), spot("Flip")]


def slow(seconds=1.0, **options):
    return loader(cost=lambda item: seconds, **options)


def epoch_s(one):
    return one.epochs[-1].duration_s


def test_nothing_is_said_of_a_loader_that_keeps_up_or_was_never_seen():
    assert causes(trial(loader(profile=BLUR))) == []
    assert causes(Trial()) == []
    assert causes(Trial(loaders=[Loader(pid=1, number=0)])) == []


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_a_slow_transform_is_named_and_priced_at_any_scale(scale):
    options = {"step_s": 0.1 * scale, "profile": BLUR}
    (finding,) = diagnose(trial(slow(scale, **options)), machine(cores=2))
    assert (finding.cause, finding.culprit) == ("slow-transform", "Blur (scipy.gaussian_filter)")
    assert finding.predicted_epoch_s == pytest.approx(
        epoch_s(slow(scale / 10, **options)), rel=0.01
    )
    assert "90%" in finding.evidence
    assert "More workers will not help on 2 cores" in finding.advice


def test_idle_cores_come_first_only_where_they_end_the_wait():
    record = trial(slow(profile=BLUR))
    assert causes(record, machine(cores=16)) == ["too-few-workers", "slow-transform"]
    assert causes(record, machine(cores=4)) == ["slow-transform", "too-few-workers"]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.15, 0.7), st.integers(0, 1), st.sampled_from([40, 600]))
def test_the_recommended_workers_give_the_predicted_epoch(seconds, workers, batches):
    options = {"batches": batches, "epochs": 2}
    finding = top(trial(slow(seconds, workers=workers, **options)))
    count = int(finding.fix.partition("num_workers=")[2].partition(",")[0])
    fixed = slow(seconds, workers=count, **options)
    assert finding.cause == "too-few-workers"
    assert finding.predicted_epoch_s == pytest.approx(epoch_s(fixed), rel=0.02)
    assert causes(trial(fixed)) == []


def test_blocked_workers_may_outnumber_the_cores():
    finding = top(trial(slow(0.4, cpu_share=0.02)), machine(cores=2))
    assert finding.cause == "too-few-workers"
    assert "num_workers=4" in finding.fix


@pytest.mark.parametrize(("read_bytes", "cause"), [(2 * MIB, "slow-read"), (GIB, "wasted-work")])
def test_reading_is_waste_only_if_little_of_it_is_used(read_bytes, cause):
    reader = slow(profile=[spot(call="numpy.load", kind="read")])
    for fetch in reader.fetches:
        fetch.read_bytes = read_bytes
    assert causes(trial(reader), machine(cores=2)) == [cause]


def test_a_start_that_repeats_is_a_fault_and_a_single_one_is_not():
    finding = top(trial(loader(startup_s=8)))
    assert (finding.cause, finding.cost_s) == ("worker-startup", pytest.approx(8))
    assert finding.predicted_epoch_s == pytest.approx(epoch_s(loader()))
    assert "at the start of each epoch" in finding.evidence
    assert causes(trial(loader(startup_s=8, epochs=1))) == []


def test_stragglers_are_listed_by_index():
    finding = top(trial(loader(cost=lambda item: 3 if item in (7, 30) else 0.01)))
    assert (finding.cause, finding.culprit) == ("straggler", "items 7, 30")
    assert finding.predicted_epoch_s == pytest.approx(epoch_s(loader()), rel=0.02)


def test_a_transform_that_runs_by_chance_is_no_straggler():
    calls = iter(range(1000))
    lumpy = loader(cost=lambda item: 3 if next(calls) % 13 == 5 else 0.01, profile=BLUR)
    assert top(trial(lumpy), machine(cores=2)).cause == "slow-transform"


def test_a_home_made_queue_shows_in_its_rhythm():
    finding = top(trial(loader(cost=lambda item: 0.001 if item % 10 else 2, workers=0)))
    assert finding.cause == "queue-refill"
    assert "Every 10 batches" in finding.evidence


@pytest.mark.parametrize(("size", "cause"), [(GIB, "batch-transfer"), (1024, "slow-transform")])
def test_slow_collation_is_transfer_only_if_there_is_much_to_copy(size, cause):
    collating = slow(batch_bytes=size, profile=[spot(kind="collate")])
    collating.stages["collate"] = Stage(calls=200, wall_s=190)
    assert top(trial(collating), machine(cores=2)).cause == cause


@pytest.mark.parametrize(
    ("own_share", "cause"), [(0.1, "thread-oversubscription"), (1, "slow-transform")]
)
def test_a_large_pool_is_a_fault_only_if_its_threads_run(own_share, cause):
    crowded = slow(profile=[spot("Whiten.__call__", call="numpy.dot")])
    for fetch in crowded.fetches:
        fetch.own_cpu_s, fetch.queued_s = own_share * fetch.cpu_s, 0.9 - 0.9 * own_share
    record = trial(crowded)
    record.processes[1].threads = {"OpenBLAS": 16}
    assert record.processes[1].pid == WORKER
    assert top(record, machine(cores=2)).cause == cause


def test_a_wait_with_no_one_cause_says_where_the_time_went():
    spread = slow(profile=[spot(name) for name in ("Flip", "Zoom", "Noise", "Gamma")])
    (finding,) = diagnose(trial(spread), machine(cores=2))
    assert finding.cause == "unexplained-wait"
    assert "Zoom 25%" in finding.evidence


def test_each_loader_is_judged_on_its_own_and_by_its_weight():
    def with_validation(batches):
        options = {"number": 1, "dataset": "Held", "trains": False, "start_s": 21, "step_s": 0.01}
        return trial(loader(), slow(0.2, batches=batches, profile=BLUR, **options))

    assert "validation DataLoader of Held" in top(with_validation(50), machine(cores=2)).evidence
    assert causes(with_validation(2), machine(cores=2)) == []


def test_ranks_share_the_cores_and_one_finding():
    ranks = [slow(profile=BLUR, pid=100 + 10 * rank, rank=rank) for rank in range(4)]
    assert causes(trial(*ranks)) == ["slow-transform"]


def test_a_wait_behind_a_busy_gpu_loses_nothing():
    def on_gpu(percent):
        record = trial(slow(profile=BLUR), sample=lambda t: {"gpu_percent": percent})
        return causes(record, machine(cores=2, gpus=["A100"]))

    assert (on_gpu(98), on_gpu(30)) == ([], ["slow-transform"])


def test_other_programs_on_the_cores_are_not_the_pipelines_fault():
    crowded = slow(0.6, cpu_share=0.2, profile=BLUR)
    for fetch in crowded.fetches:
        fetch.queued_s = 0.8 * fetch.wall_s
    record = trial(crowded, sample=lambda t: {"busy_s": 2 * t, "idle_s": 0})
    assert causes(record, machine(cores=2)) == []


def test_receiving_many_tensors_is_transfer_however_long_the_making():
    unpacking = slow(0.4, profile=BLUR)
    unpacking.stages["receive from worker"] = Stage(calls=200, wall_s=200 * 0.1)
    found = diagnose(trial(unpacking), machine(cores=2))
    assert {finding.cause for finding in found} == {"slow-transform", "batch-transfer"}


def test_the_first_workers_are_charged_for_handing_over_each_tensor():
    def predicted_s(tensors):
        alone = slow(0.2, step_s=0.1, workers=0).model_copy(update={"batch_tensors": tensors})
        findings = diagnose(trial(alone), machine(cores=8))
        [finding] = [one for one in findings if one.cause == "too-few-workers"]
        return finding.predicted_epoch_s / alone.epochs[-1].batches

    assert predicted_s(150) - predicted_s(50) == pytest.approx(0.04, rel=0.1)
