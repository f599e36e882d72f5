"""Real processes on loopback: four save a run, and two, or this one, resume it."""

import subprocess
import sys
from pathlib import Path

import torch
from nets import assert_same
from torch import nn

import secateur


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("on_ranks.py")
    subprocess.run([*launcher, *on_loopback, script, *arguments], check=True, timeout=600)


def test_ddp_fsdp_and_lightning_keep_one_mask_and_resume_on_fewer_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torchrun(4, tmp_path, "save")
    torchrun(2, tmp_path, "resume")

    layers = [nn.Conv2d(1, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(180, 11), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(11, 4))
    pruner = secateur.Pruner.load(tmp_path / "run", model)
    masks, weights, _ = torch.load(tmp_path / "expected")
    assert_same((pruner.export_masks("torch"), model.state_dict()), (masks, weights))
