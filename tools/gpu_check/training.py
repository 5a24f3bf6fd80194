"""Checks that train a few steps with the engine, and compare the losses, norms and weights."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import megatrain as mt
from gpu_check.check import Figures, Site
from gpu_check.configs import config_of
from gpu_check.judging import MARGIN, Run, errors_of, judge, limits_from
from gpu_check.models import Subject, decoder
from gpu_check.plain import plain_run

_FLOAT64_LIMIT = 1e-10
_DROPOUT = 0.2


def engine_for(site: Site, subject: Subject, settings: Sequence[str]) -> mt.Engine:
    engine = mt.Engine(subject.build(), subject.loss, config_of(site, settings), **subject.options)
    assert engine.device.type == site.device, f"The engine chose {engine.device}."
    return engine


def matches_plain(
    site: Site,
    settings: Sequence[str],
    model: Callable[[Site], Subject] = decoder,
    resume_with: Sequence[str] | None = None,
) -> Figures:
    """Its distance from plain PyTorch in float64 is of the size of plain PyTorch's own."""
    subject = model(site)
    engine, run = _train(site, subject, settings, resume_with)
    if not engine.is_main:
        return {}
    start = _first_weights(subject)
    exact = plain_run(subject, engine.config, engine.device, exact=True)
    errors = errors_of(run, exact, start)
    if engine.config.training.precision == "float64":
        limits = dict.fromkeys(errors, _FLOAT64_LIMIT)
    else:
        plain = plain_run(subject, engine.config, engine.device, exact=False)
        limits = limits_from(errors_of(plain, exact, start))
    return _with_backend(judge(errors, limits), engine)


def resumes_bit_for_bit(site: Site, settings: Sequence[str]) -> Figures:
    subject, settings = decoder(site, _DROPOUT), [*settings, "training.deterministic=true"]
    engine, unbroken = _train(site, subject, settings)
    _, resumed = _train(site, subject, settings, resume_with=settings)
    if not engine.is_main:
        return {}
    errors = errors_of(resumed, unbroken, _first_weights(subject))
    return _with_backend(judge(errors, dict.fromkeys(errors, 0.0)), engine)


def draws_the_same_masks(site: Site, settings: Sequence[str], other: Sequence[str]) -> Figures:
    """Plain PyTorch draws other masks, so two of the engine's runs are compared."""
    subject = decoder(site, _DROPOUT)
    engine, first = _train(site, subject, settings)
    _, second = _train(site, subject, other)
    if not engine.is_main:
        return {}
    errors = errors_of(second, first, _first_weights(subject))
    limit = MARGIN * torch.finfo(getattr(torch, str(engine.config.training.precision))).eps
    return _with_backend(judge(errors, dict.fromkeys(errors, limit)), engine)


def _train(
    site: Site, subject: Subject, settings: Sequence[str], resume_with: Sequence[str] | None = None
) -> tuple[mt.Engine, Run]:
    """With `resume_with`, a new engine of those settings takes the last step, from a checkpoint."""
    engine, run = engine_for(site, subject, settings), Run()
    for batch in subject.batches:
        if resume_with is not None and batch is subject.batches[-1]:
            engine.save(site.folder / "checkpoints")
            engine = engine_for(site, subject, resume_with)
            engine.load(site.folder / "checkpoints")
        step = engine.train_step(batch)
        assert not step.skipped, f"Step {engine.global_step} made no update."
        run.losses.append(step.loss)
        run.norms.append(step.grad_norm)
    run.weights = engine.full_state_dict()
    return engine, run


def _first_weights(subject: Subject) -> dict[str, Tensor]:
    return {name: each.detach() for name, each in subject.build().named_parameters()}


def _with_backend(figures: Figures, engine: mt.Engine) -> Figures:
    if engine.config.topology.world_size == 1:
        return figures
    backend = engine.topology.backend
    return figures | {"backend": backend, "note": f"{figures['note']}, over {backend}"}
