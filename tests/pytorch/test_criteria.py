"""The further criteria, against PyTorch in float64."""

import pytest
import torch
from nets import keep_of
from torch import nn
from torch.nn import functional

import secateur


class Block(nn.Module):
    """Its modules are not registered in the order of their use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)
        self.early, self.late = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.rest = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 4))
        for norm in (self.early, self.late, self.rest[1]):
            nn.init.normal_(norm.weight)

    def forward(self, x):
        x = self.late(self.second(self.early(self.first(x)).relu()))
        return self.rest(x.mean((2, 3)))


def batch(seed, device):
    return torch.randn(5, 3, 7, 7, generator=torch.Generator().manual_seed(seed)).to(device)


def without_lowest(scores, count):
    keep = torch.ones(scores.numel(), dtype=torch.bool)
    keep[scores.cpu().flatten().argsort(stable=True)[:count]] = False
    return keep


def kept_channels(pruner, name):
    keep = keep_of(pruner)[name].cpu()
    return keep.reshape(len(keep), -1).any(1)


def resumed(pruner, path, device):
    pruner.save(path / "run")
    model = Block().to(device)
    return model, secateur.Pruner.load(path / "run", model)


def test_slim_finds_each_normalisation_and_masks_it_too(device, tmp_path):
    model = Block().to(device)
    pairs = {"first": "early", "second": "late", "rest.0": "rest.1"}
    scales = torch.cat([model.get_submodule(one).weight.detach() for one in pairs.values()])
    rule = {"names": [f"{one}.weight" for one in pairs], "by": "slim", "global": 0.5}
    model, pruner = resumed(secateur.Pruner(model, {"rules": [rule]}), tmp_path, device)
    pruner.next_round()
    for layers, part in ((pairs, "weight"), (pairs.values(), "weight"), (pairs.values(), "bias")):
        found = torch.cat([kept_channels(pruner, f"{one}.{part}") for one in layers])
        assert torch.equal(found, without_lowest(scales.abs(), 11))
    with pytest.raises(secateur.Error, match=r"rest\.2\.weight.*siblings"):
        secateur.Pruner(Block(), {"rules": [{"by": "slim", "sparsity": 0.5}]})


def test_slim_takes_nnis_list_of_normalisations(device):
    model = Block().to(device)
    scales = model.late.weight.detach().abs()
    pruner = secateur.Pruner(model, [{"op_types": ["BatchNorm2d"], "sparsity": 0.5}], by="slim")
    pruner.next_round()
    assert torch.equal(kept_channels(pruner, "late.bias"), without_lowest(scales, 4))


@pytest.mark.parametrize(
    ("by", "activation"),
    [("apoz", None), ("mean_activation", None), ("mean_activation", functional.gelu)],
)
def test_outputs_count_after_the_activation(by, activation, device, tmp_path):
    model, plain = Block().to(device).eval(), Block().to(device).eval()
    pruner = secateur.Pruner(model, [{"op_names": ["first"], "sparsity": 0.5}], by=by)
    for seed in range(2):
        with pruner.calibrating(*[activation] if activation else []):
            assert torch.equal(model.eval()(batch(seed, device)), plain(batch(seed, device)))
        model, pruner = resumed(pruner, tmp_path, device)
    pruner.next_round()
    seen = (activation or torch.relu)(plain.first(torch.cat([batch(0, device), batch(1, device)])))
    scores = (seen != 0 if by == "apoz" else seen).double().mean((0, 2, 3))
    assert torch.equal(kept_channels(pruner, "first.weight"), without_lowest(scores, 4))


def test_padding_is_no_output(device):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2, bias=False)
            nn.init.eye_(self.layer.weight)

        def forward(self, x, attention_mask):
            return self.layer(x)

    model = Tokens().to(device)
    pruner = secateur.Pruner(model, {"rules": [{"by": "mean_activation", "sparsity": 0.5}]})
    with pruner.calibrating():
        model(torch.tensor([[[2.0, 1], [0, 9]]], device=device), torch.tensor([[1, 0]]))
    pruner.next_round()
    assert kept_channels(pruner, "layer.weight").tolist() == [True, False]


def test_movement_is_the_descent_of_learned_scores(device, tmp_path):
    model = Block().to(device)
    rule = {"names": "rest.2.weight", "by": "movement", "sparsity": 0.5}
    pruner = secateur.Pruner(model, {"rules": [rule]})
    scores = torch.zeros(4, 6, dtype=torch.float64, device=device)
    for seed in range(3):
        model(batch(seed, device)).square().sum().backward()
        scores -= model.rest[2].weight.detach().double() * model.rest[2].weight.grad
        pruner.accumulate()
        torch.optim.SGD(model.parameters(), 0.01).step()
        model, pruner = resumed(pruner, tmp_path, device)
    pruner.next_round()
    assert torch.equal(keep_of(pruner)["rest.2.weight"].cpu().flatten(), without_lowest(scores, 12))


def flags(mask):
    return mask.to_array(torch.empty(mask.shape, dtype=torch.bool)).flatten()


def test_arrays_take_every_criterion():
    torch.manual_seed(1)
    w, g, y, scales = torch.randn(8, 5), torch.randn(8, 5), torch.randn(30, 8), torch.randn(8)
    for options, scores in (
        ({"by": "movement", "gradients": g}, -w.double() * g),
        ({"by": "slim", "siblings": scales}, scales.abs().repeat_interleave(5)),
        ({"by": "apoz", "outputs": y.relu()}, (y > 0).sum(0).repeat_interleave(5)),
        ({"by": "mean_activation", "outputs": y}, y.double().mean(0).repeat_interleave(5)),
    ):
        assert torch.equal(flags(secateur.allocate(w, 0.5, **options)), without_lowest(scores, 20))


def test_lamp_ranks_large_layers_together():
    torch.manual_seed(2)
    weights = [torch.randn(300, 400), 50 * torch.randn(100, 70).half(), torch.randn(9, 9).double()]
    scores = []
    for one in weights:
        squares, order = one.double().flatten().square().sort(stable=True)
        scores.append((squares / squares.flip(0).cumsum(0).flip(0))[order.argsort()])
    found = torch.cat([*map(flags, secateur.allocate(weights, 0.9, scope="global", by="lamp"))])
    assert torch.equal(found, without_lowest(torch.cat(scores), round(0.9 * len(found))))


def test_random_is_uniform_and_follows_only_its_seed():
    w = torch.randn(200, 200)
    first, second = map(flags, secateur.allocate([w, w.clone()], 0.5, by="random", seed=1))
    assert torch.equal(first, flags(secateur.allocate(w.T.half(), 0.5, by="random", seed=1)))
    for other in (second, flags(secateur.allocate(w, 0.5, by="random")), first.roll(1)):
        assert abs((first == other).double().mean() - 0.5) < 0.01
    listed = [{"op_types": ["Linear"], "sparsity": 0.5, "seed": 3}]
    assert secateur.Pruner(nn.Linear(4, 4), listed, by="random").recipe["rules"][0]["seed"] == 3
