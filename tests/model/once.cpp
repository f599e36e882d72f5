#include <cmath>

#include "model/network.hpp"

namespace test {
namespace {

TEST_CASE("masks_for gives the masks of a new pruner, under the first name of each weight") {
  executor ex;
  network net;
  net.add("a", {1, -2, 3, -4, 8, 7, -6, 5}, {2, 4}, layer_of(sec::layer_kind::linear, 1, "bias"));
  net.add("bias", {9, 9}, {2});
  net.add("b", {10, 40, 30, 25}, {2, 2});
  net.model.add("tied", net.model.at("b").values);
  const auto masks = [&](const sec::rule& only) {
    const auto chosen = sec::masks_for(ex, net.model, recipe_of(only));
    sec::pruner pruning(ex, net.model, recipe_of(only));
    CHECK(chosen.report.pruned == pruning.tighten(ex, net.model).pruned);
    std::string text;
    for (const auto& one : chosen.masks) {
      const std::string own = to_text(on_host(one.second).view());
      CHECK(own == mask_text(ex, pruning, one.first));
      text += one.first + "=" + own + " ";
    }
    return text;
  };
  CHECK(masks(rule_of(sec::sparsity{0.5})) == "a=00001111 b=0110 ");
  CHECK(masks(rule_of(sec::global{0.75})) == "a=00001000 b=0110 ");  // "a" keeps one
  CHECK(masks(rule_of(sec::n_of_m{1, 2})) == "a=01011010 b=0110 ");
  CHECK(masks(rule_of(sec::sparsity{0.5}, "l1")) == "a=00001111 b=0011 bias=01 ");

  CHECK_ERROR("needs batches of its inputs", masks(rule_of(sec::sparsity{0.5}, "wanda")));
  net.write(ex, "b", {1, NAN, 3, 4});
  CHECK_ERROR("\"b\"", masks(rule_of(sec::global{0.5})));
  net.model.at("a").shard = sec::shard{0, 0, 4};
  CHECK_ERROR("is a shard", masks(rule_of(sec::sparsity{0.5})));
}

TEST_CASE("params_for lays scales by the kind, and can pass over zeros") {
  executor ex;
  const auto scales = [&](const tensor& weight, const sec::quantization& given,
                          const sec::params_options& options) {
    const auto params = on_host(sec::params_for(ex, weight.view(), given, options));
    return numbers(params.scales().data(), params.scales().data() + params.scales().size());
  };
  const tensor weight({127.5, 255, -510, 0}, {2, 2});
  CHECK(scales(weight, {}, {}) == numbers{2, 4});
  CHECK(scales(weight, {}, {sec::layer_kind::transposed_linear}) == numbers{4, 2});
  CHECK(scales(weight, {}, {sec::layer_kind::other, sec::whole_tensor{}}) == numbers{4});
  CHECK_ERROR("cannot be that of", scales(weight, {}, {sec::layer_kind::stacked_linear}));

  const sec::quantization clipping{{}, {}, sec::percentile{75}};
  const tensor sparse({1, 2, 3, 8, 0, 0, 0, 0, 0, 0, 0, 0}, {12});
  const numbers of_dense = scales(tensor({1, 2, 3, 8}, {4}), clipping, {});
  CHECK(scales(sparse, clipping, {sec::layer_kind::other, {}, true}) == of_dense);
  CHECK(scales(sparse, clipping, {}) < of_dense);
}

}  // namespace
}  // namespace test
