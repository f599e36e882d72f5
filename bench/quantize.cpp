#include <cstdint>
#include <string>

#include <secateur/packed/ggml_format.hpp>

#include "inputs.hpp"
#include "rows.hpp"

namespace bench {
namespace {

constexpr const char* quantization = "Quantization";
constexpr sec::int_grid int8{};
constexpr sec::int_grid int4{.bits = 4};

void add_forward(const std::string& name, const sec::any_grid& grid, const sec::unit& by,
                 bool with_mask = false) {
  add(quantization, "fake_" + name + (with_mask ? "_masked" : ""),
      [=](sec::cpu& ex, sec::dtype type) -> trial {
        const tensor w = matrix(type);
        const tensor out(type, w.view().shape());
        const auto params = shared(sec::choose_params(ex, w.view(), grid, by));
        const auto bits = shared(sec::allocate(ex, sec::level{w.view()}, sec::n_of_m{2, 4}));
        return {kit::copy(ex, w.view(), out.view()),
                [=, &ex] {
                  if (with_mask) {
                    sec::fake_quantize(ex, sec::masked{w.view(), *bits}, *params, out.view());
                  } else {
                    sec::fake_quantize(ex, w.view(), *params, out.view());
                  }
                },
                {{"w", w.view()},
                 {"scales", params->scales()},
                 {"mask", bytes_of(*bits)},
                 {"out", out.view()}}};
      });
}

void add_fake_quantization() {
  for (const bool with_mask : {false, true}) {
    add_forward("int8_tensor", int8, sec::whole_tensor{}, with_mask);
    add_forward("int8_channels", int8, sec::channels{0}, with_mask);
    add_forward("int4_groups_128", int4, sec::groups{128}, with_mask);
  }
  add_forward("int8_channels_axis_1", int8, sec::channels{1});
  for (const auto format :
       {sec::float_format::fp8_e4m3, sec::float_format::mxfp4, sec::float_format::nvfp4}) {
    const sec::any_grid grid = sec::float_grid{format};
    add_forward(to_string(format), grid, grid.standard_unit());
  }

  add(quantization, "backward_int8_channels", [](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type);
    const tensor g = matrix(type, input::gradient);
    const tensor out(type, w.view().shape());
    const auto params = shared(sec::choose_params(ex, w.view(), int8, sec::channels{0}));
    return {kit::combine(ex, w.view(), g.view(), out.view()),
            [=, &ex] { sec::fake_quantize_backward(ex, w.view(), g.view(), *params, out.view()); },
            {{"w", w.view()}, {"g", g.view()}, {"scales", params->scales()}, {"out", out.view()}}};
  });

  add(quantization, "scale_gradient_channels", [](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type);
    const tensor g = matrix(type, input::gradient);
    const tensor sums(sec::dtype::float32, {rows});
    const auto params = shared(sec::choose_params(ex, w.view(), int8, sec::channels{0}));
    return {kit::read(ex, {w.view(), g.view()}), [=, &ex] {
              sec::scale_gradient(ex, w.view(), g.view(), *params, sums.view().as<float>());
            }};
  });
}

template <class Policy>
void add_observer(const std::string& name, Policy policy, const sec::unit& by,
                  input kind = input::gaussian) {
  add(quantization, name, [=](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type, kind);
    const auto watcher = shared(sec::observer{ex, policy, int8, by, w.view().shape()});
    return {
        kit::read(ex, {w.view()}), [=, &ex] { watcher->update(ex, w.view()); }, {{"w", w.view()}}};
  });
}

/// With `with_scales` the scales are chosen on the clock, as ggml's quantizers choose theirs.
void add_conversion(const std::string& name, const sec::any_grid& grid, const sec::unit& by,
                    bool with_scales = false) {
  add(quantization, name, [=](sec::cpu& ex, sec::dtype type) -> trial {
    const tensor w = matrix(type);
    const auto params = shared(sec::choose_params(ex, w.view(), grid, by));
    const auto size = static_cast<std::int64_t>(sec::code_bytes(grid, w.view().size()));
    const tensor room(sec::dtype::float32, {size / 4});
    const sec::tensor_view codes{room.view().writable_data(), {size}};
    return {kit::read(ex, {w.view()}),
            [&ex, w, grid, by, with_scales, params, room, codes] {
              if (with_scales) {
                sec::convert(ex, w.view(), sec::choose_params(ex, w.view(), grid, by), codes);
              } else {
                sec::convert(ex, w.view(), *params, codes);
              }
            },
            {{"w", w.view()}, {"scales", params->scales()}, {"out", codes}}};
  });
}

}  // namespace

void add_quantization_rows() {
  add_fake_quantization();
  add_observer("min_max_tensor", sec::min_max{}, sec::whole_tensor{});
  add_observer("min_max_channels", sec::min_max{}, sec::channels{0});
  add_observer("min_max_channels_axis_1", sec::min_max{}, sec::channels{1});
  add_observer("min_max_groups_128", sec::min_max{}, sec::groups{128});
  add_observer("histogram", sec::mse{}, sec::whole_tensor{});
  add_observer("histogram_mostly_zero", sec::mse{}, sec::whole_tensor{}, input::mostly_zero);
  add_conversion("convert_int8_channels", int8, sec::channels{0});
  add_conversion("convert_int4_groups_128", int4, sec::groups{128});
  add_conversion("scales_and_codes_q8_0", ggml_grid(sec::ggml_format::q8_0), sec::groups{32}, true);
  add_conversion("scales_and_codes_q4_0", ggml_grid(sec::ggml_format::q4_0), sec::groups{32}, true);
}

}  // namespace bench
