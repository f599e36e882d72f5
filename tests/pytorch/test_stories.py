"""Pruning with real training, from end to end."""

import importlib

import pytest
import torch
from nets import (
    accuracy,
    assert_masked,
    assert_same,
    conv_net,
    copy_of,
    device_of,
    keep_of,
    loss_on,
    pictures,
    train,
)
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import secateur

LOTTERY = [{"prune_iterations": 5, "sparsity": 0.86, "op_types": ["default"]}]
WEIGHTS = ["0.weight", "3.weight", "6.weight", "8.weight"]


def test_taylor_on_an_agp_schedule_with_masks_wherever_the_weights_are(device):
    model = conv_net()
    train(model, torch.optim.Adam(model.parameters(), 3e-3), 20)
    pruner = secateur.Pruner(
        model,
        [{"sparsity": 0.75, "op_names": ["3"]}],
        by="taylor",
        schedule={"curve": "agp", "rounds": 3},
    )
    for round_, place in enumerate([torch.device("cpu"), device, torch.device("cpu")], 1):
        weight = model.to(place)[3].weight
        weight.data = weight.data.clone()  # a move, even where there is one device
        before, scores = weight.detach().clone(), 0
        for batch in range(4):
            model.zero_grad()
            loss_on(model, batch).backward()
            pruner.accumulate()
            scores += (weight.detach() * weight.grad).double().square().cpu()
        assert_same(weight, before)
        report = pruner.next_round()
        assert report.pruned == round(0.75 * (1 - (1 - round_ / 3) ** 3) * weight.numel())
        keep = keep_of(pruner)["3.weight"]
        assert scores[~keep].max() <= scores[keep].min() * (1 + 1e-5)
        assert pruner.masks()["3.weight"].device == str(place) == str(pruner.device)
        train(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), 5)
        assert_masked(pruner)
    assert pruner.is_finished
    assert accuracy(model) > 0.95


class Replicated(nn.Module):
    """Runs each half of a batch through a replica from PyTorch's own `replicate`, whose copying to
    GPUs is replaced by copying on the spot."""

    def __init__(self, module, monkeypatch):
        super().__init__()
        self.module = module
        self.source = importlib.import_module("torch.nn.parallel.replicate")
        monkeypatch.setattr(self.source, "_get_device_index", lambda index, _: index)
        monkeypatch.setattr(
            self.source,
            "_broadcast_coalesced_reshape",
            lambda tensors, places, detach: [
                [t.clone() if i else t.view_as(t) for t in tensors] for i in places
            ],
        )

    def forward(self, x):
        replicas = self.source.replicate(self.module, [0, 1])
        assert not list(replicas[1].parameters())
        return torch.cat([one(part) for one, part in zip(replicas, x.chunk(2), strict=True)])


@pytest.mark.parametrize("wrap", ["bare", "data_parallel", "replicas"])
@pytest.mark.parametrize("by", ["level", "fpgm"])
def test_a_lottery_ticket_with_adam_is_found_and_exported(wrap, by, device, monkeypatch, tmp_path):
    bare = conv_net().to(device)
    if wrap == "data_parallel" and device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("the wrapper would move the model")
    model = nn.DataParallel(bare) if wrap == "data_parallel" else bare
    # Whole filters of the last layer are its classes.
    config_list = LOTTERY + ([{"exclude": True, "op_names": ["8"]}] if by == "fpgm" else [])
    pruner = secateur.Pruner(model, config_list, by=by)
    model = Replicated(bare, monkeypatch) if wrap == "replicas" else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    original = copy_of(bare)
    pruner.set_rewind_point()
    for round_ in range(1, 6):
        train(model, optimizer, 6)
        pruner.next_round()
        pruner.rewind()
        keep = keep_of(pruner)
        assert_same(bare.state_dict(), {k: v.cpu() * keep.get(k, 1) for k, v in original.items()})
        assert not optimizer.state
        for name in keep.keys() & set(WEIGHTS):
            units = keep[name].flatten(1).any(1) if by == "fpgm" else keep[name]
            assert (~units).sum() == round((1 - 0.14 ** (round_ / 5)) * units.numel())
    train(model, optimizer, 50)
    assert_masked(pruner)
    assert accuracy(model) > 0.8

    save_file(bare.state_dict(), tmp_path / "model.safetensors")
    torch.save(pruner.export_masks(), tmp_path / "masks.pt")
    plain = conv_net().to(device)
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    for name, masks in torch.load(tmp_path / "masks.pt").items():
        prune.custom_from_mask(plain.get_submodule(name), "weight", masks["weight"])
    images, _ = pictures(0, device=device)
    assert_same(plain.eval()(images), bare.eval()(images))


def test_replicas_under_qat_give_the_gradients_of_the_module(device, monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 4)).to(device)
    rule = {"sparsity": 0.5, "quantize": {"bits": 3}, "quantize_activations": {}}
    pruner = secateur.Pruner(model, {"rules": [rule]})
    pruner.next_round()
    images, labels = pictures(0, device=device)
    model(images)
    pruner.set_observing(False)
    wrappers = [Replicated(model, monkeypatch)]
    if device.type == "cuda":
        monkeypatch.undo()
        wrappers = [nn.DataParallel(model)]
    found = [
        torch.autograd.grad(functional.cross_entropy(one(images), labels), list(model.parameters()))
        for one in (model, *wrappers)
    ]
    torch.testing.assert_close(*found)
    assert not found[1][0][model[1].weight == 0].any()


def test_late_rewinding_restores_adam_and_the_control_draws_new_weights(device):
    model = conv_net().to(device)
    pruner = secateur.Pruner(model, LOTTERY)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 3)
    pruner.set_rewind_point(on_host=True)
    weight, state = model[3].weight, optimizer.state[model[3].weight]
    early = weight.detach().clone(), state["exp_avg_sq"].clone()
    train(model, optimizer, 3)
    pruner.next_round()
    pruner.rewind()
    keep = keep_of(pruner)["3.weight"].to(device_of(model))
    assert_same((weight, state["exp_avg_sq"]), tuple(one * keep for one in early))
    assert state["step"] == model[1].num_batches_tracked == 3
    pruner.rewind(seed=1)
    assert_masked(pruner)
    assert (weight == early[0])[keep].float().mean() < 0.01
    assert weight[keep].std().item() == pytest.approx(early[0].std().item(), rel=0.05)
