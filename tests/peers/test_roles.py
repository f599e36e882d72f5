"""The command's view of a file against the modules that load it."""

import copy
import json
import warnings

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
}
GPT = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
GPT |= {"bos_token_id": 0, "eos_token_id": 0}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
IMAGE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "image_size": 8}
IMAGE |= {"num_attention_heads": 2, "patch_size": 4}


def nested_gpt2():
    decoder = hf.GPT2Config(**GPT)
    config = hf.EncoderDecoderConfig.from_encoder_decoder_configs(hf.BertConfig(**TEXT), decoder)
    return hf.EncoderDecoderModel(config)


MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT, tie_word_embeddings=False)),
    "openai": lambda: hf.OpenAIGPTLMHeadModel(hf.OpenAIGPTConfig(**GPT)),
    "bigcode": lambda: hf.GPTBigCodeForCausalLM(hf.GPTBigCodeConfig(**GPT)),
    "nested": nested_gpt2,
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    ),
    "mamba": lambda: hf.MambaForCausalLM(hf.MambaConfig(**TEXT)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**IMAGE)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**EXPERTS)),
    "granitemoe": lambda: hf.GraniteMoeForCausalLM(hf.GraniteMoeConfig(**EXPERTS)),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**EXPERTS)),
    "hifigan": lambda: hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(upsample_initial_channel=16)),
}


def save(model, folder):
    """Under the names that the modules have."""
    folder.mkdir()
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    model.config.to_json_file(folder / "config.json")


def true_kind(model, name):
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    if leaf.endswith("bias"):
        return "bias"
    if hasattr(module, "is_transposed"):
        return "stacked_transposed_linear" if module.is_transposed else "stacked_linear"
    if leaf != "weight":
        return "auxiliary"
    heads = (model.get_output_embeddings(), getattr(model, "classifier", None))
    if any(module is head for head in heads):
        return "head"
    kinds = {
        nn.Embedding: "embedding",
        Conv1D: "transposed_linear",
        nn.ConvTranspose1d: "transposed_convolution",
        (nn.Conv1d, nn.Conv2d): "convolution",
    }
    return next((kind for base, kind in kinds.items() if isinstance(module, base)), "linear")


@pytest.mark.parametrize("family", MODELS)
def test_kinds_are_those_of_the_modules_with_or_without_a_config(family, secateur, tmp_path):
    model = MODELS[family]()
    save(model, tmp_path / "in")
    expected = {k: true_kind(model, k) for k, v in model.state_dict().items() if v.ndim > 1}
    for _ in range(2):
        tensors = json.loads(secateur("inspect", "in", "--json").stdout)["tensors"]
        assert {one["name"]: one["kind"] for one in tensors if len(one["shape"]) > 1} == expected
        (tmp_path / "in/config.json").unlink(missing_ok=True)


def as_linears(model, tensors):
    """Each layer, and each expert, as the weight and bias of an nn.Linear."""
    plain = {}
    for name, weight in tensors.items():
        kind = true_kind(model, name) if weight.ndim > 1 else "other"
        if not kind.endswith("linear"):
            continue
        bias = tensors.get(name.removesuffix("weight") + "bias", tensors.get(name + "_bias"))
        weight = weight.transpose(-1, -2) if "transposed" in kind else weight
        for i, matrix in enumerate(weight.reshape(-1, *weight.shape[-2:])):
            key = f"l{len(plain):03}"
            plain[key + ".weight"] = matrix.contiguous().clone()
            if bias is not None:
                plain[key + ".bias"] = bias.reshape(-1, len(matrix))[i].clone()
    return plain


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_every_layout_gets_what_its_plain_linear_layers_would(family, secateur, tmp_path):
    torch.manual_seed(1)
    model = MODELS[family]()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    save(model, tmp_path / "in")
    save_file(as_linears(model, model.state_dict()), tmp_path / "plain.safetensors")
    (tmp_path / "recipe").write_text('{"rules": [{"pattern": "2:4", "quantize": {"bits": 4}}]}')
    for line in [
        "prune --pattern 2:4",
        "prune --sparsity 0.3",
        "prune --sparsity 0.3 --scope row",
        "prune --sparsity 0.3 --by l1",
        "prune --sparsity 0.3 --by fpgm",
        "prune --recipe recipe",
        "quantize --bits 4",
        "quantize --bits 4 --per tensor",
        "quantize --bits 3 --per group:5 --asymmetric --observer mse",
        "quantize --bits 4 --observer entropy",
        "quantize --format mxfp4",
    ]:
        verb, *options = line.split()
        secateur(verb, "in", "out", *options)
        secateur(verb, "plain.safetensors", "expected.safetensors", *options)
        found = load_file(tmp_path / "out/model.safetensors")
        ours = as_linears(model, {name: found[name] for name in model.state_dict()})
        expected = load_file(tmp_path / "expected.safetensors")
        torch.testing.assert_close(ours, expected, rtol=0, atol=0, msg=line)
        if verb == "quantize":
            secateur(verb, "in", "packed", "--packed", *options)
            secateur("unpack", "packed", "unpacked")
            written = [tmp_path / folder / "model.safetensors" for folder in ("unpacked", "out")]
            assert written[0].read_bytes() == written[1].read_bytes(), line


def old_weight_norm(module, dim):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(module, dim=dim)


@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("norm", [old_weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("layer", [nn.Conv1d, nn.ConvTranspose1d])
def test_a_normed_layer_ends_with_the_weight_of_a_plain_one(layer, norm, dim, secateur, tmp_path):
    torch.manual_seed(2)
    plain = nn.Sequential(layer(8, 12, 3))
    normed = nn.Sequential(norm(copy.deepcopy(plain[0]), dim=dim))
    for parameter in normed.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 8, 9)
    normed(x).square().sum().backward()
    plain.load_state_dict({"0.weight": normed[0].weight, "0.bias": normed[0].bias})
    plain(x).square().sum().backward()
    for name, model in (("plain", plain), ("normed", normed)):
        save_file(model.state_dict(), tmp_path / name)
        save_file({k: v.grad for k, v in model.named_parameters()}, tmp_path / f"{name}.grads")
    # On a symmetric grid the largest weight lies at a tie, which one ulp would tip.
    grid = {"bits": 4, "symmetric": False}
    rule = {"names": "0.weight", "by": "l2", "sparsity": 0.5, "quantize": grid}
    (tmp_path / "recipe").write_text(json.dumps({"rules": [rule]}))

    for line in [
        "prune {} {}.out --sparsity 0.5 --include 0.weight",
        "prune {} {}.out --sparsity 0.5 --by taylor --grads {}.grads",
        "prune {} {}.out --pattern 2:4",
        "prune {} {}.out --recipe recipe",
        "prune {} {}.pruned --sparsity 0.5 --by l1 --masks {}.masks",
        "apply {} {}.out --masks {}.masks",
        "quantize {}.pruned {}.out --bits 4 --asymmetric --packed; unpack {}.out {}.out",
        "quantize {} {}.out --format mxfp4 --packed; unpack {}.out {}.out",
        "quantize {} {}.out --bits 3 --asymmetric",
    ]:
        for name, model in (("plain", plain), ("normed", normed)):
            for step in line.replace("{}", name).split(";"):
                secateur(*step.split())
            model.load_state_dict(load_file(tmp_path / step.split()[2]))
        torch.testing.assert_close(normed(x), plain(x), rtol=1e-4, atol=1e-4, msg=line)
        assert torch.equal(normed[0].weight == 0, plain[0].weight == 0), line
