"""Rules that need data, and budgets that are worked out for the user."""

import numpy as np
import pytest
import torch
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
