"""Muon: momentum whose singular values are evened out before it is applied."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.optim.parts import Part, scale_gradients
from megatrain.optim.rules.base import Rule


class Muon(Rule):
    def state(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        return {"momentum_buffer": dtype}

    def update(self, parts: Sequence[Part], factor: float) -> None:
        scale_gradients(parts, factor)
        momentum = self.config.momentum
        for part in parts:
            direction = part.state["momentum_buffer"].mul_(momentum).add_(part.gradients)
            if self.config.nesterov:
                direction = part.gradients.add_(direction, alpha=momentum)
            whole = self.wholes.gather(part.segment, direction)
            if not len(part.weights):
                continue
            matrix = _orthogonalized(whole.flatten(1))
            # As large as AdamW's update, so that one rate and one decay serve both rules.
            size = 0.2 * math.sqrt(max(matrix.shape))
            change = matrix.reshape(whole.shape)
            part.weights.mul_(1 - part.rate * part.settings.decay)
            for piece in part.segment.record.pieces(part.weights, part.segment.start):
                piece.tensor.add_(change[piece.box], alpha=-part.rate * size)


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, with the coefficients of Muon's authors."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    if matrix.is_cuda and matrix.dtype == torch.float32:
        matrix = matrix.bfloat16()
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
