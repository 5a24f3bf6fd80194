"""The update rules, by their names in `optimizer.method`."""

from megatrain.optim.rules.adamw import AdamW
from megatrain.optim.rules.base import Rule
from megatrain.optim.rules.lamb import Lamb
from megatrain.optim.rules.lars import Lars
from megatrain.optim.rules.muon import Muon
from megatrain.optim.rules.sgd import Sgd

RULES: dict[str, type[Rule]] = {
    "adamw": AdamW,
    "sgd": Sgd,
    "lamb": Lamb,
    "lars": Lars,
    "muon": Muon,
}

__all__ = ["RULES", "Rule"]
