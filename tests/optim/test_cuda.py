import pytest
import torch

from megatrain.topology import Topology
from tests.optim.rig import Rig, config_for, gradients_of
from tests.optim.test_rules import VARIANTS, follow_reference

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(precision, **settings):
    return Rig(config_for(precision, **settings), Topology.join(device=torch.device("cuda", 0)))


@pytest.mark.parametrize("settings", VARIANTS, ids=str)
def test_each_rule_follows_its_formula_on_a_gpu(settings):
    follow_reference(on_gpu("float64", **settings), settings)


@pytest.mark.parametrize("device", ["none", "cpu", "disk"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_offloaded_state_is_off_the_gpu_and_gives_the_same_run(tmp_path, precision, device):
    rig = on_gpu(precision, backend="torch", offload={"device": device, "path": tmp_path})
    follow_reference(rig, {}, 1e-5)
    assert {p.tensor.is_cuda for p in rig.optimizer.pieces(unique=True)} == {device == "none"}


@pytest.mark.parametrize("method", ["adamw", "lamb"])
def test_real_apex_follows_the_formula(method):
    pytest.importorskip("amp_C", reason="needs NVIDIA's apex")
    follow_reference(on_gpu("float32", backend="apex", method=method), {"method": method}, 1e-5)


@pytest.mark.parametrize("method", ["adamw", "sgd", "lamb", "lars", "muon"])
def test_an_update_never_waits_for_the_gpu(method):
    rig = on_gpu("bfloat16", method=method)
    rig.step(gradients_of(2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        rig.optimizer.squared_norm()
        update = rig.optimizer.step(2.0, set(rig.records.values()), lambda shard: None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not update.skipped
