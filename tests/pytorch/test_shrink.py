"""A shrunk model computes what the masked one does, and what cannot go is named."""

import copy
import math
import pickle
import random
import re
from pathlib import Path

import pytest
import torch
from pages import code_of
from shrinking import HALF, Net, conv, halved, shrink_and_compare, size, trained, zero
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import secateur
from secateur._cutting import cut_to
from secateur._wiring import wire

ROOT = Path(__file__).parents[2]


def gated(m, x):
    b, c, _, _ = x.size()
    gate = m.up(m.down(functional.adaptive_avg_pool2d(x, 1).view(b, c)).relu()).sigmoid()
    return x * gate.view(b, c, 1, 1).expand_as(x)


def any_block(draw, c):
    """From c channels to c."""
    act = draw.choice([nn.ReLU, nn.GELU, nn.Tanh, nn.Hardswish, lambda: nn.PReLU(c)])
    norm = draw.choice([nn.BatchNorm2d, lambda c: nn.BatchNorm2d(c, affine=False), nn.Identity])

    def unit(layer):
        return nn.Sequential(layer, norm(c), act())

    blocks = [
        lambda: unit(conv(c, c, bias=draw.random() < 0.5)),
        lambda: unit(conv(c, c, groups=c)),
        lambda: nn.Sequential(conv(c, c, 1), unit(conv(c, c, groups=2)), conv(c, c, 1)),
        lambda: unit(nn.ConvTranspose2d(c, c, 3, padding=1, groups=draw.choice([1, 2]))),
        lambda: Net(lambda m, x: functional.relu(x + m.a(x), True), a=unit(conv(c, c))),
        lambda: Net(lambda m, x: m.a(m.a(x)), a=unit(conv(c, c))),
        lambda: Net(
            lambda m, x: m.b(torch.cat([m.a(x), functional.max_pool2d(x, 3, 1, 1)], 1)),
            a=unit(conv(c, c)),
            b=conv(2 * c, c, 1),
        ),
        lambda: Net(gated, down=nn.Linear(c, 4), up=nn.Linear(4, c)),
        lambda: Net(
            lambda m, x: x * functional.hardsigmoid(m.a(x.mean((2, 3), keepdim=True))),
            a=conv(c, c, 1),
        ),
        lambda: Net(
            lambda m, x: x + (m.scale * m.a(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2),
            a=nn.Linear(c, c),
            scale=nn.Parameter(torch.ones(c)),
        ),
        lambda: Net(
            lambda m, x: functional.interpolate(m.a(x[:, :, ::2, ::2]), size=x.shape[2:]),
            a=nn.Sequential(nn.ZeroPad2d(1), nn.InstanceNorm2d(c, affine=True), conv(c, c)),
        ),
    ]
    return draw.choice(blocks)()


def any_net(seed):
    draw, c = random.Random(seed), 8
    torch.manual_seed(seed)
    flatten, features = draw.choice(
        [
            (lambda _, x: x.view(x.size(0), -1), 16 * c),
            (lambda _, x: x.reshape(-1, x.size(1) * x.size(2) * x.size(3)), 16 * c),
            (lambda _, x: torch.flatten(x.permute(0, 2, 3, 1), 1), 16 * c),
            (lambda _, x: functional.adaptive_max_pool2d(x, 2).flatten(1), 4 * c),
            (lambda _, x: functional.adaptive_avg_pool2d(x, 1).squeeze(-1).squeeze(-1), c),
            (lambda _, x: x.flatten(2).max(-1)[0], c),
            (lambda _, x: (x * functional.relu6(x + 3) / 6).mean([2, 3]), c),
        ]
    )
    layers = [conv(3, c), *(any_block(draw, c) for _ in range(3))]
    layers += [Net(lambda _, x: x.contiguous()), Net(flatten), nn.Linear(features, 6)]
    return trained(nn.Sequential(*layers, nn.BatchNorm1d(6), nn.Dropout(0), nn.Linear(6, 4)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_random_nets_lose_half_of_every_layer(seed):
    model, x = any_net(seed), torch.randn(3, 3, 4, 4).double()
    example = [x] if seed % 3 == 0 else []
    shrink_and_compare(halved(model, *example), x, *example)
    assert (model[0].out_channels, model[-1].weight.shape) == (4, (4, 3))
    assert not secateur.Pruner.of(model)


@pytest.mark.parametrize("seed", range(100, 110))
def test_random_zeros_shrink_exactly(seed):
    """Unequal branches, uneven groups and branches with nothing left."""
    model, draw = any_net(seed), random.Random(seed)
    masks = [draw.sample(range(8), draw.choice([3, 5, 7, 8])) for _ in range(2)]
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "running_mean")):
                tensor.zero_()
            elif tensor.ndim > 1 and len(tensor) == 8:
                tensor[draw.choice(masks)] = 0
    x = torch.randn(3, 3, 4, 4).double()
    try:
        shrink_and_compare(model, x)
    except secateur.Error as error:
        assert "ignores its input" in str(error)
        assert not model.eval()(x).diff(dim=0).any()


def test_resnet_18_is_halved(device):
    names = {}
    exec((ROOT / "bench" / "resnet.py").read_text(), names)
    model = names["resnet18"]().eval().to(device, memory_format=torch.channels_last)
    widths = [one.out_channels for one in model.modules() if isinstance(one, nn.Conv2d)]
    x = torch.randn(2, 3, 32, 32, device=device)
    masked = halved(model, recipe={"rules": [HALF["rules"][0] | {"kinds": "convolution"}]})(x)
    torch.testing.assert_close(secateur.shrink(model)(x), masked)
    report = secateur.ShrinkReport.of(model)
    assert report.parameters == (11_689_512, 3_055_880)
    assert report.multiply_adds == (297_115_648, 79_351_808)
    convolutions = [one for one in model.modules() if isinstance(one, nn.Conv2d)]
    assert [2 * one.out_channels for one in convolutions] == widths
    assert convolutions[1].weight.is_contiguous(memory_format=torch.channels_last)


def test_the_pages_other_examples():
    names = code_of("shrinking")

    def small():
        layers = nn.Linear(4, 10), nn.LayerNorm(10), nn.Linear(10, 20), nn.Linear(20, 2)
        return nn.Sequential(*layers)

    model, x = small(), torch.randn(1, 4)
    assert list(names["narrow"](small(), x)) == ["0.weight"]
    with pytest.warns(UserWarning, match="LayerNorm"):
        assert names["at_most_40_percent"](model, x)[2].out_features == 6
    names["shrink_in_training"](model, torch.optim.Adam(model.parameters()), x)


def test_a_shrunk_model_trains_and_pickles(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model[0].bias.requires_grad = False
    secateur.shrink(halved(model.to(device, torch.bfloat16)))
    model = pickle.loads(pickle.dumps(model))
    model(torch.randn(5, 4).to(device, torch.bfloat16)).sum().backward()
    assert (model[0].weight.grad.shape, model[0].bias.grad) == ((4, 4), None)


def between(function, width=8, **parts):
    """A layer with two pruned channels, then the function, then a layer that reads the result."""
    first = nn.Linear(4, 8)
    model = Net(lambda m, x: m.b(function(m, m.a(x))), a=first, b=nn.Linear(width, 2), **parts)
    zero(trained(model).a, [1, 5])
    return model


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda _, __, y: y + 1)
    return layer


def in_place(_, x):
    x.sigmoid_()
    return x


def added_in_place(_, x):
    y = x.detach()
    y += 1
    return x * y


def written_in_part(_, x):
    x[:, x.size(1) // 2 :] = 1
    return x


@pytest.mark.parametrize(
    ("function", "part", "cause"),
    [
        (None, nn.LayerNorm(8), 'LayerNorm "p" depends on their number; exact=False'),
        (None, nn.GroupNorm(2, 8), 'GroupNorm "p" can lose only whole sets of 4'),
        (None, nn.Sigmoid(), 'Sigmoid "p" turns their zeros'),
        (None, nn.Hardtanh(0.5, 1), 'Hardtanh "p" turns their zeros'),
        (None, nn.BatchNorm1d(8), 'BatchNorm1d "p" shifts them'),
        (None, hooked(), 'ReLU "p", which has hooks'),
        (None, Net(lambda _, x: x.softmax(-1)), r'softmax\(\) in Net "p"'),
        (None, nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), "p.parametrizations"),
        (lambda _, x: x + 1, None, r"add\(\) turns"),
        (in_place, None, r"sigmoid_\(\) turns"),
        (lambda _, x: x * x.sigmoid_(), None, r"sigmoid_\(\) turns"),
        (lambda _, x: x * functional.hardsigmoid(x.detach(), True), None, r"sigmoid_\(\) turns"),
        (added_in_place, None, r"add_\(\) turns"),
        (lambda m, x: x * m.a.out_features**0.5, None, 'reads "a.out_features"'),
        (lambda m, x: x * 2 if m.b.in_features > 7 else x, None, 'reads "b.in_features"'),
        (lambda m, x: m.p(x) / m.p.num_parameters, nn.PReLU(8), 'reads "p.num_parameters"'),
        (
            lambda m, x: m.p(x) / m.p.num_features,
            nn.BatchNorm1d(8, affine=False, track_running_stats=False),
            'reads "p.num_features"',
        ),
        (lambda _, x: x.view(-1, 8), None, "fixed in the code"),
        (lambda m, x: x / len(m.a.weight), None, "uses their number"),
        (lambda _, x: x / x.numel(), None, "uses their number"),
        (lambda _, x: x / x.size(-1), None, "uses their number"),
        (lambda _, x: x / math.sqrt(x.shape[1]), None, "uses their number"),
        (lambda _, x: x - x.mean(-1, keepdim=True), None, r"mean\(\)"),
        (lambda _, x: x * x.argmax(-1, keepdim=True), None, "indices from argmax"),
        (lambda _, x: x * torch.arange(8), None, "would not shrink"),
        (lambda m, x: x * m.a.weight.std(), None, r"std\(\)"),
        (lambda m, x: x.cumsum(-1) if m.training else x, None, r"cumsum\(\)"),
        (lambda _, x: x.sort(-1)[0], None, r"sort\(\), which shrinking cannot follow"),
    ],
)
def test_what_cannot_go_is_named_and_the_rest_shrinks(function, part, cause):
    model = between(function or (lambda m, x: m.p(x)), p=part)
    whole = nn.Sequential(model, trained(nn.Linear(2, 4)), trained(nn.Linear(4, 2))).eval()
    zero(whole[1], [0])
    x = torch.randn(3, 4).double()
    masked = copy.deepcopy(whole)(x)
    with pytest.warns(UserWarning, match='"0.a.weight" stay') as caught:
        secateur.shrink(whole)
    why = secateur.ShrinkReport.of(whole).left["0.a.weight"]
    assert why in str(caught[0].message)
    assert re.search(cause, why.replace('"0.', '"').replace(' in Net "0"', ""))
    assert (model.a.out_features, whole[2].in_features) == (8, 3)
    torch.testing.assert_close(whole(x), masked)


def test_writing_to_a_part_keeps_only_what_it_reaches():
    model = between(written_in_part)
    with pytest.warns(UserWarning, match="fill_"):
        shrink_and_compare(model, torch.randn(3, 4).double())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "cannot trace Net"),
        (lambda _, x: x * (1.0 / x.size(1)), r"mul\(\) depends on a number of channels"),
        (lambda _, x: sum(x for _ in range(x.size(1))), "depends on a number of channels"),
        (lambda _, x: x * x.shape[1:].numel(), "outputs would change"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(function, cause):
    model, x = between(function).eval(), torch.randn(3, 4).double()
    state, keys = copy.deepcopy(model.state_dict()), set(vars(model))
    with pytest.raises(secateur.Error, match=cause):
        secateur.shrink(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (set(vars(model)), model.training, model.a.out_features) == (keys, False, 8)
    if "trace" not in cause:
        shrink_and_compare(model, x, exclude=["a.w*"])


def test_what_is_needed_stays_and_the_rest_goes():
    x = torch.randn(3, 4).double()
    layers = {name: nn.Linear(4, 4) for name in "abc"} | {"d": nn.Linear(8, 4)}

    def forward(m, x):
        y = m.d(torch.cat([x, m.a(x) + m.b(x)], 1))
        return y.softmax(-1), x + m.c(x)

    model = trained(Net(forward, **layers))
    for name, channels in {"a": [0, 1], "b": [1, 2], "c": [3]}.items():
        zero(layers[name], channels)
    shrink_and_compare(model, x)
    assert [one.weight.shape for one in layers.values()] == [(3, 4), (3, 4), (4, 4), (4, 7)]


def test_a_model_that_would_ignore_its_input_is_refused_but_an_empty_branch_is_not():
    model, x = between(lambda _, x: x.view(x.size(0), -1)), torch.randn(3, 4).double()
    zero(model.a, slice(None))
    for options in ({}, {"exclude": ["a.weight"]}):
        with pytest.raises(secateur.Error, match=r'"a\.weight" has no channel left'):
            secateur.shrink(model, **options)
    assert model.a.out_features == 8

    shrink_and_compare(Net(lambda m, x: x[:, :2] + m.branch(x), branch=model), x)
    assert model.b.weight.shape == (2, 1)


def test_a_global_budget_leaves_a_faint_layer_one_channel():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    model[0].weight.data /= 100
    halved(model, recipe={"rules": [{"by": "l1", "global": 0.5}]})
    shrink_and_compare(model, torch.randn(3, 8))
    assert model[2].weight.shape == (7, 1)


def test_tracing_takes_a_batch_of_one_and_changes_no_state():
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            statistics = self.running_mean, self.running_var
            return functional.batch_norm(x, *statistics, self.weight, self.bias, self.training)

    def forward(m, tokens):
        if m.training:
            m.calls += 1
            m.seen["draws"].append(torch.rand(1).item() + random.random())
        y = m.a(functional.dropout(m.norm(m.table(tokens)), 0.5, m.training)).relu()
        return (m.b(y), m.aux(y)) if m.training else m.b(y)

    layers = {"a": nn.Linear(4, 8), "b": nn.Linear(8, 2), "aux": nn.Linear(8, 2)}
    layers |= {"table": nn.Embedding(3, 4, max_norm=0.1), "norm": Norm(4)}
    model = Net(forward, calls=torch.zeros(1), seen={"draws": []}, **layers)
    model.norm.eval()
    state, example = copy.deepcopy(model.state_dict()), torch.tensor([1])
    generators = torch.get_rng_state().tolist(), random.getstate()
    recipe = secateur.couple(model, HALF, example)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    secateur.Pruner(model, recipe).next_round()
    secateur.shrink(model, example)
    assert (torch.get_rng_state().tolist(), random.getstate()) == generators
    assert (model.calls.item(), model.seen) == (0, {"draws": []})
    assert (model.training, model.norm.training, model.aux.in_features) == (True, False, 4)


def test_sizes_and_aliases_that_do_not_matter_are_no_obstacle():
    def gate(m, x):
        return x * m.p(x).sigmoid_() * m.a.in_features / m.b.out_features

    model = between(gate, p=nn.Linear(8, 8))
    shrink_and_compare(model, torch.randn(3, 4).double())
    assert model.p.weight.shape == (6, 6)


@pytest.mark.parametrize(
    ("layer", "attribute"),
    [
        (nn.Embedding(9, 8), "embedding_dim"),
        (nn.ConvTranspose1d(8, 8, 1), "out_channels"),
        (nn.Conv1d(8, 8, 1), "out_channels"),
        (nn.Conv1d(8, 8, 1, groups=8), "groups"),
    ],
)
def test_channels_whose_number_is_read_stay(layer, attribute):
    def forward(m, x):
        return m.b(m.a(x if embeds else m.first(x)) * getattr(m.a, attribute))

    embeds = isinstance(layer, nn.Embedding)
    last = nn.Linear(8, 2) if embeds else nn.Conv1d(8, 2, 1)
    model = Net(forward, first=nn.Conv1d(3, 8, 1), a=layer, b=last)
    rule = {"names": "a.weight", "by": "l1", "sparsity": 0.5}
    with torch.no_grad():
        layer.weight.transpose(0, int(embeds or layer.transposed))[:4] = 0
        getattr(layer, "bias", torch.ones(4))[:4] = 0
    with pytest.warns(UserWarning, match=f'reads "a.{attribute}"'):
        secateur.shrink(model)
    if not embeds:
        with pytest.warns(UserWarning, match=f'reads "a.{attribute}"'):
            secateur.couple(model, {"rules": [rule]})


@pytest.mark.parametrize("pruned", [[0, 1], [1, 2, 3]])
def test_squeeze_keeps_the_axis_of_the_channels(pruned):
    def forward(m, x):
        return m.b(functional.adaptive_avg_pool2d(m.a(x), 1).squeeze())

    model = Net(forward, a=conv(3, 4), b=nn.Linear(4, 5))
    zero(model.a, pruned)
    shrink_and_compare(model, torch.randn(4, 3, 3, 3))
    assert model.b.in_features == 2


def test_a_tied_embedding_stays_tied():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 9, False))
    model[3].weight = model[0].weight
    with torch.no_grad():
        model[0].weight[:, :2] = 0
    zero(model[1], [1, 2])
    shrink_and_compare(model, torch.randint(9, (2, 5)))
    assert model[3].weight is model[0].weight
    assert (model[0].embedding_dim, model[1].weight.shape) == (5, (5, 5))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 21), (2, 300)])
def test_the_size_of_the_input_is_found_without_an_example(shape):
    layer = {2: nn.Conv1d, 3: nn.Conv2d}[len(shape)]
    body = nn.Sequential(layer(shape[0], 4, 3), nn.ReLU(), layer(4, 4, 3, 2), nn.Flatten())
    x = torch.randn(2, *shape)
    model = body.append(nn.Linear(features := body(x).size(1), 2))
    shrink_and_compare(halved(model), x)
    assert model[-1].in_features == features // 2


@pytest.mark.parametrize("side", [12, 32])
def test_a_fixed_view_shows_the_size_of_the_input(side):
    """Larger pictures may run too, as a larger batch."""

    def forward(m, x):
        return m.b(functional.max_pool2d(m.a(x), 2).view(-1, m.count))

    model = Net(forward, a=conv(3, 4), b=nn.Linear(side**2, 2), count=side**2)
    shrink_and_compare(halved(model), torch.randn(3, 3, side, side))
    assert model.count == side**2 // 2


def test_convolutions_with_computed_weights_keep_their_sizes_true():
    def forward(m, x):
        y = m.grouped(m.a(x)) * m.grouped.weight.size(2)
        return m.b(m.normed(m.c(y)))

    normed = nn.utils.parametrizations.weight_norm(conv(4, 4, groups=2))
    layers = {"grouped": conv(8, 8, groups=2), "c": conv(8, 4), "normed": normed, "b": conv(4, 2)}
    model, x = Net(forward, a=conv(3, 8), **layers), torch.randn(2, 3, 4, 4)
    with pytest.warns(UserWarning, match="_WeightNorm"):
        halved(model, x)
    masked = model(x)
    torch.testing.assert_close(secateur.shrink(model, x)(x), masked)
    assert (model.grouped.in_channels, model.grouped.out_channels) == (4, 4)


def test_a_layer_that_the_example_misses_is_named():
    def forward(m, x):
        return m.b(m.large(m.a(x)) if x.size(-1) > 100 else m.a(x))

    model = Net(forward, a=conv(3, 4), large=conv(4, 4), b=conv(4, 2))
    zero(model.a, [0])
    with pytest.raises(secateur.Error, match='does not reach "large", so give an example'):
        secateur.shrink(model)
    with pytest.warns(UserWarning, match='does not reach "large"'):
        secateur.shrink(model, torch.randn(1, 3, 4, 4))


def test_shapes_alone_do_not_cut_a_buffer_that_is_not_saved():
    model = between(lambda m, x: x * m.scale)
    model.register_buffer("scale", torch.rand(8), persistent=False)
    with pytest.raises(secateur.Error, match='"scale" is no part of the state_dict'):
        cut_to(wire(model), {"a.weight": [6, 4]})
    model.scale.fill_(2)
    cut_to(wire(model), {"a.weight": [6, 4]})
    assert model.scale.tolist() == [2] * 6


def test_other_inputs_are_guessed_or_asked_for():
    model, x = between(lambda _, x: x.mean(1)), torch.randn(2, 8, 4).double()
    with pytest.raises(secateur.Error, match="fails on the example"):
        secateur.shrink(model, torch.ones(3))
    shrink_and_compare(model, x)
    assert model.b.in_features == 6

    class Pair(nn.ModuleList):
        def forward(self, tokens, x):
            return self[2](self[0](tokens).sum(1) * self[1](x))

    model = Pair([nn.Embedding(5, 8), nn.Linear(3, 8), nn.Linear(8, 2)])
    assert secateur.shrink(halved(model))[0].embedding_dim == 4
    for read in (lambda x: x["left"] + x["right"], lambda x: torch.stack(x).sum(0) + x[1]):
        model = Net(lambda m, x, read=read: m.a(read(x)), a=between(lambda _, x: x))
        assert secateur.shrink(model).a.b.in_features == 6
    model = Net(lambda m, x: m.a(x["nested"]["features"]), a=between(lambda _, x: x))
    with pytest.raises(secateur.Error, match="give an example"):
        secateur.shrink(model)
    assert secateur.shrink(model, {"x": {"nested": {"features": x}}}).a.b.in_features == 6


def test_couple_spares_what_cannot_go_and_keeps_its_quantization():
    layers = [nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)]
    model = nn.Sequential(*layers)
    recipe = {"rules": [{"by": "l1", "sparsity": 0.5, "quantize": {"bits": 8}}]}
    with pytest.warns(UserWarning, match='"0.weight" are not pruned.*LayerNorm "1"'):
        pruner = secateur.Pruner(model, secateur.couple(model, recipe))
    pruner.next_round()
    assert (set(pruner.masks()), len(pruner.convert())) == ({"2.weight", "2.bias"}, 3)
    with pytest.raises(secateur.Error, match="round_weights"):
        secateur.shrink(model)
    pruner.round_weights()
    pruner.remove()
    shrink_and_compare(model, torch.randn(3, 4))
    assert size(model) == 40 + 16 + 36 + 10

    model = between(lambda m, x: x + m.p(x), p=nn.Linear(8, 8))
    recipe = {"rules": [*HALF["rules"], {"names": "p.weight", "exclude": True}]}
    assert not secateur.Pruner(model, secateur.couple(model, recipe)).masks()


def test_couple_spares_a_weight_normed_layer():
    first = nn.utils.parametrizations.weight_norm(nn.Linear(4, 8))
    model = nn.Sequential(first, nn.Linear(8, 8), nn.Linear(8, 2))
    with pytest.warns(UserWarning, match=r"not pruned.*_WeightNorm"):
        halved(model)
    assert (first.weight.all(), secateur.shrink(model)[1].out_features) == (True, 4)
    secateur.Pruner(first, HALF).next_round()
    with pytest.warns(UserWarning, match="stay.*_WeightNorm"):
        secateur.shrink(model)


def test_frames_that_were_folded_into_the_batch_are_flattened():
    def forward(m, x):
        clips = x.size(0)
        return m.b(m.a(x.flatten(0, 1)).view(clips, -1))

    model, x = Net(forward, a=conv(3, 4), b=nn.Linear(2 * 4 * 9, 2)), torch.randn(5, 2, 3, 3, 3)
    zero(model.a, [1])
    shrink_and_compare(model, x, x)
    assert model.b.in_features == 2 * 3 * 9


def test_subclasses_and_arguments_with_defaults():
    class Named(nn.Linear):
        pass

    class Scaled(nn.Linear):
        def forward(self, x):
            return functional.linear(x, 2 * self.weight, self.bias)

    class Model(nn.Sequential):
        def forward(self, x, gate=None):
            return super().forward(x if gate is None else gate * x)

    model, x = Model(Scaled(4, 4), Named(4, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    shrink_and_compare(halved(model), x)
    assert model[1].weight.shape == (2, 2)


def test_other_misuse_is_named():
    model = between(lambda _, x: x)
    with pytest.raises(secateur.Error, match=r'"c\.weight" matches no tensor'):
        secateur.shrink(model, exclude=["c.weight"])
    with pytest.raises(secateur.Error, match='"1" is TorchScript'):
        secateur.shrink(nn.Sequential(model, torch.jit.script(nn.ReLU())))
    prune.ln_structured(model.a, "weight", 0.5, 1, 0)
    with pytest.raises(secateur.Error, match=r"under torch\.nn\.utils\.prune"):
        secateur.shrink(model)
    prune.remove(model.a, "weight")
    with pytest.warns(UserWarning, match='Linear "a" shifts them'):
        secateur.shrink(model)
