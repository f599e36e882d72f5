#include <algorithm>
#include <iterator>
#include <string>
#include <vector>

#include "inputs.hpp"
#include "rows.hpp"

namespace bench {
namespace {

constexpr const char* pruning = "Pruning";
constexpr sec::sparsity one_half{0.5};

/// `inputs` are the weights, and perhaps their gradients.
template <class Criterion, class Budget>
trial choosing(sec::cpu& ex, const std::vector<tensor>& inputs, const Criterion& by,
               Budget budget) {
  const auto bits = shared(sec::mask{ex, by.shape()});
  std::vector<kit::bytes> read;
  std::transform(inputs.begin(), inputs.end(), std::back_inserter(read),
                 [](const tensor& one) { return one.view(); });
  return {kit::read(ex, read),
          [&ex, inputs, by, budget, bits] { sec::allocate(ex, by, budget, *bits); },
          {{"w", read.front()}, {"g", read.back()}, {"mask", bytes_of(*bits)}}};
}

template <class Budget>
void add_level(const std::string& name, input kind, Budget budget) {
  add(pruning, name, [=](sec::cpu& ex, sec::dtype type) {
    const tensor w = matrix(type, kind);
    return choosing(ex, {w}, sec::level{w.view()}, budget);
  });
}

void add_elementwise() {
  add_level("level_50", input::gaussian, one_half);
  add_level("level_90", input::gaussian, sec::sparsity{0.9});
  add_level("level_uneven_rows", input::uneven_rows, one_half);
  add_level("level_constant", input::constant, one_half);
  add_level("level_sorted", input::sorted, one_half);
  add_level("level_mostly_zero_50", input::mostly_zero, one_half);
  add_level("level_mostly_zero_90", input::mostly_zero, sec::sparsity{0.9});

  add(pruning, "level_ten_times", [](sec::cpu& ex, sec::dtype type) {
    const tensor w = gaussian_tensor(type, {10 * rows, columns});
    return choosing(ex, {w}, sec::level{w.view()}, one_half);
  });

  add(pruning, "tighten_80_to_90", [](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type);
    const auto before = shared(sec::allocate(ex, sec::level{w.view()}, sec::sparsity{0.8}));
    const auto bits = shared(*before);
    return {.against = kit::read(ex, {w.view()}),
            .run = [=, &ex] { sec::tighten(ex, sec::level{w.view()}, sec::sparsity{0.9}, *bits); },
            .prepare = [=, &ex] { sec::mask_or(ex, *before, *before, *bits); }};
  });

  add(pruning, "global_100_tensors", [](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type);
    std::vector<sec::level<sec::any_view<>>> criteria;
    const auto masks = shared(std::vector<sec::mask<>>());
    const auto boundary = [](std::int64_t i) { return rows * (i * i + 100 * i) / 20000; };
    for (int i = 0; i < 100; ++i) {
      const auto part = w.part(boundary(i) * columns, {boundary(i + 1) - boundary(i), columns});
      criteria.emplace_back(part);
      masks->emplace_back(ex, part.shape());
    }
    return {kit::read(ex, {w.view()}),
            [&ex, w, criteria, masks] { sec::allocate(ex, criteria, sec::global{0.5}, *masks); }};
  });

  add_level("per_row_50", input::gaussian, sec::per_row{0.5});
  add_level("per_row_uneven_rows", input::uneven_rows, sec::per_row{0.5});
  add_level("per_column_50", input::gaussian, sec::per_row{0.5, 1});
  add_level("2_of_4", input::gaussian, sec::n_of_m{2, 4});
  add_level("2_of_4_axis_0", input::gaussian, sec::n_of_m{2, 4, 0});
  add_level("4_of_8", input::gaussian, sec::n_of_m{4, 8});
  add_level("4_of_8_axis_0", input::gaussian, sec::n_of_m{4, 8, 0});
}

template <template <class> class Norm>
void add_norm(const std::string& name, int axis) {
  add(pruning, name, [=](sec::cpu& ex, sec::dtype type) {
    const tensor w = matrix(type);
    return choosing(ex, {w}, Norm<sec::any_view<>>{w.view(), sec::channels{axis}}, one_half);
  });
}

void add_taylor(const std::string& name, const sec::unit& by) {
  add(pruning, name, [=](sec::cpu& ex, sec::dtype type) {
    const tensor w = matrix(type);
    const tensor g = matrix(type, input::gradient);
    return choosing(ex, {w, g}, sec::taylor_fo{w.view(), g.view(), by}, one_half);
  });
}

}  // namespace

void add_pruning_rows() {
  add_elementwise();
  add_norm<sec::l1>("l1_channels", 0);
  add_norm<sec::l1>("l1_channels_axis_1", 1);
  add_norm<sec::l2>("l2_channels", 0);
  add_norm<sec::l2>("l2_channels_axis_1", 1);
  add_taylor("taylor_elements", sec::elements{});
  add_taylor("taylor_channels", sec::channels{0});
  add_taylor("taylor_channels_axis_1", sec::channels{1});

  add(pruning, "fpgm_512x4608", [](sec::cpu& ex, sec::dtype type) {
    const tensor w = gaussian_tensor(type, {512, 4608});
    return choosing(ex, {w}, sec::fpgm{w.view()}, one_half);
  });

  add(pruning, "apply_in_place", [](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = gaussian_tensor(type);
    const auto bits = shared(sec::allocate(ex, sec::level{w.view()}, one_half));
    return {kit::scale(ex, {w.view()}),
            [=, &ex] { sec::apply(ex, *bits, w.view()); },
            {{"w", w.view()}, {"mask", bytes_of(*bits)}}};
  });
}

}  // namespace bench
