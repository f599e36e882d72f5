#include <string>
#include <vector>

#include "inputs.hpp"
#include "on_cpu.hpp"

namespace bench {
namespace {

template <class T, class Budget>
void add_level(const std::string& name, input kind, Budget budget) {
  add<T>(name, [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(kind);
    sec::mask bits{ex, w.shape()};
    time({read(w), [&] { sec::allocate(ex, sec::level{w}, budget, bits); }});
  });
}

template <class T>
void add_elementwise() {
  add_level<T>("level_50", input::gaussian, sec::sparsity{0.5});
  add_level<T>("level_90", input::gaussian, sec::sparsity{0.9});
  add_level<T>("level_uneven_rows", input::uneven_rows, sec::sparsity{0.5});
  add_level<T>("level_constant", input::constant, sec::sparsity{0.5});
  add_level<T>("level_sorted", input::sorted, sec::sparsity{0.5});
  add_level<T>("level_mostly_zero_50", input::mostly_zero, sec::sparsity{0.5});
  add_level<T>("level_mostly_zero_90", input::mostly_zero, sec::sparsity{0.9});
  add_level<T>("per_row_50", input::gaussian, sec::per_row{0.5});
  add_level<T>("per_row_uneven_rows", input::uneven_rows, sec::per_row{0.5});
  add_level<T>("per_column_50", input::gaussian, sec::per_row{0.5, 1});
  add_level<T>("2_of_4", input::gaussian, sec::n_of_m{2, 4});
  add_level<T>("2_of_4_axis_0", input::gaussian, sec::n_of_m{2, 4, 0});
  add_level<T>("4_of_8", input::gaussian, sec::n_of_m{4, 8});

  add<T>("level_ten_times", [](sec::cpu& ex, const auto& time) {
    tensor<T> large = gaussian_tensor<T>({10 * rows, columns});
    const auto w = large.view();
    sec::mask bits{ex, w.shape()};
    time({read(w), [&] { sec::allocate(ex, sec::level{w}, sec::sparsity{0.5}, bits); }});
  });

  add<T>("tighten_80_to_90", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const sec::mask before = sec::allocate(ex, sec::level{w}, sec::sparsity{0.8});
    sec::mask bits = before;
    time({read(w), [&] { sec::tighten(ex, sec::level{w}, sec::sparsity{0.9}, bits); },
          [&] { sec::mask_or(ex, before, before, bits); }});
  });

  add<T>("global_100_tensors", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    std::vector<sec::level<sec::any_view<>>> criteria;
    std::vector<sec::mask<>> masks;
    const auto boundary = [](std::int64_t i) { return rows * (i * i + 100 * i) / 20000; };
    for (int i = 0; i < 100; ++i) {
      const sec::tensor_view part{&w(boundary(i), 0), {boundary(i + 1) - boundary(i), columns}};
      criteria.emplace_back(part);
      masks.emplace_back(ex, part.shape());
    }
    time({read(w), [&] { sec::allocate(ex, criteria, sec::global{0.5}, masks); }});
  });

  add<T>("taylor_elements", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto g = matrix<T>(input::gradient);
    sec::mask bits{ex, w.shape()};
    time({read(w, g), [&] { sec::allocate(ex, sec::taylor_fo{w, g}, sec::sparsity{0.5}, bits); }});
  });
}

template <class T, template <class> class Norm>
void add_norm(const std::string& name, int axis) {
  add<T>(name, [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const Norm<sec::tensor_view<T>> by{w, sec::channels{axis}};
    sec::mask bits{ex, w.shape()};
    time({read(w), [&] { sec::allocate(ex, by, sec::sparsity{0.5}, bits); }});
  });
}

template <class T>
void add_structured() {
  add_norm<T, sec::l1>("l1_channels", 0);
  add_norm<T, sec::l2>("l2_channels", 0);
  add_norm<T, sec::l1>("l1_channels_axis_1", 1);

  add<T>("taylor_channels", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto g = matrix<T>(input::gradient);
    const sec::taylor_fo by{w, g, sec::channels{0}};
    sec::mask bits{ex, w.shape()};
    time({read(w, g), [&] { sec::allocate(ex, by, sec::sparsity{0.5}, bits); }});
  });

  add<T>("fpgm_512x4608", [](sec::cpu& ex, const auto& time) {
    const sec::tensor_view w{matrix<T>(input::gaussian).data(), {512, 4608}};
    sec::mask bits{ex, w.shape()};
    time({{}, [&] { sec::allocate(ex, sec::fpgm{w}, sec::sparsity{0.5}, bits); }});
  });
}

template <class T>
void add_pruning() {
  add_elementwise<T>();
  add_structured<T>();
  add<T>("apply_in_place", [](sec::cpu& ex, const auto& time) {
    tensor<T> copy = gaussian_tensor<T>({rows, columns});
    const auto w = copy.view();
    const sec::mask bits = sec::allocate(ex, sec::level{w}, sec::sparsity{0.5});
    // The limit gets the dense matrix: two pruned bfloat16s can read as a slow subnormal float.
    time({scale_in_place(matrix<T>(input::gaussian)), [&] { sec::apply(ex, bits, w); }});
  });
}

}  // namespace

void add_pruning_benchmarks() {
  add_pruning<float>();
  add_pruning<sec::bfloat16>();
}

}  // namespace bench
