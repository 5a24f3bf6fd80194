"""Everything that rank 0 does with a step's record."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from megatrain.config.logger import LoggerConfig
from megatrain.trainer.curves import draw_curves
from megatrain.trainer.dashboards import TensorBoard, WeightsAndBiases
from megatrain.trainer.metrics_file import MetricsFile, Record
from megatrain.trainer.progress import ProgressDisplay

log = logging.getLogger("megatrain")


class _Sink(Protocol):
    def write(self, record: Record) -> None: ...

    def close(self) -> None: ...


class Reports(ExitStack):
    """Takes records nowhere until it is opened, which only rank 0 does."""

    def __init__(self, config: LoggerConfig) -> None:
        super().__init__()
        self._config = config
        self._file: MetricsFile | None = None
        self._sinks: list[_Sink] = []

    def open_file(self, after: int | None) -> Record:
        """Go on after step `after` (None: after all there is), and return the last record."""
        if self._config.log_dir is None:
            return {}
        self._file = MetricsFile(self._config.log_dir, after)
        return self._file.last

    def open_displays(
        self, step: int, total: int | None, run_id: str, settings: dict[str, Any]
    ) -> None:
        config = self._config
        if config.use_tensorboard and config.log_dir:
            self._add(TensorBoard(config.log_dir, None if total == 0 else step))
        if config.use_wandb:
            self._add(WeightsAndBiases(config, run_id, settings))
        self._add(ProgressDisplay(step, total))

    def write(self, record: Record) -> None:
        if self._file:
            self._file.write(record)
        for sink in self._sinks:
            sink.write(record)

    def finish(self) -> None:
        """Close the displays and draw the curves."""
        self.close()
        if self._file:
            _draw(self._file.path.parent)

    def _add(self, sink: _Sink) -> None:
        self._sinks.append(sink)
        self.callback(sink.close)


def _draw(log_dir: Path) -> None:
    try:
        draw_curves(log_dir)
    except OSError as error:
        log.warning("Could not draw the curves in %s: %s.", log_dir, error.strerror)
