import pytest
from hypothesis import given
from hypothesis import strategies as st

from repro.errors import InputError
from repro.estimate import pinned
from repro.estimate.pinned import EXACT, IN_USE, ROUNDED, SIZE_CLASSES, Pool, pool_by_epoch

MIB = 2**20
BATCHES = st.lists(st.lists(st.integers(0, 2**33), min_size=1, max_size=3), min_size=1, max_size=20)


def one_at_a_time(policy, sizes):
    pool = Pool(policy)
    for size in sizes:
        pool.free(pool.allocate(size))
    return pool.total_bytes


@pytest.mark.parametrize(
    ("policy", "rising", "falling"),
    [(EXACT, 100 + 120 + 300, 300), (ROUNDED, 128 + 512, 512), (SIZE_CLASSES, 640, 640)],
)
def test_each_release_keeps_the_blocks_that_its_rules_imply(policy, rising, falling):
    assert one_at_a_time(policy, [100, 120, 300]) == rising
    assert one_at_a_time(policy, [300, 120, 100]) == falling


def test_the_smallest_free_block_that_fits_is_taken():
    pool = Pool(EXACT)
    for block in [pool.allocate(size) for size in (900, 50, 300)]:
        pool.free(block)
    assert [pool.allocate(60), pool.allocate(1), pool.allocate(1)] == [300, 50, 900]


def test_a_power_of_two_is_not_rounded_and_an_empty_tensor_takes_nothing():
    assert [Pool(SIZE_CLASSES).allocate(n) for n in (0, 1, 1024, 1025)] == [0, 1, 1024, 2048]


def test_the_cap_is_on_a_block_and_not_on_the_pool():
    pool = Pool(pinned.capped(4))
    blocks = [pool.allocate(size) for size in (3 * MIB, 3 * MIB, 5 * MIB)]
    assert blocks == [4 * MIB, 4 * MIB, 5 * MIB]
    for block in blocks:
        pool.free(block)
    assert pool.total_bytes == 8 * MIB


def test_batches_of_one_size_level_off_at_once():
    order = pinned.shuffled([[1000, 100]] * 30, epochs=3)
    assert pool_by_epoch(order, SIZE_CLASSES, pinned.live_batches(4)) == [9 * (1024 + 128)] * 3


def test_only_the_last_batch_is_still_held_when_an_epoch_begins():
    assert pool_by_epoch([[[1], [2], [4]], [[8]]], IN_USE, live=3) == [7, 12]


def test_tiny_tensors_take_huge_free_blocks_and_force_a_new_one():
    first = [[MIB], [2 * MIB], [3 * MIB]]
    assert pool_by_epoch([first, [[3 * MIB]]], EXACT, 1) == [6 * MIB, 6 * MIB]
    assert pool_by_epoch([first, [[8, 8, 8, 3 * MIB]]], EXACT, 1) == [6 * MIB, 9 * MIB]


def test_each_epoch_can_have_its_own_lead():
    assert pool_by_epoch([[[64]] * 9] * 3, EXACT, [2, 5, 3]) == [128, 320, 320]


@given(BATCHES, st.integers(1, 6))
def test_size_classes_hold_the_most_that_each_class_ever_had_live(batches, live):
    classes = [[2 ** (size - 1).bit_length() for size in batch if size] for batch in batches]
    windows = [[c for one in classes[i : i + live] for c in one] for i in range(len(classes))]
    every = {size for window in windows for size in window}
    expected = sum(size * max(window.count(size) for window in windows) for size in every)
    assert pool_by_epoch([batches], SIZE_CLASSES, live) == [expected]


@given(BATCHES, st.integers(1, 6), st.sampled_from(pinned.RELEASES))
def test_a_pool_never_shrinks_and_never_holds_less_than_its_batches(batches, live, policy):
    order = pinned.shuffled(batches, epochs=4)
    peaks = pool_by_epoch(order, policy, live)
    assert all(sorted(epoch) == sorted(batches) for epoch in order)
    assert peaks == sorted(peaks)
    assert all(a >= b for a, b in zip(peaks, pool_by_epoch(order, IN_USE, live), strict=True))


def test_a_loader_s_range_runs_from_two_batches_to_all_that_can_be_live():
    assert pinned.pool_range([[[1024]] * 20], SIZE_CLASSES, workers=2) == (2 * 1024, 6 * 1024)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pinned.live_batches(-1), "workers=-1"),
        (lambda: pinned.live_batches(2, 0), "prefetch=0"),
        (lambda: pool_by_epoch([[[1]]], EXACT, 0), "live=0"),
        (lambda: pool_by_epoch([[[1]]], EXACT, [2, 2]), "each of 1 epochs"),
        (lambda: pool_by_epoch([[[-5]]], EXACT, 2), "-5 bytes"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
