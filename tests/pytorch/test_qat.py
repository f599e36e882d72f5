"""QAT gives one answer however the model is called."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
from nets import assert_same, language_model, mlp
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import secateur


def quantized(model, weights=4, inputs=None, **rule):
    grids = {"quantize": weights, "quantize_activations": inputs}
    rule |= {key: {"bits": one} if isinstance(one, int) else one for key, one in grids.items()}
    return secateur.Pruner(model, {"rules": [rule]})


def scales_of(pruner):
    return {name: one.scales for name, one in pruner.activation_params().items()}


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.layer = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden):
        return self.layer.forward(functional.linear(hidden, self.unused.weight))


def test_forward_is_the_call_and_keeps_its_signature():
    model, x = Functional().eval(), torch.randn(4, 8)
    first, second = (secateur.fake_quantize(one.weight, bits=4) for one in model.children())
    hidden = secateur.fake_quantize(functional.linear(x, first), bits=4, per="tensor")
    quantized(model, 4, 4)
    for call in (model, model.forward, lambda x: model(hidden=x)):
        assert_same(call(x), functional.linear(hidden, second, model.layer.bias))
    assert list(inspect.signature(model.forward).parameters) == ["hidden"]


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_an_offloaded_model_keeps_its_output(offload, tmp_path):
    model, tokens = language_model(), torch.arange(12)[None]
    pruner = quantized(model, 4, 8, sparsity=0.5)
    pruner.next_round()
    expected = model(tokens).logits
    if offload == "cpu":
        accelerate.cpu_offload(model, "cpu")
    else:
        accelerate.disk_offload(model, tmp_path, "cpu")
    assert_same(model(tokens).logits, expected)
    with pytest.raises(secateur.Error, match=r"embed_tokens\.weight.*offloaded"):
        pruner.apply()


def test_an_interrupt_leaves_the_parameters():
    model = mlp()
    weights = list(model.parameters())
    quantized(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(8))
    assert model[0].weight is weights[0] and model[2].weight is weights[2]


def test_threads_share_a_model():
    model, x = mlp().eval(), torch.randn(4, 8)
    quantized(model)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(model, [x] * 200)), [model(x)] * 200)


def test_a_weight_has_its_own_scales_whoever_wrote_it():
    model, other, x = mlp(), mlp(seed=1).eval(), torch.randn(4, 8)
    other[0].weight.data *= 10
    pruner, expected = quantized(model), quantized(other)
    model(x)
    model.eval().load_state_dict(other.state_dict())
    state = pruner.state_dict()
    assert_same(model(x), other(x))
    assert_same(pruner.convert()["0.weight"].codes, expected.convert()["0.weight"].codes)
    assert_same(pruner.state_dict(), state)
    pruner.round_weights()
    assert_same(model.to("cpu")(x), other(x))
    other[0].weight.data *= 10
    model[0].weight.data.copy_(other[0].weight)
    assert_same(model[0](x), other[0](x))


def test_a_copy_under_accelerates_mixed_precision_runs_its_own_weights():
    model, x = Functional().eval(), torch.randn(4, 8)
    quantized(model)
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    twin = copy.deepcopy(accelerator.prepare(model))
    accelerate.state.AcceleratorState._reset_state(True)
    assert_same(twin(x), model(x))
    twin.unused.weight.data.neg_()
    assert not torch.equal(twin(x), model(x))


class Constrained(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)

    def forward(self, x):
        next(self.key.parameters()).data.copy_(next(self.query.parameters()))
        with torch.enable_grad():
            return self.query(x), self.key(x)


def test_a_forward_pass_may_write_its_weights_and_turn_gradients_on():
    quantized(layer := Constrained(8, 8), 8)
    layer(torch.ones(8))
    assert layer.weight.norm(dim=1).tolist() == pytest.approx([0.25] * 8, abs=0.005)
    quantized(model := Momentum())
    with torch.no_grad():
        query, key = model(torch.randn(4, 8))
    assert_same(query, key)
    assert query.requires_grad


def test_a_layer_that_is_replaced_is_quantized():
    model, x = mlp().eval(), torch.eye(8)
    quantized(model)
    model[0] = nn.Linear(8, 16, bias=False)
    model[1] = nn.Identity()
    hidden = secateur.fake_quantize(model[0].weight, bits=4).T
    torch.testing.assert_close(model(x), model[2](hidden))


def test_averages_take_the_ranges_of_their_model_and_a_snapshot_keeps_its_own():
    model = mlp()
    pruner = quantized(model, 8, 8)
    model(torch.randn(4, 8))
    early = scales_of(pruner)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    by_hand, snapshot = copy.deepcopy(model).eval(), copy.deepcopy(model).double().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(10 * torch.randn(4, 8)).sum().backward()
        optimizer.step()
        average.update_parameters(model)
        for own, weight in zip(by_hand.parameters(), model.parameters(), strict=True):
            own.data.lerp_(weight.data, 0.5)
    assert scales_of(pruner)["0.weight"] > early["0.weight"]
    expected = [(average.module, scales_of(pruner)), (by_hand, scales_of(pruner))]
    for one, scales in (*expected, (snapshot, early)):
        assert_same(scales_of(*secateur.Pruner.of(one)), scales)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("observer", ["minmax", "moving_average", "mse"])
@pytest.mark.parametrize("sizes", [(1, 3, 2), (1, 3, 1)])
def test_repeated_passes_use_the_scales_that_they_first_had(reentrant, observer, sizes):
    found = []
    for wrap in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        shared = nn.Linear(4, 4)
        model = mlp().extend([shared, nn.Tanh(), shared])
        shared.reset_parameters()
        grid = {"bits": 4, "observer": observer}
        quantized(model, grid, grid)
        x = torch.randn(4, 8, requires_grad=True)
        sum(i * wrap(model, size * x).square().sum() for i, size in enumerate(sizes, 1)).backward()
        found.append([one.grad for one in (x, *model.parameters())])
    torch.testing.assert_close(*found)


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("there", "back"),
    [
        (torch.Tensor.to_sparse, lambda y: y),
        (torch.Tensor.to_sparse_csr, lambda y: y),
        (lambda x: x.as_subclass(Tagged), lambda y: y.as_subclass(torch.Tensor)),
        (lambda x: x.view([1] * 8 + [5, 8]), lambda y: y.view(5, 16)),
        (lambda x: x.expand(2, 5, 8), lambda y: y[1]),
        (lambda x: torch._neg_view(-x), lambda y: y),
        (lambda x: torch.nested.as_nested_tensor([x[:2], x[2:]]), lambda y: torch.cat(y.unbind())),
        (
            lambda x: torch.nested.as_nested_tensor([x[:2], x[2:]], layout=torch.jagged),
            lambda y: y.values(),
        ),
    ],
    ids=["coo", "csr", "subclass", "ten axes", "expanded", "negated", "nested", "jagged"],
)
def test_any_input_is_observed_once_and_rounded_as_a_plain_one(there, back):
    x, found = torch.randn(5, 8).relu(), []
    for run in (lambda layer: layer(x), lambda layer: back(layer(there(x)))):
        layer = mlp()[0]
        pruner = quantized(layer, 4, 4)
        (y := run(layer)).square().sum().backward()
        found.append((y, layer.weight.grad, scales_of(pruner)))
    torch.testing.assert_close(*found)


def test_vmap_is_one_batch():
    first, second, x = mlp(), mlp(), torch.randn(5, 8)
    pruners = [quantized(one, 4, 4) for one in (first, second)]
    torch.testing.assert_close(torch.func.vmap(first)(x), second(x))
    torch.testing.assert_close(*map(scales_of, pruners))


def test_a_packed_sequence_is_rounded():
    layer, x = nn.GRU(8, 4), torch.randn(5, 8)
    pruner = quantized(layer, 4, 4)
    torch.testing.assert_close(layer(pack_sequence([x]))[0].data, layer(x)[0])
    assert len(scales_of(pruner)) == 1
