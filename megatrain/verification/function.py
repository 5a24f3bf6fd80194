"""`megatrain.verify`, for a project's own tests."""

import copy
import dataclasses
import json
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megatrain.config import Config
from megatrain.errors import UserError
from megatrain.launch.agent import lifetime
from megatrain.topology import world_size
from megatrain.verification.engine import VerifyingEngine
from megatrain.verification.report import Report, Row


def verify(
    model: nn.Module | Callable[[], nn.Module],
    loss: Callable[[Any, Any], Any],
    config: Config,
    batches: Iterable[Any],
    *,
    keep_blocks: int | None = None,
    check_count: bool = True,
    **options: Any,
) -> str:
    """Take a step on each of `batches`, on the config's layout and in one plain process.

    Gives the report, or raises `AssertionError` with it. `options` are the engine's, and `model` is
    left as it is. In a job, every rank must call this; a lone process starts the ranks itself.
    """
    if not isinstance(config, Config):
        raise UserError("verify needs a Config. Make one with Config.from_dict({...}).")
    settings = {"keep_blocks": keep_blocks, "check_count": check_count}
    kind, steps = type("Engine", (VerifyingEngine,), settings), list(batches)

    def run() -> dict[str, Any]:
        own = copy.deepcopy(model) if isinstance(model, nn.Module) else model
        engine = kind(own, loss, config, **options)
        for batch in steps:
            engine.train_step(batch)
        if not engine.steps_checked:
            raise UserError("No batch made an update, so nothing was verified. Give some that do.")
        return engine.topology.world.all_gather_json(dataclasses.asdict(engine.report))[0]

    ranks = config.topology.world_size
    found = _on_new_ranks(run, ranks) if ranks > 1 and world_size() == 1 else run()
    report = Report(**found | {"rows": [Row(*row) for row in found["rows"]]})
    if report.problems:
        raise AssertionError(str(report))
    return str(report)


def _on_new_ranks(run: Callable[[], Any], ranks: int) -> Any:
    """Forked, so that a loss or a model need not be picklable."""
    if torch.cuda.is_available() or dist.is_initialized():
        raise UserError(
            f"The layout needs {ranks} ranks, and a process with a GPU or a process group cannot "
            "start them. Run it under torchrun, or with CUDA_VISIBLE_DEVICES= (empty)."
        )
    context, parent = multiprocessing.get_context("fork"), os.getpid()
    with tempfile.TemporaryDirectory() as folder:
        jobs = [(run, rank, ranks, Path(folder), parent) for rank in range(ranks)]
        processes = [context.Process(target=_rank, args=job) for job in jobs]
        try:
            for process in processes:
                process.start()
            while running := [process.sentinel for process in processes if process.is_alive()]:
                if any(process.exitcode for process in processes):
                    break
                wait(running)
        finally:
            codes = [process.exitcode for process in processes]
            for process in (each for each in processes if each.pid):
                process.kill()
                process.join()
        if not any(codes):
            return json.loads(Path(folder, "result").read_bytes())
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        causes = [json.loads(path.read_bytes()) for path in errors]
    # A rank that fails drops its connections, and may not be the first to say why.
    causes.sort(key=lambda cause: "gloo/transport" in cause[1])
    is_mistake, text = causes[0] if causes else (False, f"The ranks ended with {codes}.")
    raise (UserError if is_mistake else RuntimeError)(text)


def _rank(run: Callable[[], Any], rank: int, ranks: int, folder: Path, parent: int) -> None:
    lifetime.die_with_parent(parent)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
    try:
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        result = run()
        if rank == 0:
            (folder / "result").write_text(json.dumps(result))
        dist.barrier()
    except BaseException as error:
        is_mistake = isinstance(error, UserError)
        text = str(error) if is_mistake else f"On rank {rank}:\n{traceback.format_exc()}"
        (folder / str(rank)).write_text(json.dumps([is_mistake, text]))
        (folder / str(rank)).rename(folder / f"{rank}.error")
        if "gloo/transport" in text:
            wait([], timeout=2)
        os._exit(1)
    os._exit(0)
