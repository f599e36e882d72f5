"""Each tensor is pruned and quantized as what it is."""

import copy

import pytest
import torch
from nets import assert_same, half_pruned, keep_of, language_model, mlp, zeros_in
from torch import nn
from torch.nn.utils import parametrizations

import secateur

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


@pytest.mark.parametrize(
    ("family", "inputs", "options"),
    [("Mixtral", 2, {}), ("GraniteMoe", 2, {}), ("GptOss", 1, {"num_local_experts": 4})],
)
def test_stacked_experts_are_so_many_linear_layers(family, inputs, options):
    model = language_model(family, **options)
    for one in model.parameters():
        nn.init.normal_(one)
    before = copy.deepcopy(model.state_dict())
    pruner = half_pruned(model, kinds="linear", pattern="2:4", quantize={"bits": 4})
    stacks = {name: one for name, one in model.state_dict().items() if one.ndim == 3}
    assert len(stacks) == 2
    for name, weight in stacks.items():
        rows = before[name].movedim(inputs, 2).flatten(0, 1)
        expected = secateur.allocate(rows, pattern="2:4").apply(rows.clone())
        assert_same(weight.movedim(inputs, 2).flatten(0, 1), expected)
        assert pruner.convert()[name].params.scales.size == len(rows)
    assert not any("bias" in name for name in pruner.masks())


def test_channels_spare_the_vocabulary_unless_a_rule_names_it():
    model = language_model(tie_word_embeddings=False)
    half_pruned(model, by="l1").remove()
    assert zeros_in(model.lm_head.weight) == zeros_in(model.model.embed_tokens.weight) == 0
    assert zeros_in(model.model.layers[0].mlp.up_proj.weight) == 0.5
    half_pruned(model, by="l1", names="lm_head.weight")
    assert model.lm_head.weight.any(1).sum() == 20


def test_what_multiplies_no_input_is_left_alone():
    model = nn.Sequential(nn.MultiheadAttention(8, 2, add_bias_kv=True), nn.LayerNorm((4, 8)))
    model.cls_token, model.mixer = (nn.Parameter(torch.ones(one)) for one in [(1, 1, 8), (8, 8)])
    model.register_buffer("table", torch.ones(4, 4))
    assert half_pruned(model).masks().keys() == {"0.in_proj_weight", "0.out_proj.weight", "mixer"}


NORMS = [
    parametrizations.weight_norm,
    nn.utils.weight_norm,
    lambda layer: parametrizations.weight_norm(layer, dim=2),
    lambda layer: parametrizations.weight_norm(layer, dim=None),
]


def twins(normalise):
    """A normed layer whose gains differ from its lengths, and a plain one with its weight."""
    normed, plain = nn.Sequential(normalise(nn.Conv1d(4, 8, 3))), nn.Sequential(nn.Conv1d(4, 8, 3))
    for one in normed.parameters():
        one.data.normal_()
    normed(x := torch.randn(2, 4, 5))
    plain[0].load_state_dict({"weight": normed[0].weight, "bias": normed[0].bias})
    return normed, plain, x


@pytest.mark.parametrize("normalise", NORMS)
@pytest.mark.parametrize(
    "rule",
    [
        {"kinds": "convolution"},
        {"names": "*.weight", "by": "l1"},
        {"names": "0.weight", "by": "taylor"},
        {"pattern": "2:4", "quantize": {"bits": 4}},
        {"by": "wanda", "per_row": 0.5},
    ],
    ids=str,
)
def test_a_normed_layer_is_pruned_as_a_plain_one(normalise, rule):
    normed, plain, x = twins(normalise)
    dense, pruners = copy.deepcopy(normed.state_dict()), []
    for model in (normed, plain):
        budget = {} if {"pattern", "per_row"} & rule.keys() else {"sparsity": 0.5}
        pruners.append(secateur.Pruner(model, {"rules": [budget | rule]}))
        pruners[-1].set_rewind_point()
        with pruners[-1].calibrating():
            model(x).square().sum().backward()
        pruners[-1].next_round()
    torch.testing.assert_close(normed[0].weight, plain[0].weight)
    for restore in (lambda: None, pruners[0].rewind, lambda: normed.load_state_dict(dense)):
        restore()
        torch.testing.assert_close(normed(x), plain(x))
        optimizer = torch.optim.Adam(normed.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            normed(x).square().sum().backward()
            optimizer.step()
        assert normed(x).isfinite().all()
        assert_same(normed[0].weight != 0, keep_of(pruners[1])["0.weight"])
    expected = normed.eval()(x)
    pruners[0].round_weights()
    pruners[0].remove()
    torch.testing.assert_close(normed(x), expected)


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_normalisation_keeps_zeros(normalise):
    model = mlp()
    normalise(model[0])
    half_pruned(model, names="0.weight")
    assert zeros_in(model[0].weight) == 0.5


def test_a_parametrization_that_would_fill_the_zeros_is_refused():
    model = mlp()
    parametrizations.orthogonal(model[0])
    with pytest.raises(secateur.Error, match=r'computes "0\.weight"'):
        half_pruned(model)
    rules = [{"sparsity": 0.5}, {"names": "0.weight", "exclude": True}]
    assert secateur.Pruner(model, {"rules": rules}).masks().keys() == {"2.weight"}
