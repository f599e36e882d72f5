"""Checkpoints that train on anywhere, and the format as other tools see it."""

import functools
import json
import struct
from pathlib import Path

import pytest
import safetensors
import torch
import xxhash
from nets import assert_masked, assert_same, conv_net, copy_of, device_of, loss_on
from safetensors.torch import load_file, save_file
from torch import nn

import secateur

GPUS = torch.cuda.device_count() if secateur.has_cuda else 0
OPTIMIZERS = {
    "adam": functools.partial(torch.optim.Adam, lr=0.01),
    "sgd": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.9),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.001, momentum=0.5, centered=True),
}
RECIPE = {
    "rules": [{"by": "taylor", "global": 0.7, "quantize": {}, "quantize_activations": {}}],
    "schedule": {"curve": "agp", "end": 6, "every": 2},
}


def noisy_net():
    return conv_net().insert(5, nn.Dropout(0.2))


def train_to(last, pruner, optimizer):
    while pruner.steps < last:
        optimizer.zero_grad()
        loss_on(pruner.model, pruner.steps).backward()
        pruner.accumulate()
        optimizer.step()
        pruner.step()


def saved_run(path, make_optimizer, device="cpu"):
    model = noisy_net().to(device)
    pruner, optimizer = secateur.Pruner(model, RECIPE), make_optimizer(model.parameters())
    train_to(3, pruner, optimizer)
    optimizer.param_groups[0]["lr"] /= 2
    pruner.save(path, optimizer)
    return pruner, optimizer


def checksum(path, metadata):
    """As the documentation gives it."""
    parts = [
        text.encode()
        for key in sorted(metadata.keys() - {"secateur.checksum"})
        for text in (key, metadata[key])
    ]
    for name, entry in sorted(safetensors.deserialize(path.read_bytes())):
        shape = struct.pack(f"<{len(entry['shape'])}Q", *entry["shape"])
        parts += [name.encode(), entry["dtype"].encode(), shape, entry["data"]]
    return str(functools.reduce(lambda seed, part: xxhash.xxh64_intdigest(part, seed), parts, 0))


def as_if_from_second_gpu(path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata["secateur.checksum"] == checksum(path, metadata)
    entries = json.loads(metadata["secateur.model"])
    for entry in entries:
        for part in () if entry["pinned"] else (entry, *entry.get("state", {}).values()):
            part["device"] = "cuda:1"
    metadata["secateur.model"] = json.dumps(entries)
    metadata["secateur.checksum"] = checksum(path, metadata)
    save_file({name: one.clone() for name, one in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        (None, "cuda:1"),
        ({"cuda:1": "cuda:0"}, "cuda:0"),
        ({"cuda:1": torch.device("cpu")}, "cpu"),
        ("cuda:0", "cuda:0"),
        ("cuda:2", "cuda:2"),
        ("auto", "cuda:0" if GPUS else "cpu"),
        ("cpu", "cpu"),
    ],
    ids=str,
)
def test_state_from_the_second_gpu_trains_on_under_each_placement(
    kind, placement, expected, tmp_path
):
    path = tmp_path / "run.safetensors"
    unbroken, optimizer = saved_run(path, OPTIMIZERS[kind], "cuda:1" if GPUS > 1 else "cpu")
    train_to(7, unbroken, optimizer)
    if GPUS < 2:
        as_if_from_second_gpu(path)

    model = noisy_net()
    optimizer = OPTIMIZERS[kind](model.parameters())
    if expected != "cpu" and int(expected[5:]) >= GPUS:
        with pytest.raises(secateur.Error, match=f"{expected}, but the devices present are cpu"):
            secateur.Pruner.load(path, model, optimizer, placement=placement)
        return
    pruner = secateur.Pruner.load(path, model, optimizer, placement=placement)
    assert str(device_of(model)) == str(pruner.device) == expected
    train_to(7, pruner, optimizer)
    assert_masked(pruner)
    assert pruner.is_finished
    if device_of(model).type == device_of(unbroken.model).type:
        assert_same(model.state_dict(), unbroken.model.state_dict())


def test_any_reader_finds_the_weights(tmp_path):
    pruner, optimizer = saved_run(tmp_path / "f", OPTIMIZERS["adam"])
    tensors = load_file(tmp_path / "f")
    assert_same(tensors["tensor/3.weight"], pruner.model[3].weight)
    assert_same(tensors["state/exp_avg/3.bias"], optimizer.state[pruner.model[3].bias]["exp_avg"])
    assert tensors["mask/3.weight"].numpy().tobytes() == pruner.masks()["3.weight"].to_bytes()


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    path = tmp_path / "f"
    pruner, _ = saved_run(path, OPTIMIZERS["adam"])
    wider = noisy_net()
    wider[9] = nn.Linear(50, 5)
    adam, sgd = OPTIMIZERS["adam"], OPTIMIZERS["sgd"]
    for model, make, cause in [
        (wider, adam, r'"9.weight" is torch.float32 \[5, 50\] but'),
        (noisy_net()[:8], adam, 'the model has no tensor "9.bias"'),
        (noisy_net(), sgd, "the optimizer is SGD but"),
        (noisy_net(), lambda all_: adam(list(all_)[1:]), "hold other parameters"),
    ]:
        before = copy_of(model)
        with pytest.raises(secateur.Error, match=cause):
            secateur.Pruner.load(path, model, make(model.parameters()))
        assert_same(model.state_dict(), before)
        assert secateur.Pruner.of(model) == ()
    with pytest.raises(secateur.Error, match=r'differs from this one in "9\.weight"'):
        secateur.Pruner(wider, RECIPE).load_state_dict(pruner.state_dict())
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))
    with pytest.raises(secateur.Error, match="is damaged"):
        secateur.Pruner.load(path, noisy_net())


def old_net():
    """As in the files of tests/data that version 0.1 wrote, after three steps of `step_old`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    model.register_buffer("table", torch.ones(2, 2))
    model.register_buffer("edges", torch.eye(2).to_sparse())
    return model


OLD_RECIPE = {"rules": [{"per_row": 0.5, "quantize": {}}], "schedule": {"curve": "agp", "end": 4}}


def step_old(pruner, optimizer, last):
    while pruner.steps < last:
        optimizer.zero_grad()
        pruner.model(torch.eye(4)).square().sum().backward()
        optimizer.step()
        if pruner.step() and pruner.steps == 1:
            pruner.set_rewind_point()


def test_what_version_0_1_saved_goes_on_as_an_unbroken_run():
    data = Path(__file__).parents[1] / "data"
    models = [old_net() for _ in range(3)]
    optimizers = [torch.optim.Adam(one.parameters(), 0.1) for one in models]
    unbroken = secateur.Pruner(models[0], OLD_RECIPE)
    step_old(unbroken, optimizers[0], 3)
    alone = secateur.Pruner(models[2], OLD_RECIPE)
    alone.load_state_dict(load_file(data / "python_pruner_v1.safetensors"))
    assert (alone.steps, alone.masks()) == (3, unbroken.masks())
    loaded = secateur.Pruner.load(data / "python_run_v1.safetensors", models[1], optimizers[1])
    for pruner, optimizer in zip((unbroken, loaded), optimizers, strict=False):
        step_old(pruner, optimizer, 4)
        pruner.rewind()
        step_old(pruner, optimizer, 6)
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
