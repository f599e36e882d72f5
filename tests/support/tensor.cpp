#include "support/tensor.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

namespace test {
namespace {

constexpr std::uint64_t guard = 0xa5a5a5a5a5a5a5a5U;

std::uint64_t seed_shift() {
  const char* text = std::getenv("SECATEUR_TEST_SEED");
  return text == nullptr ? 0 : std::stoull(text) << 32U;
}

double smallest_of(sec::dtype type) {
  switch (type) {
    case sec::dtype::float16:
      return 0x1p-24;
    case sec::dtype::bfloat16:
      return 0x1p-133;
    default:
      return 0x1p-149;
  }
}

}  // namespace

random::random(std::uint64_t seed) : engine_(seed + seed_shift()) {}

distribution any_distribution(random& source) {
  return source.chance(0.25) ? distribution::gaussian
                             : static_cast<distribution>(source.between(1, 9));
}

arrangement any_arrangement(random& source) {
  return source.pick({arrangement::contiguous, arrangement::contiguous, arrangement::unaligned,
                      arrangement::scrambled});
}

sec::dtype any_dtype(random& source) { return static_cast<sec::dtype>(source.between(0, 3)); }

extents any_extents(random& source, std::int64_t size) {
  extents shape(source.pick({0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 4, 4, 5}));
  auto room = static_cast<double>(size) * (source.chance(0.3) ? source.uniform() : 1.0);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const double share = axis + 1 == shape.size() ? 1 : source.uniform() * 0.8;
    shape[axis] = std::max<std::int64_t>(1, std::llround(std::pow(room, share)));
    if (shape[axis] >= 4 && source.chance(0.3)) {
      shape[axis] -= shape[axis] % (shape[axis] >= 64 ? 64 : 4);
    }
    room = std::max(1.0, room / static_cast<double>(shape[axis]));
    shape[axis] = source.chance(0.01) ? 0 : shape[axis];
    std::swap(shape[axis], shape[source.between(0, static_cast<std::int64_t>(axis))]);
  }
  return shape;
}

flags any_flags(random& source, std::int64_t size) {
  const double share = source.pick({0.0, 0.02, 0.3, 0.5, 0.7, 0.9, 0.99, 1.0});
  const auto longest = source.pick<std::int64_t>({1, 1, 8, size / 4 + 1});
  flags kept;
  while (std::ssize(kept) < size) {
    const std::int64_t run = source.between(1, longest);
    kept.resize(std::min(size, std::ssize(kept) + run), source.chance(share));
  }
  return kept;
}

std::int64_t product(const extents& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

std::vector<double> draw(random& source, distribution kind, const extents& shape, sec::dtype type) {
  std::vector<double> values(product(shape));
  const std::int64_t size = std::ssize(values);
  const auto period = source.pick<std::int64_t>({2, 7, 32, 64, 1000});
  const std::int64_t filter = size == 0 || shape.empty() ? 1 : size / shape[0];
  const double zeros = source.pick({0.5, 0.9, 0.999});
  const int exponents = type == sec::dtype::float16 ? 12 : 124;
  for (std::int64_t i = 0; i < size; ++i) {
    const double sign = source.chance(0.5) ? 1 : -1;
    double& value = values[i];
    switch (kind) {
      case distribution::gaussian:
        value = source.normal();
        break;
      case distribution::constant:
        value = 3;
        break;
      case distribution::ascending:
      case distribution::descending:
        value = static_cast<double>(kind == distribution::ascending ? i : size - i) /
                static_cast<double>(size);
        break;
      case distribution::periodic:
        value = sign * static_cast<double>(i % period);
        break;
      case distribution::heavy_ties:
        value = sign * static_cast<double>(source.between(0, 3));
        break;
      case distribution::mostly_zero:
        value = source.chance(zeros) ? sign * 0.0 : source.normal();
        break;
      case distribution::denormal:
        value = sign * smallest_of(type) * static_cast<double>(source.between(0, 100));
        break;
      case distribution::wide_range:
        value =
            std::ldexp(source.normal(), static_cast<int>(source.between(-exponents, exponents)));
        break;
      case distribution::near_duplicates:
        value = i < filter ? 100 * source.normal() : values[i % filter] + 1e-4 * source.normal();
        break;
    }
  }
  return values;
}

tensor::tensor(const std::vector<double>& values, const extents& shape, sec::dtype type,
               arrangement order, random& source)
    : shape_(shape), strides_(shape.size()), dtype_(type) {
  fill(values, order, &source);
}

tensor::tensor(const std::vector<double>& values, const extents& shape, sec::dtype type)
    : shape_(shape), strides_(shape.size()), dtype_(type) {
  fill(values, arrangement::contiguous, nullptr);
}

void tensor::fill(const std::vector<double>& values, arrangement order, random* source) {
  const bool scrambled = order == arrangement::scrambled;
  std::vector<std::size_t> fastest_first(shape_.size());
  std::iota(fastest_first.rbegin(), fastest_first.rend(), 0);
  for (std::int64_t i = 1; scrambled && i < std::ssize(shape_); ++i) {
    std::swap(fastest_first[i], fastest_first[source->between(0, i)]);
  }
  if (order == arrangement::channels_last) {
    const auto channels = fastest_first.end() - (shape_.size() == 2 ? 1 : 2);
    std::rotate(fastest_first.begin(), channels, channels + 1);
  }
  std::int64_t step = scrambled && source->chance(0.2) ? 2 : 1;
  std::int64_t span = 1;
  for (const std::size_t axis : fastest_first) {
    const std::int64_t reach = step * std::max<std::int64_t>(shape_[axis] - 1, 0);
    const bool reversed = scrambled && source->chance(0.2);
    strides_[axis] = reversed ? -step : step;
    origin_ += reversed ? reach : 0;
    span += reach;
    step += reach + (scrambled && source->chance(0.3) ? 3 : 0);
  }
  const std::int64_t width = size_of(dtype_);
  const std::int64_t least_shift = std::is_same_v<space, sec::host> ? 1 : width;
  const std::int64_t shift = order == arrangement::unaligned ? least_shift : 0;
  origin_ = origin_ * width + shift;
  storage_.assign(span * width + shift, std::byte{0xff});

  places_ = {origin_};
  for (std::size_t axis = 0; axis < shape_.size(); ++axis) {
    std::vector<std::int64_t> longer;
    for (const std::int64_t place : places_) {
      for (std::int64_t i = 0; i < shape_[axis]; ++i) {
        longer.push_back(place + i * strides_[axis] * width);
      }
    }
    places_ = std::move(longer);
  }
  REQUIRE(places_.size() == values.size());
  for (std::int64_t i = 0; i < size(); ++i) {
    set(i, values[i]);
  }
}

void tensor::set(std::int64_t index, double value) {
  sec::detail::visit_dtype(dtype_, [&]<class T>(T /*unused*/) {
    sec::detail::store(&storage_[places_[index]], static_cast<T>(value));
  });
}

std::vector<double> tensor::values() const {
  std::vector<double> result;
  result.reserve(places_.size());
  sec::detail::visit_dtype(dtype_, [&]<class T>(T /*unused*/) {
    for (const std::int64_t place : places_) {
      result.push_back(sec::detail::load<T>(&storage_[place]));
    }
  });
  return result;
}

sec::any_view<space> tensor::view() const { return {&storage_[origin_], dtype_, shape_, strides_}; }
sec::any_view<space> tensor::view() { return {&storage_[origin_], dtype_, shape_, strides_}; }

guarded_mask::guarded_mask(const extents& shape)
    : shape_(shape), words_((product(shape) + 63) / 64 + 2, guard) {}

guarded_mask::guarded_mask(const extents& shape, const flags& kept) : guarded_mask(shape) {
  std::fill(words_.begin() + 1, words_.end() - 1, 0);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    words_[1 + i / 64] |= std::uint64_t{kept[i]} << i % 64;
  }
}

sec::writable_mask_view<space> guarded_mask::view() {
  return {&words_[1], (words_.size() - 2) * 8, shape_};
}

flags guarded_mask::read() const {
  flags kept((words_.size() - 2) * 64);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    kept[i] = (words_[1 + i / 64] >> i % 64 & 1U) != 0;
  }
  CHECK(words_.front() == guard);
  CHECK(words_.back() == guard);
  CHECK(std::count(kept.begin() + product(shape_), kept.end(), true) == 0);
  kept.resize(product(shape_));
  return kept;
}

flags to_flags(const sec::mask_view<>& bits) {
  flags kept(bits.size());
  for (std::int64_t i = 0; i < bits.size(); ++i) {
    kept[i] = bits[i];
  }
  return kept;
}

std::string to_text(const sec::mask_view<>& bits) {
  std::string text;
  for (const bool kept : to_flags(bits)) {
    text += kept ? '1' : '0';
  }
  return text;
}

bool same_bits(const std::vector<double>& a, const std::vector<double>& b) {
  return a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0);
}

}  // namespace test
