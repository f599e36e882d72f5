"""Grids and observers against PyTorch and torchao, on every instruction set."""

import pytest
import torch
from bridge import DTYPES, SUPPORTED, Quantizer
from torch.ao.quantization import observer
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import quant_primitives

pytestmark = pytest.mark.parametrize("instructions", SUPPORTED)

TENSOR, ROWS, COLUMNS = (0, 0), (1, 0), (0, 1)
E4M3, E5M2, E2M1 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float4_e2m1fn_x2
GRIDS = [
    {"bits": 8},
    {"bits": 8, "narrow": True},
    {"bits": 8, "signed": False},
    {"bits": 4},
    {"bits": 2, "signed": False},
    {"bits": 16},
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def same_bits(a, b):
    return torch.equal(*(t.detach().reshape(-1).view(torch.uint8) for t in (a, b)))


def around(ties):
    """Each value, or its neighbour on either side."""
    return torch.nextafter(ties, ties * torch.randint(0, 3, ties.shape).to(ties.dtype))


def integer_case(instructions, block, grid, dtype):
    """Random parameters, and a square of inputs around their ties, out to beyond both ends."""
    q = Quantizer(instructions, block, symmetric=False, **grid)
    shape = [200 if extent else 1 for extent in block]
    scales = 0.001 + 0.2 * torch.rand(shape)
    zero_points = torch.randint(q.low, q.high + 1, shape).float()
    q.scales, q.zero_points = scales.view(-1), zero_points.view(-1)
    codes = torch.randint(q.low - 2, q.high + 2, (200, 200))
    return q, around(((codes - zero_points + 0.5) * scales).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("block", [TENSOR, ROWS, COLUMNS])
@pytest.mark.parametrize("grid", GRIDS)
def test_forward_and_backward_are_pytorchs_around_ties(instructions, grid, block, dtype):
    q, x = integer_case(instructions, block, grid, dtype)
    params = q.scales, q.zero_points.int()
    leaf, dy = x.clone().requires_grad_(), torch.rand_like(x)
    if block == TENSOR:
        y = torch.fake_quantize_per_tensor_affine(leaf, *params, q.low, q.high)
    else:
        y = torch.fake_quantize_per_channel_affine(leaf, *params, block.index(1), q.low, q.high)
    y.backward(dy)
    assert same_bits(q.forward(x), y)
    assert same_bits(q.backward(x, dy)[0], leaf.grad)


def test_those_inputs_tell_the_formulas_apart(instructions):
    q, x = integer_case(instructions, ROWS, {"bits": 8}, torch.float32)
    s, z = q.scales[:, None], q.zero_points[:, None]
    for codes in ((x / s).round() + z, (x * (1 / s) + z).round()):
        assert ((codes.clamp(q.low, q.high) - z) * s != q.forward(x)).sum() > 1000


@pytest.mark.parametrize("grid", GRIDS[:5])
def test_learned_gradients_are_pytorchs_away_from_ties(instructions, grid):
    # On ties PyTorch's CPU backward disagrees with its own forward.
    q, x = integer_case(instructions, ROWS, grid, torch.float32)
    x += q.scales[:, None] * (0.1 + 0.8 * torch.rand_like(x))
    dy = torch.randn_like(x)
    leaves = [t.clone().requires_grad_() for t in (x, q.scales, q.zero_points)]
    torch._fake_quantize_learnable_per_channel_affine(*leaves, 0, q.low, q.high, 1.0).backward(dy)
    for ours, leaf in zip(q.backward(x, dy), leaves, strict=True):
        torch.testing.assert_close(ours, leaf.grad, rtol=1e-4, atol=1e-3)


def pytorch_options(q, symmetric, per_channel):
    schemes = [
        [torch.per_tensor_affine, torch.per_tensor_symmetric],
        [torch.per_channel_affine, torch.per_channel_symmetric],
    ]
    options = {"qscheme": schemes[per_channel][symmetric]}
    if (q.low, q.high) == (0, 255):
        return {**options, "dtype": torch.quint8}
    return {**options, "dtype": torch.qint32, "quant_min": q.low, "quant_max": q.high}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize(
    ("policy", "block", "peer"),
    [
        ("min_max", TENSOR, observer.MinMaxObserver),
        ("min_max", ROWS, observer.PerChannelMinMaxObserver),
        ("moving_average", TENSOR, observer.MovingAverageMinMaxObserver),
        ("moving_average", ROWS, observer.MovingAveragePerChannelMinMaxObserver),
    ],
)
def test_observers_choose_pytorchs_parameters(instructions, policy, block, peer, grid, symmetric):
    rows = 10 ** (12 * torch.rand(300, 1) - 9)
    batches = (torch.randn(50, 300, 7) + 4 * torch.randn(300, 1)) * rows
    batches[:, 0] = 0
    batches[:, 1] = torch.tensor([-1, 0, 0, 0, 0, 0, 1])  # the zero point sits on a tie
    q = Quantizer(instructions, block, symmetric=symmetric, **grid).observe(policy, batches)
    theirs = peer(**pytorch_options(q, symmetric, block == ROWS))
    for batch in batches:
        theirs(batch)
    scales, zero_points = theirs.calculate_qparams()
    assert same_bits(q.scales, scales)
    if symmetric and q.low == 0:
        # PyTorch's is 128 for its own uint8, but one lower for any range that is spelled out.
        zero_points = torch.full_like(zero_points, (q.high + 1) // 2)
    assert torch.equal(q.zero_points, zero_points.float())


DATA = {
    "gaussian": torch.distributions.Normal(0.0, 1.0),
    "laplacian": torch.distributions.Laplace(0.0, 1.0),
    "student": torch.distributions.StudentT(3.0),
    "lognormal": torch.distributions.LogNormal(0.0, 1.0),
}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("data", DATA)
def test_mse_is_no_worse_than_pytorchs_histogram(instructions, data, bits, symmetric):
    batches = DATA[data].sample((4, 100, 1000))
    q = Quantizer(instructions, TENSOR, bits=bits, symmetric=symmetric).observe("mse", batches)
    x = batches.view(400, 1000)
    ours = (q.forward(x) - x).double().square().sum()
    # As shipped it searches for 256 levels whatever the range, so also tell it the true number.
    for levels in {256, 2**bits}:
        theirs = observer.HistogramObserver(
            **{**pytorch_options(q, symmetric, False), "dtype": torch.qint8}
        )
        theirs.dst_nbins = levels
        for batch in batches:
            theirs(batch)
        scale, zero_point = theirs.calculate_qparams()
        y = torch.fake_quantize_per_tensor_affine(x, scale.item(), zero_point.item(), q.low, q.high)
        assert ours <= 1.01 * (y - x).double().square().sum()


def float_case(q, element, dtype):
    """Inputs around the ties of the scales that they lead to. Leaves those scales in `q`."""
    if element == E2M1:
        levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    else:
        levels = torch.arange(128, dtype=torch.uint8).view(element).float()
        levels = levels[levels.isfinite()]
    ties = (levels[1:] + levels[:-1]) / 2
    rows, columns = (extent or 256 for extent in q.block)

    def spread(values):
        values = values.view(256 // rows, 256 // columns)
        return values.repeat_interleave(rows, 0).repeat_interleave(columns, 1)

    largest = spread(2 ** (12 * torch.rand(65536 // rows // columns) - 8)).to(dtype)
    scales = spread(q.observe("min_max", largest[None]).scales * q.tensor_scale)
    x = around((ties[torch.randint(len(ties), (256, 256))] * scales).to(dtype)).minimum(largest)
    x[::rows, ::columns] = largest[::rows, ::columns]
    x *= torch.randint(0, 2, x.shape) * 2 - 1
    q.observe("min_max", x[None])
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [TENSOR, ROWS, (128, 128)])
@pytest.mark.parametrize(("fmt", "element"), [("fp8_e4m3", E4M3), ("fp8_e5m2", E5M2)])
def test_fp8_is_torchaos_around_ties(instructions, fmt, element, block, dtype):
    q = Quantizer(instructions, block, fmt=fmt)
    x = float_case(q, element, dtype)
    # Given bfloat16, torchao would round the scale to it, which here is a choice of its own.
    scales = quant_primitives._choose_scale_float8(x.float(), [b or 256 for b in block], element)
    codes = quant_primitives._quantize_affine_float8(x, scales, element)
    assert same_bits(q.scales, scales)
    assert same_bits(q.convert(x), codes)
    assert same_bits(q.forward(x), quant_primitives._dequantize_affine_float8(codes, scales, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("fmt", "element"), [("mxfp8_e4m3", E4M3), ("mxfp8_e5m2", E5M2), ("mxfp4", E2M1)]
)
def test_mx_is_torchaos_around_ties(instructions, fmt, element, dtype):
    q = Quantizer(instructions, (1, 32), fmt=fmt)
    x = float_case(q, element, dtype)
    scales, codes = to_mx(x, element, 32)
    assert same_bits(q.scales, scales.float())
    assert same_bits(q.convert(x), codes)
    assert same_bits(q.forward(x), to_dtype(codes, scales, element, 32, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4_is_torchaos_around_ties(instructions, dtype):
    q = Quantizer(instructions, (1, 16), fmt="nvfp4")
    x = float_case(q, E2M1, dtype)
    theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    assert same_bits(q.tensor_scale, theirs.per_tensor_scale)
    assert same_bits(q.scales, theirs.scale.float())
    assert same_bits(q.convert(x), theirs.qdata)
    assert same_bits(q.forward(x), theirs.dequantize(dtype))
