"""Rules that need data, and budgets that are worked out for the user."""

import contextlib
import functools

import numpy as np
import pytest
import torch
from nets import language_model
from torch import nn

import secateur
from secateur import _native
from secateur._reports import plan_of


def test_a_plain_pruner_refuses_to_correct_and_keeps_what_it_is_given(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2))
    rule = {"sparsity": 0.5, "quantize": {"bits": 4}, "correct": "admm"}
    pruner = secateur.Pruner(model, {"rules": [rule]})
    planned = plan_of(pruner._engine)[0]
    assert (planned.correct, planned.prune_count, planned.scaled_in) == ("admm", 4, (1, 4))
    for call in (pruner.next_round, pruner.convert, lambda: model(torch.ones(4))):
        with pytest.raises(secateur.Error, match=r'"0\.weight" needs .* secateur\.compress'):
            call()
    with pytest.raises(secateur.Error, match=r"secateur\.compress"):
        secateur.allocate(np.ones((2, 2)), 0.5, correct=True)

    scales = np.array([[0.125], [0.25]], np.float32)
    _native.set_params(pruner._engine, "0.weight", scales, np.zeros_like(scales), 1)
    pruner._engine.finish()
    pruner.save(tmp_path / "run")
    pruner = secateur.Pruner.load(tmp_path / "run", model)
    model(torch.ones(4))
    assert pruner.step() is None
    assert (pruner.convert()["0.weight"].params.scales == scales).all()


@pytest.mark.parametrize("correct", [False, True])
def test_owl_spares_the_block_with_more_outliers(correct):
    model = language_model(num_hidden_layers=3)
    model.model.layers[1].mlp.up_proj.weight.data[:, :2] *= 30
    batches, scores = [torch.randint(40, (4, 12))], {}

    def note(name, layer, args):
        scores[name] = (layer.weight.abs() * args[0].flatten(0, 1).norm(dim=0)).flatten()

    layers = {f"{name}.weight": one for name, one in model.named_modules() if "_proj" in name}
    with contextlib.ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(note, name)))
        model(batches[0])
    blocks = [torch.cat([scores[name] for name in scores if f".{n}." in name]) for n in range(3)]
    outliers = torch.stack([(one > 5 * one.mean()).double().mean() for one in blocks])

    rule = {"names": "*_proj.weight", "per_row": 0.5, "shares": "owl", "spread": 0.2}
    recipe = {"rules": [rule | {"correct": correct}]}
    with pytest.raises(secateur.Error, match=r"secateur\.with_outliers"):
        secateur.Pruner(model, recipe)
    found = secateur.with_outliers(model, recipe, batches)["outliers"]
    assert found == pytest.approx({name: outliers[int(name[13])].item() for name in layers})
    assert not secateur.Pruner.of(model)

    assert secateur.compress(model, recipe, batches, progress=False).recipe["outliers"] == found
    densities = 0.4 * (outliers - outliers.min()) / (outliers.max() - outliers.min())
    densities += 0.5 - densities.mean()
    for name, layer in layers.items():
        (kept,) = layer.weight.count_nonzero(1).unique()
        assert abs(kept - densities[int(name[13])] * layer.in_features) <= 1
