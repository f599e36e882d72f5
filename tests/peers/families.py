"""Tiny random models of any family that transformers has, made from its default configuration."""

import copy
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

TASKS = [
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
    "CTC",
    "OBJECT_DETECTION",
    "SEQUENCE_CLASSIFICATION",
]
MOST_WEIGHTS = 12_000_000
WIDTHS = (
    r"size|dim|channels|width|^d_|_d$|embd|embed|inner|rank|"
    r"position|vocab|hidden|ctx|len|feat|filters"
)
DEPTHS = r"(^|_)(n_|num_)?(hidden_)?layers?$|^depth$|^num_blocks$"
STAGES = ("out_features", "out_indices", "stage_names")

HEADS = {"head_dim": 16, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_n_groups": 1}
RESNET = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [32] * 4, "embedding_size": 8}
DETR = {"backbone_config": RESNET | {"out_indices": [2, 3, 4]}}
PANOPTIC = DETR | {"d_model": 128, "encoder_attention_heads": 8, "decoder_attention_heads": 8}
SWIN = {"model_type": "swin", "depths": [1] * 4, "embed_dim": 32, "num_heads": [2] * 4}
MASKS = {"backbone_config": SWIN | {"out_indices": [1, 2, 3, 4]}}
SERIES = {"prediction_length": 4}
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
BERT = SMALL | {"model_type": "bert", "intermediate_size": 64}
VIT = BERT | {"model_type": "vit", "image_size": 8, "patch_size": 4}
GPT2 = {"model_type": "gpt2", "vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
DECODER = {"is_decoder": True, "add_cross_attention": True}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# What the default configuration lacks, or what shrinking it breaks.
CHANGES = {
    "autoformer": SERIES,
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "conditional_detr": PANOPTIC,
    "dab-detr": DETR,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4}},
    "deformable_detr": DETR | {"with_box_refine": False},
    "detr": PANOPTIC,
    "dots1": EXPERTS,
    "emu3": {"vocabulary_map": {"<image>": 3}},
    "encoder-decoder": {"encoder": BERT, "decoder": GPT2 | DECODER},
    "esm": {"vocab_size": 64, "pad_token_id": 1},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
    "granitemoehybrid": MAMBA,
    "informer": SERIES,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4, "head_dim": 16},
    "mask2former": MASKS,
    "maskformer": MASKS,
    "oneformer": MASKS,
    "speech-encoder-decoder": {
        "encoder": BERT | {"model_type": "wav2vec2", "conv_dim": [32] * 7},
        "decoder": BERT | DECODER,
    },
    "table-transformer": DETR,
    "time_series_transformer": SERIES,
    "timm_wrapper": {"architecture": "test_vit"},
    "vision-encoder-decoder": {"encoder": VIT, "decoder": BERT | DECODER},
    "vision-text-dual-encoder": {"vision_config": VIT, "text_config": BERT},
    "wav2vec2-bert": {"vocab_size": 64},
    "wav2vec2-conformer": {"vocab_size": 64},
    "xlnet": {"d_head": 16},
}


def classes_of(family):
    """The classes with a head, the usual ones first, and then the class of AutoModel."""
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS]
    tables += [name for name in vars(modeling_auto) if re.match(r"MODEL_FOR_.*_NAMES$", name)]
    names = []
    for table in [*tables, "MODEL_MAPPING_NAMES"]:
        found = getattr(modeling_auto, table).get(family, ())
        names += [found] if isinstance(found, str) else found
    base = modeling_auto.MODEL_MAPPING_NAMES.get(family)
    names = sorted(dict.fromkeys(names), key=lambda name: name == base)
    kinds = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    # These cannot report what they loaded.
    kinds = [kind for kind in kinds if "decision" not in kind.from_pretrained.__module__]
    # Some tasks are served by the class of a part alone, such as the language model.
    return sorted(
        kinds, key=lambda kind: kind.config_class is not transformers.CONFIG_MAPPING[family]
    )


def smaller(key, value):
    if isinstance(value, list | tuple):
        return [smaller(key, one) for one in value]
    if type(value) is not int:
        return value
    if re.search(r"token_(id|index)$|_idx$", key):
        return min(value, 3)
    if re.search(r"heads?$|groups?$", key) and "dim" not in key:
        return min(value, 2)
    if re.search(r"index_topk|chunk|sliding|window", key):
        return value
    if re.search(r"per_tok|top_?k|^moe_k$", key):
        return min(value, 2)
    if re.search(r"experts?(_num)?$", key):
        return min(value, 4)
    if re.search(r"head_(dim|size)|d_kv|d_head", key):
        return min(value, 16)
    if re.search(WIDTHS, key) and not re.search(DEPTHS, key) and value > 32:
        return 64 if re.search(r"intermediate|ffn|d_ff|vocab|image", key) else 32
    return value


def shrunk(settings, layers, narrow):
    out = {}
    depths = {v for k, v in settings.items() if re.search(DEPTHS, k) and type(v) is int}
    for key, value in settings.items():
        if isinstance(value, dict) and re.search(r"config|encoder$|decoder$", key):
            value = shrunk(value, layers, narrow)
        elif re.search(DEPTHS, key) and type(value) is int:
            value = min(value, layers)
        elif key == "depths" and value and layers < 100:
            value = [1] * len(value)
        elif key == "per_layer_config" or (
            key in STAGES and "stage_names" in settings and layers == 6
        ):
            continue  # These follow from the rest.
        elif key == "num_kv_shared_layers":
            value = 0
        elif key in ("head_dim", "num_key_value_heads") and value is None:
            value = HEADS[key]
        elif key == "first_k_dense_replace" and value:
            value = 1
        else:
            if isinstance(value, list) and len(value) in depths and len(value) > layers:
                # One entry for each layer: keep one of each kind.
                kinds = [one for at, one in enumerate(value) if one not in value[:at]]
                value = (kinds + kinds[-1:] * layers)[:layers]
            value = smaller(key, value) if narrow else value
        out[key] = value
    return out


def tiny_config(family, **changes):
    """Raises LookupError for a family whose default configuration cannot be made small."""
    kind = transformers.CONFIG_MAPPING[family]
    fault = "it stays large"
    for layers, narrow in (2, True), (6, True), (1000, True), (1, False):
        try:
            settings = (
                {} if family.endswith(("encoder-decoder", "dual-encoder")) else kind().to_dict()
            )
            settings = shrunk(settings, layers, narrow) | CHANGES.get(family, {}) | changes
            config = kind.from_dict(copy.deepcopy(settings))
            with torch.device("meta"):
                model = classes_of(family)[0](config)
        except Exception as error:
            fault = repr(error)
            continue
        if sum(one.numel() for one in model.state_dict().values()) <= MOST_WEIGHTS:
            return config
    raise LookupError(f"{family}: {fault}")


def differences(kind, expected_folder, folder, **options):
    """How two folders differ once `kind` has loaded them; a head that both lack does not count."""
    torch.manual_seed(0)
    expected, lacking = kind.from_pretrained(expected_folder, output_loading_info=True)
    torch.manual_seed(0)
    got, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    if hasattr(got, "ct_decompress_hook"):  # which the first call of the model would run
        got.hf_quantizer.compressor.decompress_model(got)
    found = sorted(set(report["missing_keys"]) - set(lacking["missing_keys"]))
    new = {id(expected.get_parameter_or_buffer(name)) for name in lacking["missing_keys"]}
    tensors = got.state_dict()
    for name, right in expected.state_dict(keep_vars=True).items():
        if id(right) not in new and not (
            name in tensors
            and tensors[name].dtype == right.dtype
            and torch.equal(tensors[name].nan_to_num(), right.nan_to_num())
        ):
            found.append(name)
    return found
