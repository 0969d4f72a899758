"""A LightningDataModule left at num_workers=0, with its work spread over three steps."""

import sys
import time

import lightning
import numpy as np
import torch


class Spectrograms(torch.utils.data.Dataset):
    def __len__(self):
        return 120

    def __getitem__(self, index):
        wave = np.sin(np.arange(2**17) * (index + 1) / 999)
        power = np.abs(np.fft.rfft(wave.reshape(256, -1)))
        return torch.tensor(np.log1p(np.sort(power, axis=0))[:32, :32], dtype=torch.float32)


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        options = {"num_workers": 2, "persistent_workers": True} if "--fixed" in sys.argv else {}
        return torch.utils.data.DataLoader(Spectrograms(), batch_size=6, shuffle=True, **options)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def training_step(self, batch):
        time.sleep(0.03)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)


torch.set_num_threads(1)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(max_epochs=3, accelerator="cpu", **quiet).fit(Model(), datamodule=Data())
