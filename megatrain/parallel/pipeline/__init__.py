"""Runs an unmodified model, and its user's own loss, as a pipeline.

Every stage runs the loss from its start, with stand-ins for the modules of other stages:

- `anatomy` finds the blocks, and diverts the calls of a model's modules;
- `trace` runs the loss without values, `outlines` learns each module's shapes for it, and
  `route` works out from that what must be sent;
- `chunk` runs it for real, as far as the stage's last module, and `backward` prepares the rest;
- `executor` follows a schedule, and `transport` carries the messages.
"""

from megatrain.parallel.pipeline.anatomy import Anatomy, log
from megatrain.parallel.pipeline.executor import MicroBatch, Pipeline
from megatrain.parallel.pipeline.layout import Layout
from megatrain.parallel.pipeline.stage import Stage

__all__ = ["Anatomy", "Layout", "MicroBatch", "Pipeline", "Stage", "log"]
