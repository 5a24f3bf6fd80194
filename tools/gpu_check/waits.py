"""Counts how often the host waits for the GPU in a step."""

import warnings
from collections.abc import Callable, Sequence

import torch

from gpu_check.check import Figures, Mismatch, Site, Skip
from gpu_check.models import decoder
from gpu_check.training import engine_for


def waits_once(site: Site, settings: Sequence[str]) -> Figures:
    subject = decoder(site, dropout=0.1)
    engine = engine_for(site, subject, settings)
    *first, last = subject.batches
    for batch in first:  # They make checks that later steps do not.
        engine.train_step(batch)
    if not site.on_gpu:
        raise Skip("a CPU has nothing to wait for")
    if engine.config.topology.world_size > 1 and engine.topology.backend != "nccl":
        raise Skip("over gloo, every message waits for the GPU")
    if not _waits_in(torch.ones(1, device=engine.device).item):
        raise RuntimeError("torch did not report the wait of an item(), so none can be counted.")
    waits = _waits_in(lambda: engine.train_step(last))
    if len(waits) > 1:
        places = [f"{waits.count(place)} at {place}" for place in dict.fromkeys(waits)]
        raise Mismatch("\n".join([f"the host waited {len(waits)} times in a step", *places]))
    return {"note": f"{len(waits)} in a step", "waits": waits}


def _waits_in(work: Callable[[], object]) -> list[str]:
    """The lines of Python at which the host waited."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    return [f"{each.filename}:{each.lineno}" for each in waits]
