"""Workers are forked while a lock is held, and wait for it for ever. The twin lets go first."""

import sys
import threading
import time

from torch.utils.data import DataLoader

catalogue_lock = threading.Lock()


class Catalogue:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        with catalogue_lock:
            return index


loader = DataLoader(Catalogue(), batch_size=2, num_workers=2, timeout=6)
for epoch in range(2):
    if epoch and "--fixed" not in sys.argv:
        with catalogue_lock:
            batches = iter(loader)
    else:
        batches = iter(loader)
    for _batch in batches:
        time.sleep(0.035)
