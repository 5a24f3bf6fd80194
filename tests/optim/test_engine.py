"""Ways in which users have lost runs to a sharded optimizer, through the public API."""

import math

import pytest
import torch
from torch import nn

import megatrain as mt
from tests.optim.reference import Plain

RATE, DECAY = 0.05, 0.1


def config_for(layout, batch=12, micro_batch=2, precision="float64", scheduler=(), **optimizer):
    sizes = ("model_parallel_size", "pipe_parallel_size", "data_parallel_size")
    batches = {"global_batch_size": batch, "micro_batch_size": micro_batch}
    curve = {"learning_rate": RATE, "learning_rate_decay_style": "constant", **dict(scheduler)}
    return mt.Config.from_dict(
        {
            "topology": {**dict(zip(sizes, layout, strict=True)), **batches},
            "optimizer": optimizer,
            "scheduler": curve,
            "training": {"precision": precision, "weight_decay": DECAY},
        }
    )


class Block(nn.Module):
    overflows = False  # Set on one rank, to spoil its backward pass alone.

    def __init__(self, scale):
        super().__init__()
        self.up, self.down = nn.Linear(5, 14), nn.Linear(14, 5)
        self.up.weight.data *= scale
        self.down.weight.data /= scale

    def forward(self, x):
        hidden = self.up(x).tanh()
        if Block.overflows and hidden.requires_grad:
            hidden.register_hook(lambda gradient: gradient * math.inf)
        return x + self.down(hidden)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(0.1), Block(30)).double()


def squared_output(model, batch):
    return model(batch).square().mean()


def batch_of(step):
    return torch.randn(12, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def plain_step(plain, model, loss, batch):
    model.zero_grad()
    loss(model, batch).backward()
    return plain.step({n: p.grad for n, p in model.named_parameters() if p.grad is not None})


def assert_same_weights(engine, model):
    weights = engine.full_state_dict()
    if engine.is_main:
        torch.testing.assert_close(weights, model.state_dict(), rtol=1e-10, atol=1e-10)


def train_layer_wise(layout, zero_stage):
    for method in ("lamb", "lars", "muon"):
        config = config_for(layout, method=method, zero_stage=zero_stage)
        plan = {"*.up": "column", "*.down": "row"}
        engine, model = mt.Engine(blocks(), squared_output, config, shard=plan), blocks()
        plain = Plain(model.named_parameters(), RATE, DECAY, method=method)
        for step in range(4):
            norm = plain_step(plain, model, squared_output, batch_of(step))
            assert engine.train_step(batch_of(step)).grad_norm == pytest.approx(norm, rel=1e-10)
        assert_same_weights(engine, model)


@pytest.mark.parametrize(
    ("layout", "zero_stage"), [((1, 1, 3), 1), ((1, 1, 3), 3), ((2, 1, 1), 0), ((2, 1, 2), 2)]
)
def test_a5_layer_wise_rules_see_whole_tensors(pool, layout, zero_stage):
    pool.run(math.prod(layout), train_layer_wise, layout, zero_stage)


def accumulate(zero_stage):
    model = nn.Sequential(nn.Linear(16, 1, bias=False))
    nn.init.zeros_(model[0].weight)
    sample = torch.linspace(0.3, 1.7, 16).bfloat16().float()  # Also the gradient of each.
    settings = {"method": "sgd", "gradient_clipping": 0, "zero_stage": zero_stage}
    config = config_for((1, 1, 2), 1024, 1, "bfloat16", {"learning_rate": 1}, **settings)
    engine = mt.Engine(model, lambda model, batch: model(batch).mean(), config)
    engine.train_step(sample.expand(1024, 16))
    weights = engine.full_state_dict()
    if engine.is_main:
        torch.testing.assert_close(-weights["0.weight"][0], sample, rtol=2**-8, atol=0)


@pytest.mark.parametrize("zero_stage", range(4))
def test_a6_bfloat16_gradients_add_up_in_float32(pool, zero_stage):
    pool.run(2, accumulate, zero_stage)


def overflow_once():
    scaler = {"enable": True, "initial_scale": 1024, "hysteresis": 1}
    warm_up = {"learning_rate_warmup_steps": 10}
    config = config_for((1, 2, 2), scheduler=warm_up, loss_scaler=scaler, zero_stage=1)
    engine, model = mt.Engine(blocks(), squared_output, config), blocks()
    plain, updates = Plain(model.named_parameters(), RATE, DECAY), 0
    for step in range(1, 6):
        Block.overflows = step == 3 and engine.topology.rank == 1
        result = engine.train_step(batch_of(step))
        assert result.skipped == (step == 3)
        assert engine.optimizer.loss_scale == (1024 if step < 3 else 512)
        if step != 3:
            updates += 1
            plain.rate = RATE * updates / 10
            plain_step(plain, model, squared_output, batch_of(step))
            assert result.learning_rate == pytest.approx(plain.rate)
        assert_same_weights(engine, model)
    assert engine.global_step == 5


def test_a7_one_rank_overflows_and_all_skip_the_update(pool):
    pool.run(4, overflow_once)


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.frozen, self.never, self.even = (nn.Linear(5, 5) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, x, even):
        x = self.frozen(self.always(x))
        return self.even(x) if even else x


def choosy_loss(model, batch):
    return model[0](batch["x"], bool(batch["even"].any())).square().mean()


def train_choosily(zero_stage):
    def build():
        return nn.Sequential(Choosy()).double()

    engine, model = (
        mt.Engine(build(), choosy_loss, config_for((1, 1, 2), zero_stage=zero_stage)),
        build(),
    )
    plain = Plain(model.named_parameters(), RATE, DECAY)
    for step in range(1, 6):
        batch = {"x": batch_of(step), "even": torch.full((12,), step % 2 == 0)}
        engine.train_step(batch)
        plain_step(plain, model, choosy_loss, batch)
        assert_same_weights(engine, model)
    assert torch.equal(model[0].never.weight, build()[0].never.weight)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_a9_a_parameter_with_no_gradient_is_left_alone(pool, zero_stage):
    pool.run(2, train_choosily, zero_stage)


def resume_elsewhere(folder, custom):
    def engine_on(layout, **optimizer):
        config = config_for(layout, gradient_clipping=0, **optimizer)
        return mt.Engine(blocks(), squared_output, config, optimizer=custom, schedule=slowing)

    def slowing(t):
        return RATE / t

    first = engine_on((1, 1, 2), zero_stage=2, offload={"device": "disk", "path": folder / "swap"})
    second, model = engine_on((1, 2, 1)), blocks()
    reference = custom(model.parameters())
    for step in range(1, 6):
        if step == 3:
            first.save(folder / "saved")
            second.load(folder / "saved")
        (first if step < 3 else second).train_step(batch_of(step))
        reference.param_groups[0]["lr"] = slowing(step)
        reference.zero_grad()
        squared_output(model, batch_of(step)).backward()
        reference.step()
    assert_same_weights(second, model)


def nadam(parameters):
    return torch.optim.NAdam(parameters, lr=RATE)


def test_a_script_s_optimizer_goes_from_disk_through_a_checkpoint_to_another_layout(pool, tmp_path):
    pool.run(2, resume_elsewhere, tmp_path, nadam)
