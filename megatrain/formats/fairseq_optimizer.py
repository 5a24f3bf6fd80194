"""The optimizer, its groups, their schedules and the precision in fairseq's configs."""

from typing import Any, Literal

from pydantic import Json, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatrain.config.workloads.data2vec import AUDIO
from megatrain.formats.translation import Translation

_RATE = "learning_rate"
_Betas = tuple[float, float] | Json[tuple[float, float]]


def optimizer(job: Translation, micro_batches: int) -> None:
    name = job.take("optimizer._name", Literal["adam", "composite"], "adam")
    job.put(
        "optimizer.gradient_clipping", job.take("optimization.clip_norm", NonNegativeFloat, 0.0)
    )
    if job.ours("optimizer.method") in (None, "adamw"):
        job.put("optimizer.eps_before_correction", True)
    groups: list[dict[str, Any]] = []
    if name == "composite":
        job.take("lr_scheduler", Literal["pass_through"])
        job.take("optimizer.dynamic_groups", bool)
        constants, decay, curve = _group(job, "optimizer.groups.default.")
        if job.take("model.decoder_group", bool) and job.under("optimizer.groups.decoder"):
            groups += _decoder(job, constants)
    else:
        constants, decay, curve = _group(job, "")
    for key, value in constants.items():
        job.put(f"optimizer.{key}", value)
    job.put("training.weight_decay", decay)
    for key, value in curve.items():
        job.put(f"learning_rate_scheduler.{key}", value)
    given = job.ours("architecture.use_alibi_encoder")
    if job.settings["architecture"].get("use_alibi_encoder") if given is None else given:
        groups.append({"params": [f"{AUDIO}.alibi_scale"], "weight_decay": 0})
    job.put("optimizer.groups", groups)
    _precision(job, micro_batches)


def _group(job: Translation, place: str) -> tuple[dict[str, Any], float, dict[str, Any]]:
    """Adam's constants, the decay, and the rate's curve."""
    job.take(f"{place}optimizer._name", Literal["adam"])
    betas = job.left.get(key := f"{place}optimizer.adam_betas")
    if isinstance(betas, str):  # Often written as Python's tuple.
        job.left[key] = betas.replace("(", "[").replace(")", "]")
    beta1, beta2 = job.take(key, _Betas) or (0.9, 0.999)
    eps = job.take(f"{place}optimizer.adam_eps", NonNegativeFloat, 1e-8)
    decay = job.take(f"{place}optimizer.weight_decay", NonNegativeFloat, 0.0)
    listed = job.take(f"{place or 'optimization.'}lr", tuple[NonNegativeFloat])
    job.take(f"{place}lr_scheduler._name", Literal["cosine"])
    curve = {
        _RATE: job.take(f"{place}lr_float", NonNegativeFloat, listed and listed[0]),
        f"{_RATE}_warmup_steps": job.take(f"{place}lr_scheduler.warmup_updates", NonNegativeInt, 0),
        f"{_RATE}_minimum": job.take(f"{place}lr_scheduler.min_lr", NonNegativeFloat, 0.0),
        f"{_RATE}_first_point": 0,
    }
    return {"beta1": beta1, "beta2": beta2, "eps": eps}, decay, curve


def _decoder(job: Translation, constants: dict[str, Any]) -> list[dict[str, Any]]:
    own, decay, curve = _group(job, "optimizer.groups.decoder.")
    if own != constants:
        job.refuse(
            "optimizer.groups.decoder", "has betas or an eps of its own. Give it the default's."
        )
    return [
        {"params": [f"{AUDIO}.decoder.*{ending}"], "weight_decay": rate, "scheduler": curve}
        for ending, rate in (("weight", decay), ("bias", 0))
    ]


def _precision(job: Translation, micro_batches: int) -> None:
    half, brain = job.take("common.fp16", bool), job.take("common.bf16", bool)
    job.put("training.precision", "bfloat16" if brain else "float16" if half else "float32")
    scaler = {
        "initial_scale": job.take("common.fp16_init_scale", PositiveFloat, 128),
        "min_scale": job.take("common.min_loss_scale", PositiveFloat, 1e-4),
        "window": job.take("common.fp16_scale_window", PositiveInt, max(1, 2**14 // micro_batches)),
        "hysteresis": 1,
    }
    for key, value in scaler.items() if half else ():
        job.put(f"optimizer.loss_scaler.{key}", value)
