// One bfloat16 tensor of more than 2^32 elements, checked against plain loops with 64-bit indices.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include <secateur/secateur.hpp>

namespace {

namespace sec = secateur;

constexpr std::int64_t rows = 65'600;
constexpr std::int64_t columns = 65'540;
constexpr std::int64_t size = rows * columns;
constexpr std::int64_t wrap = std::int64_t{1} << 32;
static_assert(size > wrap + 4'000'000);

/// The rows at the ends, and those in which an index passes 2^31 and 2^32.
constexpr std::int64_t watched_rows[] = {0, wrap / 2 / columns, wrap / columns, rows - 1};

void require(bool holds, const char* claim) {
  std::printf("%s: %s\n", holds ? "ok" : "FAILED", claim);
  std::fflush(stdout);
  if (!holds) {
    std::exit(1);
  }
}

/// Either sign, and 1,024 magnitudes from 2^-8 to 1. Indices 2^32 apart give different bits.
std::uint16_t original(std::int64_t i) {
  const std::uint64_t mixed = static_cast<std::uint64_t>(i) * 0x9e3779b97f4a7c15U >> 48U;
  return static_cast<std::uint16_t>((mixed & 0x8000U) | ((mixed >> 5U & 0x3ffU) + (119U << 7U)));
}

int key_at(std::int64_t i) { return original(i) & 0x7fff; }

float widened(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

/// A place in the order of magnitudes, and then of indices.
struct cut {
  int key;
  std::int64_t index;

  [[nodiscard]] bool keeps(std::int64_t i) const { return key_at(i) + (i >= index ? 1 : 0) > key; }
};

class huge_tensor {
 public:
  huge_tensor() {
    for (std::int64_t i = 0; i < size; ++i) {
      bits_[i] = original(i);
    }
  }

  void select_in_groups_and_rows() {
    sec::allocate(ex_, sec::level{w_}, sec::n_of_m{2, 4}, mask_);
    require(sec::count_kept(ex_, mask_) == size / 2 && keeps_highest_halves(4), "2:4");
    sec::allocate(ex_, sec::level{w_}, sec::per_row{0.5}, mask_);
    require(sec::count_kept(ex_, mask_) == size / 2 && keeps_highest_halves(columns), "per_row");
  }

  void select_and_apply() {
    const cut half{123 << 7, wrap + 1'000'003};
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      count += half.keeps(i) ? 0 : 1;
    }
    sec::allocate(ex_, sec::level{w_}, sec::prune_count{count}, mask_);
    sec::apply(ex_, mask_, w_);
    const sec::mask_view<> kept = mask_.view();
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < size; ++i) {
      const int keeps = half.keeps(i) ? 1 : 0;
      wrong += ((kept.data()[i >> 3] >> (i & 7) & 1) ^ keeps) | (bits_[i] ^ original(i) * keeps);
    }
    require(wrong == 0, "every bit and weight, with a tie that is broken past index 2^32");
  }

  void quantize() {
    // The largest magnitude lies past 2^32, so only a 64-bit pass finds this scale.
    bits_[size - 2] = std::bit_cast<std::uint16_t>(sec::bfloat16{-2.0F});
    const sec::int_grid grid{.bits = 4};
    const auto whole = sec::choose_params(ex_, w_, grid, sec::whole_tensor{});
    require(whole.scales()[0] > 0.25F, "the range of the whole tensor");

    std::vector<std::vector<std::uint16_t>> before;
    for (const std::int64_t row : watched_rows) {
      before.emplace_back(&bits_[row * columns], &bits_[row * columns] + columns);
    }
    const auto params = sec::choose_params(ex_, w_, grid, sec::channels{0});
    const sec::quantized_tensor codes = sec::convert(ex_, w_, params);
    sec::fake_quantize(ex_, w_, params, w_);
    bool right = codes.codes().size() == size / 2 && params.scales()[rows - 1] == whole.scales()[0];
    for (std::size_t r = 0; r < before.size(); ++r) {
      const float scale = params.scales()[watched_rows[r]];
      for (std::int64_t column = 0; column < columns; ++column) {
        const std::int64_t i = watched_rows[r] * columns + column;
        const float level =
            std::clamp(std::nearbyint(widened(before[r][column]) * (1 / scale)), -8.0F, 7.0F);
        right = right && widened(bits_[i]) == static_cast<float>(sec::bfloat16{level * scale}) &&
                (codes.codes()[i / 2] >> i % 2 * 4 & 15) == (static_cast<int>(level) & 15);
      }
    }
    require(right, "int4 values and codes, by channel");
  }

  void tighten() {
    sec::tighten(ex_, sec::level{w_}, sec::prune_count{wrap + 5}, mask_);
    require(sec::count_pruned(ex_, mask_) == wrap + 5 && mask_.view()[size - 2],
            "tightening to more than 2^32 pruned weights");
    bits_[size - 1] = 0x7fc0;
    std::int64_t reported = -1;
    try {
      sec::allocate(ex_, sec::level{w_}, sec::sparsity{0.5}, mask_);
    } catch (const sec::nan_error& failure) {
      reported = failure.index();
    }
    require(reported == size - 1, "the index of a NaN");
  }

 private:
  /// Whether each run of this length in the watched rows keeps its higher half.
  [[nodiscard]] bool keeps_highest_halves(std::int64_t length) const {
    bool right = true;
    for (const std::int64_t row : watched_rows) {
      for (std::int64_t first = row * columns; first < (row + 1) * columns; first += length) {
        std::vector<std::pair<int, std::int64_t>> order;
        for (std::int64_t i = first; i < first + length; ++i) {
          order.emplace_back(key_at(i), i);
        }
        std::sort(order.begin(), order.end());
        for (std::int64_t place = 0; place < length; ++place) {
          right = right && mask_.view()[order[place].second] == (place >= length / 2);
        }
      }
    }
    return right;
  }

  sec::cpu ex_;
  sec::detail::buffer<sec::host> memory_ =
      sec::detail::backend<sec::cpu>::make_buffer(ex_, 2 * size);
  std::uint16_t* bits_ = static_cast<std::uint16_t*>(memory_.data());
  sec::tensor_view<sec::bfloat16> w_{static_cast<sec::bfloat16*>(memory_.data()), {rows, columns}};
  sec::mask<> mask_{ex_, w_.shape()};
};

}  // namespace

int main() {
  std::printf("%lld elements\n", static_cast<long long>(size));
  huge_tensor tensor;
  tensor.select_in_groups_and_rows();
  tensor.select_and_apply();
  tensor.quantize();
  tensor.tighten();
}
