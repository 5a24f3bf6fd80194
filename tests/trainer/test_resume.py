"""Stopping and going on must not show in the losses."""

import math
import os
import signal

import pytest
import torch
import torch.distributed as dist

from megatrain.checkpoint import CheckpointError, saver, writing
from tests.checkpoint.saved import SHARD, flip, names
from tests.pool import RankDied
from tests.tiny_run import (
    assert_same_weights,
    close,
    logged,
    loss,
    make_engine,
    run,
    run_here,
    run_ranks,
    samples,
    settings,
)

ZERO = {"optimizer": {"zero_stage": 1}}


def until(step, folder, **trainer):
    return {"trainer": {"train_iterations": step, "save_dir": folder, **trainer}}


class Noting(list):
    """A dataset that notes, in the step's record, which samples this rank has read."""

    def __init__(self, items):
        super().__init__(items)
        self.read = []

    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)

    def on_step(self, trainer, record):
        record["read"], self.read = self.read, []


@pytest.mark.parametrize("stop", [6, 8], ids=["inside an epoch", "between epochs"])
def test_b1_order_and_losses_are_exactly_the_unbroken_runs(pool, tmp_path, stop):
    data = Noting(samples(15))
    job = {"model": {"dropout": 0.3}, "train": data, "callbacks": [data]}
    whole = run_ranks(pool, settings(until(11, None), data=2), **job)
    first = run_ranks(pool, settings(until(stop, tmp_path), data=2), **job)
    second = run_ranks(pool, settings(until(11, tmp_path), data=2), **job)
    for rank in 0, 1:
        for name in "read", "loss":
            assert first[rank].column(name) + second[rank].column(name) == whole[rank].column(name)
    assert whole[0].column("read")[:4] != whole[0].column("read")[4:8]
    assert_same_weights(second[0].weights, whole[0].weights, tolerance=0)


def test_b2_four_zero_replicas_resume_on_one_two_and_three(pool, tmp_path):
    batch = {"topology": {"global_batch_size": 12, "micro_batch_size": 1}}
    whole = run_here(settings(batch))
    run(pool, settings(batch, ZERO, until(3, tmp_path), data=4))
    for replicas in 1, 2, 3:
        values = settings(batch, ZERO, data=replicas, trainer={"load_dir": tmp_path})
        resumed = run(pool, values, model={"seed": 1})
        assert resumed.column() == close(whole.column()[3:])
        assert_same_weights(resumed.weights, whole.weights)


def _die_while_saving_step_4(values):
    write = writing.write_shard

    def write_then_die(path, pieces):
        index = write(path, pieces)
        if dist.get_rank() == 1 and (path.parent.parent / "global_step2").exists():
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    writing.write_shard, saver._GRACE_SECONDS = write_then_die, 0.1
    run_here(values)


def test_b3_a_rank_killed_during_a_save(pool, tmp_path):
    values = settings(ZERO, until(6, tmp_path, save_interval=2), data=2)
    outcomes = pool.run_all(2, _die_while_saving_step_4, values)
    assert isinstance(outcomes[0], Exception) and isinstance(outcomes[1], RankDied)
    assert not (tmp_path / "global_step4").exists()
    resumed = run_ranks(pool, values)
    assert all("global_step2, at step 2" in rank.log for rank in resumed)
    assert resumed[0].column() == close(run_here(settings()).column()[2:])
    assert names(tmp_path) == ["global_step2", "global_step4", "global_step6", "latest"]


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 9),
    "flipped": lambda path: flip(path, -3),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["shard-00001.safetensors", "manifest.json"])
def test_b3_a_damaged_checkpoint_is_passed_over_and_saved_again(pool, tmp_path, damage, name):
    run(pool, settings(ZERO, until(4, tmp_path, save_interval=2), data=2))
    DAMAGE[damage](tmp_path / "global_step4" / name)
    resumed = run_ranks(pool, settings(ZERO, until(5, tmp_path, save_interval=2), data=2))
    for rank in resumed:
        assert f"Passed over {tmp_path}/global_step4: {tmp_path}/global_step4/{name}" in rank.log
    whole = run_here(settings())
    assert resumed[0].column() == close(whole.column()[2:5])
    again = run_here(settings(trainer={"load_dir": tmp_path / "global_step4"}))
    assert again.column() == close(whole.column()[4:])


def test_with_no_whole_checkpoint_a_run_does_not_start_afresh(tmp_path):
    run_here(settings(until(2, tmp_path)))
    flip(tmp_path / "global_step2" / SHARD, -1)
    with pytest.raises(CheckpointError, match=f"global_step2/{SHARD} is damaged"):
        run_here(settings(until(4, tmp_path)))


class AppliedRate:
    """Under plain SGD the weights move by exactly the rate times the gradient."""

    def on_start(self, trainer):
        self.before = self._flat(trainer)

    def on_step(self, trainer, record):
        before, self.before = self.before, self._flat(trainer)
        record["applied"] = (self.before - before).norm() / record["grad_norm"]

    def _flat(self, trainer):
        weights = trainer.engine.full_state_dict()
        return torch.cat([w.flatten() for name, w in weights.items() if name != "head.weight"])


def test_b4_the_applied_rate_follows_the_curve_across_resumes(tmp_path):
    plain_sgd = {
        "optimizer": {"method": "sgd", "gradient_clipping": 0},
        "training": {"weight_decay": 0},
        "learning_rate_scheduler": {"learning_rate_warmup_steps": 4},
    }
    parts = [
        run_here(settings(plain_sgd, until(stop, tmp_path)), callbacks=[AppliedRate()])
        for stop in (2, 7, 10)
    ]
    curve = [0.02 * t / 4 for t in range(1, 5)]
    curve += [0.01 * (1 + math.cos(math.pi * (t - 4) / 16)) for t in range(5, 11)]
    for name in "applied", "learning_rate":
        assert [float(rate) for part in parts for rate in part.column(name)] == close(curve)


def _on_a_host_of_its_own(root, through_trainer):
    saver.VISIBLE_WITHIN_SECONDS = 0.1
    (root / f"host{dist.get_rank()}" / "saves").mkdir(parents=True)
    os.chdir(root / f"host{dist.get_rank()}")
    values = settings(until(3, "saves", save_interval=1, keep_checkpoints=2), data=2)
    return run_here(values) if through_trainer else make_engine(values).save("saves")


@pytest.mark.parametrize("through_trainer", [True, False])
def test_b5_folders_that_hosts_do_not_share_are_refused(pool, tmp_path, through_trainer):
    for outcome in pool.run_all(2, _on_a_host_of_its_own, tmp_path, through_trainer):
        assert isinstance(outcome, CheckpointError)
        assert "need shared storage, but rank 1" in str(outcome)
    assert names(tmp_path / "host0" / "saves") == names(tmp_path / "host1" / "saves") == []


class ReverseTimes:
    def on_step(self, trainer, record):
        trainer.engine.checkpoints.saver.finish()
        for folder in trainer.engine.config.trainer.save_dir.glob("global_step*"):
            os.utime(folder, (0, 1000 - int(folder.name.removeprefix("global_step"))))


def test_b6_the_highest_steps_stay_and_resume(tmp_path):
    keys = {"save_interval": 1, "keep_checkpoints": 2}
    run_here(settings(until(11, tmp_path, **keys)), callbacks=[ReverseTimes()])
    assert names(tmp_path) == ["global_step10", "global_step11", "latest"]
    os.utime(tmp_path / "global_step11", (0, 0))
    assert run_here(settings(until(12, tmp_path, **keys))).column("step") == [12]


def test_b7_tied_embeddings_resume_on_other_splits(pool, tmp_path):
    whole = run_here(settings())
    run(pool, settings(until(3, tmp_path), tensor=2))
    for sizes in {"tensor": 1}, {"tensor": 4}, {"pipe": 2}:
        resumed = run(pool, settings(trainer={"load_dir": tmp_path}, **sizes), model={"seed": 1})
        assert resumed.column() == close(whole.column()[3:])
        assert_same_weights(resumed.weights, whole.weights)
        assert torch.equal(resumed.weights["head.weight"], resumed.weights["embed.weight"])


def test_a_loader_made_before_the_resume_starts_where_it_left_off(tmp_path):
    def loader(engine):
        return engine.loader(samples(24))

    run_here(settings(until(2, tmp_path)), train=loader)
    resumed = run_here(settings(until(6, tmp_path)), train=loader)
    assert resumed.column() == run_here(settings()).column()[2:]


def test_a_stream_resumes_where_it_was(pool, tmp_path):
    def stream(engine):
        return iter(samples(24))

    run_here(settings(until(2, tmp_path)), train=stream)
    resumed = run(pool, settings(until(6, tmp_path), data=2), train=stream)
    assert resumed.column() == close(run_here(settings(), train=stream).column()[2:])


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_derived_global_batch_is_kept(pool, tmp_path, replicas):
    derived = {"topology": {"global_batch_size": None, "gradient_accumulation_steps": 1}}
    run(pool, settings(derived, until(3, tmp_path), data=2))
    resumed = run(pool, settings(derived, until(6, tmp_path), data=replicas))
    assert "Keeping the checkpoint's global batch of 4" in resumed.log
    assert "differ from the checkpoint's" not in resumed.log
    assert resumed.column() == close(run_here(settings()).column()[3:])


def test_other_changes_to_the_maths_are_listed(tmp_path):
    run_here(settings(until(2, tmp_path)))
    changed = {
        "topology": {"global_batch_size": 8, "activation_checkpointing_type": "every_layer"},
        "optimizer": {"beta1": 0.8, "zero_stage": 2},
    }
    listed = run_here(settings(changed, until(3, tmp_path))).log.split("checkpoint's:\n")[1]
    assert [line.strip() for line in listed.splitlines() if " -> " in line] == [
        "topology.global_batch_size: 4 -> 8",
        "optimizer.beta1: 0.9 -> 0.8",
    ]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_resume_false_in_a_used_folder_changes_nothing(tmp_path):
    logs = {"logger": {"log_dir": tmp_path}}
    run_here(settings(logs, until(2, tmp_path)))
    (tmp_path / ".lock").unlink()
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="resume is false, but .* holds global_step2"):
        run_here(settings(logs, until(4, tmp_path, resume=False)))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("length", [{"train_iterations": 3}, {"train_iterations": None}])
def test_a_finished_run_says_so(tmp_path, length):
    values = settings(until(3, tmp_path / "saves"), trainer=length, logger={"log_dir": tmp_path})
    first = run_here(values, validation=samples(3))
    before = contents(tmp_path / "saves"), logged(tmp_path)
    again = run_here(values, validation=samples(3))
    assert (again.status, again.records, again.ended, again.last) == (0, [], False, first.last)
    assert "already finished" in again.log and "To start again" in again.log
    assert (contents(tmp_path / "saves"), logged(tmp_path)) == before


def test_load_dir_is_for_the_start_and_save_dir_for_going_on(tmp_path):
    base = run_here(settings(until(2, tmp_path / "base")), model={"seed": 5})
    tuning = {
        "load_dir": tmp_path / "base",
        "load_context": False,
        "load_optimizer_states": False,
        "ignore_keys_in_checkpoint": [r"blocks\.1"],
    }
    first = run_here(settings(until(2, tmp_path / "tuned", **tuning)))
    second = run_here(settings(until(6, tmp_path / "tuned", **tuning)))
    assert first.column() + second.column() == run_here(settings(trainer=tuning)).column()
    assert first.column()[0] not in (base.column()[0], run_here(settings()).column()[0])


def test_a_load_dir_with_nothing_in_it(tmp_path):
    with pytest.raises(CheckpointError, match="trainer.load_dir .*typo does not exist"):
        run_here(settings(trainer={"load_dir": tmp_path / "typo"}))
    lenient = run_here(settings(trainer={"load_dir": tmp_path, "assert_checkpoint_loaded": False}))
    assert "starting afresh" in lenient.log and len(lenient.records) == 6


def test_skipped_steps_pass_over_their_data():
    data = samples(24)

    def in_order(kept):
        return lambda engine: engine.loader(kept, shuffle=False)

    skipping = run_here(settings(trainer={"skip_steps": [2, 3]}), train=in_order(data))
    without = run_here(settings(until(4, None)), train=in_order(data[:4] + data[12:]))
    assert skipping.column("skipped") == [False, True, True, False, False, False]
    assert_same_weights(skipping.weights, without.weights, tolerance=0)


def test_a_loss_that_is_not_finite_spoils_no_checkpoint(tmp_path):
    def nan_at_step_4(model, batch):
        return loss(model, batch) * (math.nan if (batch == data[12]).all(1).any() else 1)

    def in_order(engine):
        return engine.loader(data, shuffle=False)

    data, values = samples(24), settings(until(6, tmp_path, save_interval=1))
    with pytest.raises(Exception, match="finite|nan"):
        run_here(values, model={"loss": nan_at_step_4}, train=in_order)
    assert names(tmp_path) == ["global_step1", "global_step2", "global_step3", "latest"]
    resumed = run_here(values, train=in_order)
    assert resumed.column() == run_here(settings(), train=in_order).column()[3:]
