"""Frozen models against the models that they came from, and their files in ONNX Runtime."""

import collections
import copy
import io
import logging
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from nets import assert_same, conv_net, copy_of, language_model, mlp, pictures, train
from pages import code_of
from torch import nn

import secateur

INT8 = {"quantize": {"bits": 8}, "quantize_activations": {"bits": 8}}


@pytest.fixture(autouse=True)
def _without_traces():
    """PyTorch would write them for pytest's handler, which doubles the time of an export."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


def conv_norm(inputs, outputs, kernel=3, **options):
    """Trained gains are of both signs, and some are zero or next to it."""
    norm = nn.BatchNorm2d(outputs)
    for values, ends in (norm.weight, (-2, 2)), (norm.bias, (-1, 1)), (norm.running_var, (0.1, 1)):
        nn.init.uniform_(values, *ends)
    nn.init.normal_(norm.running_mean, std=0.1)
    norm.weight.data[:2] = torch.tensor([0, 1e-9])
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options), norm)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv_norm(3, 8), nn.ReLU(True), nn.MaxPool2d(2))
        self.same = nn.Sequential(conv_norm(8, 8, groups=8), nn.ReLU6(), conv_norm(8, 8, 1))
        self.wider, self.skip = conv_norm(8, 16, bias=False), conv_norm(8, 16, 1)
        self.last, self.head = nn.Conv2d(32, 8, 1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.stem(x)
        x = (self.same(x) + x).relu()
        y = self.wider(x)
        y += self.skip(x)
        y = y.relu_()
        y = nn.functional.silu(self.last(torch.cat([y, y.transpose(2, 3)], 1)))
        return self.head(y.mean((2, 3)))


def calibrated(model, batch, rule=INT8):
    pruner = secateur.Pruner(model.eval(), {"rules": [rule]})
    if "sparsity" in rule:
        pruner.next_round()
    with pruner.calibrating(), torch.no_grad():
        model(batch)
    return pruner


def error_of(got, expected):
    return ((torch.as_tensor(got) - expected).norm() / expected.norm()).item()


class Runtime:
    """A file, with the operators that ONNX Runtime makes of it."""

    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = f"{path}.optimised"
        # Without VNNI, sums of products of full-range codes would saturate.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.session = onnxruntime.InferenceSession(path, options)
        self.graph = onnx.load(path).graph
        nodes = onnx.load(f"{path}.optimised").graph.node
        self.operators = collections.Counter(one.op_type for one in nodes)

    def __call__(self, x):
        return self.session.run(None, {self.graph.input[0].name: x.numpy()})[0]

    def constants(self, kind):
        found = [one for one in self.graph.initializer if one.data_type == kind]
        return [onnx.numpy_helper.to_array(one).astype(np.int32) for one in found]


def need_exporter():
    pytest.importorskip("torch.onnx.ops", reason="export_onnx needs PyTorch 2.8")


@pytest.mark.skipif(torch.__version__ >= "2.8", reason="this PyTorch can export")
def test_an_older_pytorch_is_told_which_it_needs(tmp_path):
    with pytest.raises(secateur.Error, match=r"needs PyTorch 2\.8 or later, not 2\."):
        secateur.export_onnx(mlp(), torch.randn(4, 8), tmp_path / "model.onnx")


def exported(model, example, folder, **options):
    need_exporter()
    secateur.export_onnx(model, example, folder / "model.onnx", **options)
    return Runtime(str(folder / "model.onnx"))


@pytest.mark.parametrize("symmetric", [True, False])
def test_a_calibrated_network_runs_on_integers_whatever_the_example(tmp_path, symmetric):
    model, x = Branching(), torch.randn(64, 3, 8, 8)
    inputs = {"quantize_activations": {"bits": 8, "symmetric": symmetric}}
    pruner = calibrated(model, x, INT8 | inputs | {"sparsity": 0.5})
    before, expected = copy_of(model), model(x).detach()
    runtime = exported(model, torch.zeros(1, 3, 8, 8), tmp_path)

    assert [runtime.operators[one] for one in ("QLinearConv", "QLinearAdd", "QGemm")] == [6, 2, 1]
    assert not {"Conv", "BatchNormalization", "Relu"} & runtime.operators.keys()
    assert error_of(runtime(x), expected) < 0.01
    assert len(runtime.constants(onnx.TensorProto.INT32)) == 7
    codes = {one.shape: one for one in runtime.constants(onnx.TensorProto.INT8)}
    for mask in pruner.masks().values():
        assert not codes[mask.numpy().shape][~mask.numpy()].any()
    assert_same(copy_of(model), before)
    assert_same(model(x), expected)


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        ({"bits": 8, "per": "tensor"}, {"bits": 8, "narrow": True}),
        ({"bits": 6, "signed": False, "symmetric": False}, {"bits": 7, "signed": False}),
        ({"bits": 4, "per": "group:3", "symmetric": False}, {"bits": 5, "symmetric": False}),
        ({"bits": 3, "per": "block:3x5"}, None),
    ],
)
def test_without_fusing_only_the_trained_roundings_are_made(tmp_path, weights, inputs):
    model, x = Branching(), torch.randn(64, 3, 8, 8)
    rule = {"quantize": weights} | ({"quantize_activations": inputs} if inputs else {})
    calibrated(model, x / 2, rule)  # so that ranges clip
    runtime = exported(model, x, tmp_path, fuse=False)
    assert error_of(runtime(x), model(x)) < (0.003 if inputs else 1e-5)


def test_a_trained_model_freezes_into_one_that_torch_exports_and_goes_on_training():
    model, x = conv_net(), pictures(7)[0]
    secateur.Pruner(model, {"rules": [INT8]})
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    train(model, optimizer, 10)
    frozen = secateur.freeze(model, x[:1])
    assert model.training
    got = frozen(x)
    assert error_of(got, model.eval()(x)) < 0.005
    torch.testing.assert_close(frozen(x[:1]), got[:1], rtol=0.01, atol=0.01)
    kept = frozen.state_dict().values()
    assert sum(one.numel() for one in kept if one.dtype == torch.float32) < 300

    program, file = torch.export.export(frozen, (x,)), io.BytesIO()
    assert "secateur" not in {getattr(one.target, "namespace", "") for one in program.graph.nodes}
    torch.export.save(program, file)
    train(model, optimizer, 2)
    assert_same(torch.export.load(file).module()(x), got)
    assert_same(frozen(x), got)


@pytest.mark.parametrize(("family", "symmetric"), [("Llama", True), ("GPT2", False)])
def test_four_bit_blocks_of_a_language_model_fuse(tmp_path, family, symmetric):
    model = language_model(family, hidden_size=32, tie_word_embeddings=True, initializer_range=0.1)
    grid = {"bits": 4, "per": "group:16", "symmetric": symmetric}
    secateur.Pruner(model, {"rules": [{"kinds": ["linear", "embedding"], "quantize": grid}]})
    example, tokens = {"input_ids": torch.randint(40, (1, 4))}, torch.randint(40, (3, 9))
    runtime = exported(model, example, tmp_path, dynamic_axes=(0, 1))
    layers = 8 if family == "Llama" else 5
    assert runtime.operators["MatMulNBits"] == layers
    assert sum(one.size > 100 for one in runtime.constants(onnx.TensorProto.INT4)) >= layers
    assert [one.name for one in runtime.graph.output] == ["logits"]
    assert error_of(runtime(tokens), model(tokens).logits) < 0.03  # it rounds inputs to int8


def test_four_bit_blocks_fuse_between_rounded_inputs_and_an_activation(tmp_path):
    model, x = nn.Sequential(nn.Linear(40, 9), nn.ReLU()), torch.randn(8, 40)
    calibrated(model, x, INT8 | {"quantize": {"bits": 4, "per": "group:16"}})
    runtime = exported(model, x, tmp_path)
    assert runtime.operators["MatMulNBits"] == 1
    assert error_of(runtime(x), model(x)) < 0.01


def test_the_example_that_saves_a_program(tmp_path):
    model, x = mlp(), torch.randn(16, 8)
    calibrated(model, x)
    code_of("onnx")["save_program"](model, x, tmp_path / "model.pt2")
    assert error_of(torch.export.load(tmp_path / "model.pt2").module()(x), model(x)) < 0.005


def test_attention_and_computed_weights_freeze(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    nn.utils.parametrizations.weight_norm(layer.linear1)
    x = torch.randn(8, 6, 16)
    calibrated(layer, x)
    runtime = exported(layer, x[:2], tmp_path)
    assert runtime.operators["MatMulIntegerToFloat"] + runtime.operators["QLinearMatMul"] == 3
    assert error_of(runtime(x), layer(x)) < 0.002


@pytest.mark.filterwarnings("error:secateur")
@pytest.mark.parametrize("way", ["file", "state_dict", "rewinding"])
def test_the_ranges_of_outputs_come_back(tmp_path, way):
    model = nn.Sequential(nn.Conv3d(2, 4, 2), nn.Tanh())
    other, x = copy.deepcopy(model), torch.randn(8, 2, 3, 3, 3)
    pruner, later = calibrated(model, x), calibrated(other, x)
    later.set_rewind_point()
    with later.calibrating():
        other(x * 9)
    if way == "file":
        pruner.save(tmp_path / "run")
        secateur.Pruner.load(tmp_path / "run", other)
    elif way == "state_dict":
        torch.save(pruner.state_dict(), tmp_path / "run")
        later.load_state_dict(torch.load(tmp_path / "run", weights_only=True))
    else:
        later.rewind()
    assert_same(*(secateur.freeze(one, x)(x) for one in (other, model)))


def test_a_state_from_before_those_ranges_were_kept_loads():
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Tanh()), torch.randn(8, 4, 9)
    pruner = calibrated(model, x)
    pruner.load_state_dict({"checkpoint": pruner.state_dict()["checkpoint"]})
    with pytest.warns(UserWarning, match="1 convolutions"):
        assert error_of(secateur.freeze(model, x)(x), model(x)) < 0.001


def test_outputs_that_were_seen_under_other_weights_stay_floats():
    model, x = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Tanh()), torch.randn(8, 4, 9)
    calibrated(model, x)
    model = copy.deepcopy(model)
    model[0].weight.data *= 3
    with pytest.warns(UserWarning, match='1 convolutions, such as that of "0.weight"'):
        assert error_of(secateur.freeze(model, x)(x), model(x)) < 0.001
    with secateur.Pruner.of(model)[0].calibrating():
        model(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "secateur")
        assert 0.001 < error_of(secateur.freeze(model, x)(x), model(x)) < 0.02


class Then(nn.Sequential):
    def __init__(self, function):
        super().__init__(*mlp())
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def test_outputs_may_have_the_names_of_inputs_and_inner_values(tmp_path):
    model, x = Then(lambda y: {"x": y, "tanh": -y}), torch.randn(4, 8)
    calibrated(model, x)
    runtime = exported(model, x, tmp_path)
    assert [one.name for one in runtime.graph.output] == ["x_output", "tanh"]
    assert error_of(runtime(x), model(x)["x"]) < 0.001


@pytest.mark.parametrize("function", [lambda y: y.view(4), lambda y: sum(y.unbind())])
def test_a_model_that_needs_a_batch_of_one_keeps_it(function):
    model, x = Then(function), torch.randn(1, 8)
    secateur.Pruner(model, {"rules": [{"quantize": {"bits": 4}}]})
    torch.testing.assert_close(secateur.freeze(model, x)(x), model(x))


@pytest.mark.parametrize(
    ("change", "make", "cause"),
    [
        ({"quantize": {"format": "mxfp4"}}, mlp, 'grid of "0.weight" is mxfp4'),
        ({"quantize_activations": {"bits": 16}}, mlp, 'inputs of "0.weight" is int16'),
        ({}, lambda: mlp().double(), "computes in torch.float64"),
        ({}, lambda: Then(lambda y: y if y.sum() > 0 else -y), "cannot trace Then"),
        ({}, lambda: Then(torch.special.i0e), "ONNX.*bessel_i0e"),
        (None, mlp, "no range yet"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(tmp_path, change, make, cause):
    need_exporter()
    model, path = make(), tmp_path / "model.onnx"
    x = torch.randn(4, 8, dtype=model[0].weight.dtype)
    secateur.Pruner(model, {"rules": [INT8 | (change or {})]})
    if change is not None:
        model(x)
    expected = copy.deepcopy(model).eval()(x)
    path.write_bytes(b"old")
    with pytest.raises(secateur.Error, match=cause):
        secateur.export_onnx(model, x, path)
    assert [(one, one.read_bytes()) for one in tmp_path.iterdir()] == [(path, b"old")]
    assert model.training
    assert_same(model.eval()(x), expected)
