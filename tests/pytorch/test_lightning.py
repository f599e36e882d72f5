"""The callbacks in real runs of Lightning's trainer."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from nets import (
    accuracy,
    assert_masked,
    assert_same,
    conv_net,
    copy_of,
    keep_of,
    pictures,
    zeros_in,
)
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import secateur
from secateur.lightning import PruningCallback, QuantizationCallback

LOTTERY = [{"prune_iterations": 3, "sparsity": 0.8, "op_types": ["default"]}]

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Classifier(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.net = conv_net()
        self.head = self.net.pop(8)

    def setup(self, stage):
        if len(self.net) == 8:  # a layer that arrives after the callbacks' own setup
            self.net.append(self._modules.pop("head"))

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def fit(module, callbacks, epochs, device, ckpt_path=None, **options):
    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=1,
        max_epochs=epochs,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=any(isinstance(one, ModelCheckpoint) for one in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = DataLoader(TensorDataset(*pictures(0, 128)), 32)
    trainer.fit(module, loader, loader, ckpt_path=ckpt_path)
    return trainer


def test_movement_gathers_every_step(device):
    module, scores = Classifier(), []
    weight = module.net[0].weight

    class Recording(lightning.Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            if trainer.current_epoch == 0:
                scores.append(-weight.detach().double() * weight.grad)

    callback = PruningCallback([{"op_names": ["net.0"], "sparsity": 0.5}], by="movement")
    fit(module, [callback, Recording()], 2, device)
    total, keep = sum(scores).cpu(), keep_of(callback.pruner)["net.0.weight"].cpu()
    assert torch.equal(keep, total > total.median())


@pytest.mark.parametrize(("interval", "every"), [("step", 4), ("epoch", 1)])
def test_masks_regrow_under_clipping_and_only_rounds_rewind(device, interval, every):
    rule = {"sparsity": 0.8, "regrow": {"every": every, "end": 99}}
    module, callback = Classifier(), PruningCallback({"rules": [rule]}, interval=interval, rewind=0)
    first = module.net[1].bias.detach().clone()
    fit(module, [callback], 3, device, gradient_clip_val=0.1, accumulate_grad_batches=2)
    pruning, regrowing = callback.reports
    assert regrowing.regrown > 0
    assert regrowing.pruned == pruning.pruned
    assert_masked(callback.pruner)
    if interval == "step":  # Adam moves a weight by about its rate in a step, and there were five
        assert (module.net[1].bias.cpu() - first).abs().max() > 3 * 3e-3


def test_each_lottery_round_starts_from_the_originals_under_the_mask(device):
    module = Classifier()
    original = copy_of(module.net)
    callback = PruningCallback(LOTTERY, rewind=0)
    seen = {}

    def record(layer, inputs, output):
        if layer.training and module.current_epoch not in seen:
            keep = keep_of(callback.pruner)["net.3.weight"].to(device)
            weight, bias = (original[name].to(device) for name in ("3.weight", "3.bias"))
            assert_same(output, functional.conv2d(inputs[0], weight * keep, bias, 2, 1))
            seen[module.current_epoch] = 1 - keep.float().mean().item()

    module.net[3].register_forward_hook(record)
    fit(module, [callback], 4, device)
    assert list(seen.values()) == pytest.approx([1 - 0.2 ** (i / 3) for i in range(4)], abs=1e-3)
    assert len(callback.reports) == 3
    assert_masked(callback.pruner)


@pytest.mark.parametrize("interval", ["epoch", "step"])
@pytest.mark.parametrize(
    "when",
    [
        {"save_on_train_epoch_end": True},
        {"save_on_train_epoch_end": False},
        {"every_n_train_steps": 4},
    ],
    ids=str,
)
def test_a_run_resumed_from_lightnings_checkpoint_ends_as_the_unbroken_one(
    interval, when, device, tmp_path
):
    def callbacks():
        schedule = {"curve": "agp", "end": 3 if interval == "epoch" else 11}
        schedule["every"] = 1 if interval == "epoch" else 3
        pruning = PruningCallback(
            LOTTERY, by="taylor", schedule=schedule, interval=interval, rewind=2
        )
        return [pruning, QuantizationCallback(freeze_at=3)]

    unbroken = Classifier()
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, **when)
    fit(unbroken, [*callbacks(), saver], 4, device)
    resumed, own = Classifier(seed=1), callbacks()
    fit(resumed, own, 4, device, tmp_path / "epoch=1.ckpt")
    assert own[0].pruner.is_finished
    assert_masked(own[0].pruner)
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_a_schedule_that_training_cuts_short_is_a_warning():
    with pytest.warns(UserWarning, match="short of its target"):
        fit(Classifier(), [PruningCallback(LOTTERY)], 3, torch.device("cpu"))


def test_averaged_weights_end_under_the_masks():
    callback = PruningCallback(LOTTERY)
    fit(Classifier(), [callback, WeightAveraging()], 4, torch.device("cpu"))
    assert_masked(callback.pruner)


class Plain(Classifier):
    """It has all its layers from the start, and a learning rate that falls with each step."""

    def __init__(self):
        super().__init__()
        self.setup("fit")
        self.rates, self.validated = [], []

    def training_step(self, batch):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        return super().training_step(batch)

    def validation_step(self, batch):
        self.validated.append(zeros_in(self.net[3].weight))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize("order", [1, -1])
def test_averaged_weights_are_masked_in_validation_and_in_checkpoints(order, tmp_path):
    module, saver = Plain(), ModelCheckpoint(tmp_path)
    callbacks = [PruningCallback(LOTTERY), WeightAveraging()][::order]
    fit(module, [*callbacks, saver], 4, torch.device("cpu"))
    saved = torch.load(saver.best_model_path)["state_dict"]["net.3.weight"]
    assert [module.validated[-1], zeros_in(saved)] == pytest.approx([0.8, 0.8], abs=1e-3)


def test_each_lottery_round_has_the_first_ones_learning_rates():
    fit(module := Plain(), [PruningCallback(LOTTERY, rewind=0)], 4, torch.device("cpu"))
    assert module.rates == module.rates[:4] * 4
    assert module.rates[3] < module.rates[0]


def test_an_earlier_checkpoint_is_validated_as_it_was_saved(tmp_path):
    module, saver = Plain(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = fit(module, [PruningCallback(LOTTERY), saver], 4, torch.device("cpu"))
    path = tmp_path / "epoch=1.ckpt"
    trainer.validate(module, trainer.val_dataloaders, path, verbose=False)
    assert_same(module.state_dict(), torch.load(path)["state_dict"])


@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_pruners_come_back_from_child_processes(strategy, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    module, callbacks = Plain(), [PruningCallback(LOTTERY), QuantizationCallback()]
    fit(module, callbacks, 4, torch.device("cpu"), strategy=strategy)
    assert secateur.Pruner.of(module) == tuple(one.pruner for one in callbacks)
    assert callbacks[0].pruner.is_finished
    assert [one.step for one in callbacks[0].reports] == [1, 2, 3]
    assert len(ranges_of(callbacks[1])) == 4
    assert_masked(callbacks[0].pruner)


def ranges_of(callback):
    found = callback.pruner.activation_params()
    return {name: (one.scales, one.zero_points) for name, one in found.items()}


@pytest.mark.parametrize("same_callback", [True, False])
def test_fitting_twice_resumes_qat_and_converting_between_changes_nothing(same_callback, device):
    ends = []
    for converts in (False, True):
        module, callback = Classifier(), QuantizationCallback()
        fit(module, [callback], 2, device)
        ranges = ranges_of(callback)
        assert len(ranges) == 4
        if converts:
            packed = callback.pruner.convert()["net.8.weight"]
            weight = module.net[8].weight
            step = (packed.dequantize(torch.empty_like(weight)) - weight).abs().max()
            assert 0 < step < 0.01

        class AtStart(lightning.Callback):
            def on_train_start(self, trainer, module, expected=ranges):
                assert_same(ranges_of(trainer.callbacks[0]), expected)

        callback = callback if same_callback else QuantizationCallback()
        before = copy_of(module)
        fit(module, [callback, AtStart()], 2, device)
        assert len(secateur.Pruner.of(module)) == 1
        assert not torch.equal(before["net.8.weight"], module.net[8].weight)
        assert ranges_of(callback)["net.8.weight"][0] > ranges["net.8.weight"][0]
        ends.append((copy_of(module), ranges_of(callback)))
    assert_same(*ends)
    assert accuracy(module.net) > 0.95
