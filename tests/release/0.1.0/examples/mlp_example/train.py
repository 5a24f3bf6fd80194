"""A digit classifier that embeds the engine.

megatrain launch configs/mlp.yml [--set data.train=FOLDER_OF_MNIST_IDX_FILES]
"""

from pathlib import Path

import torch.nn.functional as F
from digits import load_digits
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

import megatrain as mt


class Architecture(mt.Section):
    n_hidden_layers: NonNegativeInt = 0
    """Layers between the first and the last."""

    hidden_dim: PositiveInt = 64
    """Their width."""


class Data(mt.Section):
    train: Path | None = None
    """A folder of MNIST idx files. Default: scikit-learn's digits."""


class Config(mt.Config):
    architecture: Architecture = Architecture()
    data: Data = Data()


def build_model(shape: Architecture) -> nn.Sequential:
    """Each child is one block of the pipeline."""
    widths = [28 * 28, *[shape.hidden_dim] * (shape.n_hidden_layers + 1), 10]
    layers = [nn.Linear(*sizes) for sizes in zip(widths, widths[1:], strict=False)]
    for layer in layers:
        nn.init.xavier_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    *hidden, last = layers
    return nn.Sequential(
        *(nn.Sequential(layer, nn.ReLU()) for layer in hidden), nn.Sequential(last)
    )


def tensor_plan(shape: Architecture) -> dict[str, str]:
    """A column layer's split output is what the row layer after it takes."""
    return {f"{n}.0": "row" if n % 2 else "column" for n in range(shape.n_hidden_layers + 2)}


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    images, labels = batch
    logits = model(images)
    mt.log("accuracy", (logits.argmax(-1) == labels).float().mean())
    return F.cross_entropy(logits, labels)


def main() -> None:
    config = Config.from_launcher()
    train, held_out = load_digits(config.data.train)
    shape = config.architecture
    engine = mt.Engine(lambda: build_model(shape), loss, config, shard=tensor_plan(shape))
    mt.Trainer(engine, train, held_out).run()


if __name__ == "__main__":
    main()
