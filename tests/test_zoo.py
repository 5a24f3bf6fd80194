"""One tiny model of transformers for each mechanism, as tools/zoo runs them all."""

import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))

from zoo_sweep import models, table, trial

KINDS = {name: kind for kind, name in models.listed()}
MECHANISMS = {
    "experts in a grouped product": "MixtralForCausalLM",
    "layers of several classes": "JambaForCausalLM",
    "keys that later layers share": "Gemma4ForCausalLM",
    "a tower that hooks itself on first use": "LlavaForConditionalGeneration",
}


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_model_matches_its_plain_run(mechanism):
    name = MECHANISMS[mechanism]
    if name not in KINDS:
        pytest.skip(f"this transformers has no {name}")
    plain = trial.reference(KINDS[name], name)
    found = trial.outcomes(plain, ["2 stages"], deadline=120)
    assert found == {"2 stages": {"status": "matches", "route": "replayed"}}


def test_reversible_layers_get_their_weights_back_for_backward():
    plain = trial.reference("causal", "ReformerModelWithLMHead")
    assert trial.outcomes(plain, ["ZeRO-3"], deadline=120) == {"ZeRO-3": {"status": "matches"}}


def test_one_small_gradient_that_is_off_is_found():
    plain = trial.reference("causal", "LlamaForCausalLM")
    assert trial.difference(plain, plain.losses, plain.weights) is None
    name = "model.layers.1.self_attn.k_proj.weight"
    off = plain.weights | {
        name: torch.lerp(plain.model.get_parameter(name), plain.weights[name], 0.99)
    }
    assert trial.difference(plain, plain.losses, off).startswith(f"{name} is off")


def test_the_table_names_what_was_refused_and_what_was_not_run(tmp_path):
    page, listed = tmp_path / "page.md", [("causal", f"{name}ForCausalLM") for name in "ABCD"]
    good = dict.fromkeys(trial.LAYOUTS, {"status": "matches"}) | {"plain": {"status": "trains"}}
    refused = good | {"2 stages": {"status": "refused", "cause": "It loops. Use one stage."}}
    page.write_text("# Own text\n")
    results = dict(zip(listed, (good, refused, {"plain": {"status": "fails"}}), strict=False))
    table.write(page, listed, results)
    text = page.read_text()
    assert "| causal | 4 | 2 | 1 of 2 | 2 of 2 | 2 of 2 |" in text
    assert "| B | 2 stages | refused | It loops |" in text
    assert "inputs: C." in text and "not been run: D." in text
    table.write(page, listed, results)
    assert page.read_text() == text and text.startswith("# Own text")
