"""What a rank asks of its emulated GPU, in the order in which it asks."""

import ast
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_recordings = []


class Event(NamedTuple):
    """One entry of the log. `line` is the innermost caller outside torch, as `path:number`.

    | `kind` | `name` | `shapes` |
    |---|---|---|
    | `product` | `mm`, `addmm`, `addmm_`, `bmm`, `convolution`... | of the operands |
    | `start` | `all_reduce`, `all_gather`, `reduce_scatter`, `broadcast` | of the whole buffer |
    | `start` | `send`, `receive`, or `send+receive` for a batch with both | of each tensor |
    | `wait` | as for its start: the compute stream waits from here on | as for its start |
    | `host wait` | the cause | |

    A start and its wait have the same `ticket`, and their `group` is the `device_handle` of the
    topology's group. An operation on the compute stream is a start with its wait right after it.
    """

    kind: str
    name: str
    shapes: tuple = ()
    group: object = None
    ticket: int | None = None
    line: str = ""


@contextmanager
def recording():
    """Gives a list that receives each `Event` of this rank until the block ends.

    def order_of_a_step(case, settings):
        engine = engine_for(case, settings)
        engine.train_step(case.batches[0])
        with emulated_gpu.recording() as events:
            engine.train_step(case.batches[1])
        data = engine.topology.data.device_handle
        return [(e.kind, e.name) for e in events if e.kind == "product" or e.group is data]

    def test_order(emulated_gpu_pool):
        first, second = emulated_gpu_pool.run(2, order_of_a_step, Case(), config(data=2))

    A `group` cannot be pickled, so compare it in the rank.
    """
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def add(kind, name, shapes=(), group=None, ticket=None):
    for events in _recordings:
        events.append(Event(kind, name, shapes, group, ticket, caller()))


def from_device(kind, name, shapes):
    if _recordings:
        sizes = tuple(map(tuple, ast.literal_eval(f"[{shapes.decode()}]")))
        add(kind.decode(), name.decode().removeprefix("aten::"), sizes)


def caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
