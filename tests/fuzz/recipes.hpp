#pragma once

namespace fuzz {

/// Between them they have every key, and fit the model that the fuzzer prunes.
inline constexpr const char* recipes[] = {
    R"({"rules": [{"sparsity": "50%"}]})",
    "\xef\xbb\xbf// mine\r\n{\"rules\": {\"names\": \"f?\", /* ! */ \"pattern\": \"2:4\",},} # end",
    R"({"rules": [
      {"kinds": ["linear"], "by": "l2", "unit": "block:2x2", "global": 0.3, "count": "weights",
       "pool": "p", "min_sparsity": 0.01, "max_sparsity": 0.8, "min_kept": 2},
      {"names": "conv", "by": "fpgm", "unit": "channel", "prune_count": 4, "multiple_of": 2}],
      "schedule": {"curve": "lottery", "begin": 1, "end": 9, "every": 2, "initial": 0.05}})",
    R"({"rules": [
      {"by": "taylor", "unit": "group:4:0", "per_row": 0.7, "axis": 1},
      {"names": ["fc", "[h-t]*"], "by": "wanda", "pattern": "1:8", "axis": 1},
      {"names": "\u0063onv", "exclude": true}],
      "schedule": {"curve": "agp", "rounds": 3}})",
    R"({"rules": [{"names": ["conv", "fc"], "by": "l1", "unit": "channel:0", "sparsity": 0.5}],
      "couplings": [{"names": ["conv", "f*"]}],
      "layers": [{"names": ["up"], "kind": "transposed_convolution", "groups": 2}],
      "schedule": {"curve": "linear", "end": 2}})",
    R"({"rules": [{"per_row": 0.5}, {"names": "e*s", "by": "l1", "global": 0.5, "may_empty": true}],
      "layers": [{"names": "up", "axes": {"output": -1, "input": 1, "batch": 0}},
                 {"names": "tied", "kind": "embedding"}]})",
    R"({"rules": [{"by": "random", "seed": 7, "sparsity": 0.5}, {"names": "up", "by": "lamp", "global": 0.5},
      {"names": "conv", "by": "slim", "sparsity": 0.5}, {"names": "fc", "by": "apoz", "sparsity": 0.5},
      {"names": "head", "by": "movement", "per_row": 0.5}],
      "siblings": {"conv": "bias"}})",
    R"({"rules": [
      {"shares": "erk", "per_row": 0.5, "regrow": {"every": 2, "end": 9, "share": 0.5}},
      {"names": ["fc", "conv"], "shares": "owl", "spread": 0.1, "sparsity": 0.5, "correct": false,
       "seed": 3, "regrow": {"by": "set", "every": 1, "end": 4, "decays": false}}],
      "outliers": {"fc": 0.01, "conv": 0.2}})",
    R"({"rules": [
      {"quantize": {"bits": 5, "symmetric": false, "signed": false, "narrow": true, "per": "tensor",
                    "formula": "division", "scale_dtype": "bfloat16", "observer": "mse", "bins": 16},
       "quantize_activations": {"format": "fp8_e5m2", "scale_dtype": "float16",
                                "observer": "minmax", "running": false}},
      {"names": "fc", "by": "taylor_square_of_sum", "unit": "element", "global": 0.2,
       "quantize": {"format": "nvfp4", "observer": "percentile", "percent": 99},
       "quantize_activations": {"observer": "entropy", "bins": 32, "bits": 3}},
      {"names": "head", "quantize": {"format": "mxfp4", "observer": "moving_average", "rate": 0.3}},
      {"kinds": "transposed_linear", "quantize": {"per": "group:3"}}]})"};

}  // namespace fuzz
