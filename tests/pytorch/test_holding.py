"""Masks hold whoever writes the weights, and wherever the tensors go."""

import copy
import gc
import io
import pickle

import pytest
import torch
from nets import assert_same, half_pruned, mlp, zeros_in
from torch import nn
from torch.nn.utils import parametrizations, parametrize, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import secateur


def in_place(model, dense):
    with torch.no_grad():
        for own, values in zip(list(model.parameters()), dense.values(), strict=True):
            own.copy_(values)


def through_data(model, dense):
    for own, values in zip(list(model.parameters()), dense.values(), strict=True):
        own.data.copy_(values)


def one_element(model, dense):
    row, column = (model[2].weight == 0).nonzero()[-1]
    model[2].weight.data[row, column] = 5


def through_numpy(model, dense):
    for own, values in zip(list(model.parameters()), dense.values(), strict=True):
        own.detach().numpy()[...] = values.numpy()


def through_an_old_alias(model, dense):
    alias = model[2].weight.data
    row, column = (model[2].weight == 0).nonzero()[-1]
    model(torch.ones(8))
    alias[row, column] = 5


WRITERS = [
    lambda model, dense: model.load_state_dict(dense),
    lambda model, dense: model.load_state_dict(dense, assign=True),
    lambda model, dense: model[0].load_state_dict({"weight": dense["0.weight"]}, strict=False),
    lambda model, dense: setattr(model[0], "weight", nn.Parameter(dense["0.weight"])),
    lambda model, dense: vector_to_parameters(
        torch.cat([one.flatten() for one in dense.values()]), list(model.parameters())
    ),
    *(in_place, through_data, one_element, through_numpy, through_an_old_alias),
]


def through_pickle(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def saved(model, x):
    plain = mlp(seed=1)
    plain.load_state_dict(model.state_dict())
    return plain(x)


READERS = {
    "call": lambda model, x: model(x),
    "forward": lambda model, x: model.forward(x),
    "state_dict": saved,
    "copy": lambda model, x: copy.deepcopy(model)(x),
    "pickle": lambda model, x: through_pickle(model)(x),
}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("read", READERS)
def test_a_model_is_masked_whoever_wrote_it(write, read):
    model, x = mlp(), torch.randn(4, 8)
    dense = copy.deepcopy(model.state_dict())
    half_pruned(model)
    expected = model(x)
    write(model, dense)
    assert_same(READERS[read](model, x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compiled_exported_and_scripted_models_are_masked():
    model, x = mlp(), torch.randn(4, 8)
    dense = copy.deepcopy(model.state_dict())
    half_pruned(model)
    expected = model(x)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    readers = [compiled] * 3 + [
        lambda x, strict=strict: torch.export.export(model, (x,), strict=strict).module()(x)
        for strict in (False, True)
    ]
    if hasattr(torch.jit, "script"):
        readers.append(lambda x: torch.jit.script(model)(x))
    for read in readers:
        through_data(model, dense)
        assert_same(read(x), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize("make", [mlp, lambda: mlp()[0]], ids=["nested", "bare"])
def test_a_copy_holds_its_own_masks(duplicate, make):
    model = make()
    half_pruned(model)
    twin = duplicate(model)
    next(twin.parameters()).data.fill_(1)
    assert_same(next(twin.parameters()), (next(model.parameters()) != 0).float())


def test_a_copy_of_a_parametrized_layer_holds_its_own_masks():
    half_pruned(layer := parametrizations.weight_norm(nn.Linear(8, 8)))
    twin = copy.deepcopy(layer)
    twin.parametrizations.weight.original1.data.fill_(1)
    assert_same(twin.weight == 0, layer.weight == 0)


def test_reading_masks_nothing_and_lent_weights_are_not_touched(monkeypatch):
    model, other, x = mlp(), mlp(seed=1), torch.randn(4, 8)
    pruner = half_pruned(model)
    optimizer = torch.optim.Adam(model.parameters())
    gc.collect()  # the pruners of earlier tests
    monkeypatch.setattr(secateur._native.Pruner, "mask_of", None)  # only a write would need it
    for _ in range(2):
        (model(x).sum() + model(x).sum()).backward()
        optimizer.step()
        pruner.step()
        model.state_dict()
    assert_same(torch.func.functional_call(model, dict(other.named_parameters()), x), other(x))
    assert zeros_in(other[0].weight) == 0


def test_a_part_is_pickled_alone_and_a_removed_pruner_leaves_nothing():
    model = mlp()
    before = {key: type(value) for key, value in vars(model[0]).items()}
    pruner = half_pruned(model, quantize=None)
    assert b"secateur" not in pickle.dumps(model[0])
    pruner.remove()
    half_pruned(model, quantize={}, quantize_activations={}).remove()
    assert {key: type(value) for key, value in vars(model[0]).items()} == before
    assert b"secateur" not in pickle.dumps(model)


class MasterCopies(torch.optim.Optimizer):
    def __init__(self, weights):
        self.weights = list(weights)
        super().__init__([one.detach().clone() for one in self.weights], {})

    def step(self):
        for master, weight in zip(self.param_groups[0]["params"], self.weights, strict=True):
            weight.data.copy_(master.sub_(weight.grad))


def test_an_optimizer_of_copies_leaves_masked_weights():
    model = mlp()
    weight, optimizer = model[0].weight, MasterCopies(model.parameters())
    half_pruned(model)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    assert zeros_in(weight) == 0.5
    with pytest.raises(secateur.Error, match="would undo the rewinding"):
        secateur.Pruner.of(model)[0].set_rewind_point(optimizer)


def test_masks_follow_a_layer_that_is_wrapped_or_renumbered(tmp_path):
    def rearranged(model):
        model[2] = nn.Sequential(nn.Identity(), model[2])
        return model.insert(0, nn.Linear(8, 8))

    model = mlp()
    pruner = half_pruned(model)
    pruner.set_rewind_point()
    expected = [one.clone() for one in (model[0].weight, model[2].weight)]
    optimizer = torch.optim.SGD(rearranged(model).parameters(), 0.1)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    assert [zeros_in(one.weight) for one in (model[0], model[1], model[3][1])] == [0, 0.5, 0.5]
    pruner.save(tmp_path / "run")
    other = rearranged(mlp(seed=1))
    loaded = secateur.Pruner.load(tmp_path / "run", other)
    assert loaded.masks() == pruner.masks()
    del other[0]
    loaded.rewind()
    assert_same([other[0].weight, other[2][1].weight], expected)


def test_masks_follow_a_weight_into_and_out_of_normalisation():
    model = mlp()
    pruner = half_pruned(model)
    for change in (
        parametrizations.weight_norm,
        lambda layer: parametrize.remove_parametrizations(layer, "weight"),
    ):
        change(model[0])
        model(torch.randn(4, 8)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        assert zeros_in(model[0].weight) == 0.5
    parametrizations.orthogonal(model[0])
    with pytest.raises(secateur.Error, match=r'parametrization now computes "0\.weight"'):
        pruner.apply()
    torch.optim.SGD(mlp().parameters()).step()  # another model is not concerned


@pytest.mark.parametrize("made_first", [False, True])
def test_an_average_has_the_masks_of_its_model(made_first):
    model = mlp()
    make = lambda: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))  # noqa: E731
    average = make() if made_first else None
    recipe = {"rules": [{"sparsity": 0.5}], "schedule": {"curve": "linear", "rounds": 2}}
    pruner = secateur.Pruner(model, recipe)
    average = average or make()
    for _ in range(2):
        average.update_parameters(model)
        pruner.next_round()
        average.update_parameters(model)
        assert_same(average.state_dict()["module.0.weight"] == 0, model[0].weight == 0)


GRADUAL = {"rules": [{"sparsity": 0.75}], "schedule": {"curve": "linear", "rounds": 3}}


@pytest.mark.parametrize("make", [mlp, lambda: parametrizations.weight_norm(mlp()[0])])
@pytest.mark.parametrize("masks_first", [False, True])
def test_going_back_to_an_earlier_round_loses_no_weight_in_either_order(make, masks_first):
    model = make()
    pruner = secateur.Pruner(model, GRADUAL)
    pruner.next_round()
    weights, state = copy.deepcopy(model.state_dict()), pruner.state_dict()
    masks = pruner.export_masks()
    for restore in (lambda: pruner.load_state_dict(state), lambda: pruner.import_masks(masks)):
        pruner.tighten()
        steps = [lambda: model.load_state_dict(weights), lambda: model.to("cpu"), restore]
        for step in steps[:: -1 if masks_first else 1]:
            step()
        assert_same(model.state_dict(), weights)


def test_a_hand_written_average_gets_the_masks_and_other_copies_keep_their_own():
    model = mlp()
    pruner = secateur.Pruner(model, GRADUAL)
    average, trained, shrunk, best = (copy.deepcopy(model) for _ in range(4))
    for round_ in range(3):
        pruner.next_round()
        if round_ == 0:
            in_place(best, model.state_dict())
        for key, weight in model.state_dict().items():
            average.state_dict()[key].lerp_(weight, 0.001)
            trained.state_dict()[key].sub_(0.01 * torch.randn_like(weight))
            shrunk.state_dict()[key].mul_(0.9)
    found = [zeros_in(one[0].weight) for one in (average, trained, shrunk, best)]
    assert found == [0.75, 0, 0, 0.25]


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = (tmp_path / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_flattened_weights_are_pruned_where_they_are_summoned(one_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = mlp()
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with pytest.raises(secateur.Error, match="summon_full_params"):
        half_pruned(wrapped)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        half_pruned(wrapped)
    wrapped(torch.randn(4, 8)).sum().backward()
    torch.optim.Adam(wrapped.parameters()).step()
    assert zeros_in(wrapped.state_dict()["0.weight"]) == 0.5
