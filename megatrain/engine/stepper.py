"""One step: count the items, run the schedule, add up the figures, update the weights."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megatrain import averaging, rng, timeline, trees
from megatrain.data import MicroBatches
from megatrain.engine import objective
from megatrain.engine.ledger import Ledger
from megatrain.engine.objective import Counts
from megatrain.engine.results import StepResult, add_up, summary, under
from megatrain.engine.stages import stage_table
from megatrain.engine.weights import Weights
from megatrain.errors import NotFiniteError, UserError
from megatrain.optim import Optimizer
from megatrain.parallel import tensor as tensor_parallel
from megatrain.parallel.data import Replica, StepFacts
from megatrain.parallel.pipeline import MicroBatch, Pipeline
from megatrain.topology import Pending


class Stepper:
    """`address` arguments say where in the run a step is; its random draws follow from that."""

    def __init__(
        self,
        loss: Callable[[Any, Any], Any],
        count: Callable[[Any], Any] | None,
        pipeline: Pipeline,
        replica: Replica,
        optimizer: Optimizer,
        weights: Weights,
        dtype: torch.dtype,
    ) -> None:
        self._loss, self._count, self._dtype = loss, count, dtype
        self._pipeline, self._replica = pipeline, replica
        self._optimizer, self._weights = optimizer, weights
        self._teacher = weights.teacher
        self._topology, self._model = pipeline.topology, pipeline.stage.anatomy.model
        self._ledger = Ledger(self._topology.world)
        self._placed = self._topology.pipe.size == 1
        self._checked = False
        self._failure: str | None = None

    def meet(self, method: str, entries: dict[str, float] | None = None) -> dict[str, float]:
        if self._failure:
            raise RuntimeError(
                f"An earlier step failed on this rank ({self._failure}), so the ranks no longer "
                "agree. Let the job end, and resume it from its last checkpoint."
            )
        if self._teacher.is_shown and method in ("train_step", "save", "load"):
            raise UserError(f"{method} needs the model's own weights. Call it outside `averaged`.")
        return self._ledger.meet(method, entries or {})

    def train(self, step: MicroBatches, address: tuple[object, ...], number: int) -> StepResult:
        counts, totals = self._count_items("train_step", step)
        if not totals:
            return StepResult(0.0, 0.0, True, {}, self._optimizer.learning_rate, step.samples)
        if not self._checked:
            self._require_same_batches(step)
        turns = self._scoring(step, counts, totals, address, self._optimizer.loss_scale)
        self._place(turns)
        reducer, optimizer = self._replica.reducer, self._optimizer
        reducer.begin(
            StepFacts(number, rng.derive(*address), optimizer.loss_scale, optimizer.rates)
        )
        self._run(turns, training=True)
        unused = [
            r for b in self._replica.buckets for r in b.records if r not in self._replica.used
        ]
        with timeline.span("optimizer", "gradient norm"):
            entries: list[tuple[str, Any, float]] = [("norm", self._optimizer.squared_norm(), 1.0)]
        entries += [("norm", reducer.hidden_overflow(), 1.0), ("sent", reducer.bytes_sent, 1.0)]
        entries += [(f"unused/{record.name}", 1.0, 1.0) for record in unused if record.trainable]
        with timeline.span("totals"):
            sums = self._add_up(step, turns, counts, totals, entries)
        if not self._checked:
            self._checked = True
            self._require_same_losses(turns)
        with timeline.span("optimizer", "update"):
            return self._update(sums, number, step.samples, max(totals.values()))

    def evaluate(
        self, method: str, step: MicroBatches, address: tuple[object, ...]
    ) -> dict[str, float]:
        """Totals that add up over steps."""
        counts, totals = self._count_items(method, step)
        turns = self._scoring(step, counts, totals, address, 1.0)
        self._run(turns, training=False)
        sums = self._add_up(step, turns, counts, totals, [])
        return sums | {"samples": step.samples, "count": max(totals.values(), default=0.0)}

    def predict(
        self, function: Callable[[Any, Any], Any], step: MicroBatches, address: tuple[object, ...]
    ) -> list[Any]:
        self.meet("predict")
        calls = [
            lambda batch=batch: function(self._model, self._inputs(batch)) for batch in step.batches
        ]
        turns = self._turns(step, calls, address)
        self._run(turns, training=False)
        topology, own = self._topology, {}
        if topology.tensor.rank == 0 and self._ends_pipeline:
            own = {j: turn.result for j, turn in zip(step.indices, turns, strict=False) if turn}
        results = {j: r for part in topology.world.all_gather_trees(own) for j, r in part.items()}
        return [results[j] for j in sorted(results)]

    def place(self, step: MicroBatches, address: tuple[object, ...]) -> None:
        counts, totals = self._count_items("place", step)
        self._place(self._scoring(step, counts, totals, address, 1.0))

    @property
    def _ends_pipeline(self) -> bool:
        return self._topology.pipe.rank == self._pipeline.stage.layout.stages[-1]

    def _count_items(self, method: str, step: MicroBatches) -> tuple[list[Counts], Counts]:
        """The total is known before backward, so each item weighs the same on every layout."""
        batches = zip(step.batches, step.sizes, strict=True)
        counts = [objective.counts_of(self._count, batch, size) for batch, size in batches]
        speaks = self._topology.pipe.rank == self._topology.tensor.rank == 0
        own = add_up((f"count/{n}", v, 1.0) for each in counts for n, v in each.items() if speaks)
        return counts, under("count", self.meet(method, own))

    def _scoring(
        self,
        step: MicroBatches,
        counts: list[Counts],
        totals: Counts,
        address: tuple[object, ...],
        scale: float,
    ) -> list[MicroBatch | None]:
        def score(batch: Any, own: Counts) -> tuple[Tensor, dict[str, Tensor]]:
            terms = objective.terms_of(self._loss(self._model, self._inputs(batch)), own)
            return objective.weighted(terms, own, totals, scale), terms

        calls = [
            functools.partial(score, batch, own) if any(own.values()) else None
            for batch, own in zip(step.batches, counts, strict=True)
        ]
        return self._turns(step, calls, address)

    def _turns(
        self, step: MicroBatches, calls: Sequence[Any], address: tuple[object, ...]
    ) -> list[MicroBatch | None]:
        numbered = zip(step.indices, calls, strict=True)
        turns = [call and MicroBatch(call, (*address, j)) for j, call in numbered]
        return turns + [None] * (step.rounds - len(turns))

    def _inputs(self, batch: Any) -> Any:
        """A copy for each run of the loss, which may pop from it or change it in place."""

        def move(tensor: Tensor) -> Tensor:
            dtype = self._dtype if tensor.is_floating_point() else None
            return tensor.detach().to(self._topology.device, dtype, non_blocking=True, copy=True)

        return trees.map_tensors(move, batch)

    def _place(self, turns: list[MicroBatch | None]) -> None:
        if self._placed:
            return
        layout = self._pipeline.stage.layout
        with self._intercepting(training=True):
            routes = [self._pipeline.route(turn, training=True) for turn in turns if turn]
        uses = [use for route in routes for use in route.weights(layout)]
        if any(route.unread for route in routes):
            uses += [(record, layout.stages[-1]) for record in self._weights.records]
        self._weights.place(uses)
        self._placed = True
        if self._topology.rank == 0:
            held = self._weights.records, self._optimizer, self._dtype
            table = stage_table(layout, *held, self._replica.stage, self._topology.data.size)
            logging.getLogger("megatrain").info("%s", table)

    @contextmanager
    def _intercepting(self, training: bool) -> Iterator[None]:
        stage = self._pipeline.stage
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
            rng.preserved(stage.device),
            stage.anatomy.intercepted(),
            averaging.offered(self._teacher.shown if self._teacher.exists else None),
        ):
            yield

    def _run(self, turns: list[MicroBatch | None], training: bool) -> None:
        modes = [] if training else [(module, module.training) for module in self._model.modules()]
        try:
            if training:
                self._weights.follow_script()
            else:
                self._model.eval()
            has_work = [turn is not None for turn in turns]
            with self._replica.step(training, has_work), self._intercepting(training):
                self._pipeline.run(turns, training)
        except BaseException as error:
            if self._topology.world_size > 1:
                # The others wait for this rank somewhere in the step. They must fail, not hang.
                self._failure = repr(error)
                self._topology.close()
            raise
        finally:
            for module, mode in modes:
                module.training = mode

    def _add_up(
        self,
        step: MicroBatches,
        turns: list[MicroBatch | None],
        counts: list[Counts],
        totals: Counts,
        entries: list[Any],
    ) -> dict[str, float]:
        for turn, own, size in zip(turns, counts, step.sizes, strict=False):
            if turn and self._topology.tensor.rank == 0:
                entries += objective.log_entries(turn.logged, own, size)
                entries += objective.term_entries(turn.result[1] if turn.result else {}, own)
        sums = self._ledger.add(add_up(entries))
        return sums | objective.weight_entries(under("ran", sums), totals)

    def _update(
        self, sums: dict[str, float], number: int, samples: int, count: float
    ) -> StepResult:
        loss, metrics = summary(sums)
        norm, topology = math.sqrt(sums.get("norm", 0.0)), self._topology
        if not (math.isfinite(loss + norm) or self._optimizer.scales_loss):
            raise NotFiniteError(
                f"Step {number} is not finite: its loss is {loss}, and its gradient norm {norm}. "
                "The weights are as they were before it. Lower the learning rate, check that "
                f"`count` is 0 where nothing is labelled, or set trainer.skip_steps to [{number}]."
            )
        idle, twins = under("unused", sums), topology.data.size * topology.tensor.size
        used = {r for r in self._weights.records if idle.get(r.name, 0) < twins * len(r.stages)}
        if not any(record.trainable for record in used):
            raise UserError(
                "The loss has no gradient for any parameter. Look for a detach(), an item() or a "
                "no_grad() on its way, and check that some parameters have requires_grad."
            )
        buckets, teacher = {bucket.shard: bucket for bucket in self._replica.buckets}, self._teacher
        metrics |= {"ema_decay": teacher.decay} if teacher.exists else {}
        sharing: list[Pending] = []
        update = self._optimizer.step(
            norm if math.isfinite(loss) else math.nan,
            used,
            lambda shard: sharing.extend((buckets[shard].share(), teacher.follow(buckets[shard]))),
        )
        Pending(sharing).wait()
        metrics |= teacher.end_step(not update.skipped, topology)
        self._replica.reducer.feedback.settle(() if update.skipped else used)
        sent = round(sums.get("sent", 0) / topology.world_size)
        outcome = update.grad_norm, update.skipped, metrics, update.learning_rate
        return StepResult(loss, *outcome, samples, count, sent)

    def _require_same_batches(self, step: MicroBatches) -> None:
        topology = self._topology
        if topology.pipe.size * topology.tensor.size == 1:
            return
        digest = trees.digest(step.batches)
        seen: dict[int, str] = {}
        for replica, each in topology.world.all_gather_json([topology.data.rank, digest]):
            if seen.setdefault(replica, each) != each:
                raise UserError(
                    "The ranks of one replica got different batches. Give train_step the same "
                    "whole batch on every rank (seed its generator), or use engine.loader."
                )

    def _require_same_losses(self, turns: list[MicroBatch | None]) -> None:
        losses = [turn.result[0] for turn in turns if turn and turn.result]
        if losses and self._topology.tensor.size > 1:
            tensor_parallel.check_replicas({"the loss": torch.stack(losses)}, self._topology.tensor)
