"""BytePS's workers and server in one process of plain PyTorch, with its weight updates."""

from collections import defaultdict

import torch

from tests.oracle import DECAY, MOMENTUM, Run

SMALL, UNIT = 64, 100


def onebit(values, scaling=True, **_):
    return (1 - 2 * (values < 0).double()) * (values.abs().mean() if scaling else 1)


def topk(values, k, **_):
    largest = values.abs().argsort(descending=True)[: max(1, int(k * len(values) if k < 1 else k))]
    return torch.zeros_like(values).index_copy(0, largest, values[largest])


class Simulation:
    def __init__(self, method, error_feedback=True, nesterov=False, **options):
        self.compress = lambda values: {"onebit": onebit, "topk": topk}[method](values, **options)
        self.method, self.error_feedback, self.nesterov = method, error_feedback, nesterov
        self.state = defaultdict(float)

    def lossy(self, key, values, ratio):
        values = values + ratio * self.state[key]
        sent = torch.cat([self.compress(unit) for unit in values.split(UNIT)])
        self.state[key] = (values - sent) * self.error_feedback
        return sent

    def pulled(self, name, gradients, ratio):
        pushed = []
        for worker, gradient in enumerate(gradients):
            if self.nesterov:
                self.state["m", name, worker] = MOMENTUM * self.state["m", name, worker] + gradient
                gradient = gradient + MOMENTUM * self.state["m", name, worker]
            pushed.append(self.lossy(("e", name, worker), gradient, ratio))
        return self.lossy(("E", name), sum(pushed), ratio)

    def direction(self, name, gradient, weight):
        decay, small = DECAY * weight, len(weight) < SMALL
        if not self.nesterov or (self.method == "onebit" and small):
            added = gradient + decay
        elif self.method == "onebit":
            added = decay
        else:
            added = gradient * small
        self.state["u", name] = MOMENTUM * self.state["u", name] + added
        return gradient + decay + MOMENTUM * self.state["u", name]

    def run(self, case, workers, rates, micro=2):
        model, run = case.build(), Run([], [], {})
        named = dict(model.named_parameters())
        for batch, rate, before in zip(case.batches, rates, [rates[0], *rates], strict=False):
            starts = range(0, len(batch["tokens"]), micro)
            parts = [{key: rows[at : at + micro] for key, rows in batch.items()} for at in starts]
            shares = [case.loss(model, p) * case.count(p) / case.count(batch) for p in parts]
            own = [sum(shares[worker::workers]) for worker in range(workers)]
            by_worker = [torch.autograd.grad(loss, list(named.values())) for loss in own]
            squares = 0.0
            for (name, weight), each in zip(
                named.items(), zip(*by_worker, strict=True), strict=True
            ):
                flat, each = weight.data.view(-1), [gradient.flatten() for gradient in each]
                ratio = before / rate if rate else 1
                total = sum(each) if len(flat) < SMALL else self.pulled(name, each, ratio)
                squares += total.square().sum().item()
                flat -= rate * self.direction(name, total, flat)
            run.losses.append(sum(own).item())
            run.norms.append(squares**0.5)
        run.weights = model.state_dict()
        return run
