import sys

import numpy as np
import pytest

from repro.measure import laps

MIB = 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_short_lived_copy_is_charged_to_its_own_step(monkeypatch):
    notes = {}
    monkeypatch.setattr(laps, "note", notes.update)
    watch = laps.Laps()
    watch.start()
    held = np.ones(64 * MIB, np.uint8)
    watch.lap("hold")
    held.astype(np.uint16)
    watch.lap("copy")
    watch.lap("idle")
    peaks = [notes[f"{name}_bytes"] / MIB for name in ("hold", "copy", "idle")]
    assert peaks == pytest.approx([64, 192, 64], abs=8)
    assert notes["copy_s"] > 0
