"""The functions on NumPy's and PyTorch's arrays."""

import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import secateur


def lowest_pruned(scores, count):
    keep = np.ones(scores.size, bool)
    keep[np.argsort(scores.ravel(), kind="stable")[:count]] = False
    return keep.reshape(scores.shape)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("layout", [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::2]])
def test_numpy_masks_are_those_of_a_stable_sort(dtype, layout):
    w = layout(np.random.default_rng(0).integers(-20, 20, (30, 40)).astype(dtype))
    keep = lowest_pruned(np.abs(w), round(0.3 * w.size))
    expected = np.where(keep, w, 0)
    mask = secateur.allocate(w, 0.3)
    assert mask.to_bytes() == np.packbits(keep.ravel(), bitorder="little").tobytes()
    assert mask == secateur.Mask(keep) == pickle.loads(pickle.dumps(mask))
    assert mask.apply(w) is w
    np.testing.assert_array_equal(w, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_take_every_criterion_and_budget(device, dtype):
    w = torch.nn.Parameter(torch.randn(8, 16, device=device).to(dtype))
    g = torch.randn_like(w)
    values, gradient = w.detach().float().cpu().numpy(), g.float().cpu().numpy()

    def rows(keep):
        return np.repeat(keep[:, None], 16, 1)

    cases = [
        ({"sparsity": "25%"}, lowest_pruned(abs(values), 32)),
        ({"sparsity": 0.5, "by": "l1"}, rows(lowest_pruned(abs(values).sum(1), 4))),
        (
            {"prune_count": 9, "by": "taylor", "gradients": g},
            lowest_pruned(abs(values * gradient), 9),
        ),
        ({"sparsity": 0.5, "scope": "row"}, np.stack([lowest_pruned(abs(r), 8) for r in values])),
        ({"pattern": "2:4"}, np.stack([lowest_pruned(abs(r), 2) for r in values.reshape(-1, 4)])),
    ]
    for arguments, expected in cases:
        mask = secateur.allocate(w, **arguments)
        assert mask.device == str(device)
        np.testing.assert_array_equal(mask.numpy(), expected.reshape(8, 16))


def test_lists_rank_together_and_tighten_revives_nothing():
    arrays = [np.array([1.0, 2, 3, 9]), torch.tensor([[4.0, 5], [6, 7]]), np.zeros((0, 3))]
    masks = secateur.allocate(arrays, 0.375, scope="global", min_kept=2)
    assert [mask.count_pruned() for mask in masks] == [2, 1, 0]
    arrays[0][:] = [9, 9, 9, 0]
    tighter = secateur.tighten(arrays, masks, 0.5, scope="global")
    assert tighter[0].numpy().tolist() == [False, False, True, False]
    assert masks[0].count_pruned() == 2


def test_fake_quantization_is_pytorchs_and_conversion_gives_it_back(device):
    w = torch.randn(6, 32, device=device)
    packed = secateur.convert(w, bits=4, symmetric=False)
    scales, zeros = (
        torch.from_numpy(a).flatten() for a in (packed.params.scales, packed.params.zero_points)
    )
    expected = torch.fake_quantize_per_channel_affine(w.cpu(), scales, zeros.int(), 0, -8, 7)
    assert (expected - w.cpu()).abs().max() <= scales.max() * 0.51
    assert torch.equal(secateur.fake_quantize(w, bits=4, symmetric=False).cpu(), expected)
    assert torch.equal(packed.dequantize(torch.empty_like(w)).cpu(), expected)
    assert packed.codes.shape == (96,)
    array = w.cpu().numpy()
    assert secateur.fake_quantize(array, out=array, bits=4, symmetric=False) is array
    np.testing.assert_array_equal(array, expected.numpy())


def test_bad_arrays_are_refused_by_their_cause():
    fixed = np.ones((2, 2))
    fixed.flags.writeable = False
    mask = secateur.allocate(fixed, 0.5)
    for error, cause, call in [
        (secateur.Error, "read-only", lambda: mask.apply(fixed)),
        (
            secateur.Error,
            r"\[2, 2\] but the tensor has shape \[4\]",
            lambda: mask.apply(np.ones(4)),
        ),
        (secateur.NanError, "index 1", lambda: secateur.allocate(np.array([1, np.nan]), 0.5)),
        (secateur.Error, "not floating", lambda: secateur.allocate(np.arange(4), 0.5)),
        (secateur.Error, "from 0 to 1", lambda: secateur.allocate(fixed, 50)),
        (secateur.Error, '"patern" is unknown', lambda: secateur.allocate(fixed, patern="2:4")),
        (secateur.Error, "meta", lambda: secateur.allocate(torch.ones(2, device="meta"), 0.5)),
        (TypeError, "DLPack", lambda: secateur.allocate(3.0, 0.5)),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_autograd_notices_a_mask_that_was_applied():
    w = torch.ones(2, 2, requires_grad=True)
    loss = (w * w).sum()
    secateur.allocate(w, 0.5).apply(w)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_calls_release_the_gil():
    """With so long an interval, this thread runs before the other ends only if that one lets go."""
    w = np.random.default_rng(0).random((512, 512), np.float32)
    seen, rounds = threading.Event(), []

    def work():
        while not seen.is_set() and len(rounds) < 300:
            rounds.append(secateur.allocate(w, 0.5))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread = threading.Thread(target=work)
        thread.start()
        seen.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert len(rounds) < 300


def _pruned_in_child():
    sys.exit(secateur.allocate(np.ones((512, 512)), 0.5).count_pruned() != 512 * 256)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_prune():
    secateur.allocate(np.ones((512, 512)), 0.5)
    child = multiprocessing.get_context("fork").Process(target=_pruned_in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_numpy_alone_does_not_import_pytorch():
    """A daemon thread that is still at work does not spoil the exit either."""
    code = (
        "import sys, threading, time, numpy, secateur; w = numpy.ones(99999)\n"
        "def work():\n while True: secateur.allocate(w, 0.5)\n"
        "threading.Thread(target=work, daemon=True).start(); time.sleep(0.1); "
    )
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True)


def test_blank_statistics_are_refused_and_a_global_share_can_spare_each_array():
    w, zeros = np.arange(1.0, 9).reshape(4, 2), np.zeros((4, 2))
    with pytest.raises(secateur.Error, match="gradient is all zero"):
        secateur.allocate(w, 0.5, by="taylor", gradients=zeros)
    with pytest.raises(secateur.Error, match="no rows or only zeros"):
        secateur.allocate(w, 0.5, by="wanda", inputs=zeros[:0])
    with pytest.raises(secateur.Error, match=r"write 99\.9"):
        secateur.fake_quantize(w, observer="percentile", percent=0.999)
    masks = secateur.allocate([w, 100 * w], 0.5, scope="global", by="l1", may_empty=False)
    assert [mask.count_kept() for mask in masks] == [2, 6]
