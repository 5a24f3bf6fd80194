"""Steps from an iterable of unknown length.

If a stream begins alike on all replicas, it is one stream, and each replica keeps its share of it.
Otherwise each replica has a stream of its own, and those that end first wait for the others.
"""

import dataclasses
import itertools
import logging
import zlib
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from megatrain.data.batches import BatchGeometry, MicroBatches, Position, ceil_div
from megatrain.data.options import LoaderOptions
from megatrain.data.seeding import kept_generators, reseed
from megatrain.data.splitting import leaves
from megatrain.errors import UserError

Agree = Callable[[Any], list[Any]]  # gives every rank's JSON value, in rank order

log = logging.getLogger("megatrain")


@dataclass
class _Chunks(IterableDataset[list[Any]]):
    """One epoch's samples, `size` at a time, each drawn with its own seed."""

    stream: Iterable[Any]
    seed: int
    epoch: int
    size: int

    def __iter__(self) -> Iterator[list[Any]]:
        samples = self._samples()
        while True:
            with kept_generators():
                chunk = list(itertools.islice(samples, self.size))
            if not chunk:
                return
            yield chunk

    def _samples(self) -> Iterator[Any]:
        if hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(self.epoch)
        reseed(self.seed, self.epoch, 0)
        for number, sample in enumerate(self.stream, 1):
            yield sample
            reseed(self.seed, self.epoch, number)


class StreamSource:
    def __init__(
        self,
        stream: Iterable[Any],
        geometry: BatchGeometry,
        options: LoaderOptions,
        seed: int,
        agree: Agree | None,
    ) -> None:
        if options.shuffle:
            raise UserError(
                "An iterable dataset cannot be shuffled by the loader. Leave `shuffle` out, and "
                "shuffle inside the dataset."
            )
        self._stream, self._geometry, self._options, self._seed = (
            stream,
            geometry,
            options,
            seed,
        )
        self._agree = agree or (lambda value: [value])
        self._shared: bool | None = None

    def steps(
        self,
        start: Position,
        epochs: int | None,
        count: int | None,
        skipped: Container[int],
    ) -> Iterator[MicroBatches]:
        """At most `count` steps, up to epoch `epochs`. `skipped` counts from 0 at `start`."""
        for number, step in enumerate(itertools.islice(self._epochs(start, epochs), count)):
            yield MicroBatches(position=step.position) if number in skipped else step

    def _epochs(self, start: Position, epochs: int | None) -> Iterator[MicroBatches]:
        at = start
        while epochs is None or at.epoch < epochs:
            step = None
            for step in self._epoch(at):
                yield step
            if step is None and at == Position():
                whole = " a whole batch" if self._options.drop_last else " any sample"
                raise UserError(f"The iterable dataset ended before it gave{whole}. Check it.")
            if step is None and not at.samples:
                log.warning(
                    "The iterable dataset gives nothing in epoch %d: it ends.",
                    at.epoch + 1,
                )
                return
            at = Position(at.epoch + 1)

    def _epoch(self, start: Position) -> Iterator[MicroBatches]:
        samples = self._open(start.epoch)
        size, done = self._geometry.global_batch_size, start.samples
        readers = 1 if self._shared else self._geometry.replicas
        samples = itertools.islice(samples, done // readers, None)
        while True:
            read = list(itertools.islice(samples, size // readers))
            step, counts = self._step(read, Position(start.epoch, done))
            if not step.samples or (self._options.drop_last and step.samples < size):
                return
            done += size
            last = max(counts) < size // readers
            step.position = Position(start.epoch + 1) if last else Position(start.epoch, done)
            yield step
            if last:
                return

    def _open(self, epoch: int) -> Iterator[Any]:
        # One worker at most: with more, the order would depend on their number. An iterator gets
        # none, because a worker would consume only its own copy.
        workers = 0 if isinstance(self._stream, Iterator) else min(1, self._options.num_workers)
        options = dataclasses.replace(self._options, num_workers=workers, pin_memory=False)
        size = self._geometry.global_batch_size
        chunks = iter(options.read_ahead(_Chunks(self._stream, self._seed, epoch, size)))
        first: list[Any] = next(chunks, [])
        if self._shared is None:
            self._shared = self._is_shared(first)
        return itertools.chain(first, itertools.chain.from_iterable(chunks))

    def _is_shared(self, first: list[Any]) -> bool:
        whole = dataclasses.replace(self._geometry, replicas=1, replica=0)
        batches = self._collate(first, whole.share(len(first)), Position())
        shared = len(set(self._agree(_checksum(batches)))) == 1
        if not shared and self._geometry.replicas > 1:
            log.info("The iterable dataset differs between replicas: each reads all of its own.")
        return shared

    def _step(self, read: list[Any], at: Position) -> tuple[MicroBatches, list[int]]:
        """This replica's part of what it has read, and how much each replica has read."""
        geometry = self._geometry
        if self._shared:
            share = geometry.share(len(read))
        else:
            own = dataclasses.replace(geometry, replicas=1, replica=0).share(len(read))
            share = {j * geometry.replicas + geometry.replica: rows for j, rows in own.items()}
        batches = self._collate(read, share, at)
        counts = self._compare(len(read), _checksum(batches), at)
        if self._shared:
            samples, rounds = len(read), geometry.rounds(len(read))
        else:
            samples, rounds = (
                sum(counts),
                ceil_div(max(counts), geometry.micro_batch_size),
            )
        if self._options.pins:
            batches = pin_memory(batches)
        sizes = [rows.stop - rows.start for rows in share.values()]
        return MicroBatches(batches, list(share), sizes, samples, rounds), counts

    def _collate(self, read: list[Any], share: dict[int, slice], at: Position) -> list[Any]:
        batches = []
        with kept_generators():
            for number, rows in share.items():
                first = at.samples + number * self._geometry.micro_batch_size
                reseed(self._seed, at.epoch, first, "collate")
                batches.append(self._options.collate(read[rows]))
        return batches

    def _compare(self, count: int, checksum: int, at: Position) -> list[int]:
        replicas: dict[int, tuple[int, list[int]]] = {}
        where = f"{at.samples} samples into epoch {at.epoch + 1}"
        reports = self._agree([self._geometry.replica, count, checksum])
        for rank, (replica, *seen) in enumerate(reports):
            first, expected = replicas.setdefault(replica, (rank, seen))
            if seen != expected:
                raise UserError(
                    f"The iterable dataset gave different data to ranks {first} and {rank}, "
                    f"{where}, but they hold parts of one model and need the same samples. Let it "
                    "depend on engine.topology.data.rank alone, not on the global rank or a clock."
                )
        counts = [seen[0] for _, seen in replicas.values()]
        if self._shared and len(set(counts)) > 1:
            raise UserError(
                f"The iterable dataset began alike on all replicas but has different lengths: "
                f"{where}, they got {counts} more. Give every replica the same stream, or each "
                "one its own samples."
            )
        return counts


def _checksum(batches: list[Any]) -> int:
    checksum = 0
    for _, leaf in leaves(batches):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            flat = leaf.detach().cpu().reshape(-1)
            leaf = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum
