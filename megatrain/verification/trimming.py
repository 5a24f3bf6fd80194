"""Makes a deep model shallow, so that one process can hold it."""

from collections import Counter
from collections.abc import Sequence

from torch import nn

from megatrain.pipeline import Anatomy


def keep_first_blocks(model: nn.Module, blocks: str | Sequence[str] | None, most: int) -> nn.Module:
    """Of the blocks of each kind in each list, keep the first `most`, under their names."""
    lengths = {}
    for listed in Anatomy(model, blocks).lists:
        seen: Counter[str] = Counter()
        before = len(listed._modules)
        for name, block in list(listed._modules.items()):
            shapes = [parameter.shape for parameter in block.parameters()] if block else []
            seen[kind := f"{type(block)}{shapes}"] += 1
            if shapes and seen[kind] > most:
                del listed._modules[name]
        lengths[before] = len(listed._modules)
    for module in model.modules():
        config = vars(module).get("config")  # Some of Hugging Face's models count by it.
        if config is not None and getattr(config, "num_hidden_layers", None) in lengths:
            config.num_hidden_layers = lengths[config.num_hidden_layers]
    return model
