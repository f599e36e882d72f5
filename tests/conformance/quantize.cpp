#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <optional>

#include <secateur/secateur.hpp>

#include "conformance/hot_paths.hpp"
#include "conformance/quant_oracle.hpp"
#include "support/errors.hpp"
#include "support/executors.hpp"

namespace test {
namespace {

sec::any_grid dense_grid(random& source, int bits) {
  return sec::int_grid{.bits = bits,
                       .symmetric = source.chance(0.5),
                       .is_signed = source.chance(0.6),
                       .narrow = source.chance(0.3)};
}

/// Rows long enough for the CPU to read their scales where they lie, often with a short last block.
extents long_rows(random& source) {
  return {source.between(1, 3), source.pick({300, 576, 1040, 1152, 2049, 2304})};
}

quant_unit unit_on_long_rows(random& source, const extents& shape) {
  const extents block{source.between(1, shape[0]),
                      source.pick({1, 1, 8, 16, 32, 48, 96, 128, 147, 330, 9999})};
  return {sec::blocks{sec::shape{block}}, {shape, {.block = block}}};
}

/// A tensor, perhaps masked, with parameters, and what each element must become.
struct quant_case {
  /// If `dense` is not negative, it is the case of that number for the hot paths.
  quant_case(random& source, bool with_nan, int dense)
      : is_dense(dense >= 0),
        is_long(!is_dense && source.chance(0.3)),
        shape(is_dense  ? dense_extents(source)
              : is_long ? long_rows(source)
                        : any_extents(source, source.pick<std::int64_t>({70, 1000, 9000}))),
        type(is_dense ? dense_dtype(dense) : any_dtype(source)),
        grid(is_dense ? dense_grid(source, dense % 2 == 0 ? 4 : 8) : any_grid(source)),
        unit(is_dense  ? dense_unit(source, shape)
             : is_long ? unit_on_long_rows(source, shape)
                       : any_unit(source, shape)),
        is_masked(source.chance(0.4)),
        kept(is_masked ? any_flags(source, product(shape)) : flags(product(shape), true)),
        bits(shape, kept),
        in(filled(source)) {
    const bool two_level = !grid.is_integer() && grid.as_float().format == sec::float_format::nvfp4;
    tensor_scale = two_level ? static_cast<float>(0.001 + source.uniform()) : 1;
    scales.resize(unit.map.count());
    std::generate(scales.begin(), scales.end(),
                  [&] { return any_scale(source, grid, tensor_scale); });
    for (std::int64_t i = 0; i < in.size(); ++i) {
      const bool nan = (with_nan || !kept[i]) && source.chance(0.01);
      in.set(i, nan ? std::nan("") : any_value(source, grid, scale_of(i), type));
    }
    const std::vector<double> values = in.values();
    for (std::int64_t i = 0; i < in.size(); ++i) {
      expected.push_back(reference_quantize(grid, scale_of(i), kept[i] ? values[i] : 0, type));
    }
  }

  [[nodiscard]] reference_scale scale_of(std::int64_t i) const {
    return scales[unit.map.unit_of[i]];
  }

  tensor filled(random& source) const {
    return {draw(source, distribution::gaussian, shape, type), shape, type,
            is_dense ? arrangement::contiguous : any_arrangement(source), source};
  }

  /// `out`, gaps and all, once it holds the fake-quantized values.
  [[nodiscard]] tensor quantized_into(tensor out) const {
    for (std::int64_t i = 0; i < out.size(); ++i) {
      out.set(i, expected[i].value);
    }
    return out;
  }

  sec::quant_params<space> params(executor& ex) const {
    std::vector<double> steps;
    std::vector<double> zero_points;
    for (const reference_scale& one : scales) {
      steps.push_back(one.scale);
      zero_points.push_back(one.zero_point);
    }
    const tensor given(steps, unit.map.grid);
    if (grid.is_symmetric()) {
      return {ex, grid, unit.given, shape, given.view(), sec::nvfp4_scale{tensor_scale}};
    }
    return {ex, grid, unit.given, shape, given.view(), tensor(zero_points, unit.map.grid).view()};
  }

  /// Calls `use` with the values, through the mask if there is one.
  template <class User>
  void with_input(tensor& values, const User& use) {
    if (is_masked) {
      use(sec::masked{values.view(), bits.view()});
    } else {
      use(values.view());
    }
  }

  bool is_dense;
  bool is_long;
  extents shape;
  sec::dtype type;
  sec::any_grid grid;
  quant_unit unit;
  bool is_masked;
  flags kept;
  guarded_mask bits;
  tensor in;
  float tensor_scale;
  std::vector<reference_scale> scales;
  std::vector<reference_element> expected;
};

/// The last of them are dense, and must launch the `hot` kernels.
template <class Body>
void for_random_cases(std::uint64_t seed, int count, bool with_nan,
                      const std::vector<std::string>& hot, const Body& body) {
  std::optional<must_launch> launches;
  for (int i = 0; i < count + (hot.empty() ? 0 : 24); ++i) {
    if (i == count) {
      launches.emplace(hot);
    }
    random source(seed + i);
    quant_case one(source, with_nan, i - count);
    INFO("case ", i, ": ", to_string(one.grid), " on ", to_string(one.type), " ",
         to_string(sec::shape{one.shape}));
    body(source, one);
  }
}

/// Equal values, and gaps that are as they were.
bool same_tensor(tensor actual, const tensor& expected) {
  const std::vector<double> values = expected.values();
  const bool same = same_numbers(actual.values(), values);
  for (std::int64_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(values[i])) {
      actual.set(i, values[i]);
    }
  }
  return same && actual.storage() == expected.storage();
}

void put_code(shared_vector<std::uint8_t>& bytes, std::size_t index, std::size_t bits,
              std::uint32_t code) {
  for (std::size_t bit = index * bits; bit < (index + 1) * bits; ++bit) {
    bytes[bit / 8] |= (code >> bit % bits & 1U) << bit % 8;
  }
}

shared_vector<std::uint8_t> packed_codes(const quant_case& one) {
  const std::size_t bits = one.grid.bits();
  shared_vector<std::uint8_t> bytes((one.expected.size() * bits + 7) / 8);
  for (std::size_t i = 0; i < one.expected.size(); ++i) {
    put_code(bytes, i, bits, one.expected[i].code);
  }
  return bytes;
}

TEST_CASE("fake quantization equals the oracle on and next to ties, in place or not") {
  for_random_cases(1000, 250, true, for_dense_dtypes("hot_map"),
                   [](random& source, quant_case& one) {
                     const tensor blank = one.filled(source);
                     const tensor expected = one.quantized_into(blank);
                     const tensor expected_in_place = one.quantized_into(one.in);
                     for (auto& [name, ex] : executors()) {
                       INFO(name);
                       const auto params = one.params(ex);
                       tensor in = one.in;
                       tensor out = blank;
                       one.with_input(in, [&, &ex = ex](const auto& input) {
                         sec::fake_quantize(ex, input, params, out.view());
                         ex.wait();
                         CHECK((in.storage() == one.in.storage()));
                         sec::fake_quantize(ex, input, params);
                         ex.wait();
                       });
                       CHECK(same_tensor(out, expected));
                       CHECK(same_tensor(in, expected_in_place));
                     }
                   });
}

TEST_CASE("every 16-bit value is fake-quantized and converted as the oracle says") {
  using enum sec::float_format;
  const sec::any_grid grids[] = {sec::int_grid{.symmetric = false},
                                 sec::int_grid{.bits = 16, .formula = sec::scaling::division},
                                 sec::float_grid{fp8_e4m3}, sec::float_grid{mxfp8_e5m2},
                                 sec::float_grid{mxfp4}};
  random source(1500);
  const auto check_type = [&]<class T>(T /*unused*/) {
    shared_vector<T> in;
    for (std::uint32_t bits = 0; bits < 1U << 16U; ++bits) {
      const T value = T::from_bits(static_cast<std::uint16_t>(bits));
      in.push_back(std::isnan(value) ? T(0) : value);
    }
    for (const sec::any_grid& grid : grids) {
      const reference_scale scale = any_scale(source, grid, 1);
      shared_vector<T> expected(in.size());
      std::transform(in.begin(), in.end(), expected.begin(), [&](T value) {
        return T(reference_quantize(grid, scale, value, sec::dtype_of<T>).value);
      });
      for (auto& [name, ex] : executors()) {
        INFO(name, ": ", to_string(grid), " on ", to_string(sec::dtype_of<T>));
        const sec::quant_params params(ex, grid, scale.scale, static_cast<int>(scale.zero_point));
        shared_vector<T> faked(in.size());
        shared_vector<T> converted(in.size());
        sec::fake_quantize(ex, view_of(in), params, view_of(faked));
        sec::dequantize(ex, sec::convert(ex, view_of(in), params), view_of(converted));
        ex.wait();
        CHECK((std::memcmp(faked.data(), expected.data(), 2 * in.size()) == 0));
        CHECK((std::memcmp(converted.data(), expected.data(), 2 * in.size()) == 0));
      }
    }
  };
  check_type(sec::half{});
  check_type(sec::bfloat16{});
}

TEST_CASE("one large step among small ones saturates, into outputs at any alignment") {
  constexpr std::int64_t size = 4096 + 37;
  for (int i = 0; i < 36; ++i) {
    random source(1600 + i);
    const auto type = static_cast<sec::dtype>(i % 4);
    const std::int64_t offset = std::array{0, 16, 8}[i % 3];
    const std::int64_t run = std::array{32, 96, 2048}[i / 12];
    const sec::any_grid grid = sec::int_grid{.bits = source.pick({4, 8, 16})};
    // Twice this step is too much for the type, and the largest value rounds to that.
    const double most = sec::detail::largest_finite(std::min(type, sec::dtype::float32));
    std::vector<double> steps((size + run - 1) / run, 1);
    steps[source.between(0, std::ssize(steps) - 1)] = static_cast<float>(0.6 * most);
    std::vector<double> values(size);
    std::vector<double> results(size);
    shared_vector<std::uint8_t> codes(sec::code_bytes(grid, size));
    for (std::int64_t j = 0; j < size; ++j) {
      values[j] = source.pick({most, -most, 0.0});
      const auto one =
          reference_quantize(grid, {static_cast<float>(steps[j / run])}, values[j], type);
      results[j] = one.value;
      put_code(codes, j, grid.bits(), one.code);
    }
    const tensor in(values, {size}, type);
    const tensor expected(results, {size}, type);
    // Checks what `write(data)` leaves at the offset from a cache line, and on both sides of it.
    const auto writes = [&](executor& ex, const auto& bytes, const auto& write) {
      shared_vector<std::uint8_t> room(bytes.size() + 256, 0xa5);
      const auto start = 128 - reinterpret_cast<std::uintptr_t>(room.data()) % 64 + offset;
      shared_vector<std::uint8_t> wanted = room;
      std::memcpy(wanted.data() + start, bytes.data(), bytes.size());
      write(room.data() + start);
      ex.wait();
      return std::memcmp(room.data(), wanted.data(), room.size()) == 0;
    };
    for (auto& [name, shared] : executors()) {
      INFO(name, ", case ", i);
      executor& ex = shared;
      const sec::quant_params params(ex, grid, sec::groups{run}, {size},
                                     tensor(steps, {std::ssize(steps)}).view());
      CHECK(writes(ex, expected.storage(), [&](std::uint8_t* out) {
        sec::fake_quantize(ex, in.view(), params, sec::any_view<space>(out, type, {size}));
      }));
      CHECK(writes(ex, codes, [&](std::uint8_t* out) {
        sec::convert(ex, in.view(), params, sec::tensor_view{space{}, out, {codes.size()}});
      }));
      CHECK(writes(ex, expected.storage(), [&](std::uint8_t* out) {
        sec::dequantize(ex, view_of(codes), params, sec::any_view<space>(out, type, {size}));
      }));
    }
  }
}

TEST_CASE("the element functions give the bits of the library's calls") {
  for_random_cases(2000, 100, true, {}, [](random& /*source*/, quant_case& one) {
    const auto params = on_host(one.params(executors()[0].ex));
    const std::vector<double> values = one.in.values();
    const std::vector<double> expected = one.quantized_into(one.in).values();
    std::int64_t wrong = 0;
    sec::detail::visit_dtype(one.type, [&]<class T>(T /*unused*/) {
      for (std::int64_t i = 0; i < one.in.size(); ++i) {
        const sec::quantizer q = params.view().of_element(i);
        const auto value = static_cast<T>(one.kept[i] ? values[i] : 0);
        const std::int32_t code = q.encode(value);
        const bool has_code =
            !std::isnan(expected[i]) || one.grid.highest() == 448 || one.grid.highest() == 57344;
        const bool right = same_numbers({q(value)}, {expected[i]}) &&
                           q.backward(value, T(3)) == (one.expected[i].inside ? 3 : 0) &&
                           (has_code ? std::cmp_equal(code, one.expected[i].code) &&
                                           same_numbers({q.decode<T>(code)}, {expected[i]})
                                     : code == -1);
        wrong += right ? 0 : 1;
      }
    });
    CHECK(wrong == 0);
  });
}

TEST_CASE("the straight-through gradient is +0 where the input is clamped, NaN or pruned") {
  for_random_cases(
      3000, 120, true, for_dense_dtypes("hot_map"), [](random& source, quant_case& one) {
        tensor gradient = one.filled(source);
        for (std::int64_t i = 0; i < gradient.size(); i += 7) {
          gradient.set(i, -std::numeric_limits<double>::infinity());
        }
        const std::vector<double> incoming = gradient.values();
        const tensor blank = one.filled(source);
        tensor expected = blank;
        for (std::int64_t i = 0; i < expected.size(); ++i) {
          expected.set(i, one.kept[i] && one.expected[i].inside ? incoming[i] : 0);
        }
        for (auto& [name, ex] : executors()) {
          INFO(name);
          tensor out = blank;
          tensor reused = gradient;
          one.with_input(one.in, [&, &ex = ex](const auto& input) {
            sec::fake_quantize_backward(ex, input, gradient.view(), one.params(ex), out.view());
            sec::fake_quantize_backward(ex, input, reused.view(), one.params(ex), reused.view());
            ex.wait();
          });
          CHECK(same_tensor(out, expected));
          CHECK(same_bits(reused.values(), expected.values()));
        }
      });
}

TEST_CASE("learned scales and zero points get LSQ's gradients, the same on every executor") {
  for_random_cases(
      4000, 120, false, for_dense_dtypes("hot_fold"), [](random& source, quant_case& one) {
        tensor gradient = one.filled(source);
        const std::vector<double> incoming = gradient.values();
        const std::int64_t units = one.unit.map.count();
        std::vector<double> sums(2 * units);
        std::vector<double> magnitudes(2 * units);
        for (std::int64_t i = 0; i < gradient.size(); ++i) {
          const reference_element& e = one.expected[i];
          const double dy = one.kept[i] ? 0.25 * incoming[i] : 0;
          const double terms[] = {
              dy * (e.level - (e.inside ? e.scaled : 0)) * one.tensor_scale,
              e.inside || one.grid.is_symmetric() ? 0 : -dy * one.scale_of(i).scale};
          for (const int which : {0, 1}) {
            sums[which * units + one.unit.map.unit_of[i]] += terms[which];
            magnitudes[which * units + one.unit.map.unit_of[i]] += std::abs(terms[which]) + 1e-37;
          }
        }
        std::vector<double> first;
        for (auto& [name, ex] : executors()) {
          INFO(name);
          shared_vector<double> found(2 * units, 7);
          one.with_input(one.in, [&, &ex = ex](const auto& input) {
            sec::scale_gradient(ex, input, gradient.view(), one.params(ex),
                                sec::tensor_view{space{}, found.data(), one.unit.map.grid}, 0.25);
            sec::zero_point_gradient(
                ex, input, gradient.view(), one.params(ex),
                sec::tensor_view{space{}, found.data() + units, one.unit.map.grid}, 0.25);
          });
          ex.wait();
          const std::vector<double> all(found.begin(), found.end());
          first = first.empty() ? all : first;
          CHECK(same_bits(all, first));
        }
        std::int64_t wrong = 0;
        for (std::int64_t i = 0; i < 2 * units; ++i) {
          wrong += std::abs(first[i] - sums[i]) <= 1e-6 * magnitudes[i] ? 0 : 1;
        }
        CHECK(wrong == 0);
      });
}

TEST_CASE("conversion packs the oracle's codes, and dequantizes to the fake-quantized bits") {
  std::vector<std::string> hot = for_dense_dtypes("hot_encode", {", 4>", ", 8>"});
  const std::vector<std::string> back = for_dense_dtypes("hot_decode", {", 4>", ", 8>"});
  hot.insert(hot.end(), back.begin(), back.end());
  for_random_cases(5000, 200, false, hot, [](random& source, quant_case& one) {
    const shared_vector<std::uint8_t> codes = packed_codes(one);
    const tensor blank = one.filled(source);
    const tensor expected = one.quantized_into(blank);
    for (auto& [name, ex] : executors()) {
      INFO(name);
      shared_vector<std::uint8_t> own(codes.size(), 0xa5);
      const sec::tensor_view own_view = view_of(own);
      tensor out = blank;
      tensor from_own = out;
      one.with_input(one.in, [&, &ex = ex](const auto& input) {
        sec::convert(ex, input, one.params(ex), own_view);
        sec::dequantize(ex, sec::convert(ex, input, one.params(ex)), out.view());
      });
      sec::dequantize(ex, own_view, one.params(ex), from_own.view());
      ex.wait();
      CHECK((own == codes));
      CHECK((out.storage() == expected.storage()));
      CHECK((from_own.storage() == expected.storage()));
    }
  });
}

TEST_CASE("conversion names the first NaN, unless the grid has a code for it") {
  for_random_cases(
      6000, 60, true, for_dense_dtypes("hot_encode"), [](random& /*source*/, quant_case& one) {
        const auto nan =
            std::find_if(one.expected.begin(), one.expected.end(),
                         [](const reference_element& e) { return std::isnan(e.value); });
        for (auto& [name, ex] : executors()) {
          INFO(name);
          one.with_input(one.in, [&, &ex = ex](const auto& input) {
            if (nan == one.expected.end() || (!one.grid.is_integer() && one.grid.bits() == 8)) {
              tensor out = one.in;
              sec::dequantize(ex, sec::convert(ex, input, one.params(ex)), out.view());
              ex.wait();
              CHECK(same_tensor(out, one.quantized_into(one.in)));
            } else {
              CHECK_ERROR("index " + std::to_string(nan - one.expected.begin()) + " is NaN",
                          (static_cast<void>(sec::convert(ex, input, one.params(ex))), ex.wait()));
            }
          });
        }
      });
}

}  // namespace
}  // namespace test
