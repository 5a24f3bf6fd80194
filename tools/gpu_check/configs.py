"""The config that the checks start from. Each lays `section.key=VALUE` settings over it."""

from collections.abc import Sequence

import megatrain as mt
from gpu_check.check import Site

ROWS = 8
_BASE = {
    "topology": {"global_batch_size": ROWS, "micro_batch_size": 2},
    # SGD's update shows a fault in a gradient's size, which Adam's would hide.
    "optimizer": {"method": "sgd", "gradient_clipping": 0.1},
    "learning_rate_scheduler": {"learning_rate": 0.5, "learning_rate_decay_style": "constant"},
    "training": {"precision": "float32", "tf32": False, "weight_decay": 0.0},
}


def config_of(site: Site, settings: Sequence[str]) -> mt.Config:
    values = _BASE | {"runner": {"share_gpus": site.shares_gpus}}
    return mt.Config.from_dict(values, overrides=settings)


def accepts(setting: str) -> bool:
    try:
        mt.Config.from_dict(_BASE, overrides=["training.precision=bfloat16", setting])
    except mt.UserError:
        return False
    return True
