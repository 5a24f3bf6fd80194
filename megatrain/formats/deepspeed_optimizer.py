"""The `optimizer` and `scheduler` sections of DeepSpeed's JSON."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt

from megatrain.formats.translation import Translation

_SCHEDULE = "learning_rate_scheduler"
_METHODS = {"adam": "adamw", "adamw": "adamw", "lamb": "lamb", "sgd": "sgd"}
_STYLES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# The defaults of what only some methods read: the config's own must not outlive its method.
_NEUTRAL = {
    "momentum": 0.0,
    "nesterov": False,
    "bias_correction": True,
    "decoupled_weight_decay": True,
    "half_first_moment": False,
    "eps_before_correction": False,
    "trust_coefficient": 0.001,
    "lars_form": "original",
    "trust_ratio_min": 0.0,
    "trust_ratio_max": None,
}
_FOR_SLOW_LINKS = (
    " To send fewer bytes, set optimizer.compression.method to onebit. That is another algorithm, "
    "which compresses gradients and works with any optimizer: see docs/compression.md."
)
# DeepSpeed advances its schedule after an update, from -1: update t gets the curve's point t - 2.
_LAG = 2


def optimizer_and_schedule(job: Translation) -> None:
    has_optimizer = bool(job.under("optimizer"))
    rate = _optimizer(job) if has_optimizer else None
    if job.under("scheduler"):
        _schedule(job, rate)
        return
    job.put(f"{_SCHEDULE}.learning_rate", rate)
    if has_optimizer and job.ours_under(_SCHEDULE) <= {"learning_rate"}:
        job.put(f"{_SCHEDULE}.learning_rate_decay_style", "constant")


def _optimizer(job: Translation) -> float | None:
    """Writes all but the learning rate, which it returns."""
    name = job.take("optimizer.type", str) or ""
    method = _METHODS.get(name.lower())
    if method is None:
        advice = _FOR_SLOW_LINKS if name.lower().startswith(("onebit", "zeroone")) else ""
        job.refuse(
            "optimizer.type",
            f"is {name!r}, an algorithm that megatrain lacks. Use Adam, AdamW, Lamb or SGD; or "
            f"remove the section, and choose optimizer.method in the config.{advice}",
        )
        job.drop("optimizer")
        return None

    def param(key: str, kind: Any, default: Any) -> Any:
        return job.take(f"optimizer.params.{key}", kind, default)

    if job.ours("optimizer.method") not in (None, method):
        for key, value in _NEUTRAL.items():
            job.clear(f"optimizer.{key}", value)
    settings: dict[str, Any] = {"method": method, "decay_biases_and_norms": True}
    decay = 0.0
    if method == "sgd":
        settings["momentum"] = param("momentum", NonNegativeFloat, 0.0)
        settings["nesterov"] = param("nesterov", bool, False)
    else:
        betas = param("betas", tuple[float, float], (0.9, 0.999)) or (None, None)
        settings["beta1"], settings["beta2"] = betas
        settings["eps"] = param("eps", NonNegativeFloat, 1e-8)
        settings["bias_correction"] = param("bias_correction", bool, True)
    if method == "adamw":
        decoupled = param("adam_w_mode", bool, True) is not False or name.lower() == "adamw"
        settings["decoupled_weight_decay"] = decoupled
        decay = 0.01 if param("torch_adam", bool, False) and decoupled else 0.0
    if method == "lamb":
        settings["trust_ratio_min"] = param("min_coeff", NonNegativeFloat, 0.01)
        settings["trust_ratio_max"] = param("max_coeff", NonNegativeFloat, 10.0)
        if settings["bias_correction"]:
            job.notes.append(
                "optimizer.params.bias_correction: LAMB here corrects its moments, as the paper "
                "does, where DeepSpeed scales the rate. Early steps differ unless it is false."
            )
    for key, value in settings.items():
        job.put(f"optimizer.{key}", value)
    job.put("training.weight_decay", param("weight_decay", NonNegativeFloat, decay))
    return param("lr", NonNegativeFloat, 1e-3)


def _schedule(job: Translation, rate: float | None) -> None:
    name = job.take("scheduler.type", str) or ""
    style = _STYLES.get(name)
    if style is None:
        job.refuse(
            "scheduler.type",
            f"is {name!r}, a curve that megatrain lacks. Use {', '.join(_STYLES)}; or remove the "
            f"section, and describe the curve under {_SCHEDULE} in the config.",
        )
        job.drop("scheduler")
        return

    def param(key: str, kind: Any, default: Any, ours: str) -> Any:
        value = job.take(f"scheduler.params.{key}", kind, default)
        return job.ours(f"{_SCHEDULE}.learning_rate{ours}") if value is None else value

    curve: dict[str, Any] = {"_decay_style": style}
    if style == "cosine":
        peak = _number(job.ours(f"{_SCHEDULE}.learning_rate")) if rate is None else rate
        start = job.take("scheduler.params.warmup_min_ratio", NonNegativeFloat) or 0.0
        floor = job.take("scheduler.params.cos_min_ratio", NonNegativeFloat)
        floor = 1e-4 if floor is None else floor
        curve |= {"": rate, "_warmup_start": start * peak, "_minimum": floor * peak}
    else:
        curve[""] = param(
            "warmup_max_lr", NonNegativeFloat, 1e-3 if style == "linear" else rate, ""
        )
        start = param("warmup_min_lr", NonNegativeFloat, 0.0, "_warmup_start") or 0.0
        curve |= {"_warmup_start": start, "_minimum": start}
    curve["_warmup_style"] = param("warmup_type", Literal["log", "linear"], "log", "_warmup_style")
    warmup = int(_number(param("warmup_num_steps", NonNegativeInt, 1000, "_warmup_steps")))
    if warmup:
        warmup = max(2, warmup)
        curve |= {"_warmup_steps": warmup, "_warmup_delay_steps": _LAG}
        job.clear(f"{_SCHEDULE}.learning_rate_warmup_fraction")
    job.clear(f"{_SCHEDULE}.learning_rate_milestones", [])
    job.clear(f"{_SCHEDULE}.learning_rate_decay_start")
    if style != "constant":
        total = param("total_num_steps", NonNegativeInt, None, "_decay_iters")
        total = int(_number(total or job.ours("trainer.train_iterations")))
        lag = _LAG - 1 if style == "cosine" else _LAG  # its cosine sets off one point early
        curve["_decay_iters"] = total + lag if total else None
        if style == "cosine" and warmup and not 0 < total < warmup:
            curve["_decay_start"] = warmup + lag
    for suffix, value in curve.items():
        job.put(f"{_SCHEDULE}.learning_rate{suffix}", value)


def _number(value: Any) -> float:
    """A value of the config, which is checked only later."""
    try:
        return float(value) if abs(float(value)) < 2**63 else 0.0
    except (TypeError, ValueError):
        return 0.0
