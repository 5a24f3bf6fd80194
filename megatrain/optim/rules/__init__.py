"""The update rules, by their names in `optimizer.method`."""

from megatrain.config.optimizer import OptimizerConfig
from megatrain.optim.rules.adamw import AdamW
from megatrain.optim.rules.base import Rule
from megatrain.optim.rules.lamb import Lamb
from megatrain.optim.rules.lars import Lars
from megatrain.optim.rules.muon import Muon
from megatrain.optim.rules.sgd import Sgd
from megatrain.optim.rules.sgd_after_momentum import SgdAfterMomentum

RULES: dict[str, type[Rule]] = {
    "adamw": AdamW,
    "sgd": Sgd,
    "lamb": Lamb,
    "lars": Lars,
    "muon": Muon,
}


def rules_for(config: OptimizerConfig) -> dict[str, type[Rule]]:
    return RULES | {"sgd": SgdAfterMomentum} if config.compression.nesterov else RULES


__all__ = ["RULES", "Rule", "rules_for"]
