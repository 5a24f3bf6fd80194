import torch
from torch import nn
from torch.utils.data import TensorDataset

import megatrain as mt


def loss(model, batch):
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
inputs = torch.randn(1024, 16)
dataset = TensorDataset(inputs, (inputs.sum(1) > 0).long())

engine = mt.Engine(model, loss, mt.Config.from_launcher())
for batch in engine.loader(dataset):
    step = engine.train_step(batch)
    if engine.is_main:
        print(step.loss)
