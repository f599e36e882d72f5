"""Run by torchrun, with gloo. Each rank trains on its own data. The argument is a shared folder."""

import contextlib
import copy
import datetime
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from nets import IS_OLDEST_TORCH, assert_same, keep_of, loss_on, pictures
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import secateur

FOLDER = Path(sys.argv[1])
QAT = {"quantize": {"bits": 6}, "quantize_activations": {"observer": "moving_average", "rate": 0.3}}


def recipe(by="taylor", curve="agp", share=0.7):
    rule = {"by": by, "global": share, "max_sparsity": 0.75, **QAT}
    return {"rules": [rule], "schedule": {"curve": curve, "end": 6, "every": 2}}


def net(seed=0):
    """Sizes do not divide by the ranks, and the convolution leaves one of four with nothing."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(180, 11), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(11, 4))


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    # On the CPU, PyTorch 2.6's autograd takes a second gathering for a write, even with no pruner.
    fully_shard(model[3], mesh=mesh, reshard_after_forward=not IS_OLDEST_TORCH)
    return fully_shard(model, mesh=mesh)


def full(tensors):
    return {name: getattr(t, "full_tensor", t.detach)().clone() for name, t in tensors.items()}


def assert_equal_on_all_ranks(value):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, value)
    assert_same(value, everyones[0])


def masks_of(pruner):
    return full(pruner.export_masks("torch"))


def train(model, pruner, optimizer, last, lottery=False):
    while pruner.steps < last:
        optimizer.zero_grad()
        loss_on(model, 100 * dist.get_rank() + pruner.steps).backward()
        pruner.accumulate()
        optimizer.step()
        if rewound := pruner.step() and lottery:
            pruner.rewind()
        assert pruner.is_same_on_all_ranks()
        masks, weights = masks_of(pruner), full(pruner.model.state_dict())
        scales = [one.scales for one in pruner.activation_params().values()]
        assert len(scales) == (0 if rewound else 3)
        assert_equal_on_all_ranks((masks, weights, scales))
        assert not any(weights[name[:-5]][mask == 0].any() for name, mask in masks.items())


def check_training(wrap, first, made_before):
    """AGP on Taylor scores, and then a lottery. DDP's replicas may start from different weights."""
    for lottery in (False, True):
        model = net(dist.get_rank() if wrap is DistributedDataParallel else 0)
        given = recipe("level", "lottery") if lottery else recipe()
        wrapped = wrap(model) if first else None
        pruner = secateur.Pruner(wrapped or model, given)
        if made_before and not lottery:
            pruner.remove()
            model = copy.deepcopy(made_before)
            (pruner,) = secateur.Pruner.of(model)
        pruner.set_rewind_point()
        wrapped = wrapped or wrap(model)
        original = full(model.state_dict())
        train(wrapped, pruner, torch.optim.Adam(model.parameters(), 0.01), 6, lottery)
        masks = masks_of(pruner)
        assert sum(int((one == 0).sum()) for one in masks.values()) == round(0.7 * 2069)
        if lottery:
            expected = {name: one * masks.get(f"{name}_mask", 1) for name, one in original.items()}
            assert_same(full(model.state_dict()), expected)


def check_shards_against_one_process():
    given = {
        "rules": [
            {"global": 0.6, "quantize": {"bits": 3}},
            {"names": "0.weight", "by": "l2", "sparsity": 0.4},
        ]
    }
    plain, model = net(), net()
    for one in (*plain.parameters(), *model.parameters()):
        one.data = one.data.mul(40).round()  # many ties
    alone = secateur.Pruner(plain, given, distributed=False)
    pruner = secateur.Pruner(sharded(model), given)
    with torch.no_grad():
        model.eval()(pictures(0)[0])  # leaves gathered parameters behind
    assert pruner.next_round() == alone.next_round()
    assert_same(masks_of(pruner), alone.export_masks("torch"))
    assert_same(model(pictures(0)[0]), plain.eval()(pictures(0)[0]))
    assert_same(pruner.convert()["3.weight"].codes, alone.convert()["3.weight"].codes)
    pruner.load_state_dict(pruner.state_dict())
    assert_same(masks_of(pruner), alone.export_masks("torch"))
    pruner.import_masks(alone.export_masks())
    assert_same(masks_of(pruner), alone.export_masks("torch"))


def check_regrowth(wrap, by):
    """Against one process that is given the ranks' averaged gradients and their weights."""
    given = {"rules": [{"sparsity": 0.7, "regrow": {"by": by, "every": 2, "end": 9}}]}
    plain, model = net(), net()
    alone = secateur.Pruner(plain, given, distributed=False)
    wrapped = wrap(model)
    pruner, optimizer = secateur.Pruner(wrapped, given), torch.optim.Adam(model.parameters(), 0.01)
    for step in range(4):
        optimizer.zero_grad()
        loss_on(wrapped, 100 * dist.get_rank() + step).backward()
        gradients = full({name: one.grad for name, one in model.named_parameters()})
        optimizer.step()
        plain.load_state_dict(full(model.state_dict()))
        for name, one in plain.named_parameters():
            one.grad = gradients[name]
        report = pruner.step()
        assert report == alone.step()
        assert_same(masks_of(pruner), alone.export_masks("torch"))
    assert report.regrown > 0


def check_calibration_against_one_process(**rule):
    given = {"rules": [rule]}
    plain, model = net(), sharded(net())
    alone, pruner = secateur.Pruner(plain, given, distributed=False), secateur.Pruner(model, given)
    with torch.no_grad(), alone.calibrating(), pruner.calibrating():
        model(pictures(dist.get_rank(), 2)[0])
        for rank in range(dist.get_world_size()):
            plain(pictures(rank, 2)[0])
    assert pruner.next_round() == alone.next_round()
    assert_same(masks_of(pruner), alone.export_masks("torch"))


def check_errors():
    last = dist.get_world_size() - 1
    is_last = dist.get_rank() == last
    with pytest.raises(secateur.Error, match="the same recipe"):
        secateur.Pruner(net(), recipe(share=0.6 if is_last else 0.7))
    with pytest.raises(secateur.Error, match=f"on rank {last}: .*from 0 to 1"):
        secateur.Pruner(net(), recipe(share=7 if is_last else 0.7))
    model = sharded(net())
    pruner = secateur.Pruner(model, recipe("level"))
    if is_last:
        model[3].weight.data.to_local()[-1, -1] = torch.nan
    with pytest.raises(secateur.NanError, match=f'on rank {last}: .*1979 of tensor "3.weight"'):
        pruner.next_round()
    assert all(keep.all() for keep in keep_of(pruner).values())
    model = net()
    pruner = secateur.Pruner(model, {"rules": [{"by": "apoz", "sparsity": 0.5}]})
    with pytest.raises(secateur.Error, match=f"on rank {last}: the output"), pruner.calibrating():
        model(pictures(0, 2)[0] * (torch.inf if is_last else 1))


def check_uneven_calls():
    """Rank r makes r passes between two steps, so rank 0 makes none."""
    for observer in ("minmax", "mse", "moving_average"):
        rule = {"by": "wanda", "per_row": 0.5, "quantize_activations": {"observer": observer}}
        model, plain = net()[:1], net()[:1]
        pruner = secateur.Pruner(model, {"rules": [rule]})
        alone = secateur.Pruner(plain, {"rules": [rule]}, distributed=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            with contextlib.ExitStack() as stack:
                for one in (pruner, alone) if step == 2 else ():
                    stack.enter_context(one.calibrating())
                for rank in range(dist.get_world_size()):
                    for images in (pictures(10 * rank + i, 2)[0] * (step + 1) for i in range(rank)):
                        for one in (plain, model) if rank == dist.get_rank() else (plain,):
                            one(images)
            if step < 2:
                optimizer.step()
            scales = [one.activation_params()["0.weight"].scales for one in (pruner, alone)]
            assert_equal_on_all_ranks(scales[0])
            if observer != "moving_average":  # which depends on the order
                assert_same(*scales)
        assert pruner.next_round() == alone.next_round()
        assert_same(masks_of(pruner), masks_of(alone))

    wrapped = DistributedDataParallel(model := net())
    pruner = secateur.Pruner(model, recipe("level"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wrapped.join():
        for step in range(1 + dist.get_rank()):
            loss_on(wrapped, step).backward()
            optimizer.step()
    pruner.next_round()
    assert_equal_on_all_ranks([one.scales for one in pruner.activation_params().values()])


def check_flat_parameters():
    for use_orig_params in (False, True):
        model = net()
        dense = copy.deepcopy(model.state_dict())
        pruner = secateur.Pruner(model, {"rules": [{"sparsity": 0.5, "quantize": {}}]})
        pruner.next_round()
        expected, images = model.eval()(pictures(0)[0]), pictures(0)[0]
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model[3] = FullyShardedDataParallel(model[3], **options)
        wrapped = FullyShardedDataParallel(model, **options)
        optimizer = torch.optim.Adam(wrapped.parameters(), 0.01)
        for step in range(2):
            loss_on(wrapped.train(), step).backward()
            optimizer.step()
        with FullyShardedDataParallel.summon_full_params(wrapped):
            keep, state = keep_of(pruner), dict(wrapped.named_parameters())
            assert_same({name: state[name] != 0 for name in keep}, keep)
        wrapped.load_state_dict(dense)
        assert_same(wrapped.eval()(images), expected)
        pruner.remove()


def check_zero_redundancy():
    models = net(), net(1)
    first, second = (ZeroRedundancyOptimizer(one.parameters(), torch.optim.Adam) for one in models)
    pruner = secateur.Pruner(models[0], recipe())
    train(wrapped := DistributedDataParallel(models[0]), pruner, first, 2)
    pruner.save(FOLDER / "zero", first)
    loaded = secateur.Pruner.load(FOLDER / "zero", models[1], second)
    train(wrapped, pruner, first, 4)
    train(DistributedDataParallel(models[1]), loaded, second, 4)
    assert_same(*(one.state_dict() for one in models))


def check_writing_shards():
    for is_sharded_first in (False, True):
        model, plain = sharded(net()) if is_sharded_first else net(), net()
        secateur.Pruner(model, {"rules": [{"sparsity": 0.5}]}).next_round()
        plain.load_state_dict(full(model.state_dict()))
        for weight in list((model if is_sharded_first else sharded(model)).parameters()):
            with torch.no_grad():
                weight.add_(weight == 0)
        assert_same(model(pictures(0)[0]), plain(pictures(0)[0]))


def check_lightning():
    import lightning
    from torch.utils.data import DataLoader, TensorDataset

    from secateur.lightning import PruningCallback, QuantizationCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(dist.get_rank())

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            scales = [one.scales for one in callbacks[1].pruner.activation_params().values()]
            assert_equal_on_all_ranks((callbacks[0].pruner.export_masks("torch"), scales))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    config_list = [{"prune_iterations": 2, "sparsity": 0.75, "op_types": ["default"]}]
    callbacks = [PruningCallback(config_list, by="taylor", rewind=0), QuantizationCallback()]
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=dist.get_world_size(),
        max_epochs=3,
        callbacks=callbacks,
        default_root_dir=FOLDER,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module := Module(), DataLoader(TensorDataset(*pictures(0, 128)), 32))
    assert (module.net[3].weight == 0).float().mean() == 0.75
    assert_equal_on_all_ranks(module.state_dict())


def check_trainer():
    from test_trainer import BEST, UP, QuantizationCallback, pruning, ranges_of, trainer_for

    ends = []
    for checkpoint in (None, str(FOLDER / "trainer/checkpoint-3")):
        callbacks = [pruning(4, 2, by="taylor"), QuantizationCallback()]
        trainer = trainer_for(FOLDER / "trainer", callbacks, ddp_backend="gloo", **BEST)
        trainer.train(checkpoint)
        assert isinstance(trainer.model_wrapped, DistributedDataParallel)
        ends.append((trainer.model.state_dict(), ranges_of(callbacks[1])))
    assert_same(*ends)
    assert (ends[0][0][UP] == 0).float().mean() == pytest.approx(0.8, abs=0.002)
    assert_equal_on_all_ranks(ends[0])


def save():
    model = sharded(net())
    pruner, optimizer = secateur.Pruner(model, recipe()), torch.optim.Adam(model.parameters(), 0.01)
    pruner.set_rewind_point()
    train(model, pruner, optimizer, 3)
    pruner.save(FOLDER / "run", optimizer)
    state = masks_of(pruner), full(model.state_dict()), full(optimizer.state[model[3].weight])
    if dist.get_rank() == 0:
        torch.save(state, FOLDER / "expected")


def resume(wrap):
    wrapped = wrap(model := net(1))
    optimizer = torch.optim.Adam(model.parameters())
    pruner = secateur.Pruner.load(FOLDER / "run", wrapped, optimizer)
    state = masks_of(pruner), full(model.state_dict()), full(optimizer.state[model[3].weight])
    assert_same(state, torch.load(FOLDER / "expected"))
    train(wrapped, pruner, optimizer, 6)
    pruner.rewind()
    keep = masks_of(pruner)["3.weight_mask"]
    assert_same(full(model.state_dict())["3.weight"], net()[3].weight * keep)


def main():
    if IS_OLDEST_TORCH:  # its FSDP2 is for GPUs alone, for want of these
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    early = net()
    secateur.Pruner(early, recipe())  # before there is a process group
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    secateur.set_num_threads(1)
    if sys.argv[2] == "save":
        save()
        check_shards_against_one_process()
        check_calibration_against_one_process(by="wanda", per_row=0.5)
        check_calibration_against_one_process(by="apoz", sparsity=0.5)
        check_errors()
        check_uneven_calls()
    else:
        for wrap in (sharded, DistributedDataParallel):
            resume(wrap)
            for by in ("rigl", "set"):
                check_regrowth(wrap, by)
            for first in (True, False):
                check_training(wrap, first, None if first else early)
        check_flat_parameters()
        check_zero_redundancy()
        check_writing_shards()
        check_lightning()
        check_trainer()
    dist.barrier()  # gloo aborts if Python exits while its threads are freeing tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
