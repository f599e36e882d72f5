"""NNI's config_list, and masks in the forms of NNI and PyTorch."""

import pytest
import torch
from nets import assert_masked, assert_same, conv_net, keep_of
from torch.nn.utils import prune

import secateur


def sparsities(config_list, **options):
    pruner = secateur.Pruner(conv_net(), config_list, **options)
    pruner.next_round()
    return {
        name: round(1 - keep.float().mean().item(), 2) for name, keep in keep_of(pruner).items()
    }


def test_entries_select_as_nni_does_and_the_last_wins():
    assert sparsities(
        [
            {"sparsity": 0.5, "op_types": ["default"]},
            {"exclude": True, "op_types": ["Linear"]},
            {
                "sparsity_per_layer": 0.25,
                "op_names": ["8"],
                "op_partial_names": ["3"],
                "op_types": ["Linear"],
            },
        ]
    ) == {"0.weight": 0.5, "3.weight": 0.5, "8.weight": 0.25}
    by_filter = sparsities([{"sparsity": 0.25, "op_names": ["3"]}], by="l1")
    assert by_filter == {"3.weight": 0.25, "3.bias": 0.25}


def test_an_exclusion_of_nothing_is_dropped():
    half = {"sparsity": 0.5, "op_types": ["Linear"]}
    for nothing in ({"op_names": []}, {"op_types": ["Conv3d"]}):
        assert sparsities([half, nothing | {"exclude": True}]) == sparsities([half])


def test_a_weight_normed_layer_has_its_own_type():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(4, 8, 3))
    config_list = [{"sparsity": 0.5, "op_types": ["Conv1d"]}]
    secateur.Pruner(torch.nn.Sequential(layer), config_list).next_round()
    assert (layer.weight == 0).sum() == 48


def test_taylor_by_channel_prunes_the_filters_with_the_least_sum_of_squares():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3))
    model(torch.randn(4, 3, 6, 6)).square().mean().backward()
    weight = model[0].weight
    scores = (weight * weight.grad).double().square().sum((1, 2, 3))
    entry = {"sparsity": 0.5, "op_types": ["Conv2d"], "unit": "channel"}
    secateur.Pruner(model, [entry], by="taylor").next_round()
    assert_same(weight.flatten(1).any(1), scores > scores.median())


def test_total_sparsity_is_pytorchs_global_pruning_until_a_cap_binds():
    model = conv_net()
    reference = conv_net()
    reference.load_state_dict(model.state_dict())
    pruner = secateur.Pruner(model, [{"total_sparsity": 0.6, "op_types": ["default"]}])
    pruner.next_round()
    layers = [(reference[i], "weight") for i in (0, 3, 6, 8)]
    prune.global_unstructured(layers, prune.L1Unstructured, amount=0.6)
    theirs = {name: mask for name, mask in reference.state_dict().items() if name.endswith("_mask")}
    assert_same(pruner.export_masks("torch"), theirs)

    entry = {"total_sparsity": 0.6, "op_types": ["default"]}
    assert sparsities([entry | {"max_sparsity_per_layer": {"6": 0.55}}])["6.weight"] == 0.55
    assert max(sparsities([entry | {"max_sparsity_per_layer": 0.62}]).values()) == 0.62


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"sparsity": 0.5, "op_type": ["Linear"]}, "entry 1: the key 'op_type' is unknown"),
        ({"sparsity": 0.5, "op_types": "Linear"}, "must be a list"),
        ({"sparsity": 0.5, "op_types": ["Conv3d"]}, "matches no module"),
        ({"sparsity": 0.5, "op_names": ["0", "fc"]}, "'fc', which is no module"),
        ({"sparsity": 0.5, "op_partial_names": ["fc"]}, "in no module's name"),
        ({"sparsity": 0.5, "op_types": ["Linear", "Conv2D"]}, "'Conv2D', which is no class"),
        ({"sparsity": 0.5}, "selects nothing"),
        ({"op_names": ["0"]}, "needs exactly one of"),
        ({"sparsity": 1.5, "op_names": ["0"]}, "from 0 to 1"),
        (
            {"total_sparsity": 0.9, "max_sparsity_per_layer": 0.5, "op_names": ["0"]},
            "possible is 72",
        ),
    ],
)
def test_a_bad_entry_is_refused_by_its_cause(entry, cause):
    with pytest.raises(secateur.Error, match=cause):
        secateur.Pruner(conv_net(), [entry])


def test_masks_come_in_from_pytorch_and_nni_and_go_back(device):
    theirs = conv_net()
    prune.random_unstructured(theirs[0], "weight", 0.3)
    model = conv_net().to(device)
    pruner = secateur.Pruner(model, [{"sparsity": 0.5, "op_types": ["Conv2d"]}])
    pruner.import_masks(theirs.state_dict())
    filters = (torch.arange(32) % 4 != 0).float().view(32, 1, 1, 1)  # as NNI 3 gives them
    pruner.import_masks(
        {"3": {"weight": filters, "bias": None}, "8": {"weight": torch.ones(4, 50)}}
    )
    assert_masked(pruner)
    exported = pruner.export_masks()
    assert exported["0"]["weight"].device == device
    assert_same(exported["0"], {"weight": theirs[0].weight_mask, "bias": None})
    assert_same(exported["3"]["weight"], filters.expand(32, 16, 3, 3))
    pruner.next_round()
    assert (pruner.export_masks()["0"]["weight"].cpu() <= theirs[0].weight_mask).all()

    before = pruner.masks()
    for masks, cause in [
        ({"9": {"weight": filters}}, "the model lacks"),
        ({"3": {"weight": torch.ones(32, 16)}}, r"has shape \[32, 16\] but"),
        ({"3": {"bias": torch.zeros(32)}}, "no mask"),
    ]:
        with pytest.raises(secateur.Error, match=cause):
            pruner.import_masks({"0": {"weight": torch.zeros(1, 1, 1, 1)}} | masks)
    assert pruner.masks() == before
