"""A training loop in plain PyTorch. Of megatrain it reads only the config."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import megatrain as mt
from gpu_check.judging import Run
from gpu_check.models import Subject
from gpu_check.rules import optimizers_for

LOSS_SCALE = 1024


def plain_run(subject: Subject, config: mt.Config, device: torch.device, exact: bool) -> Run:
    """`exact` is float64. Otherwise it has the config's precision, in 16 bits through autocast."""
    dtype = torch.float64 if exact else getattr(torch, str(config.training.precision))
    model = subject.build().to(device, torch.promote_types(dtype, torch.float32))
    if getattr(config.training, "float8", False) and not exact:
        _round_blocks_to_8_bits(model)
    optimizers, run = optimizers_for(model, config), Run()
    scale = LOSS_SCALE if dtype == torch.float16 else 1
    for batch in subject.batches:
        parts, total = batch.to(device).split(config.topology.micro_batch_size), 0.0
        model.zero_grad()
        for part in parts:
            with torch.autocast(
                device.type, dtype if dtype.itemsize == 2 else None, dtype.itemsize == 2
            ):
                loss = subject.loss(model, part) / len(parts)
            (loss * scale).backward()
            total += loss.item()
        gradients = [parameter.grad for parameter in model.parameters()]
        norm = float(torch.stack([each.double().norm() for each in gradients]).norm()) / scale
        limit = config.optimizer.gradient_clipping or norm
        torch._foreach_mul_(gradients, min(1.0, limit / norm) / scale)
        for optimizer in optimizers:
            optimizer.step()
        run.losses.append(total)
        run.norms.append(norm)
    run.weights = {name: each.detach().cpu() for name, each in model.named_parameters()}
    return run


def _round_blocks_to_8_bits(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and "layers." in name:
            layer.forward = lambda rows, layer=layer: _linear_in_8_bits(layer, rows)


def _linear_in_8_bits(layer: Any, rows: Tensor) -> Tensor:
    operands = (each + (_rounded(each) - each).detach() for each in (rows, layer.weight))
    product = F.linear(*operands)
    product.register_hook(_rounded)
    return product if layer.bias is None else product + layer.bias


def _rounded(values: Tensor) -> Tensor:
    wide = values.detach().float()
    scale = torch.finfo(torch.float8_e4m3fn).max / wide.abs().max().clamp(min=1e-30)
    return ((wide * scale).to(torch.float8_e4m3fn).float() / scale).to(values.dtype)
