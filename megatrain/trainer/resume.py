"""Where a run starts: the newest checkpoint in `save_dir`, else `load_dir`, else nothing."""

import logging
from contextlib import suppress
from itertools import islice
from pathlib import Path

from megatrain.checkpoint import Checkpoint, CheckpointError
from megatrain.checkpoint.errors import DamagedError, on_rank_0
from megatrain.checkpoint.folder import candidates, newest_first
from megatrain.config import Config
from megatrain.config.trainer import TrainerConfig
from megatrain.engine import Engine, Loader
from megatrain.engine.loading import LoadRules

log = logging.getLogger("megatrain")


def saved_files(config: Config) -> dict[str, bytes]:
    """The registered `Files` of the checkpoint that this run will start from; not collective.

    A job calls this before it builds anything, so that it goes on with the same tokenizer.
    """
    paths = _own_checkpoints(config.trainer) or _given_checkpoints(config.trainer)
    for path in paths:
        with suppress(DamagedError):  # loading will pass over it too, and say so
            return Checkpoint(path).files()
    return {}


def refuse_used_folder(engine: Engine) -> None:
    on_rank_0(engine.topology.world, lambda: len(_own_checkpoints(engine.config.trainer)))


def resume(engine: Engine, train: Loader) -> bool:
    """Load what the config asks for, and return whether that was this run's own checkpoint."""
    config, world = engine.config.trainer, engine.topology.world
    if own := on_rank_0(world, lambda: [path.name for path in _own_checkpoints(config)]):
        # The rules for `load_dir` were for the run's start: here they would undo its work.
        paths = [Path(config.save_dir or "", name) for name in own]
        _place(engine, train)
        engine.checkpoints.load_first_whole(paths, LoadRules())
        return True
    if given := on_rank_0(world, lambda: [str(path) for path in _given_checkpoints(config)]):
        rules = LoadRules.of(config, config.load_optimizer_states, config.load_context)
        _place(engine, train)
        engine.checkpoints.load_first_whole([Path(path) for path in given], rules)
    elif config.load_dir:
        log.warning("trainer.load_dir %s holds no checkpoint: starting afresh.", config.load_dir)
    return False


def _place(engine: Engine, train: Loader) -> None:
    """Until it has seen a batch, each stage would load all weights outside the blocks.

    A stream is left alone, since it may not give its first batch twice.
    """
    if engine.topology.pipe.size > 1 and train.steps_per_epoch is not None:
        for batch in islice(train, 1):
            engine.place(batch)


def _own_checkpoints(config: TrainerConfig) -> list[Path]:
    paths = newest_first(config.save_dir) if config.save_dir else []
    if paths and not config.resume:
        raise CheckpointError(
            f"trainer.resume is false, but {config.save_dir} already holds {paths[0].name}. "
            "Set trainer.resume to true to go on from it, or choose another trainer.save_dir."
        )
    return paths


def _given_checkpoints(config: TrainerConfig) -> list[Path]:
    paths = candidates(config.load_dir) if config.load_dir else []
    if config.load_dir and config.assert_checkpoint_loaded and not paths:
        state = "holds no checkpoint" if config.load_dir.exists() else "does not exist"
        raise CheckpointError(
            f"trainer.load_dir {config.load_dir} {state}. Give a folder that megatrain saved to, "
            "or set trainer.assert_checkpoint_loaded to false to start afresh in that case."
        )
    return paths
