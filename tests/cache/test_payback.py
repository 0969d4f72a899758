"""Break-even, on made-up epochs."""

import pytest

from repro.analysis.payback import break_even
from repro.records import Epoch, Loader, Trial, Variant


def trial(*seconds, setup_s=0, samples=10):
    epochs = [Epoch(start_s=0, batches=samples, samples=samples, wait_s=s) for s in seconds]
    return Trial(setup_s=setup_s, loaders=[Loader(pid=1, number=0, epochs=epochs)])


@pytest.mark.parametrize(
    ("cached", "shown"),
    [
        (trial(5, 5, setup_s=12), "3"),
        (trial(20, 5), "3"),
        (trial(5, 5), "1"),
        (trial(11, 11), "never"),
        (trial(5, 5, samples=5), "never"),
        (Trial(), "not available"),
    ],
)
def test_break_even(cached, shown):
    metric = break_even(Variant(name="plain", trials=[trial(10, 10)]))
    assert metric.show(metric(cached)) == shown
