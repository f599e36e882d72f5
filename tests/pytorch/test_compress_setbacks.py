"""`compress` with too little data, with bad input, and when it is stopped."""

import collections
import copy
import os
import re
import shutil
import signal
import tempfile

import pytest
import torch
from nets import (
    Residual,
    assert_same,
    compressed,
    copy_of,
    correlated,
    keep_of,
    language_model,
    residual_net,
    zeros_in,
)
from torch import nn

import secateur
from secateur._journal import Journal

RECIPE = {"rules": [{"sparsity": 0.5, "quantize": {"bits": 4}, "correct": True}]}


@pytest.fixture(autouse=True)
def _own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_few_tokens_and_dead_inputs_are_in_the_report():
    layer, x = nn.Linear(12, 6), correlated(5, 12)
    x[:, :2] = 0
    report = compressed(layer, [x], sparsity=0.5).report["weight"]
    assert report.note == "only 5 tokens, so damped further; 2 dead inputs"
    assert report.error < report.plain_error
    assert zeros_in(layer.weight) == 0.5


@pytest.mark.parametrize("rule", [{}, {"by": "wanda", "correct": False}])
def test_a_layer_that_is_never_called_keeps_its_largest_weights(rule):
    model = Residual()
    model.spare = nn.Linear(4, 4)
    before = model.spare.weight.detach().clone()
    with pytest.warns(UserWarning, match=r'1 of 3 .* "spare\.weight" \(saw no input'):
        report = compressed(model, [correlated(50, 12)], sparsity=0.5, **rule).report
    assert [name for name, one in report.items() if one.fell_back] == ["spare.weight"]
    assert_same(model.spare.weight, before * (before.abs() > before.abs().median()))


def test_an_expert_that_saw_nothing_keeps_its_largest_weights():
    model = language_model("Mixtral", num_local_experts=4, num_experts_per_tok=1)
    experts, used = model.model.layers[0].mlp.experts, set()
    experts.register_forward_pre_hook(lambda _, args: used.update(args[1].flatten().tolist()))
    before = experts.down_proj.detach().clone()
    with pytest.warns(UserWarning, match="saw no input"):
        pruner = compressed(model, [torch.tensor([[3, 4]])], names="*.experts.*", sparsity=0.5)
    for idle in set(range(4)) - used:
        own = before[idle]
        assert_same(experts.down_proj[idle], own * (own.abs() > own.abs().median()))
        assert all(f"expert {idle}: saw no input" in one.note for one in pruner.report.values())


def test_sums_that_overflow_leave_plain_rounding():
    layer = nn.Linear(12, 6)
    expected = secateur.fake_quantize(layer.weight.detach(), bits=4)
    with pytest.warns(UserWarning, match="would not factor"):
        compressed(layer, [correlated(50, 12) * 1e25], quantize={"bits": 4})
    assert_same(layer.weight, expected)


def test_a_weight_that_no_solver_takes_is_named():
    model = nn.Sequential(nn.ConvTranspose1d(4, 4, 2), nn.Conv1d(4, 4, 2))
    with pytest.warns(UserWarning, match=r'"0\.weight" .*transposed_convolution'):
        pruner = compressed(model, [correlated(8, 4, 10)], sparsity=0.5)
    assert not pruner.report["1.weight"].fell_back
    assert zeros_in(model[0].weight) == 0.5


def assert_untouched(model, before):
    torch.testing.assert_close(copy_of(model), before, rtol=0, atol=0, equal_nan=True)
    assert not secateur.Pruner.of(model)
    for one in model.modules():
        assert one.training
        assert not one._forward_hooks and not one._forward_pre_hooks
        assert vars(one).keys().isdisjoint({"_call_impl", "weight"})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda model, x: x[45].fill_(torch.nan), r'"0\.up\.weight" is NaN .* batch 1'),
        (lambda model, x: model[1].up.bias.data.fill_(torch.nan), r'"1\.down\.weight" is NaN'),
        (lambda model, x: model[2].up.weight.data[3].fill_(torch.inf), r'"2\.up\.weight"'),
    ],
)
def test_nan_names_the_layer_and_changes_nothing(spoil, cause):
    model, x = residual_net(3), correlated(60, 12)
    spoil(model, x)
    before = copy_of(model)
    with pytest.raises(secateur.NanError, match=cause):
        secateur.compress(model, RECIPE, x.split(30), progress=False)
    assert_untouched(model, before)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"batches": []}, "no batches"),
        ({"batches": torch.ones(3, 12)}, "is one batch"),
        ({"batches": ["some text"]}, "batch 0 is a str"),
        ({"solver": {"dampng": 0.1}}, 'no option "dampng"'),
        ({"solver": {"admm_steps": 0.5}}, "admm_steps cannot be 0.5"),
        ({"solver": {"aim": 2}}, "aim is 2"),
        ({"device": "gpu"}, 'cannot use the device "gpu"'),
        ({"device": "meta"}, 'not for "meta"'),
        ({"recipe": {"rules": [{"names": "nothing", "sparsity": 0.5}]}}, "nothing"),
        ({"recipe": {"rules": [{"by": "taylor", "sparsity": 0.5}]}}, "gradient"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(tmp_path, given, cause):
    model = residual_net(2)
    before, usual = copy_of(model), {"recipe": RECIPE, "batches": [correlated(30, 12)]}
    with pytest.raises(secateur.Error, match=cause):
        secateur.compress(model, **usual | given, progress=False)
    assert_untouched(model, before)
    assert not list(tmp_path.glob("secateur-*"))


def test_a_model_with_a_pruner_is_refused():
    model = residual_net(1)
    pruner = compressed(model, [correlated(30, 12)], sparsity=0.5)
    with pytest.raises(secateur.Error, match="has a pruner"):
        compressed(model, [correlated(30, 12)], sparsity=0.75)
    assert secateur.Pruner.of(model) == (pruner,)


def stop_at(patch, block, stop):
    """When the results of that block are about to be written."""
    add = Journal.add
    patch.setattr(
        Journal, "add", lambda own, n, found: stop() if n == block else add(own, n, found)
    )


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("block", [0, 1, 3])
@pytest.mark.parametrize("rule", [{}, {"by": "wanda"}, {"by": "random"}])
def test_after_a_kill_it_goes_on_to_the_same_weights(tmp_path, monkeypatch, block, rule):
    model, batches = residual_net(4), correlated(60, 12).split(30)
    recipe, twin = {"rules": [RECIPE["rules"][0] | rule]}, copy.deepcopy(model)
    expected = secateur.compress(twin, recipe, batches, progress=False)
    if (child := os.fork()) == 0:
        try:
            stop_at(monkeypatch, block, lambda: signal.raise_signal(signal.SIGKILL))
            secateur.compress(model, recipe, batches, work_folder=tmp_path / "w", progress=False)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    add, solved = Journal.add, []
    monkeypatch.setattr(Journal, "add", lambda *own: solved.append(own[1]) or add(*own))
    pruner = secateur.compress(model, recipe, batches, work_folder=tmp_path / "w", progress=False)
    assert solved == list(range(block, 4))
    assert_same(copy_of(model), copy_of(twin))
    assert_same(keep_of(pruner), keep_of(expected))
    assert pruner.report == expected.report


def test_an_interrupt_names_the_folder_to_go_on_from(monkeypatch):
    model, batches = residual_net(3), [correlated(60, 12)]
    before, twin = copy_of(model), copy.deepcopy(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as caught:
        stop_at(patch, 2, interrupt)
        secateur.compress(model, RECIPE, batches, progress=False)
    assert_untouched(model, before)
    folder = re.search("work_folder='(.*)'", caught.value.__notes__[0])[1]
    secateur.compress(model, RECIPE, batches, work_folder=folder, progress=False)
    secateur.compress(twin, RECIPE, batches, progress=False)
    assert_same(copy_of(model), copy_of(twin))


def test_a_work_folder_serves_only_its_own_work(tmp_path):
    model, x, folder = residual_net(2), correlated(60, 12), tmp_path / "work"
    usual = {"recipe": RECIPE, "batches": [x], "work_folder": folder, "progress": False}
    secateur.compress(copy.deepcopy(model), **usual)
    nudged, longer = copy.deepcopy(model), copy.deepcopy(model).append(nn.ReLU())
    nudged[1].down.weight.data[5, 5] += 1
    for other in [
        {"model": nudged},
        {"model": longer},
        {"batches": [x[1:]]},
        {"recipe": {"rules": [{"sparsity": 0.5}]}},
        {"solver": {"aim": 0}},
    ]:
        with pytest.raises(secateur.Error, match="work for another model, recipe or batches"):
            secateur.compress(**{"model": model} | usual | other)
    with pytest.raises(secateur.Error, match="has other files"):
        secateur.compress(model, **usual | {"work_folder": tmp_path})
    os.truncate(folder / "stage-0.pt", 100)
    with pytest.raises(secateur.Error, match=r"stage-0\.pt is damaged; delete it"):
        secateur.compress(model, **usual)
    (folder / "stage-0.pt").unlink()
    assert len(secateur.compress(model, **usual).report) == 4


def test_a_disk_without_room_is_refused_before_the_work(monkeypatch):
    usage = collections.namedtuple("usage", "free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(100))
    with pytest.raises(secateur.Error, match="name a work_folder on another disk"):
        compressed(residual_net(2), [correlated(30, 12)], sparsity=0.5)
