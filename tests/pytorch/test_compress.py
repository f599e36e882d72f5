"""What `compress` computes, against float64 and the models' own outputs."""

import copy
import weakref

import pytest
import torch
from nets import (
    Residual,
    assert_masked,
    assert_same,
    compressed,
    conv_net,
    copy_of,
    correlated,
    keep_of,
    language_model,
    pictures,
    residual_net,
    zeros_in,
)
from torch import nn

import secateur
from secateur import _compress, _native

UNDAMPED = {"damping": 0, "own_damping": 0, "refit_steps": 100}


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


def least_squares(x, y, keep):
    """The weights under the mask whose products with x are nearest to y."""
    weight = torch.zeros(keep.shape, dtype=torch.float64)
    for row, own, wanted in zip(weight, keep, y.double().T, strict=True):
        row[own] = torch.linalg.lstsq(x.double()[:, own], wanted).solution
    return weight


@pytest.mark.parametrize(
    ("budget", "run"),
    [({"sparsity": 0.5}, 24 * 16), ({"per_row": 0.5}, 24), ({"pattern": "2:4"}, 4)],
)
@pytest.mark.parametrize("by", ["level", "wanda", "lamp"])
def test_the_kept_weights_are_the_least_squares_fit(device, budget, run, by):
    layer, x = nn.Linear(24, 16, bias=False), correlated(300, 24)
    y = layer(x).detach()
    pruner = compressed(layer.to(device), x.split(64), UNDAMPED, by=by, **budget)
    keep = keep_of(pruner)["weight"]
    assert (keep.view(-1, run).sum(1) == run // 2).all()
    assert distance(layer.weight.cpu(), least_squares(x, y, keep)) < 1e-3


def test_gptq_gives_the_codes_of_its_paper():
    layer, x = nn.Linear(24, 16), correlated(300, 24)
    w, h = layer.weight.detach().double(), x.double().T @ x.double()
    inverse = (h + 0.01 * h.diag().mean() * torch.eye(24)).inverse()
    options = {"damping": 0.01, "own_damping": 0, "scale_candidates": 1, "polish_passes": 0}
    pruner = compressed(layer, [x], options, quantize={"bits": 4}, correct="gptq")
    scale = torch.from_numpy(pruner.convert()["weight"].params.scales)[:, 0]
    codes = torch.empty_like(w)
    for j in h.diag().argsort(descending=True):
        codes[:, j] = (w[:, j] / scale).round().clamp(-8, 7)
        w -= (w[:, j] - codes[:, j] * scale)[:, None] * inverse[j] / inverse[j, j]
        inverse = inverse - inverse[:, j, None] * inverse[j] / inverse[j, j]
    assert ((layer.weight / scale[:, None]).round() == codes).double().mean() > 0.99


@pytest.mark.parametrize("width", [8, 40], ids=["by outputs", "by inputs"])
def test_a_layer_makes_up_for_those_before_it(width):
    model = nn.Sequential(nn.Linear(24, 20), nn.Tanh(), nn.Linear(20, width, bias=False))
    x = correlated(300, 24)
    y = model(x).detach()
    keep = keep_of(compressed(model, x.split(100), UNDAMPED | {"aim": 1}, sparsity=0.5))
    expected = least_squares(model[:2](x).detach(), y, keep["2.weight"])
    assert distance(model[2].weight, expected) < 1e-3


def test_a_layer_that_adds_to_a_stream_makes_up_for_the_streams_error():
    model, x = residual_net(3), correlated(400, 12)
    y = model(x).detach()
    keep = keep_of(compressed(model, x.split(100), UNDAMPED | {"aim": 1}, sparsity=0.5))
    with torch.no_grad():
        stream, last = model[:2](x), model[2]
        wanted = y - stream - last.down.bias
        expected = least_squares(last.up(stream).tanh(), wanted, keep["2.down.weight"])
    assert distance(last.down.weight, expected) < 2e-3


def test_wanda_ranks_by_what_the_pruned_blocks_give():
    model, x = residual_net(3), correlated(50, 12)
    expected, stream = copy.deepcopy(model).requires_grad_(False), x
    for block in expected:
        for layer in (block.up, block.down):
            seen = stream if layer is block.up else block.up(stream).tanh()
            order = (layer.weight.abs() * seen.norm(dim=0)).argsort()
            layer.weight.scatter_(1, order[:, : layer.in_features // 2], 0)
        stream = block(stream)
    compressed(model, x.split(10), by="wanda", per_row=0.5, correct=False)
    assert_same(copy_of(model), copy_of(expected))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Linear(12, 7, bias=False), (4, 30, 12)),
        (lambda: nn.Conv1d(4, 6, 3, dilation=2, padding="same", bias=False), (8, 4, 20)),
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1, groups=2, bias=False), (8, 4, 7, 6)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False), (4, 12, 12)),
        (lambda: nn.Conv3d(2, 4, 2, bias=False), (4, 2, 4, 5, 4)),
    ],
)
def test_the_reported_errors_are_those_of_the_outputs(make, shape):
    layer, x = make(), correlated(*shape)
    y = layer(x)
    report = compressed(layer, [x], sparsity=0.5).report["weight"]
    assert report.error == pytest.approx(distance(layer(x), y), rel=0.02)
    assert report.error < report.plain_error
    assert report.tokens == y.numel() // len(layer.weight)
    assert zeros_in(layer.weight) == 0.5


def encoder(family, **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=2, **sizes | options)
    return transformers.AutoModel.from_config(config).eval()


def words():
    return torch.randint(3, 40, (16, 24))


def decoder(family="Llama", **options):
    return language_model(family, num_hidden_layers=2, **options)


FAMILIES = {
    "llama": lambda: (decoder(), words()),
    "gpt2": lambda: (decoder("GPT2"), words()),
    "side by side": lambda: (decoder("GPTNeoX"), words()),
    "stacked experts": lambda: (decoder("Mixtral", num_local_experts=3), words()),
    "transposed experts": lambda: (
        decoder("GptOss", num_local_experts=3, num_experts_per_tok=2),
        words(),
    ),
    "bert": lambda: (encoder("Bert", vocab_size=40), words()),
    "vit": lambda: (encoder("ViT", image_size=8, patch_size=2), correlated(64, 3, 8, 8)),
    "convolutions": lambda: (conv_net().eval(), pictures(0, 640)[0]),
    "pytorch's": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 2).eval(),
        correlated(16, 24, 16),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_model_ends_nearer_to_its_dense_outputs(device, family):
    model, x = (one.to(device) for one in FAMILIES[family]())

    def output_of(one):
        result = one(x)
        return result if isinstance(result, torch.Tensor) else result[0]

    dense, plain, kinds = output_of(model), copy.deepcopy(model), ["linear", "convolution"]
    pruner = compressed(model, x.chunk(2), kinds=kinds, sparsity=0.5)
    weights = {name: model.get_parameter(name) for name in pruner.masks()}
    secateur.Pruner(plain, {"rules": [{"names": [*weights], "sparsity": 0.5}]}).next_round()
    assert distance(output_of(model), dense) < 0.9 * distance(output_of(plain), dense)
    for name, weight in weights.items():
        report = pruner.report[name]
        assert zeros_in(weight) == 0.5
        assert 0 < report.error < report.plain_error, report


@pytest.mark.parametrize("family", ["llama", "stacked experts", "bert"])
def test_padding_is_left_out(family):
    model, ids = FAMILIES[family]()
    real = torch.arange(24) < torch.randint(8, 25, (16, 1))
    alone, other = copy.deepcopy(model), copy.deepcopy(model)
    # Where the solver chooses the mask, the mere order of the tokens can tip a near tie.
    rule = {"names": "*layer*.0.*", "kinds": "linear", "pattern": "2:4", "by": "lamp"}
    reports = [
        compressed(one, batches, **rule).report
        for one, batches in [
            (model, [{"input_ids": ids, "attention_mask": real.long()}]),
            (other, [{"input_ids": ids * real, "attention_mask": real.long()}]),
            (alone, [row[own][None] for row, own in zip(ids, real, strict=True)]),
        ]
    ]
    assert_same(copy_of(model), copy_of(other))
    for name, one in reports[0].items():
        assert one.tokens == reports[2][name].tokens == real.sum() * (2 if "experts" in name else 1)
        assert one.error == pytest.approx(reports[2][name].error, rel=0.002)


def test_a_batch_is_a_tensor_a_tuple_or_keywords():
    model, x = residual_net(2), correlated(90, 12)
    twin, (a, b, c) = copy.deepcopy(model), x.split(30)
    compressed(model, [a, b, c], sparsity=0.5)
    other, buffer = copy.deepcopy(twin), torch.empty_like(a)
    compressed(twin, iter([(a,), [b], {"input": c}]), sparsity=0.5)
    compressed(other, (buffer.copy_(one) for one in (a, b, c)), sparsity=0.5)
    assert_same(copy_of(other), copy_of(twin))
    assert_same(copy_of(model), copy_of(twin))


@pytest.mark.filterwarnings("ignore:.*did not lower the error")
@pytest.mark.parametrize("family", ["llama", "gpt2", "stacked experts"])
@pytest.mark.parametrize(
    ("dtype", "rule"),
    [
        (torch.float32, {"quantize": {"bits": 3, "per": "group:8", "symmetric": False}}),
        (torch.bfloat16, {"quantize": {"bits": 4, "per": "group:8"}, "pattern": "2:4"}),
        (torch.float32, {"quantize": {"bits": 4, "per": "tensor"}, "per_row": 0.25}),
        (torch.float32, {"quantize": {"format": "fp8"}, "global": 0.3, "correct": "sparsegpt"}),
        (torch.float32, {"quantize": {"format": "mxfp4"}}),
        (torch.float32, {"quantize": {"format": "nvfp4"}}),
    ],
)
def test_the_pruner_has_the_codes_of_the_new_weights(tmp_path, family, dtype, rule):
    model, ids = FAMILIES[family]()
    pruner = compressed(model.to(dtype), [ids], kinds="linear", **rule)
    weights, logits = copy_of(model), model(ids).logits
    assert all(one.error <= one.plain_error for one in pruner.report.values() if one.tokens)
    pruner.save(tmp_path / "run")
    pruner = secateur.Pruner.load(tmp_path / "run", model)
    codes = pruner.convert()
    assert len(codes) >= 8
    for name, one in codes.items():
        assert_same(one.dequantize(torch.empty_like(weights[name])), weights[name])
    pruner.remove()
    assert_same(model(ids).logits, logits)


def test_a_global_budget_is_met_exactly_and_holds_in_training():
    model, x = residual_net(3).train(), correlated(100, 12)
    pruner = compressed(model, [x], **{"global": 0.625})
    assert model.training
    assert pruner.is_finished
    model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_masked(pruner)
    assert sum(one.count_pruned() for one in pruner.masks().values()) == 0.625 * 6 * 12 * 20


def test_the_next_layer_is_refitted_after_channels_go():
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4, bias=False))
    x = correlated(300, 6)
    y = model(x).detach()
    rules = [
        {"names": "0.weight", "by": "l1", "sparsity": 0.5},
        {"names": "2.weight", "sparsity": 0, "correct": True},
    ]
    solver = UNDAMPED | {"aim": 1}
    pruner = secateur.compress(model, {"rules": rules}, [x], progress=False, solver=solver)
    hidden, keep = model[:2](x).detach(), keep_of(pruner)["0.bias"].expand(4, -1)
    assert distance(model(x), hidden.double() @ least_squares(hidden, y, keep).T) < 1e-3


def test_activations_are_calibrated_on_the_new_weights():
    model, x = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 4)), correlated(100, 12)
    rules = [
        {"sparsity": 0.5, "correct": True},
        {"names": "1.weight", "quantize_activations": {"bits": 8, "symmetric": True}},
    ]
    pruner = secateur.compress(model, {"rules": rules}, [x], progress=False)
    scale = pruner.activation_params()["1.weight"].scales.item()
    assert scale == pytest.approx(model[0](x).abs().max().item() / 127.5, rel=0.005)


def test_a_tied_head_is_left_dense_unless_it_is_named():
    model = language_model(tie_word_embeddings=True)
    table = model.lm_head.weight.clone()
    pruner = compressed(model, [words()], kinds="linear", sparsity=0.5)
    assert_same(model.lm_head.weight, table)
    assert "also the embedding" in pruner.report["lm_head.weight"].note
    pruner.remove()
    compressed(model, [words()], names="lm_head.weight", sparsity=0.5)
    assert zeros_in(model.model.embed_tokens.weight) == 0.5


def test_a_tied_embedding_keeps_its_own_rule():
    model = language_model(tie_word_embeddings=True)
    expected = secateur.fake_quantize(model.lm_head.weight.detach(), bits=8)
    with pytest.raises(secateur.Error, match="also the embedding"):
        compressed(model, [words()], kinds="head", sparsity=0.5)
    rules = [
        {"kinds": "embedding", "quantize": {"bits": 8}},
        {"kinds": "linear", "sparsity": 0.5, "correct": True},
    ]
    secateur.compress(model, {"rules": rules}, [words()], progress=False)
    assert_same(model.lm_head.weight, expected)


@pytest.mark.parametrize("rule", [{"quantize": {"bits": 4}}, {"sparsity": 0.75}])
def test_a_sparse_model_keeps_its_zeros(rule):
    model, x = residual_net(2), correlated(200, 12)
    earlier = compressed(model, [x], pattern="2:4")
    keep = keep_of(earlier)
    earlier.remove()
    report = compressed(model, [x], **rule).report
    for name, flags in keep.items():
        assert not model.get_parameter(name)[~flags].any()
        assert zeros_in(model.get_parameter(name)) >= rule.get("sparsity", 0.5)
        assert "50% of zeros" in report[name].note


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.weight = nn.LSTM(12, 12), nn.Parameter(torch.randn(12, 12))

    def forward(self, x):
        return self.memory(x)[0] @ self.weight


def test_a_bare_parameter_is_fitted_only_to_the_products_that_it_is_in():
    model, x = Projecting(), correlated(200, 12)
    with pytest.warns(UserWarning, match="3 of 3 .* in a product along its axis 1"):
        compressed(copy.deepcopy(model), [x], sparsity=0.5)
    y, rule = model(x), {"names": "weight", "sparsity": 0.5, "correct": True}
    recipe = {"rules": [rule], "layers": [{"names": "weight", "kind": "transposed_linear"}]}
    report = secateur.compress(model, recipe, [x], progress=False).report["weight"]
    assert report.error == pytest.approx(distance(model(x), y), rel=0.02)


def test_statistics_are_shared_and_do_not_pile_up(monkeypatch):
    alive, counts = weakref.WeakSet(), []

    class Counted(_native.Solver):
        def __init__(self, features):
            super().__init__(features)
            alive.add(self)
            counts.append(len(alive))

    monkeypatch.setattr(_native, "Solver", Counted)
    compressed(language_model(num_hidden_layers=4), [words()], names="*_proj.*", sparsity=0.5)
    assert len(counts[1:]) == 4 * 4  # for seven layers in each block; the first checks the options
    assert max(counts) <= 2


def test_a_block_runs_as_often_in_a_deep_model_as_in_a_shallow_one(monkeypatch):
    calls, forward = [], Residual.forward
    monkeypatch.setattr(Residual, "forward", lambda *own: calls.append(own[0]) or forward(*own))
    models = residual_net(2), residual_net(8)
    for model in models:
        compressed(model, correlated(60, 12).split(30), sparsity=0.5)
    assert {calls.count(one) for one in models[1][:-1]} == {calls.count(models[0][0])}


class Tangled(nn.Module):
    """It calls one block twice, skips over others, and works in place between them."""

    def __init__(self):
        super().__init__()
        self.blocks, self.last = nn.ModuleList(residual_net(3)), nn.Linear(12, 4, bias=False)

    def features(self, x):
        first = self.blocks[0](x)
        return self.blocks[2](self.blocks[1](self.blocks[1](first).mul_(0.5))) + first

    def forward(self, x):
        return self.last(self.features(x))


def test_blocks_need_not_form_a_chain():
    model, x = Tangled(), correlated(300, 12)
    y = model(x).detach()
    keep = keep_of(compressed(model, x.split(100), UNDAMPED | {"aim": 1}, sparsity=0.5))
    expected = least_squares(model.features(x).detach(), y, keep["last.weight"])
    assert distance(model.last.weight, expected) < 1e-3


def test_blocks_visit_another_device_and_the_model_stays(device, monkeypatch):
    if device.type == "cpu":  # PyTorch copies to this one, as it would to a GPU
        monkeypatch.setattr(_compress, "device_from", lambda _: torch.device("cpu", 0))
    model, ids = FAMILIES["llama"]()
    twin, own = copy.deepcopy(model), model.model.layers[1].mlp.up_proj
    home, used = own.weight.data_ptr(), set()
    own.register_forward_hook(lambda layer, *_: used.add(layer.weight.data_ptr()))
    recipe = {"rules": [{"kinds": "linear", "pattern": "2:4", "correct": True}]}
    report = secateur.compress(model, recipe, [ids], device=device, progress=False).report
    assert own.weight.data_ptr() == home
    assert used
    assert home not in used
    for name, one in compressed(twin, [ids], **recipe["rules"][0]).report.items():
        assert report[name].error == pytest.approx(one.error, rel=0.1)


def test_progress_and_the_report_are_printed(capsys):
    recipe = {"rules": [{"sparsity": 0.5, "correct": True}]}
    report = secateur.compress(residual_net(3), recipe, [correlated(50, 12)]).report
    assert "3/3" in capsys.readouterr().err
    one = report["0.up.weight"]
    row = [one.name, f"{one.error:.4f}", f"{one.plain_error:.4f}", "50"]
    assert str(report).splitlines()[1].split() == row
