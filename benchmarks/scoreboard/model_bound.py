"""A real convolutional network on the CPU, far slower than its loader."""

import torch
from torch import nn

images = torch.utils.data.TensorDataset(torch.rand(96, 3, 64, 64), torch.randint(2, (96,)))
loader = torch.utils.data.DataLoader(images, batch_size=8, shuffle=True)
layers = [nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 3), nn.AdaptiveAvgPool2d(1)]
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(48, 2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    for batch, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch), labels).backward()
        optimizer.step()
