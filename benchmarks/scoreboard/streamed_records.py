"""An iterable data set with one worker. A sleep stands in for an object store's latency."""

import argparse
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        for key in range(worker.id, 96, worker.num_workers):
            time.sleep(0.009)
            yield torch.full((256,), float(key))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fixed", action="store_true")
    workers = 2 if parser.parse_args().fixed else 1
    loader = DataLoader(Stream(), batch_size=3, num_workers=workers, persistent_workers=True)
    for _ in range(3):
        for _batch in loader:
            time.sleep(0.016)


if __name__ == "__main__":
    main()
