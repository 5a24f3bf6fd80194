"""Ready jobs: a model, its data, its loss and its metrics."""

from importlib import import_module
from typing import Any

from megatrain.config import Config
from megatrain.errors import UserError

# Each module has `run` and `sample`; its config sections are in `megatrain.config.workloads`.
_MODULES = {
    "bert-mlm": "bert_mlm",
    "bert-squad": "bert_squad",
    "gpt": "gpt",
    "image-classifier": "image_classifier",
    "byol": "byol",
    "data2vec": "data2vec",
}


def run(config: Config) -> None:
    """Run the config's workload on this rank."""
    from megatrain.trainer import log_to_console  # Not above: `prepare` needs no torch.

    if config.workload is None:
        raise UserError(f"The config names no workload. Set it to one of {', '.join(_MODULES)}.")
    log_to_console(config.logger, config.topology.global_rank or 0)
    import_module(f"{__name__}.{_MODULES[config.workload]}").run(config)


def sample(config: Config, blocks: int) -> Any:
    """For planning, with no data read: the model, with at most `blocks` blocks if they are alike;
    the real number of them; the loss; and a function that gives a micro-batch of n made-up samples.
    """
    return import_module(f"{__name__}.{_MODULES[str(config.workload)]}").sample(config, blocks)
