#include <cmath>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <secateur/model.hpp>

#include "inputs.hpp"
#include "rows.hpp"

namespace bench {
namespace {

constexpr const char* models = "Whole models";

/// A model with Gaussian weights.
struct network {
  sec::dtype type;
  sec::model tensors = {};
  /// Those that a recipe prunes, which alone count towards the limit.
  std::vector<kit::bytes> weights = {};
  std::vector<tensor> memory = {};
  std::int64_t size = 0;

  void add(const sec::shape& extents, float scale = 1, bool channels_last = false) {
    sec::any_view<> view = memory.emplace_back(type, extents).view();
    fill_gaussian(view, size, scale);
    size += view.size();
    if (channels_last) {
      view = {view.writable_data(), type, extents,
              sec::strides{view.stride(0), 1, extents[3] * extents[1], extents[1]}};
    }
    tensors.add(std::to_string(memory.size()), view);
    if (view.rank() > 1) {
      weights.emplace_back(view);
    }
  }
};

using network_maker = std::function<void(network&)>;

/// The 161 parameters of ResNet-50 (He et al., 2016), with the spread that they start from.
network_maker resnet50(bool channels_last) {
  return [=](network& net) {
    const auto convolution = [&](std::int64_t in, std::int64_t out, std::int64_t side) {
      const float spread = std::sqrt(2 / static_cast<float>(out * side * side));
      net.add({out, in, side, side}, spread / 0.02F, channels_last);
      net.add({out});
      net.add({out});
    };
    convolution(3, 64, 7);
    std::int64_t in = 64;
    std::int64_t width = 64;
    for (const int blocks : {3, 4, 6, 3}) {
      for (int block = 0; block < blocks; ++block) {
        convolution(in, width, 1);
        convolution(width, width, 3);
        convolution(width, 4 * width, 1);
        if (block == 0) {
          convolution(in, 4 * width, 1);
        }
        in = 4 * width;
      }
      width *= 2;
    }
    net.add({1000, in});
    net.add({1000});
  };
}

/// One block of Llama 2 7B.
void llama_block(network& net) {
  for (int attention = 0; attention < 4; ++attention) {
    net.add({4096, 4096});
  }
  net.add({11008, 4096});
  net.add({11008, 4096});
  net.add({4096, 11008});
  net.add({4096});
  net.add({4096});
}

/// A billion weights in 300 tensors, whose sizes differ tenfold and whose scales are log-normal.
network_maker billion(float spread) {
  return [=](network& net) {
    std::mt19937 random(3);
    std::normal_distribution<float> normal;
    const auto boundary = [](std::int64_t i) { return 250'000 * (9 * i * i + 600 * i) / 990'000; };
    for (int i = 0; i < 300; ++i) {
      net.add({boundary(i + 1) - boundary(i), 4000}, std::exp(spread * normal(random)));
    }
  };
}

/// One round of a new pruner. `before` is the share of its target that an earlier round has done.
void add_round(const std::string& name, const network_maker& make, const sec::recipe& recipe,
               dtypes types = all_dtypes, double before = 0) {
  const auto open = [=](sec::cpu& ex, sec::dtype type) -> trial {
    const auto net = shared(network{type});
    make(*net);
    const auto pruner = shared(std::optional<sec::pruner>());
    return {.against = kit::read(ex, net->weights),
            .run = [=, &ex] { pruner->value().tighten(ex, net->tensors); },
            .prepare =
                [=, &ex] {
                  pruner->emplace(ex, net->tensors, recipe).tighten(ex, net->tensors, before);
                }};
  };
  add(models, name, open, types);
}

void add_masking(const std::string& name, const network_maker& make, const sec::recipe& recipe) {
  add(models, name, [=](sec::cpu& ex, sec::dtype type) -> trial {
    const auto net = shared(network{type});
    make(*net);
    const auto pruner = shared(sec::pruner(ex, net->tensors, recipe));
    pruner->tighten(ex, net->tensors);
    return {kit::scale(ex, net->weights), [=, &ex] { pruner->apply(ex, net->tensors); }};
  });
}

}  // namespace

void add_model_rows() {
  const sec::recipe global{{{.budget = sec::global{0.5}}}};
  for (const bool channels_last : {false, true}) {
    const std::string name = channels_last ? "resnet50_channels_last" : "resnet50";
    add_round(name + "_global_50", resnet50(channels_last), global);
    add_masking(name + "_apply", resnet50(channels_last), global);
  }
  add_round("llama_block_global_50", llama_block, global);
  add_round("llama_block_per_row_50", llama_block, {{{.budget = sec::per_row{0.5}}}});
  add_round("llama_block_2_of_4", llama_block, {{{.budget = sec::n_of_m{2, 4}}}});
  add_masking("llama_block_apply", llama_block, global);
  const auto small_tensors = [](network& net) {
    for (int i = 0; i < 300; ++i) {
      net.add({64, 64});
    }
  };
  add_masking("apply_300_small_tensors", small_tensors, global);

  const sec::recipe limited{
      {{.budget = sec::global{0.5}, .min_sparsity = 0.3, .max_sparsity = 0.7}}};
  const dtypes narrow{sec::dtype::bfloat16, sec::dtype::float16};
  add_round("limits_billion_few_held", billion(0.25F), limited, narrow);
  add_round("limits_billion_half_held", billion(0.75F), limited, narrow);
  add_round("limits_billion_most_held", billion(4), limited, narrow);
  add_round("limits_billion_later_round", billion(0.75F), limited, narrow, 0.8);
}

}  // namespace bench
