"""The command against the reference safetensors reader and PyTorch's pruner."""

import json
import struct

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune

ONE = '"dtype":"F32","shape":[1],"data_offsets":[0,4]'
BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "I16 U16 F16 BF16",
    32: "I32 U32 F32",
    64: "C64 F64 I64 U64",
}
FILES = [
    ("{}", 0),
    (' {"a":{' + ONE + "}}\n\t ", 4),
    ('{"a":{' + ONE + ',"extra":[{}]}}', 4),
    ('{"a":{' + ONE + '},"a":{' + ONE + "}}", 4),
    ('{"":{' + ONE + '},"__metadata__":null}', 4),
    ('{"a\\u0000\\ud83c\\udf3f":{' + ONE + "}}", 4),
    ('{"a":["F32",[1],[0,4]]}', 4),
    ('{"a":{"dtype":"F64","shape":[],"data_offsets":[0,8]}}', 8),
    ('{"a":{"dtype":"F32","shape":[0,18446744073709551615],"data_offsets":[0,0]}}', 0),
    ('{"a":{"dtype":"F32","shape":[1,1,1,1,1,1,1,1,1,1],"data_offsets":[0,4]}}', 4),
    ('{"a":{' + ONE + '},"b":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}', 4),
    ('{"a":{' + ONE + '},"b":{"dtype":"U8","shape":[0],"data_offsets":[2,2]}}', 4),
    ('{"a":{' + ONE + "}}", 5),
    ('{"a":{' + ONE + "}}", 3),
    ('{"a":{' + ONE + '},"__metadata__":{"k":1}}', 4),
    ('{"a":{"dtype":"F32","shape":[1.0],"data_offsets":[0,4]}}', 4),
    ('{"a":{"dtype":"F4","shape":[3],"data_offsets":[0,2]}}', 2),
    ('{"a":{"dtype":"I4","shape":[2],"data_offsets":[0,1]}}', 1),
    ("[]", 0),
] + [
    (json.dumps({"a": {"dtype": name, "shape": [8], "data_offsets": [0, bits]}}), bits)
    for bits, names in BITS.items()
    for name in names.split()
]


@pytest.mark.parametrize(("header", "size"), FILES)
def test_reads_exactly_what_the_reference_reads(secateur, tmp_path, header, size):
    content = struct.pack("<Q", len(header)) + header.encode() + bytes(size)
    (tmp_path / "f").write_bytes(content)
    ours = secateur("inspect", "f", "--json", check=False)
    try:
        reference = safetensors.deserialize(content)
    except safetensors.SafetensorError:
        assert ours.returncode == 1
        return
    assert [(t["name"], t["dtype"], t["shape"]) for t in json.loads(ours.stdout)["tensors"]] == [
        (name, t["dtype"], t["shape"]) for name, t in sorted(reference, key=lambda item: item[0])
    ]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(6, 33, 3), torch.nn.Linear(301, 257))


def prune_globally(net):
    weights = [(layer, "weight") for layer in net]
    prune.global_unstructured(weights, prune.L1Unstructured, amount=0.29)


@pytest.mark.parametrize(
    ("options", "reference"),
    [
        ([], lambda net: [prune.l1_unstructured(layer, "weight", 0.29) for layer in net]),
        (["--scope", "global"], prune_globally),
        (["--by", "l1"], lambda net: [prune.ln_structured(x, "weight", 0.29, 1, 0) for x in net]),
        (["--by", "l2"], lambda net: [prune.ln_structured(x, "weight", 0.29, 2, 0) for x in net]),
    ],
)
def test_weights_and_masks_equal_pytorchs(secateur, tmp_path, options, reference):
    net = network()
    save_file(net.state_dict(), tmp_path / "in")
    secateur("prune", "in", "out", "--sparsity", "29%", "--masks", "masks", *options)
    pruned, masks = load_file(tmp_path / "out"), load_file(tmp_path / "masks")
    network().load_state_dict(pruned)
    reference(net)
    for i, layer in enumerate(net):
        assert torch.equal(pruned[f"{i}.weight"], layer.weight)
        expected = np.packbits(layer.weight_mask.bool().numpy().ravel(), bitorder="little")
        assert np.array_equal(masks[f"mask/{i}.weight"].numpy(), expected)
