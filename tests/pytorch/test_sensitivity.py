"""Each layer's loss and costs, against copies of the model that are really compressed."""

import copy
import itertools
import pickle

import pytest
import torch
from nets import assert_same, conv_net, copy_of, language_model, mlp, pictures
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import secateur


def compressed(dense, recipe, batches=()):
    model = copy.deepcopy(dense).eval()
    pruner = secateur.Pruner(model, recipe)
    with torch.no_grad(), pruner.calibrating():
        for batch in batches:
            model(**batch)
    pruner.next_round()
    pruner.round_weights()
    pruner.remove()
    return model


def table_of(model, batches, rule=None, **options):
    recipe = rule and {"rules": [rule]}
    return secateur.sensitivity(model, batches, recipe, progress=False, **options)


def test_losses_are_those_of_compressing_each_layer_alone(device):
    model, (images, labels) = conv_net().to(device), pictures(0, 16, device)
    before, labels = copy_of(model), labels.split(8)
    table = table_of(model, images.split(8), sparsities=[0, 0.5], bits=[3])
    by_labels = table_of(
        model, images.split(8), loss=lambda y, at: functional.cross_entropy(y, labels[at])
    )
    assert model.training
    assert_same(copy_of(model), before)
    assert list(table) == ["0.weight", "3.weight", "6.weight", "8.weight"]
    assert (table.options, by_labels.options) == (
        ["3-bit", "50% 3-bit"],
        ["30%", "50%", "70%", "90%"],
    )

    dense = model.eval()(images)
    for name, trials in table.items():
        for label, share in (("3-bit", 0), ("50% 3-bit", 0.5)):
            rule = {"names": name, "sparsity": share, "quantize": {"bits": 3}}
            pairs = zip(
                compressed(model, {"rules": [rule]})(images).split(8), dense.split(8), strict=True
            )
            errors = [((a - b).square().sum() / b.square().sum()).item() for a, b in pairs]
            assert trials[label].loss == pytest.approx(sum(errors) / 2, rel=1e-3)
        pruned = compressed(model, {"rules": [{"names": name, "sparsity": 0.7}]})(images)
        new, old = (functional.cross_entropy(y, torch.cat(labels)).item() for y in (pruned, dense))
        assert by_labels[name]["70%"].loss == pytest.approx(new - old, abs=1e-6)


@pytest.mark.parametrize("by_block", [False, True])
def test_a_language_model_is_measured_by_divergence_with_earlier_blocks_cached(by_block):
    model, calls = language_model(num_hidden_layers=2, initializer_range=0.3), []
    real = torch.arange(6) < torch.tensor([[6], [3]])
    batch = {"input_ids": torch.randint(40, (2, 6)), "attention_mask": real.long()}
    rule = {"names": "*_proj.weight", "pattern": "1:4", "correct": True}
    with model.model.layers[0].register_forward_hook(lambda *_: calls.append(0)):
        given = tuple(batch.values()) if by_block else batch
        table = table_of(model, [given], rule, sparsities=[0.5], by_block=by_block)
    assert len(table) == (2 if by_block else 14)
    assert len(calls) <= len(table) // 2 + 5

    dense = model(**batch).logits[real].log_softmax(-1)
    for name in list(table)[1 :: 1 if by_block else 4]:
        own = {"names": name + "*", "kinds": "linear", "by": "wanda", "pattern": "2:4"}
        new = compressed(model, {"rules": [own]}, [batch])(**batch).logits[real].log_softmax(-1)
        divergence = (dense.exp() * (dense - new)).sum(-1).mean().item()
        assert table[name]["50%"].loss == pytest.approx(divergence, rel=1e-2)

    recipe = table.recipe(weights=0.8)
    assert {(one.get("pattern"), one.get("correct")) for one in recipe["rules"]} == {
        ("2:4", True),
        (None, None),
    }
    secateur.compress(model, recipe, [batch], progress=False)
    weights = [one for name, one in model.named_parameters() if "_proj" in name]
    assert sum(map(torch.count_nonzero, weights)) <= 0.8 * sum(map(torch.numel, weights))


class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        return [x := stage(x) for stage in self.stages]


def test_outputs_of_early_blocks_still_count():
    model, x = Pyramid(), torch.randn(5, 4)
    last = compressed(model, {"rules": [{"names": "stages.3.weight", "sparsity": 0.5}]})
    new, old = torch.stack(last(x)), torch.stack(model(x))
    found = table_of(model, [x], sparsities=[0.5])["stages.3.weight"]["50%"].loss
    assert found == pytest.approx(((new - old).square().sum() / old.square().sum()).item())


@pytest.mark.parametrize("measure", ["weights", "bytes", "multiply_adds"])
def test_a_recipe_has_the_least_loss_of_all_that_meet_the_budget(measure):
    model = conv_net()
    table = pickle.loads(pickle.dumps(table_of(model, [pictures(0, 8)[0]], sparsities=[0.5, 0.9])))
    dense = sum(getattr(one["dense"], measure) for one in table.values())
    for share in (0.2, 0.45, 0.8, 1.0):
        every = itertools.product(*(one.values() for one in table.values()))
        fitting = [
            all_ for all_ in every if sum(getattr(one, measure) for one in all_) <= share * dense
        ]
        chosen = [table[name][label] for name, label in table.choose(**{measure: share}).items()]
        assert sum(one.loss for one in chosen) == min(sum(t.loss for t in all_) for all_ in fitting)
        state = compressed(model, table.recipe(**{measure: int(share * dense)})).state_dict()
        assert [state[name].count_nonzero() for name in table] == [one.weights for one in chosen]
    with pytest.raises(secateur.Error, match="the cheapest options come to"):
        table.recipe(**{measure: 0.01})


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv1d(4, 8, 3, stride=2, groups=2)
        self.up = nn.ConvTranspose1d(8, 6, 3, stride=3)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        x = self.up(self.down(x)).mT
        return self.attention(x[:, :2], x, x)[0]


def test_multiply_adds_are_those_that_pytorch_counts():
    model, x = Varied(), torch.randn(3, 4, 9)
    with FlopCounterMode(display=False) as counter:
        model(x)
    counts = counter.get_flop_counts()["Global"]
    with_weights = sum(one for op, one in counts.items() if "bmm" not in str(op))
    table = table_of(model, [x, x], sparsities=[0.5])
    assert sum(one["dense"].multiply_adds for one in table.values()) == with_weights
    assert sum(one["50%"].multiply_adds for one in table.values()) == with_weights // 2

    model = language_model("Mixtral", num_local_experts=4, num_experts_per_tok=2)
    table = table_of(model, [torch.arange(7)[None]], {"names": "*down_proj", "sparsity": 0})
    assert [one["dense"].multiply_adds for one in table.values()] == [7 * 2 * 16 * 24]


@pytest.mark.parametrize(
    "grid",
    [{"bits": 3, "per": "group:32", "symmetric": False}, {"format": "nvfp4"}, {"format": "fp8"}],
)
@pytest.mark.parametrize("share", [0, 0.75])
def test_bytes_are_those_of_a_packed_file(grid, share, tmp_path):
    model, rule = (
        nn.Sequential(nn.Linear(256, 64, bias=False)),
        {"per_row": share, "quantize": grid},
    )
    model[0].weight.data = (torch.rand(64, 256) + 2) * torch.randn(64, 256).sign()  # no code is 0
    (trials,) = table_of(model, [torch.randn(1, 256)], rule, sparsities=[share]).values()
    pruner = secateur.Pruner(model, {"rules": [rule]})
    pruner.next_round()
    pruner.round_weights()
    save_file(model.state_dict(), path := tmp_path / "model.safetensors")
    pruner.pack_saved(path)
    parts = {name: one.nbytes for name, one in load_file(path).items()}
    if share:  # as a bitmask, with the offsets of its rows
        parts["packed/values/0.weight"] //= 4
        parts |= {"mask": 64 * 256 // 8, "row_offsets": 8 * 65}
    stored = sum(parts.values())
    assert [one.bytes for one in trials.values()] == [4 * 64 * 256, stored]


@pytest.mark.parametrize("by", ["l1", "slim"])
def test_coupled_channels_are_tried_together_and_the_recipe_shrinks(by):
    model, images = conv_net().eval(), pictures(0, 8)[0]
    for one in (model[1].weight, model[1].bias):
        one.data.normal_()
    rules = [{"names": "0.weight", "by": by}, {"names": "6.weight", "by": "l2"}]
    given = secateur.couple(model, {"rules": [one | {"sparsity": 0.1} for one in rules]})
    table = secateur.sensitivity(model, [images], given, sparsities=[0.5], progress=False)
    assert list(table) == ["0.weight", "6.weight"]
    for budget in (144 // 2 + 25600, 144 + 25600 // 2):
        (loss,) = (
            table[k][v].loss for k, v in table.choose(weights=budget).items() if v != "dense"
        )
        small = secateur.shrink(compressed(model, table.recipe(weights=budget)))
        assert (len(small[0].weight), len(small[6].weight)) in [(8, 50), (16, 25)]
        error = (small(images) - model(images)).square().sum() / model(images).square().sum()
        assert loss == pytest.approx(error.item(), rel=1e-3)


def test_the_table_prints_and_plots(tmp_path):
    table = table_of(mlp(), [torch.randn(4, 8)], bits=[2, 8])
    head, first, _ = (line.split() for line in str(table).splitlines())
    assert (head, first[:2]) == (["layer", "weights", "2-bit", "8-bit"], ["0.weight", "128"])
    assert float(first[2]) == pytest.approx(table["0.weight"]["2-bit"].loss, rel=0.01)
    (axes,) = table.plot(tmp_path / "plot.svg").axes
    assert list(axes.lines[1].get_ydata()) == [one["8-bit"].loss for one in table.values()]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


def test_bad_requests_name_their_cause():
    model, batches = mlp(), [torch.randn(4, 8)]
    for rule, options, why in [
        ({"global": 0.5}, {}, 'rule 1 has "global"'),
        ({"pattern": "2:4"}, {"sparsities": [0.3]}, "no pattern N:4"),
        ({"quantize": {"format": "fp8"}}, {"bits": [4]}, "one width"),
        (None, {"sparsities": [2]}, "sparsity"),
        (None, {"bits": []}, "no sparsities or bits"),
        (None, {"loss": lambda *_: torch.nan}, "dense model is nan"),
    ]:
        with pytest.raises(secateur.Error, match=why):
            table_of(model, batches, rule, **options)
    table = table_of(model, batches)
    with pytest.raises(secateur.Error, match="one budget"):
        table.recipe(weights=0.5, bytes=0.5)
    with pytest.raises(secateur.Error, match="as an integer"):
        table.recipe(bytes=1e6)
    torch.nn.utils.spectral_norm(model[0])
    with pytest.raises(secateur.Error, match="a hook computes"):
        table_of(model, batches)
