"""The training loop keeps every prediction for a metric. The twin keeps their means."""

import sys
import time

import torch

torch.set_num_threads(1)
inputs = torch.utils.data.TensorDataset(torch.rand(100, 64))
model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
seen = []
for _ in range(6):
    for (features,) in torch.utils.data.DataLoader(inputs, batch_size=4, shuffle=True):
        scores = model(features)
        optimizer.zero_grad()
        scores.square().mean().backward()
        optimizer.step()
        heatmap = scores.detach().repeat(1, 100_000)
        seen.append(heatmap.mean().item() if "--fixed" in sys.argv else heatmap)
        time.sleep(0.02)
