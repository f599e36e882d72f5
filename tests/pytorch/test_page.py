"""The code of the documentation runs."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from nets import assert_same, conv_net, keep_of, language_model, loss_on, pictures
from pages import DOCS, EXAMPLE, agrees, code_of
from torch import nn
from torch.nn.utils import prune

import secateur


@pytest.fixture(scope="module")
def page():
    return code_of("formats", "pytorch", "accelerate", "budgets", "migrating")


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        pytest.param(code, shown, id=path.stem)
        for path in sorted(DOCS.glob("*.md"))
        for language, code, shown in EXAMPLE.findall(path.read_text())
        if language == "python"
    ],
)
def test_an_example_prints_what_its_page_shows(code, shown, tmp_path, monkeypatch, capsys):
    if "export_onnx" in code:
        pytest.importorskip("torch.onnx.ops")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    printed = capsys.readouterr().out
    assert agrees(printed, shown), printed


def test_a_mask_is_read_by_the_format_alone(page, tmp_path):
    model = conv_net()
    pruner = secateur.Pruner(model, {"rules": [{"sparsity": 0.3}]})
    pruner.next_round()
    pruner.save(tmp_path / "run")
    assert np.array_equal(page["read_mask"](tmp_path / "run", "0.weight"), model[0].weight != 0)


def test_the_model_example(page, tmp_path):
    model = conv_net()
    losses = (loss_on(model, step) for step in range(22))
    optimizer = torch.optim.Adam(model.parameters())
    packed = page["prune_while_training"](model, optimizer, losses, tmp_path / "run")
    codes = np.concatenate([one.codes for one in packed.values()])
    assert (codes == 0).mean() == pytest.approx(0.8, abs=0.001)


def test_the_wanda_example(page):
    model = conv_net()
    page["prune_by_wanda"](model, [pictures(seed)[0] for seed in range(2)])
    assert ((model[6].weight == 0).sum(1) == 256).all()


def test_the_example_that_loads_a_small_model(page, tmp_path):
    model, tokens = language_model().eval(), torch.arange(8)[None]
    secateur.Pruner(model, {"rules": [{"kinds": "linear", "quantize": {"bits": 4}}]})
    secateur.accelerate(model)
    secateur.save_accelerated(model, tmp_path / "small")
    loaded = page["load_small_model"](model.config, tmp_path / "small")
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_the_examples_of_budgets(page):
    batches = [pictures(0)[0]]
    for name, share in (("prune_by_owl", 0.6), ("permute_and_prune", 0.5)):
        model = conv_net()
        page[name](model, batches)
        weights = torch.cat([model[n].weight.flatten() for n in (6, 8)])
        assert (weights == 0).float().mean() == pytest.approx(share, abs=0.001)


def test_the_lora_example(page):
    def train(wrapped):
        wrapped(torch.arange(8)[None]).logits.square().sum().backward()
        torch.optim.SGD(wrapped.parameters(), 1).step()

    weights = [
        one.model.layers[0].mlp.up_proj.weight
        for one in (page["fine_tune_and_merge"](language_model(), train), language_model())
    ]
    assert ((weights[0] == 0).view(-1, 4).sum(1) == 2).all()
    assert (weights[0] != weights[1]).all()


def test_the_other_examples(page):
    assert len(page["lottery_callbacks"]()) == 2
    w = np.random.default_rng(0).normal(size=(4, 64))
    masks, rounded, codes = page["on_arrays"](w, [np.ones((2, 3)), np.zeros((2, 3))])
    assert [mask.count_kept() for mask in masks] == [6, 0]
    assert ((rounded == 0).mean(), codes.size) == (0.75, 128)


def test_each_rule_gives_the_masks_of_the_pytorch_call_beside_it(page):
    rows = re.findall(r"^\| `(prune\..*)` \| `(.*)` \|$", (DOCS / "migrating.md").read_text(), re.M)
    assert len(rows) == 6
    for call, rule in rows:
        ours = nn.ModuleDict({"conv": nn.Conv2d(6, 8, 3), "fc": nn.Linear(9, 10)})
        theirs = copy.deepcopy(ours)
        exec(call, {"prune": prune, "model": theirs})
        pruner = secateur.Pruner(ours, {"rules": [json.loads(rule)]})
        pruner.next_round()
        expected = {name[:-5]: mask.bool() for name, mask in theirs.named_buffers()}
        assert_same({name: keep_of(pruner)[name] for name in expected}, expected)
        assert_same(keep_of(page["take_over"](theirs)), expected)
