"""`shrink_transformer`, against the dense model with parts switched off, and least squares."""

import copy
import re
import subprocess
import sys
import warnings

import pytest
import torch
import transformers
from nets import assert_same, copy_of, residual_net
from pages import code_of
from torch import nn
from torch.testing import assert_close
from transformer_nets import batch_for, logits, transformer

import secateur
from secateur._journal import Journal

DOWN = "model.layers.0.mlp.down_proj.weight"


def shrunk(model, batches, **options):
    return secateur.shrink_transformer(model, batches, progress=False, **options)


def switched_off(dense, report, sizes):
    """The dense model with zeros in the columns that read what went."""
    masked = copy.deepcopy(dense)
    for name, kept in report.kept.items():
        weight = masked.get_parameter(name).data
        columns = weight if isinstance(dense, transformers.GPT2PreTrainedModel) else weight.T
        units = next(size for size in sizes if size // 2 == len(kept))
        gone = [unit for unit in range(units) if unit not in kept]
        columns.unflatten(0, (units, -1))[gone] = 0
    return masked


@pytest.mark.filterwarnings("ignore:secateur. from_pretrained")
@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_without_batches_the_weakest_go_and_the_rest_are_untouched(family):
    dense, batch = transformer(family, num_hidden_layers=1), batch_for(family)
    if family == "Llama":
        dense.get_parameter(DOWN).data[:, 1::2] /= 100
    model = copy.deepcopy(dense)
    report = shrunk(model, None, mlp=0.5, heads=0.5, example=batch)
    assert len(report.kept) == 2
    assert family != "Llama" or report.kept[DOWN] == list(range(0, 48, 2))
    assert_close(logits(model, batch), logits(switched_off(dense, report, (2, 4, 48, 128)), batch))
    assert report.parameters == (dense.num_parameters(), model.num_parameters())
    assert 0.4 < report.multiply_adds[1] / report.multiply_adds[0] < 0.9


def test_the_refit_is_least_squares_on_the_real_tokens():
    dense, batch = transformer("Llama", num_hidden_layers=1), batch_for("Llama", count=64)
    batch["attention_mask"] = (torch.arange(10) < torch.randint(4, 11, (64, 1))).long()
    heard = []
    with dense.model.layers[0].mlp.down_proj.register_forward_hook(
        lambda _, args, y: heard.extend(one[batch["attention_mask"] == 1] for one in (*args, y))
    ):
        logits(dense, batch)
    model = copy.deepcopy(dense)
    report = shrunk(model, [batch], mlp=0.3, multiple_of=8, solver={"damping": 1e-6})
    x, y = (one.double() for one in heard)
    expected = torch.linalg.lstsq(x[:, report.kept[DOWN]], y).solution.T
    assert expected.shape == (32, 32)
    assert_close(model.get_parameter(DOWN).double(), expected, atol=1e-3, rtol=0)
    assert report.layers[DOWN].tokens == len(x)


def test_a_copy_of_a_head_goes_at_no_cost_however_large_its_weights():
    dense, batch = transformer("ViT", num_hidden_layers=1), batch_for("ViT", count=64)
    for name, one in dense.named_parameters():
        if re.search("[qkv]_proj", name):
            one.data[:8] *= 3
            one.data[8:16] = one.data[:8]
    model = copy.deepcopy(dense)
    (kept,) = shrunk(model, [batch], heads=0.25, solver={"damping": 1e-5}).kept.values()
    assert kept[1:] == [2, 3]
    other = batch_for("ViT", seed=1)
    assert_close(logits(model, other), logits(dense, other), atol=2e-3, rtol=0)


def test_the_block_that_turns_its_real_tokens_least_goes():
    dense, batch = transformer("Gemma2"), batch_for("Gemma2")
    for name, one in dense.model.layers[1].named_parameters():
        if name.startswith("post"):
            one.data.fill_(-0.999)
    batch["attention_mask"] = (torch.arange(10) < torch.randint(4, 11, (16, 1))).long()
    states = dense(**batch, output_hidden_states=True).hidden_states
    turns = 1 - torch.cosine_similarity(*states[:2], dim=-1)[batch["attention_mask"] == 1]
    model, config = copy.deepcopy(dense), dense.config.to_dict()
    sharing = model.config
    report = shrunk(model, [batch], blocks=1 / 3)
    assert 0.6 < report.multiply_adds[1] / report.multiply_adds[0] < 0.8
    assert report.changes["model.layers.0"] == pytest.approx(turns.mean().item(), rel=1e-4)
    assert report.removed_blocks == ["model.layers.1"]
    assert model.config.layer_types == ["sliding_attention"] * 2
    assert sharing.to_dict() == config
    assert_close(logits(model, batch), logits(dense, batch), atol=0.05, rtol=0)
    prompt, options = batch["input_ids"][:2], {"max_new_tokens": 4, "do_sample": False}
    cached, plain = (model.generate(prompt, use_cache=one, **options) for one in (True, False))
    assert_same(cached, plain)


def test_later_blocks_make_up_for_one_that_went():
    dense, x = residual_net(4), torch.randn(2000, 12)
    dense[1].down.weight.data /= 3
    dense[1].down.bias.data /= 3
    model = copy.deepcopy(dense)
    assert shrunk(model, x[:1000].split(500), blocks=0.25).removed_blocks == ["1"]
    skipping = nn.Sequential(dense[0], *dense[2:])
    errors = [(net(x[1000:]) - dense(x[1000:])).norm() for net in (model, skipping)]
    assert list(dict(model.named_children())) == ["0", "1", "2"]
    assert errors[0] < 0.7 * errors[1]


WITHOUT_SECATEUR = """
import sys
sys.modules["secateur"] = None
import torch, transformers
for folder in sys.argv[1:]:
    batch, expected = torch.load(f"{folder}/case.pt")
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, found = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), (folder, found)
    torch.testing.assert_close(model(**batch).logits, expected)
    print(model.num_parameters())
"""


def test_from_pretrained_loads_equal_cuts_with_no_secateur(tmp_path):
    heads = {"Llama": 0.5, "Qwen2": 0.5, "Qwen3": 0.5, "ViT": 0.25, "GPT2": 0, "Bert": 0}
    counts = []
    for family, share in heads.items():
        model, batch = transformer(family, num_hidden_layers=2), batch_for(family)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "secateur")
            report = shrunk(model, [batch], mlp=0.25, heads=share, blocks=0.5)
        assert len(report.kept) == 1 + bool(share)
        assert len(report.removed_blocks) == 1
        model.save_pretrained(tmp_path / family)
        torch.save((batch, logits(model, batch)), tmp_path / family / "case.pt")
        counts.append(str(report.parameters[1]))
    command = [sys.executable, "-c", WITHOUT_SECATEUR, *heads]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, counts), done.stderr


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("Bert", {}, "no BertConfig gives"),
        ("GPT2", {}, "no GPT2Config gives"),
        ("Llama", {"num_key_value_heads": 4}, "not a multiple of the number of attention heads"),
    ],
)
def test_a_cut_that_the_config_cannot_express_is_named_and_reloads(
    tmp_path, family, options, cause
):
    model, batch = transformer(family, num_hidden_layers=1, **options), batch_for(family)
    with pytest.warns(UserWarning, match=f"{cause}.*load_shrunk"):
        report = shrunk(model, [batch], mlp=0.5, heads=0.25)
    assert cause in str(report)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    fresh = type(model)(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    assert_same(logits(secateur.load_shrunk(fresh, tmp_path), batch), logits(model, batch))


def test_the_example_that_loads_a_classifier(tmp_path):
    page, batch = code_of("transformers"), batch_for("Llama")
    model = transformer("Bert", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "bert")
    assert_same(logits(page["load_classifier"](tmp_path / "bert"), batch), logits(model, batch))


def test_the_cause_is_named_if_attention_cannot_be_followed():
    config = transformers.BloomConfig(vocab_size=40, hidden_size=16, n_layer=1, n_head=4)
    with pytest.raises(secateur.Error, match=r'query_key_value\.weight" stays whole, because'):
        shrunk(transformers.BloomModel(config), None, heads=0.5)


def test_queries_go_where_one_key_serves_them_all():
    dense = transformer("Llama", num_hidden_layers=1, num_key_value_heads=1)
    model, batch = copy.deepcopy(dense), batch_for("Llama")
    report = shrunk(model, None, heads=0.5, example=batch)
    assert (model.config.num_attention_heads, model.config.num_key_value_heads) == (2, 1)
    assert_close(logits(model, batch), logits(switched_off(dense, report, [4]), batch))


@pytest.mark.parametrize(
    ("affine", "cause"), [(True, "normalises across them"), (False, "something else")]
)
def test_channels_under_a_normalisation_stay(tmp_path, affine, cause):
    model = residual_net(1)
    norm = nn.LayerNorm(20, elementwise_affine=affine)
    model[0].down = nn.Sequential(norm, model[0].down)
    before = copy_of(model)
    with pytest.raises(secateur.Error, match=cause):
        shrunk(model, [torch.randn(64, 12)], mlp=0.5, work_folder=tmp_path)
    assert_same(copy_of(model), before)


def test_a_block_that_the_others_need_stays():
    model = transformer("T5", num_layers=2)
    for name, one in model.encoder.block[0].named_parameters():
        if name.endswith(("wo.weight", "o.weight")):
            one.data.zero_()
    with pytest.warns(UserWarning, match='"encoder.block.0" changes its input little but stays'):
        report = shrunk(model, [batch_for("T5")], blocks=0.5)
    assert report.removed_blocks == ["encoder.block.1", "decoder.block.1"]
    assert (model.config.num_layers, model.config.num_decoder_layers) == (1, 1)


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.blocks, self.count = nn.ModuleList(residual_net(3)), count

    def forward(self, x):
        for index in range(self.count or len(self.blocks)):
            x = self.blocks[index](x) + index
        return x


@pytest.mark.parametrize(("count", "cause"), [(3, "fails with IndexError"), (0, "something else")])
def test_a_model_that_counts_on_its_blocks_is_left_as_it_was(tmp_path, count, cause):
    model, x = Counting(count), torch.randn(64, 12)
    before, parameters, y = copy_of(model), list(model.parameters()), model(x)
    with pytest.raises(secateur.Error, match=f'cannot remove blocks from "blocks".*{cause}'):
        shrunk(model, [x], mlp=0.5, blocks=0.3, work_folder=tmp_path)
    assert_same(copy_of(model), before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.blocks[0].up.out_features == 20
    assert_same(model(x), y)


def test_the_same_call_goes_on_after_an_interrupt(tmp_path, monkeypatch):
    model, batches, add, solved = residual_net(3), [torch.randn(64, 12)], Journal.add, []
    whole, before = copy.deepcopy(model), copy_of(model)
    expected = shrunk(whole, batches, mlp=0.5)

    def add_all_but_the_second(journal, block, found):
        solved.append(block)
        if len(solved) == 2:
            raise KeyboardInterrupt
        add(journal, block, found)

    monkeypatch.setattr(Journal, "add", add_all_but_the_second)
    with pytest.raises(KeyboardInterrupt):
        shrunk(model, batches, mlp=0.5, work_folder=tmp_path)
    assert_same(copy_of(model), before)
    with pytest.raises(secateur.Error, match="work for another"):
        shrunk(model, batches, mlp=0.25, work_folder=tmp_path)
    assert shrunk(model, batches, mlp=0.5, work_folder=tmp_path).kept == expected.kept
    assert solved == [0, 1, 1, 2]
    assert_same(copy_of(model), copy_of(whole))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "nothing is to be removed"),
        ({"mlp": 25}, "from 0 to below 1, not 25"),
        ({"heads": float("nan")}, "not nan"),
        ({"mlp": 0.5, "multiple_of": 0}, "whole number"),
        ({"mlp": 0.01}, "only 20 channels"),
        ({"heads": 0.5}, "no attention"),
        ({"blocks": 0.1}, "removes none"),
        ({"blocks": 0.5, "batches": None}, "give batches"),
        ({"mlp": 0.5, "batches": [torch.full((4, 12), torch.nan)]}, "NaN"),
        ({"blocks": 0.5, "batches": [torch.full((4, 12), torch.nan)]}, "NaN"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, cause):
    model = residual_net(2)
    before = copy_of(model)
    with pytest.raises(secateur.Error, match=cause):
        shrunk(model, **{"batches": [torch.randn(4, 12)]} | options)
    assert_same(copy_of(model), before)
    assert not secateur.Pruner.of(model)
