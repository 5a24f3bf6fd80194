"""Updating the weights: rules, rates, loss scaling, and where the optimizer's state lives."""

from megatrain.optim.optimizer import Optimizer, Update

__all__ = ["Optimizer", "Update"]
