#include <cstdint>
#include <string>

#include "inputs.hpp"
#include "on_cpu.hpp"

namespace bench {
namespace {

constexpr sec::int_grid int8{};
constexpr sec::int_grid int4{.bits = 4};

template <class T>
sec::tensor_view<T> output() {
  static tensor<T> made = gaussian_tensor<T>({rows, columns});
  return made.view();
}

template <class T>
void add_forward(const std::string& name, const sec::any_grid& grid, const sec::unit& by,
                 bool with_mask = false) {
  add<T>("fake_" + name + (with_mask ? "_masked" : ""), [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto params = sec::choose_params(ex, w, grid, by);
    if (with_mask) {
      const sec::mask bits = sec::allocate(ex, sec::level{w}, sec::n_of_m{2, 4});
      time({copy(w, output<T>()),
            [&] { sec::fake_quantize(ex, sec::masked{w, bits}, params, output<T>()); }});
    } else {
      time({copy(w, output<T>()), [&] { sec::fake_quantize(ex, w, params, output<T>()); }});
    }
  });
}

template <class T>
void add_fake_quantization() {
  for (const bool with_mask : {false, true}) {
    add_forward<T>("int8_tensor", int8, sec::whole_tensor{}, with_mask);
    add_forward<T>("int8_channels", int8, sec::channels{0}, with_mask);
    add_forward<T>("int4_groups_128", int4, sec::groups{128}, with_mask);
  }
  for (const auto format :
       {sec::float_format::fp8_e4m3, sec::float_format::mxfp4, sec::float_format::nvfp4}) {
    const sec::any_grid grid = sec::float_grid{format};
    add_forward<T>(to_string(format), grid, grid.standard_unit());
  }

  add<T>("backward_int8_channels", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto g = matrix<T>(input::gradient);
    const auto params = sec::choose_params(ex, w, int8, sec::channels{0});
    time({copy(w, output<T>()),
          [&] { sec::fake_quantize_backward(ex, w, g, params, output<T>()); }});
  });

  add<T>("scale_gradient_channels", [](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto g = matrix<T>(input::gradient);
    const auto params = sec::choose_params(ex, w, int8, sec::channels{0});
    tensor<float> sums(sec::shape{rows});
    time({read(w, g), [&] { sec::scale_gradient(ex, w, g, params, sums.view()); }});
  });
}

template <class T, class Policy>
void add_observer(const std::string& name, Policy policy, const sec::unit& by,
                  input kind = input::gaussian) {
  add<T>(name, [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(kind);
    sec::observer watcher{ex, policy, int8, by, w.shape()};
    time({read(w), [&] { watcher.update(ex, w); }});
  });
}

template <class T>
void add_conversion(const std::string& name, const sec::any_grid& grid, const sec::unit& by) {
  add<T>("convert_" + name, [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto params = sec::choose_params(ex, w, grid, by);
    tensor<std::uint8_t> codes(sec::shape{sec::code_bytes(grid, w.size())});
    time({read(w), [&] { sec::convert(ex, w, params, codes.view()); }});
  });
  add<T>("convert_" + name + "_new_object", [=](sec::cpu& ex, const auto& time) {
    const auto w = matrix<T>(input::gaussian);
    const auto params = sec::choose_params(ex, w, grid, by);
    time({read(w), [&] { benchmark::DoNotOptimize(sec::convert(ex, w, params).codes().data()); }});
  });
}

template <class T>
void add_quantization() {
  add_fake_quantization<T>();
  add_observer<T>("min_max_tensor", sec::min_max{}, sec::whole_tensor{});
  add_observer<T>("min_max_channels", sec::min_max{}, sec::channels{0});
  add_observer<T>("min_max_channels_axis_1", sec::min_max{}, sec::channels{1});
  add_observer<T>("min_max_groups_128", sec::min_max{}, sec::groups{128});
  add_observer<T>("histogram", sec::mse{}, sec::whole_tensor{});
  add_observer<T>("histogram_mostly_zero", sec::mse{}, sec::whole_tensor{}, input::mostly_zero);
  add_conversion<T>("int8_channels", int8, sec::channels{0});
  add_conversion<T>("int4_groups_128", int4, sec::groups{128});
}

}  // namespace

void add_quantization_benchmarks() {
  add_quantization<float>();
  add_quantization<sec::bfloat16>();
}

}  // namespace bench
