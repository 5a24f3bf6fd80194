"""Trains a small model on made-up data. Put your own model, loss and dataset in their place."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import megatrain as mt


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Linear(16, 64), nn.Linear(64, 2)
        # A pipeline cuts the model between these.
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(4))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.stem(inputs)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


def loss(model: Model, batch: list[Tensor]) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def main() -> None:
    config = mt.Config.from_launcher()
    torch.manual_seed(config.trainer.seed)
    inputs = torch.randn(4096, 16)
    dataset = TensorDataset(inputs, (inputs.sum(1) > 0).long())
    engine = mt.Engine(Model(), loss, config, blocks="blocks")
    mt.Trainer(engine, dataset).run()


if __name__ == "__main__":
    main()
