#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <secateur/core/any_view.hpp>
#include <secateur/mask/mask_view.hpp>

#include "support/memory.hpp"

namespace test {

namespace sec = secateur;

using extents = std::vector<std::int64_t>;
using flags = std::vector<bool>;

/// Seeded. SECATEUR_TEST_SEED in the environment shifts every seed.
class random {
 public:
  explicit random(std::uint64_t seed);

  /// In [low, high].
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  double uniform() { return static_cast<double>(engine_() >> 11U) * 0x1p-53; }
  double normal() { return normal_(engine_); }
  bool chance(double probability) { return uniform() < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<double> normal_;
};

enum class distribution : std::uint8_t {
  gaussian,
  constant,
  ascending,
  descending,
  periodic,
  heavy_ties,
  mostly_zero,
  denormal,
  wide_range,
  near_duplicates,
};

enum class arrangement : std::uint8_t { contiguous, unaligned, scrambled, channels_last };

distribution any_distribution(random& source);
arrangement any_arrangement(random& source);
sec::dtype any_dtype(random& source);
/// Rank 0 to 5, with about `size` elements at most.
extents any_extents(random& source, std::int64_t size);
/// From none kept to all, in single elements or in long runs.
flags any_flags(random& source, std::int64_t size);
std::int64_t product(const extents& shape);

std::vector<double> draw(random& source, distribution kind, const extents& shape, sec::dtype type);

/// Values rounded to a dtype, in an allocation that ends where they do. A scrambled tensor has its
/// axes permuted, reversed and spaced out, with NaNs in the gaps. An unaligned one is shifted by
/// a byte, or for a GPU by an element. A matrix that is channels_last is transposed.
class tensor {
 public:
  tensor(const std::vector<double>& values, const extents& shape, sec::dtype type,
         arrangement order, random& source);
  /// Contiguous.
  tensor(const std::vector<double>& values, const extents& shape,
         sec::dtype type = sec::dtype::float32);

  [[nodiscard]] const extents& shape() const { return shape_; }
  [[nodiscard]] sec::dtype dtype() const { return dtype_; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(places_); }
  /// In row-major order, read without the library's indexing.
  [[nodiscard]] std::vector<double> values() const;
  [[nodiscard]] const shared_vector<std::byte>& storage() const { return storage_; }

  void set(std::int64_t index, double value);
  [[nodiscard]] sec::any_view<space> view() const;
  [[nodiscard]] sec::any_view<space> view();

 private:
  void fill(const std::vector<double>& values, arrangement order, random* source);

  extents shape_;
  extents strides_;
  sec::dtype dtype_;
  shared_vector<std::byte> storage_;
  std::int64_t origin_ = 0;
  std::vector<std::int64_t> places_;
};

/// A writable mask between guard words, which starts as garbage unless flags are given.
class guarded_mask {
 public:
  explicit guarded_mask(const extents& shape);
  guarded_mask(const extents& shape, const flags& kept);

  sec::writable_mask_view<space> view();
  /// Also checks that the guards are whole and that the padding is 0.
  [[nodiscard]] flags read() const;

 private:
  extents shape_;
  shared_vector<std::uint64_t> words_;
};

template <class T>
sec::tensor_view<T, space> view_of(shared_vector<T>& values) {
  return {values.data(), {values.size()}};
}

flags to_flags(const sec::mask_view<>& bits);
/// As "0011".
std::string to_text(const sec::mask_view<>& bits);
/// Equal bit for bit, so that -0 is not +0 and a NaN equals itself.
bool same_bits(const std::vector<double>& a, const std::vector<double>& b);

}  // namespace test
