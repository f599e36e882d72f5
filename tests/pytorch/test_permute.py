"""Channels are reordered for N:M, and the model computes what it did."""

import copy
import dataclasses
import itertools

import pytest
import torch
from nets import assert_same, copy_of, language_model, mlp
from torch import nn
from torch.nn import functional

import secateur

TWO_OF_FOUR = {"rules": [{"kinds": ["linear", "convolution"], "pattern": "2:4"}]}


def scrambled(model):
    """With no tensor that is the same for every channel, in double precision."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if "running_var" in name else (-0.5, 0.5)))
    return model.double().eval()


def reordered(model, make_input, recipe=TWO_OF_FOUR):
    """The names of the weights whose channels moved. The check is on an input that it never saw."""
    original = copy.deepcopy(model)
    report = secateur.permute(model, recipe, [make_input()], passes=4)
    x = make_input()
    results = [getattr(y, "logits", y) for y in (model(x), original(x))]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    return {name for name, one in report.items() if one.order is not None}, report


def lost_share(scores):
    groups = scores.movedim(1, -1).reshape(-1, 4)
    return (groups.sort().values[:, :2].sum() / groups.sum()).item()


@pytest.mark.parametrize("rule", [{}, {"by": "wanda"}, {"correct": True}])
def test_the_report_has_the_order_and_what_the_pattern_loses(rule, device):
    model, x = mlp().to(device), torch.randn(64, 8, device=device)
    model[0].weight.data *= torch.rand(16, 1, device=device) ** 2
    old = copy.deepcopy(model)
    model(x).sum().backward()
    gradient = model[0].bias.grad.clone()
    report = secateur.permute(model, {"rules": [{"pattern": "2:4"} | rule]}, x.split(32))
    assert report["0.weight"] == (
        None,
        None,
        None,
        "they meet an input of the model, or a constant",
    )
    order, before, after, _ = report["2.weight"]
    assert_same(model[2].weight, old[2].weight[:, order])
    assert_same((model[0].weight, model[0].bias.grad), (old[0].weight[order], gradient[order]))
    for one, share in ((old, before), (model, after)):
        scores = one[2].weight.abs() * (one[:2](x).norm(dim=0) if rule else 1)
        assert share == pytest.approx(lost_share(scores), rel=1e-4)
    assert after < 0.95 * before
    assert model.training


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.PReLU(16))
        self.wide = nn.Sequential(nn.Conv2d(16, 24, 1), nn.Hardswish(inplace=True), nn.MaxPool2d(2))
        self.depthwise = nn.Conv2d(24, 24, 3, padding=1, groups=24, padding_mode="reflect")
        self.gate = nn.Linear(24, 24)
        self.up = nn.ConvTranspose2d(24, 16, 2, 2)
        self.scale = nn.Parameter(torch.ones(16, 1, 1))
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        x = self.stem(x)
        y = self.depthwise(self.wide(x))
        y = y * self.gate(y.mean((2, 3))).sigmoid()[:, :, None, None]
        x += self.scale * self.up(y)
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.fixture
def always_folding(monkeypatch):
    monkeypatch.setattr("secateur._permute._is_worse", lambda *_: False)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(5, 16), nn.Linear(16, 6), nn.Linear(16, 6)

    def forward(self, x):
        hidden = self.first(x)
        return self.left(hidden) * self.right(hidden)


def test_a_shared_order_is_taken_only_if_the_pruned_outputs_gain():
    recipe, taken = {"rules": [{"names": ["left.weight", "right.weight"], "pattern": "2:4"}]}, set()
    for _ in range(12):
        plain, x = scrambled(Forked()), torch.randn(9, 5).double()
        model, dense = copy.deepcopy(plain), plain(x)
        is_taken = secateur.permute(model, recipe, [x], passes=1)["left.weight"].order is not None
        for one in (plain, model):
            secateur.Pruner(one, recipe).next_round()
        old, new = ((one(x) - dense).norm() for one in (plain, model))
        assert new < old if is_taken else new == old
        taken.add(is_taken)
    assert taken == {True, False}


@pytest.mark.usefixtures("always_folding")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_residual_network_folds_through_norms_gates_and_depthwise_layers(layout):
    model = scrambled(Residual()).to(memory_format=layout)
    names = ["wide.0.weight", "gate.weight", "up.weight", "head.weight"]
    recipe = {"rules": [{"names": names, "pattern": "2:4"}]}
    assert reordered(model, lambda: torch.randn(2, 3, 8, 8).double(), recipe)[0] == set(names)


@pytest.mark.parametrize(
    ("family", "staying"),
    [("Llama", ["o_proj"]), ("GPT2", ["attn.c_proj"]), ("Phi3", ["o_proj", "down"])],
)
@pytest.mark.usefixtures("always_folding")
def test_a_transformer_folds_its_stream_and_its_hidden_layers(family, staying):
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 0)
    model = scrambled(language_model(family, **ids))
    recipe = {"rules": [{"names": "*.0.*", "kinds": "linear", "pattern": "2:4"}]}
    moved, report = reordered(model, lambda: torch.randint(40, (2, 6)), recipe)
    assert len(moved) > 1
    assert moved == {name for name in report if not any(part in name for part in staying)}


def test_a_tied_head_is_scored_by_its_inputs():
    model = scrambled(language_model(tie_word_embeddings=True))
    recipe = {"rules": [{"kinds": "head", "by": "wanda", "pattern": "2:4"}]}
    assert reordered(model, lambda: torch.randint(40, (2, 6)), recipe)[0] == {"lm_head.weight"}


@dataclasses.dataclass
class Both:
    logits: torch.Tensor
    hidden: torch.Tensor


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(5, 16), nn.Linear(16, 6), function

    def forward(self, x):
        return self.function(self, self.first(x))


def through(function):
    return lambda self, h: self.last(function(h))


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (through(lambda h: h.softmax(-1) + h.amax(1, keepdim=True) / h.std(0)), ""),
        (through(lambda h: torch.cat([h, h[1:]]).T.contiguous().T), ""),
        (through(lambda h: (h @ h.T) @ functional.layer_norm(h, [16])), ""),
        (through(lambda h: h.cumsum(1)), "cumsum"),
        (through(lambda h: h.roll(1, 1)), "roll"),
        (through(lambda h: h * torch.arange(16)), "arange"),
        (through(lambda h: h + torch.tensor([1.0, 2] * 8)), "constant"),
        (through(lambda h: h + h[:, :1]), "picked"),
        (through(lambda h: h.flatten()[1:-15].view(-1, 16)), "picked"),
        (through(lambda h: h.view(-1, 4, 4).softmax(-1).flatten(1)), "split"),
        (through(lambda h: h[:, :8].zero_()._base), "split"),
        (through(lambda h: functional.avg_pool1d(h[None], 3, 1, 1)[0]), "pool"),
        (lambda self, h: Both(self.last(h), h), "returns them"),
        (lambda self, h: self.last(h) + self.last.weight[:, 0], "picked"),
    ],
)
def test_channels_stay_where_their_order_matters(function, why):
    moved, report = reordered(scrambled(Between(function)), lambda: torch.randn(3, 5).double())
    assert moved == (set() if why else {"last.weight"})
    assert why in report["last.weight"].note


def test_what_the_run_cannot_show_leaves_the_model_as_it_was():
    x = torch.randn(3, 5)
    model = Between(through(torch.relu))
    model.for_training = nn.Linear(16, 2)
    assert "for_training.weight" in secateur.permute(model, TWO_OF_FOUR, [x])["last.weight"].note

    def in_numpy(h):
        h.numpy()[:] += range(16)
        return h

    model = Between(through(in_numpy))
    before = copy_of(model)
    with pytest.raises(secateur.Error, match="put back"):
        secateur.permute(model, TWO_OF_FOUR, [x])
    assert_same(copy_of(model), before)

    with pytest.raises(secateur.Error, match='no weight a "pattern"'):
        secateur.permute(model, {"rules": [{"sparsity": 0.5}]}, [x])
    secateur.Pruner(model, TWO_OF_FOUR)
    with pytest.raises(secateur.Error, match="old order"):
        secateur.permute(model, TWO_OF_FOUR, [x])


@pytest.mark.parametrize("method", ["index_select", "copy_"])
def test_interrupts_leave_the_model_as_it_was(method, monkeypatch):
    model, calls, original = mlp(), itertools.count(), getattr(torch.Tensor, method)
    before = copy_of(model)

    def interrupted(*args):
        result = original(*args)
        if next(calls) in (1, 3):  # the second is while it undoes
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(torch.Tensor, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        secateur.permute(model, TWO_OF_FOUR, [torch.randn(3, 8)])
    assert_same(copy_of(model), before)
