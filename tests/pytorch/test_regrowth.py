"""Sparse training in ordinary loops."""

import copy

import pytest
import torch
from nets import accuracy, assert_masked, assert_same, conv_net, copy_of, keep_of, loss_on, mlp
from torch.nn.utils.parametrizations import weight_norm

import secateur


def regrowing(rule=None, **how):
    own = {"every": 2, "end": 99, "share": 0.25, "decays": False} | how
    return {"rules": [{"sparsity": 0.75, "regrow": own} | (rule or {})]}


def loss_of(model, seed=0):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
    return model(x.to(model[0].bias.device)).sub(1).square().mean()


def rigl(keep, weight, gradient):
    """As the paper has it."""
    count = round(0.25 * keep.sum().item())
    dropped = weight.abs().masked_fill(~keep, torch.inf).flatten().topk(count, largest=False)[1]
    after = keep.flatten().index_fill(0, dropped, False)
    grown = gradient.abs().flatten().masked_fill(after, -1).topk(count)[1]
    return after.index_fill(0, grown, True).view_as(keep)


@pytest.mark.parametrize("loop", ["plain", "clipped", "closure", "zeroed", "quantized", "normed"])
def test_rigl_regrows_by_the_dense_gradient_and_resets_the_optimizer(loop, device):
    model = mlp().to(device)
    layer = weight_norm(model[0]) if loop == "normed" else model[0]
    stored = layer.parametrizations.weight.original1 if loop == "normed" else layer.weight
    rule = {"names": "0.weight"} | ({"quantize": {"bits": 16}} if loop == "quantized" else {})
    pruner = secateur.Pruner(model, regrowing(rule))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)

    def backward():
        optimizer.zero_grad()
        loss_of(model).backward()

    backward()
    optimizer.step()
    pruner.step()
    (keep,) = (one.to(device) for one in keep_of(pruner).values())
    plain = mlp().to(device)
    plain[0].load_state_dict({"weight": layer.weight, "bias": layer.bias})
    plain[2].load_state_dict(model[2].state_dict())
    loss_of(plain).backward()

    if loop != "closure":
        backward()
    if loop == "clipped":
        pruner.apply_to_gradients()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step(backward if loop == "closure" else None)
    if loop == "zeroed":
        optimizer.zero_grad()
    weight, state = layer.weight.detach().clone(), copy.deepcopy(optimizer.state[stored])
    report = pruner.step()

    expected = rigl(keep, weight, plain[0].weight.grad)
    assert_same(*keep_of(pruner).values(), expected)
    assert (report.regrown, report.pruned) == ((expected & ~keep).sum(), 96)
    assert report.regrown > 0
    torch.testing.assert_close(layer.weight, weight * (keep & expected))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same(optimizer.state[stored][key], state[key] * (keep & expected))
    backward()
    optimizer.step()
    assert layer.weight[expected & ~keep].all()


def test_a_step_that_overflows_regrows_nothing_and_a_missing_gradient_is_refused():
    model = mlp()
    pruner = secateur.Pruner(model, regrowing(every=1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    pruner.step()
    with pytest.raises(secateur.Error, match="no pruned weight has a gradient"):
        pruner.step()
    for factor in (torch.inf, 1):
        before = keep_of(pruner)["0.weight"]
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        pruner.apply_to_gradients()
        scaler.step(optimizer)
        scaler.update()
        assert (pruner.step() is None) == (factor != 1)
        assert torch.equal(keep_of(pruner)["0.weight"], before) == (factor != 1)
    assert pruner.steps == 3

    loss_of(model, 1).backward()
    pruner.keep_gradients()
    model.zero_grad()
    assert pruner.step().regrown > 0


@pytest.mark.parametrize("by", ["rigl", "set"])
def test_sparse_training_learns_and_resumes_bit_for_bit(by, device, tmp_path):
    def run(model, pruner, optimizer, last):
        while pruner.steps < last:
            optimizer.zero_grad()
            loss_on(model.train(), pruner.steps).backward()
            optimizer.step()
            if pruner.steps == 9:  # with the gradients kept, and the regrowth still to come
                pruner.save(tmp_path / "run", optimizer)
            pruner.step()

    model, other = conv_net().to(device), conv_net().to(device)
    rule = {"by": "random", "sparsity": 0.9, "shares": "erk"}
    pruner = secateur.Pruner(model, regrowing(rule, by=by, every=5, end=25, decays=True))
    pruner.next_round()
    first = keep_of(pruner)
    run(model, pruner, torch.optim.Adam(model.parameters(), 0.01), 30)
    assert accuracy(model) > 0.9
    assert_masked(pruner)
    for name, keep in keep_of(pruner).items():
        assert keep.sum() == first[name].sum()
        assert keep.all() or not torch.equal(keep, first[name])

    optimizer = torch.optim.Adam(other.parameters(), 0.01)
    resumed = secateur.Pruner.load(tmp_path / "run", other, optimizer)
    resumed.step()
    run(other, resumed, optimizer, 30)
    assert_same((copy_of(other), keep_of(resumed)), (copy_of(model), keep_of(pruner)))
