"""The update rules on whole tensors, straight from their formulas. They share no product code."""

import math

import torch


class Plain:
    """Settings have the config's names. `rate` is the base rate, which a test may change."""

    def __init__(self, parameters, rate, weight_decay=0.0, **settings):
        self.parameters, self.rate, self.weight_decay = dict(parameters), rate, weight_decay
        self.settings = {"method": "adamw", "beta1": 0.9, "beta2": 0.95, "eps": 1e-8, **settings}
        self.state = {name: {"t": 0, "m": 0.0, "v": 0.0} for name in self.parameters}

    @torch.no_grad()
    def step(self, gradients):
        """Clip, and update the parameters that have a gradient. Returns the norm."""
        norm = math.sqrt(sum(float(g.square().sum()) for g in gradients.values()))
        limit = self.settings.get("gradient_clipping", 1.0)
        for name, g in gradients.items():
            w, state = self.parameters[name], self.state[name]
            state["t"] += 1
            method = self.settings["method"]
            if method == "muon" and (w.ndim < 2 or "embed" in name):
                method = "adamw"
            decay = self.weight_decay if w.ndim > 1 else 0.0
            w -= getattr(self, method)(w, g * limit / norm if 0 < limit < norm else g, state, decay)
        return norm

    def adam_direction(self, g, state):
        beta1, beta2, t = self.settings["beta1"], self.settings["beta2"], state["t"]
        m = state["m"] = beta1 * state["m"] + (1 - beta1) * g
        v = state["v"] = beta2 * state["v"] + (1 - beta2) * g * g
        if self.settings.get("half_first_moment"):
            state["m"] = m.bfloat16().to(m.dtype)
        if self.settings.get("bias_correction", True):
            m, v = m / (1 - beta1**t), v / (1 - beta2**t)
        return m / (v.sqrt() + self.settings["eps"])

    def adamw(self, w, g, state, decay):
        if self.settings.get("decoupled_weight_decay", True):
            return self.rate * (self.adam_direction(g, state) + decay * w)
        return self.rate * self.adam_direction(g + decay * w, state)

    def sgd(self, w, g, state, decay):
        momentum, g = self.settings.get("momentum", 0.0), g + decay * w
        state["m"] = momentum * state["m"] + g
        nesterov = self.settings.get("nesterov")
        return self.rate * (g + momentum * state["m"] if nesterov else state["m"])

    def lamb(self, w, g, state, decay):
        update, ratio = self.adam_direction(g, state) + decay * w, 1.0
        if w.any() and update.any():
            ratio = max(float(w.norm() / update.norm()), self.settings.get("trust_ratio_min", 0))
            ratio = min(ratio, self.settings.get("trust_ratio_max", math.inf))
        return self.rate * ratio * update

    def lars(self, w, g, state, decay):
        ratio = 1.0
        if w.ndim > 1 and w.any() and g.any():
            ratio = 0.001 * w.norm() / (g.norm() + decay * w.norm())
        state["m"] = 0.9 * state["m"] + self.rate * ratio * (g + decay * w)
        return state["m"]

    def muon(self, w, g, state, decay):
        state["m"] = 0.95 * state["m"] + g
        direction = (g + 0.95 * state["m"]).flatten(1)
        # Newton-Schulz steps apply an odd polynomial to each singular value.
        u, s, vt = torch.linalg.svd(direction / direction.norm(), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        change = 0.2 * math.sqrt(max(direction.shape)) * (u * s) @ vt
        return self.rate * (change.view_as(w) + decay * w)
