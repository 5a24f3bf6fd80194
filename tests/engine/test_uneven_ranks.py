"""Ranks with unequal shares of the data, or that part ways, must neither hang nor miscount."""

import pytest
import torch
import torch.distributed as dist

import megatrain as mt
from tests.checkpoint.saved import names
from tests.tiny_run import Model, close, loss, make_engine, samples, settings


def per_replica(replicas, **sections):
    return settings(data=replicas, topology={"global_batch_size": 2 * replicas}, **sections)


def plain_loss(data):
    return loss(Model().double(), torch.stack(data)).item()


def loss_with_accuracy(model, batch):
    logits = model(batch[:, :-1])
    mt.log("accuracy", (logits.argmax(-1) == batch[:, 1:]).double().mean())
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def _evaluate_and_predict(replicas, data):
    engine = make_engine(per_replica(replicas), loss_with_accuracy)
    result = engine.evaluate(data)
    predictions = engine.predict(lambda model, batch: model(batch[:, :-1]), data)
    return result.loss, result.metrics["accuracy"], torch.cat(predictions)


@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_a8_each_of_eleven_samples_counts_once(pool, replicas):
    data = samples(11)
    data[3][:] = 7  # a tied model at least predicts a repeat
    logits = Model().double()(torch.stack(data)[:, :-1]).detach()
    accuracy = (logits.argmax(-1) == torch.stack(data)[:, 1:]).double().mean().item()
    assert accuracy > 0
    for *figures, predictions in pool.run(replicas, _evaluate_and_predict, replicas, data):
        assert figures == close([plain_loss(data), accuracy])
        torch.testing.assert_close(predictions, logits, rtol=0, atol=1e-10)


def _train_on_own_streams(streams, zero_stage):
    optimizer = {"method": "sgd", "gradient_clipping": 0, "zero_stage": zero_stage}
    engine = make_engine(per_replica(2, optimizer=optimizer, trainer={"train_iterations": None}))
    steps = [engine.train_step(batch) for batch in engine.loader(iter(streams[dist.get_rank()]))]
    return steps, engine.eval_step(torch.stack(samples(1, seed=9) * 4)).loss


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_c1_streams_of_three_and_five_batches_end_together(pool, zero_stage):
    streams = samples(6), samples(10, seed=1)
    outcomes = pool.run(2, _train_on_own_streams, streams, zero_stage)
    model = Model().double()
    for number, step in enumerate(outcomes[0][0]):
        batch = [sample for own in streams for sample in own[2 * number : 2 * number + 2]]
        model.zero_grad()
        loss(model, torch.stack(batch)).backward()
        for weight in model.parameters():
            decay = 0.1 * weight.data if weight.dim() > 1 else 0
            weight.data -= step.learning_rate * (weight.grad + decay)
    for steps, final_loss in outcomes:
        assert [step.samples for step in steps] == [4, 4, 4, 2, 2]
        assert final_loss == close(loss(model, torch.stack(samples(1, seed=9))).item())


def _validate_then_train(streams, zero_stage):
    engine = make_engine(per_replica(2, optimizer={"zero_stage": zero_stage}))
    uneven = engine.evaluate(iter(streams[dist.get_rank()])).loss
    too_few = engine.evaluate(samples(1)).loss
    return uneven, too_few, engine.train_step(torch.stack(samples(4))).loss


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_c2_validation_on_uneven_streams_and_on_too_few_samples(pool, zero_stage):
    streams = samples(8), samples(4, seed=1)
    expected = [plain_loss(data) for data in (streams[0] + streams[1], samples(1), samples(4))]
    for losses in pool.run(2, _validate_then_train, streams, zero_stage):
        assert list(losses) == close(expected)


class OutOfMemoryInBackward(torch.autograd.Function):
    armed = False

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if OutOfMemoryInBackward.armed:
            raise torch.OutOfMemoryError("out of memory")
        return gradient


def _catch_and_go_on(zero_stage):
    model = Model().double()
    model.blocks[1].up.register_forward_hook(lambda _, __, y: OutOfMemoryInBackward.apply(y))
    config = mt.Config.from_dict(per_replica(2, optimizer={"zero_stage": zero_stage}))
    engine, outcomes = mt.Engine(model, loss, config, blocks="blocks"), []
    for step in 1, 2, 3, 4:
        OutOfMemoryInBackward.armed = step == 2 and dist.get_rank() == 1
        try:
            outcomes.append(engine.train_step(torch.stack(samples(4, step))).loss)
        except Exception as error:
            outcomes.append(error)
    return outcomes, engine.global_step


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_c4_after_a_caught_failure_no_rank_waits_or_goes_on(pool, zero_stage):
    ranks = pool.run(2, _catch_and_go_on, zero_stage, deadline=30)
    assert isinstance(ranks[1][0][1], torch.OutOfMemoryError)
    for outcomes, steps_taken in ranks:
        assert [isinstance(outcome, Exception) for outcome in outcomes] == [False, True, True, True]
        assert steps_taken == 1


def _save_on_rank_0_only(folder, in_a_hook):
    class SaveAlone:
        def on_step(self, trainer, record):
            if engine.is_main:
                engine.save(folder)

    trainer = {"train_iterations": 1 if in_a_hook == "at the last step" else 3}
    engine = make_engine(per_replica(2, optimizer={"zero_stage": 1}, trainer=trainer))
    if in_a_hook:
        mt.Trainer(engine, samples(24), callbacks=[SaveAlone()]).run()
    for _ in range(2):
        engine.train_step(torch.stack(samples(4)))
        SaveAlone().on_step(None, {})


@pytest.mark.parametrize("in_a_hook", [None, "at a step", "at the last step"])
def test_c7_saving_on_one_rank_is_an_error_on_all(pool, tmp_path, in_a_hook):
    for outcome in pool.run_all(2, _save_on_rank_0_only, tmp_path, in_a_hook, deadline=60):
        assert isinstance(outcome, mt.UserError)
        assert "every rank must call" in str(outcome).lower() and "save" in str(outcome)
    assert names(tmp_path) == []
