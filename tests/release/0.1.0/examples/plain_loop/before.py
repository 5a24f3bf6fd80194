import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def loss(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
inputs = torch.randn(1024, 16)
dataset = TensorDataset(inputs, (inputs.sum(1) > 0).long())

optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for batch in DataLoader(dataset, 32, shuffle=True):
    value = loss(model, batch)
    value.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(value.item())
