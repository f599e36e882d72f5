#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

#include <secateur/secateur.hpp>

#include "conformance/quant_oracle.hpp"
#include "support/errors.hpp"
#include "support/executors.hpp"

namespace test {
namespace {

static_assert(std::is_trivially_copyable_v<sec::bitmask_view<space>>);
static_assert(std::is_trivially_copyable_v<sec::two_of_four_view<space>>);
static_assert(std::is_trivially_copyable_v<sec::csr_view<space>>);

template <class T>
std::span<const std::byte> bytes_in(const shared_vector<T>& values) {
  return std::as_bytes(std::span(values));
}

tensor gaussian_tensor(random& source, const extents& shape, sec::dtype type) {
  return {draw(source, distribution::gaussian, shape, type), shape, type};
}

/// Gaussian values, of which some are +0, -0 or NaN.
struct sparse_case {
  sparse_case(random& source, bool two_of_four, bool finite)
      : shape(any_extents(source, source.pick<std::int64_t>({70, 1000, 9000}))),
        type(any_dtype(source)) {
    if (two_of_four) {
      shape.resize(std::max<std::size_t>(shape.size(), 1), 1);
      shape.back() = (shape.back() + 3) / 4 * 4;
    }
    kept = any_flags(source, product(shape));
    values = gaussian_tensor(source, shape, type).values();
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto group = kept.begin() + static_cast<std::ptrdiff_t>(i / 4 * 4);
      kept[i] = kept[i] && !(two_of_four && std::count(group, group + 4, true) > 2);
      if (!kept[i]) {
        values[i] = 0;
      } else if (source.chance(0.05)) {
        values[i] = source.pick({0.0, -0.0, finite ? 1.0 : std::nan("")});
      }
    }
  }

  extents shape;
  sec::dtype type;
  flags kept;
  std::vector<double> values;
};

/// The index and the value of all that a view stores, read as the docs describe each form.
struct stored_entries {
  explicit stored_entries(const sec::bitmask_view<>& view) {
    for (std::int64_t row = 0; row < view.rows(); ++row) {
      REQUIRE(view.row_offsets()[row] == std::ssize(indices));
      for (std::int64_t i = row * view.columns(); i < (row + 1) * view.columns(); ++i) {
        if (view.mask()[i]) {
          indices.push_back(i);
        }
      }
    }
    REQUIRE(view.row_offsets()[view.rows()] == std::ssize(indices));
    read(view.values());
  }

  explicit stored_entries(const sec::csr_view<>& view) {
    for (std::int64_t row = 0; row < view.rows(); ++row) {
      for (std::int32_t i = view.row_offsets()[row]; i < view.row_offsets()[row + 1]; ++i) {
        indices.push_back(row * view.columns() + view.column_indices()[i]);
      }
    }
    read(view.values());
  }

  explicit stored_entries(const sec::two_of_four_view<>& view) {
    for (std::int64_t group = 0; group < view.size() / 4; ++group) {
      const int nibble = view.indices()[group / 2] >> group % 2 * 4 & 15;
      indices.insert(indices.end(), {4 * group + nibble % 4, 4 * group + nibble / 4});
    }
    read(view.values());
  }

  void read(const sec::packed_values<>& stored) {
    REQUIRE(stored.size() == std::ssize(indices));
    REQUIRE(std::ranges::adjacent_find(indices, std::greater_equal{}) == indices.end());
    for (std::int64_t i = 0; i < stored.size(); ++i) {
      values.push_back(stored.value(i, indices[i]));
    }
  }

  std::vector<std::int64_t> indices;
  std::vector<double> values;
};

/// `survivors` must be stored, and nothing else but the fillers of 2:4.
template <class Packed>
void check_packed(executor& ex, random& source, const Packed& packed, sec::dtype type,
                  const std::vector<double>& expected, const flags& survivors) {
  sec::validate(ex, packed);
  const auto copy = on_host(packed);
  const stored_entries stored(copy.view());
  std::vector<double> as_floats;
  std::int64_t found = 0;
  for (const std::int64_t index : stored.indices) {
    as_floats.push_back(static_cast<float>(expected[index]));
    found += survivors[index] ? 1 : 0;
  }
  CHECK(found == std::count(survivors.begin(), survivors.end(), true));
  const bool pairs = std::is_same_v<Packed, sec::two_of_four_tensor<space>>;
  CHECK(std::ssize(stored.indices) == (pairs ? std::ssize(expected) / 2 : found));
  if (packed.params() == nullptr || type == sec::dtype::float32) {
    CHECK(same_numbers(stored.values, as_floats));
  }

  const extents shape(packed.shape().begin(), packed.shape().end());
  tensor out(std::vector<double>(expected.size(), 7), shape, type, any_arrangement(source), source);
  tensor wanted = out;
  for (std::int64_t i = 0; i < out.size(); ++i) {
    wanted.set(i, expected[i]);
  }
  sec::unpack(ex, packed, out.view());
  ex.wait();
  CHECK(out.storage() == wanted.storage());
}

/// Calls `use` with each form that the input can take.
template <class In, class User>
void pack_every_way(executor& ex, const In& in, sec::pack_options options, bool two_of_four,
                    const User& use) {
  use(sec::pack_bitmask(ex, in, options));
  use(sec::pack_csr(ex, in, options));
  if (two_of_four) {
    use(sec::pack_two_of_four(ex, in, options));
  }
}

TEST_CASE("every packed form holds the survivors and gives them back") {
  for (int i = 0; i < 36; ++i) {
    named_executor& one = executors()[i % executors().size()];
    INFO("case ", i, " on ", one.name);
    random source(900 + i);
    const bool two_of_four = source.chance(0.5);
    sparse_case made(source, two_of_four, false);
    tensor in(made.values, made.shape, made.type, any_arrangement(source), source);
    const bool with_mask = source.chance(0.3);
    const sec::pack_options options{source.chance(0.5)};
    for (std::int64_t j = 0; j < in.size(); ++j) {
      if (with_mask && !made.kept[j]) {
        in.set(j, 3);
      } else if (!with_mask && made.values[j] == 0) {
        made.kept[j] = options.keep_negative_zero && std::signbit(made.values[j]);
        made.values[j] = made.kept[j] ? -0.0 : 0.0;
      }
    }
    const auto check = [&](const auto& packed) {
      check_packed(one.ex, source, packed, made.type, made.values, made.kept);
    };
    guarded_mask bits(made.shape, made.kept);
    if (with_mask) {
      pack_every_way(one.ex, sec::masked{in.view(), bits.view()}, options, two_of_four, check);
    } else {
      pack_every_way(one.ex, in.view(), options, two_of_four, check);
    }
  }
}

/// Random scales and zero points, and the oracle's value for each element.
struct scaled_case {
  scaled_case(executor& ex, random& source, const sec::any_grid& grid, const quant_unit& unit,
              const tensor& in) {
    std::vector<reference_scale> scales;
    std::vector<double> steps;
    std::vector<double> zero_points;
    for (std::int64_t i = 0; i < unit.map.count(); ++i) {
      scales.push_back({std::ldexp(1.0F, static_cast<int>(source.between(-5, -1))),
                        any_scale(source, grid, 1).zero_point});
      steps.push_back(scales.back().scale);
      zero_points.push_back(scales.back().zero_point);
    }
    codes.emplace(ex, in.view(),
                  sec::quant_params<space>(ex, grid, unit.given, in.shape(),
                                           tensor(steps, unit.map.grid).view(),
                                           tensor(zero_points, unit.map.grid).view()));
    ex.wait();
    for (const double value : in.values()) {
      values.push_back(
          reference_quantize(grid, scales[unit.map.unit_of[values.size()]], value, in.dtype())
              .value);
    }
  }

  std::optional<sec::quantized_tensor<space>> codes;
  std::vector<double> values;
};

TEST_CASE("packed codes give back their values and their codes") {
  for (int i = 0; i < 36; ++i) {
    named_executor& one = executors()[i % executors().size()];
    INFO("case ", i, " on ", one.name);
    random source(1900 + i);
    const bool two_of_four = source.chance(0.5);
    const sparse_case made(source, two_of_four, true);
    const tensor in(made.values, made.shape, made.type);
    const sec::any_grid grid = any_grid(source);
    scaled_case scaled(one.ex, source, grid, any_unit(source, made.shape), in);
    const sec::pack_options options{source.chance(0.5)};
    flags survivors;
    for (double& value : scaled.values) {
      survivors.push_back(value != 0 || (options.keep_negative_zero && std::signbit(value)));
      value = survivors.back() ? value : 0;
    }
    const auto stored = on_host(*scaled.codes);
    pack_every_way(one.ex, *scaled.codes, options, two_of_four, [&](const auto& packed) {
      check_packed(one.ex, source, packed, made.type, scaled.values, survivors);
      shared_vector<std::uint8_t> codes(stored.codes().size(), 0xa5);
      sec::unpack_codes(one.ex, packed, view_of(codes));
      one.ex.wait();
      if (options.keep_negative_zero || grid.is_integer()) {
        CHECK(std::equal(codes.begin(), codes.end(), stored.codes().data()));
      }
    });
  }
}

TEST_CASE("positions carry across long runs of a mask") {
  executor& ex = executors().back().ex;
  random source(5);
  const std::int64_t size = 300'000;
  flags kept(size);
  std::vector<double> values(size);
  for (std::int64_t i = 0; i < size; i += source.chance(0.002) ? 20'000 : source.between(1, 9)) {
    kept[i] = true;
    values[i] = static_cast<double>(i + 1);
  }
  const tensor in(values, {3, size / 3});
  check_packed(ex, source, sec::pack_bitmask(ex, in.view()), in.dtype(), values, kept);
}

TEST_CASE("2:4 has the PTX manual's nibbles, and refuses what is not 2:4") {
  executor& ex = executors()[0].ex;
  tensor in({1, 2, 0, 0, 3, 0, 4, 0, 0, 5, 6, 0, 7, 0, 0, 8, 0, 9, 0, 1, 0, 0, 2, 3}, {2, 12});
  const auto packed = on_host(sec::pack_two_of_four(ex, in.view()));
  const std::uint8_t* const nibbles = packed.view().indices();
  CHECK(std::vector<int>(nibbles, nibbles + 3) ==
        std::vector<int>{0b1000'0100, 0b1100'1001, 0b1110'1101});
  CHECK(packed.view().byte_count() == 3 + 12 * 4);
  in.set(13, 1);
  CHECK_ERROR("3 of the 4 elements from index 12", sec::pack_two_of_four(ex, in.view()));
  CHECK_ERROR("multiple of 4", sec::pack_two_of_four(ex, tensor({0, 0}, {1, 2}).view()));
}

TEST_CASE("arrays from elsewhere are checked before they are trusted") {
  executor& ex = executors()[0].ex;
  const sec::shape shape{2, 4};
  const shared_vector<float> numbers{1, 2, 3, 4};
  const sec::packed_values<space> values(bytes_in(numbers), 4, sec::dtype::float32);
  const sec::packed_values<> host_values(bytes_in(numbers), 4, sec::dtype::float32);
  const auto message = [](const auto& result) {
    return result ? std::string("no error") : result.error().what();
  };

  const shared_vector<std::uint8_t> mask{0b0001'0111};
  const auto bitmask = [&](const shared_vector<std::int64_t>& offsets) {
    const std::string found = error_from([&] {
      sec::validate(ex,
                    sec::bitmask_view{space{}, shape, bytes_in(mask), bytes_in(offsets), values});
    });
    CHECK(found == message(sec::bitmask_view<>::try_from(shape, bytes_in(mask), bytes_in(offsets),
                                                         host_values)));
    return found;
  };
  using doctest::Contains;
  CHECK(bitmask({0, 3, 4}) == "no error");
  CHECK(bitmask({0, 2, 4}).c_str() == Contains("row 0 has offsets 0 to 2 but its mask keeps 3"));
  CHECK(bitmask({1, 4, 5}).c_str() == Contains("run from 1 to 5"));
  CHECK(bitmask({std::numeric_limits<std::int64_t>::min(), 3, 4}).c_str() == Contains("row 0"));
  CHECK(bitmask({0, 3}).c_str() == Contains("should take 24 bytes, not 16"));

  const auto csr = [&](const shared_vector<std::int32_t>& offsets,
                       const shared_vector<std::int32_t>& columns) {
    const std::string found = error_from([&] {
      sec::validate(ex,
                    sec::csr_view{space{}, shape, bytes_in(offsets), bytes_in(columns), values});
    });
    CHECK(found == message(sec::csr_view<>::try_from(shape, bytes_in(offsets), bytes_in(columns),
                                                     host_values)));
    return found;
  };
  CHECK(csr({0, 3, 4}, {0, 1, 3, 2}) == "no error");
  CHECK(csr({0, 3, 4}, {0, 1, 4, 2}).c_str() == Contains("row 0 has column 4"));
  CHECK(csr({0, 3, 4}, {0, 1, 1, 2}).c_str() == Contains("row 0 has column 1"));
  CHECK(csr({0, 3, 4}, {0, 1, 3, -1}).c_str() == Contains("row 1 has column -1"));
  CHECK(csr({0, 9, 4}, {0, 1, 3, 2}).c_str() == Contains("not a range of the 4 values"));
  CHECK(csr({0, 3, 3}, {0, 1, 3, 2}).c_str() == Contains("run from 0 to 3"));

  const shared_vector<std::uint8_t> nibbles{0b0110'0100};
  CHECK_ERROR("group 1 of a 2:4 tensor has the indices 2 and 1",
              sec::validate(ex, sec::two_of_four_view{space{}, shape, bytes_in(nibbles), values}));
  CHECK(!sec::two_of_four_view<>::try_from(shape, bytes_in(nibbles), host_values));
  CHECK(!sec::two_of_four_view<>::try_from({2, 8}, bytes_in(nibbles), host_values));
}

/// Checks a product against float64, and returns it.
std::vector<double> checked_product(executor& ex, const sec::bitmask_tensor<space>& packed,
                                    const std::vector<double>& weights, const tensor& in,
                                    tensor out) {
  sec::multiply(ex, packed, in.view(), out.view());
  ex.wait();
  const std::int64_t rows = out.shape().back();
  const std::int64_t columns = in.shape().back();
  const std::vector<double> x = in.values();
  std::vector<double> y = out.values();
  const double rounding = size_of(out.dtype()) == 2 ? 0x1p-8 : 0;
  std::int64_t wrong = 0;
  for (std::int64_t i = 0; i < out.size(); ++i) {
    double sum = 0;
    double size = 0;
    for (std::int64_t c = 0; c < columns; ++c) {
      const double term = weights[i % rows * columns + c] * x[i / rows * columns + c];
      sum += term;
      size += std::abs(term);
    }
    wrong += std::abs(y[i] - sum) <= 2e-6 * size + rounding * (std::abs(sum) + 1e-4) ? 0 : 1;
  }
  CHECK(wrong == 0);
  return y;
}

TEST_CASE("products agree with float64, whatever the threads and the batch") {
  for (int i = 0; i < 40; ++i) {
    random source(2900 + i);
    const std::int64_t rows = source.between(i % 8 == 0 ? 0 : 1, 11);
    const auto columns = source.pick<std::int64_t>({0, 5, 16, 72, 203, 2048, 2056, 4133});
    const std::int64_t batch = source.pick({0, 1, 1, 2, 4, 5, 7});
    const extents shape{rows, columns};
    const flags kept = any_flags(source, rows * columns);
    const bool quantized = i % 3 == 0;
    const sec::dtype type =
        quantized ? sec::dtype::float32
                  : source.pick({sec::dtype::float32, sec::dtype::bfloat16, sec::dtype::float16});
    std::vector<double> weights = gaussian_tensor(source, shape, type).values();
    for (std::size_t j = 0; j < weights.size(); ++j) {
      weights[j] = kept[j] ? weights[j] : 0;
    }
    const tensor dense(weights, shape, type);
    const auto made = [&](const extents& sizes) {
      const sec::dtype own = source.chance(0.7) ? sec::dtype::float32 : any_dtype(source);
      return tensor(draw(source, distribution::gaussian, sizes, own), sizes, own,
                    any_arrangement(source), source);
    };
    const tensor in = made({batch, columns});
    const tensor out = made({batch, rows});
    const extents block{source.pick({1, 1, 3, 99}), source.pick({16, 48, 9999})};
    const sec::int_grid grid{.symmetric = source.chance(0.5), .is_signed = source.chance(0.5)};

    std::vector<double> fused;
    // One executor of each instruction set; on a GPU, one in all.
    for (std::size_t e = 0; e < executors().size(); e += 3) {
      named_executor& one = executors()[e + (i + e / 3) % 3];
      INFO("case ", i, " on ", one.name);
      const auto packed = [&] {
        if (!quantized) {
          return sec::pack_bitmask(one.ex, dense.view());
        }
        random same(i);
        const scaled_case scaled(
            one.ex, same, grid,
            {sec::blocks{sec::shape(block)}, unit_map(shape, unit_choice{-1, block})}, dense);
        weights = scaled.values;
        return sec::pack_bitmask(one.ex, *scaled.codes);
      }();
      const std::vector<double> y = checked_product(one.ex, packed, weights, in, out);
      if (!one.name.starts_with("portable")) {
        CHECK((fused.empty() || same_bits(y, fused)));
        fused = y;
      }
      if (batch > 0) {
        const std::vector<double> x = in.values();
        const tensor first({x.begin(), x.begin() + columns}, {columns}, in.dtype());
        CHECK(same_bits(checked_product(one.ex, packed, weights, first,
                                        {std::vector<double>(rows), {rows}, out.dtype()}),
                        {y.begin(), y.begin() + rows}));
      }
    }
  }
}

TEST_CASE("a product takes scales for runs of columns on any axis, and no others") {
  executor& ex = executors()[0].ex;
  random source(5);
  const extents shape{3, 2, 48};
  const tensor w = gaussian_tensor(source, shape, sec::dtype::float32);
  const tensor x = gaussian_tensor(source, {96}, sec::dtype::float32);
  const std::pair<extents, bool> cases[] = {
      {{1, 1, 16}, true}, {{2, 1, 48}, true}, {{1, 1, 32}, false}, {{1, 2, 16}, false}};
  for (const auto& [block, in_runs] : cases) {
    const scaled_case scaled(
        ex, source, sec::int_grid{},
        {sec::blocks{sec::shape(block)}, unit_map(shape, unit_choice{-1, block})}, w);
    const auto codes = sec::pack_bitmask(ex, *scaled.codes);
    REQUIRE(sec::can_multiply(codes.view()) == in_runs);
    if (in_runs) {
      checked_product(ex, codes, scaled.values, x, tensor({0, 0, 0}, {3}));
    }
  }
}

TEST_CASE("a product works in place, and refuses what it cannot do by name") {
  executor& ex = executors()[0].ex;
  random source(3);
  const tensor w({0, 2, 3, 0}, {2, 2});
  const auto packed = sec::pack_bitmask(ex, w.view());
  tensor x({5, 7}, {2});
  sec::multiply(ex, packed.view(), x.view(), x.view());
  ex.wait();
  CHECK(x.values() == std::vector<double>{14, 15});

  tensor three({1, 2, 3}, {3});
  CHECK_ERROR("[2] or [batch, 2], not [3]", sec::multiply(ex, packed, three.view(), x.view()));
  CHECK_ERROR("the output has shape [3]", sec::multiply(ex, packed, x.view(), three.view()));
  const auto refused = [&](const sec::int_grid& grid, const extents& block) {
    const scaled_case scaled(
        ex, source, grid,
        {sec::blocks{sec::shape(block)}, unit_map(w.shape(), unit_choice{-1, block})}, w);
    const auto codes = sec::pack_bitmask(ex, *scaled.codes);
    CHECK(!sec::can_multiply(codes.view()));
    sec::multiply(ex, codes, x.view(), x.view());
  };
  CHECK_ERROR("not int4", refused(sec::int_grid{4}, {1, 2}));
  CHECK_ERROR("blocks of [2, 1]", refused(sec::int_grid{}, {2, 1}));
}

}  // namespace
}  // namespace test
