"""Wanda, against its definition in PyTorch."""

import copy

import numpy as np
import pytest
import torch
from nets import assert_same, conv_net, keep_of, language_model, pictures
from torch import nn

import secateur


class Conv1D(nn.Module):
    """As GPT-2's, with its weight stored as [in, out]."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))

    def forward(self, x):
        return x @ self.weight


def by_wanda(*others, **rule):
    return {"rules": [{"by": "wanda", **rule}, *others]}


def expected_keep(weight, samples, group=None):
    """The better half of each row or group. `samples` are [count, in]."""
    norms = samples.double().norm(dim=0).float().view(-1, *[1] * (weight.ndim - 2))
    scores = (weight.detach().float().abs() * norms).reshape(-1, group or weight[0].numel())
    lowest = scores.sort(stable=True).indices[:, : scores.shape[1] // 2]
    return torch.ones_like(scores, dtype=torch.bool).scatter(1, lowest, False).view(weight.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("budget", "group"), [({"per_row": 0.5}, None), ({"pattern": "2:4"}, 4)])
def test_plain_and_transposed_layers_under_one_rule(device, dtype, budget, group):
    model = nn.Sequential(nn.Linear(16, 24), Conv1D(24, 8)).to(device, dtype)
    batches = (torch.randn(3, 2, 7, 16) * torch.rand(16) ** 3).to(device, dtype)
    hidden = torch.cat([model[0](batch) for batch in batches]).detach()
    expected = {
        "0.weight": expected_keep(model[0].weight, batches.view(-1, 16), group),
        "1.weight": expected_keep(model[1].weight.T, hidden.view(-1, 24), group).T,
    }
    pruner = secateur.Pruner(model, by_wanda(kinds="linear", **budget))
    model(batches[0].flip(-1))  # not calibration
    with pruner.calibrating():
        for batch in batches:
            model(batch)
    assert not model[0]._forward_pre_hooks
    pruner.next_round()
    assert_same(keep_of(pruner), expected)


def test_a_convolution_ranks_by_its_input_channels():
    model, images = conv_net().eval(), pictures(0)[0]
    expected = expected_keep(model[3].weight, model[:3](images).movedim(1, -1).reshape(-1, 16))
    pruner = secateur.Pruner(model, by_wanda(names="3.weight", per_row=0.5))
    with pruner.calibrating():
        model(images)
    pruner.next_round()
    assert_same(keep_of(pruner)["3.weight"], expected)


def test_calibration_goes_on_after_a_checkpoint_or_a_copy(tmp_path):
    model, first, second = nn.Linear(12, 5), torch.randn(2, 12), torch.randn(2, 12)
    expected = expected_keep(model.weight, torch.cat([first, second]))
    pruner = secateur.Pruner(model, by_wanda(per_row=0.5))
    with pruner.calibrating():
        model(input=first)
    pruner.save(tmp_path / "run")
    loaded = secateur.Pruner.load(tmp_path / "run", nn.Linear(12, 5))
    for one in (loaded, *secateur.Pruner.of(copy.deepcopy(model))):
        with one.calibrating():
            one.model(second)
        one.next_round()
        assert_same(keep_of(one)["weight"], expected)


def test_attention_gives_each_projection_its_own_input():
    layer = nn.MultiheadAttention(8, 2, kdim=6, vdim=4)
    inputs = {"q": torch.randn(3, 8), "k": torch.randn(5, 6), "v": torch.randn(5, 4)}
    weights = {f"{key}_proj_weight": x for key, x in inputs.items()}
    expected = {name: expected_keep(getattr(layer, name), x) for name, x in weights.items()}
    pruner = secateur.Pruner(layer, by_wanda(names="?_proj_weight", per_row=0.5))
    with pruner.calibrating():
        layer(inputs["q"], inputs["k"], value=inputs["v"])
    pruner.next_round()
    assert_same(keep_of(pruner), expected)


def test_one_weight_for_all_projections_pools_their_inputs():
    layer, query, memory = nn.MultiheadAttention(8, 2), torch.randn(3, 8), torch.randn(5, 8)
    expected = expected_keep(layer.in_proj_weight, torch.cat([query, memory]))
    pruner = secateur.Pruner(layer, by_wanda(names="in_proj_weight", per_row=0.5))
    with pruner.calibrating():
        layer(query, memory, memory)
    pruner.next_round()
    assert_same(keep_of(pruner)["in_proj_weight"], expected)


def test_arrays_take_their_inputs():
    w, x = torch.randn(6, 10), torch.randn(4, 10)
    mask = secateur.allocate(w.numpy(), 0.5, scope="row", by="wanda", inputs=x.numpy())
    assert np.array_equal(mask.numpy(), expected_keep(w, x))
    with pytest.raises(secateur.Error, match="must have 10 features"):
        secateur.allocate(w, 0.5, by="wanda", inputs=x.T)
    with pytest.raises(secateur.Error, match=r"does not rank .* by its inputs"):
        secateur.allocate(w, 0.5, inputs=x)


def test_what_wanda_cannot_rank_is_refused_by_name():
    for layer, rule, cause in [
        (nn.Embedding(4, 4), {}, '"weight".*kind embedding'),
        (nn.Conv1d(4, 4, 3, groups=2), {}, "2 groups"),
        (nn.Linear(4, 4), {"axis": 1}, "cannot have axis 1"),
        (nn.Linear(4, 4), {"unit": "group:2"}, "wanda ranks single elements"),
    ]:
        with pytest.raises(secateur.Error, match=cause):
            secateur.Pruner(layer, by_wanda(per_row=0.5, **rule))
    layer = nn.Linear(4, 4)
    pruner = secateur.Pruner(layer, by_wanda(per_row=0.5))
    with pytest.raises(secateur.Error, match='input of tensor "weight"'), pruner.calibrating():
        layer(torch.full((1, 4), torch.inf))
    with pytest.raises(secateur.Error, match="seen none of its inputs"):
        pruner.next_round()


def masks_after(model, calls, **rule):
    pruner = secateur.Pruner(model.eval(), by_wanda(**{"kinds": "linear", "per_row": 0.5} | rule))
    with torch.no_grad(), pruner.calibrating():
        for arguments in calls:
            model(**arguments)
    pruner.next_round()
    return keep_of(pruner)


def bart():
    import transformers

    sizes = {"ffn_dim": 24, "layers": 1, "attention_heads": 2}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    torch.manual_seed(0)
    config = transformers.BartConfig(vocab_size=40, d_model=16, **both)
    return transformers.BartForConditionalGeneration(config)


@pytest.mark.parametrize(
    "make",
    [
        language_model,
        lambda: language_model("OPT", ffn_dim=24, word_embed_proj_dim=16),
        lambda: language_model("Mixtral", num_local_experts=2),
        bart,
    ],
    ids=["llama", "flattened", "experts", "two sequences"],
)
def test_padding_is_no_input(make):
    sentences = [torch.randint(3, 40, (length,)) for length in (12, 3, 5, 2)]
    sides = {"": sentences} | ({"decoder_": sentences[::-1]} if make is bart else {})
    batch = {}
    for side, some in sides.items():
        batch[f"{side}input_ids"] = nn.utils.rnn.pad_sequence(some, batch_first=True)
        batch[f"{side}attention_mask"] = (batch[f"{side}input_ids"] != 0).long()
    alone = [{f"{k}input_ids": some[i][None] for k, some in sides.items()} for i in range(4)]
    assert_same(masks_after(make(), [batch]), masks_after(make(), alone))


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_transformer_has_all_its_projections_ranked_without_padding(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first).eval()
    x, padding = torch.randn(3, 3, 8), torch.arange(3) >= torch.tensor([[1], [3], [2]])
    alone = [{"src": one[~hidden]} for one, hidden in zip(x, padding, strict=True)]
    attention, mixed = layer.self_attn, []
    for one in alone:
        parts = nn.functional.linear(one["src"], attention.in_proj_weight, attention.in_proj_bias)
        heads = parts.detach().view(-1, 3, 2, 4).permute(1, 2, 0, 3)
        mixed.append(nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1))
    expected = masks_after(copy.deepcopy(layer), alone)
    own = expected_keep(attention.out_proj.weight, torch.cat(mixed))
    assert_same(expected["self_attn.out_proj.weight"], own)
    batch = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}
    assert_same(masks_after(layer, [batch]), expected)


def test_each_stacked_expert_is_ranked_by_its_own_tokens():
    model = language_model("Mixtral", num_local_experts=3)
    experts, seen = model.model.layers[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, args: seen.extend(args))
    weights = experts.gate_up_proj.detach().clone()
    found = masks_after(model, [{"input_ids": torch.arange(30)[None]}], names="*.gate_up_proj")
    expected = [expected_keep(w, seen[0][(seen[1] == i).any(1)]) for i, w in enumerate(weights)]
    assert_same(*found.values(), torch.stack(expected))


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x, attention_mask):
        nn.functional.linear(input=x, weight=self.a.weight)
        return x @ self.b.weight.T, self.c.weight @ x.mT


@pytest.mark.parametrize(
    "form",
    [
        lambda real: real,
        lambda real: (real - 1) * 10000,
        lambda real: real[:, None].expand(-1, 3, -1),
        lambda real: real[:, None, None],
        lambda real: (real[:, None, None] - 1) * 10000,
    ],
)
def test_a_parents_own_products_count_under_any_form_of_mask(form):
    model, x, real = Parent(), torch.randn(2, 3, 6), torch.tensor([[1.0, 0, 0], [1, 1, 0]])
    expected = {
        name: expected_keep(w, x[real == 1]) for name, w in model.named_parameters() if w.ndim > 1
    }
    assert_same(masks_after(model, [{"x": x, "attention_mask": form(real)}]), expected)


def test_a_layer_that_got_no_rows_is_refused_by_name():
    model = nn.Sequential(nn.Linear(4, 4))
    with pytest.raises(secateur.Error, match=r"0\.weight"):
        masks_after(model, [{"input": torch.empty(0, 4)}])
    assert model[0].weight.all()
