"""The data set opens a file for each item and keeps it open. The twin closes it."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from torch.utils.data import DataLoader, Dataset


class Records(Dataset):
    def __init__(self, path):
        self.path, self.handles = path, []

    def __len__(self):
        return 200

    def __getitem__(self, index):
        handle = self.path.open("rb")
        handle.seek(index)
        value = handle.read(1)[0]
        if "--fixed" in sys.argv:
            handle.close()
        else:
            self.handles.append(handle)
        return value


resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "records.bin")
    path.write_bytes(bytes(200))
    loader = DataLoader(Records(path), batch_size=8, num_workers=1, persistent_workers=True)
    for _ in range(4):
        for _batch in loader:
            time.sleep(0.02)
