"""The loop around the engine: its length, evaluation and checkpoints."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from megatrain.config.section import Section


class TrainerConfig(Section):
    """The loop around the engine: its length, evaluation and checkpoints."""

    train_iterations: NonNegativeInt | None = None
    """The step at which the run ends, counted from its very start. It beats `train_epochs`."""

    train_epochs: PositiveFloat | None = None
    """The run's length in passes over the data."""

    max_seconds: PositiveFloat | None = None
    """Wall time after which the run saves and stops."""

    seed: NonNegativeInt = 42
    """The seed of weights, data order and dropout."""

    eval_interval: PositiveInt | None = None
    """Steps between evaluations."""

    eval_iterations: PositiveInt | None = None
    """Global batches in an evaluation, at most one pass. Default: one pass."""

    save_dir: Path | None = None
    """The folder for checkpoints. With one, the last step is always saved."""

    save_interval: PositiveInt | None = None
    """Steps between checkpoints."""

    keep_checkpoints: PositiveInt | None = None
    """How many of the newest checkpoints to keep. Default: all."""

    resume: bool = True
    """Go on from the newest whole checkpoint in `save_dir`, before looking at `load_dir`."""

    load_dir: Path | None = None
    """A checkpoint to start from."""

    assert_checkpoint_loaded: bool = True
    """Fail when `load_dir` is set and holds no checkpoint."""

    load_optimizer_states: bool = True
    """Also take the optimizer's state from `load_dir`."""

    load_context: bool = True
    """Also take the step and the data position from `load_dir`."""

    dataloader_num_workers: NonNegativeInt = 0
    """Processes that load data for each rank."""

    dataloader_pin_memory: bool = True
    """Load batches into pinned memory, on a GPU."""

    dataloader_prefetch_factor: PositiveInt | None = None
    """Micro-batches that each loading process keeps ready."""
