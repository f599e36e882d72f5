#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// A share of some units, in [0, 1].
class share_budget {
 public:
  [[nodiscard]] constexpr double share() const { return share_; }

  /// How many of `units` go: share * units in double, rounded half to even.
  [[nodiscard]] constexpr std::int64_t count_of(std::int64_t units) const {
    const double product = share_ * static_cast<double>(units);
    const auto floor = static_cast<std::int64_t>(product);
    // A comparison, because a subtraction could be fused with the product and skip its rounding.
    const double midpoint = static_cast<double>(floor) + 0.5;
    const bool up = product > midpoint || (product == midpoint && floor % 2 != 0);
    const std::int64_t count = floor + (up ? 1 : 0);
    return count < units ? count : units;
  }

 protected:
  constexpr share_budget(const char* name, double share) : share_(share) {
    const bool in_range = share >= 0 && share <= 1;
    if (!in_range) {
      fail(name, "{", share, "}: the share to prune must be in [0, 1]");
    }
  }

 private:
  double share_;
};

}  // namespace detail

/// Prunes a share of the tensor's units. It is a share of the total, not of the survivors.
class sparsity : public detail::share_budget {
 public:
  constexpr explicit sparsity(double share) : share_budget("sparsity", share) {}
};

/// Prunes this many of the tensor's units.
class prune_count {
 public:
  template <detail::integer Count>
  constexpr explicit prune_count(Count count)
      : count_(detail::checked_cast<std::int64_t>(count, "prune_count")) {
    if (count_ < 0) {
      detail::fail("prune_count{", count_, "}: the count cannot be negative");
    }
  }

  [[nodiscard]] constexpr std::int64_t count() const { return count_; }

 private:
  std::int64_t count_;
};

/// Prunes a share of the units in each row. A row is one index of `axis`, all other axes together.
/// The default is axis 0, or in a recipe the weights of each output.
class per_row : public detail::share_budget {
 public:
  constexpr explicit per_row(double share) : share_budget("per_row", share) {}
  template <detail::integer Axis>
  constexpr explicit per_row(double share, Axis axis)
      : share_budget("per_row", share), axis_(detail::checked_cast<int>(axis, "axis")) {}

  [[nodiscard]] constexpr int axis() const { return axis_.value_or(0); }
  /// Whether one was given.
  [[nodiscard]] constexpr bool has_axis() const { return axis_.has_value(); }

 private:
  std::optional<int> axis_;
};

/// Keeps N of every M neighbouring units along an axis; a last group of t < M keeps min(N, t).
/// The default is the input axis: axis 1, or the only axis of a vector.
class n_of_m {
 public:
  static constexpr int max_m = 64;

  template <detail::integer N, detail::integer M>
  constexpr n_of_m(N n, M m)
      : n_(detail::checked_cast<int>(n, "n_of_m: N")),
        m_(detail::checked_cast<int>(m, "n_of_m: M")) {
    if (m_ < 1 || m_ > max_m) {
      detail::fail("n_of_m{", n_, ", ", m_, "}: M must be in [1, ", max_m, "]");
    }
    if (n_ < 0 || n_ > m_) {
      detail::fail("n_of_m{", n_, ", ", m_, "}: cannot keep ", n_, " of every ", m_, " weights");
    }
  }
  template <detail::integer N, detail::integer M, detail::integer Axis>
  constexpr n_of_m(N n, M m, Axis axis) : n_of_m(n, m) {
    axis_ = detail::checked_cast<int>(axis, "axis");
  }

  [[nodiscard]] constexpr int n() const { return n_; }
  [[nodiscard]] constexpr int m() const { return m_; }
  /// The axis, if one was given.
  [[nodiscard]] constexpr std::optional<int> axis() const { return axis_; }
  /// The axis along which a tensor of this rank is grouped.
  [[nodiscard]] constexpr int axis_for(int rank) const { return axis_.value_or(rank == 1 ? 0 : 1); }

 private:
  int n_;
  int m_;
  std::optional<int> axis_;
};

/// Prunes a share of the units of many tensors, ranked together. Takes a range of criteria.
class global : public detail::share_budget {
 public:
  constexpr explicit global(double share) : share_budget("global", share) {}
};

/// Says who competes within one tensor, and how many go.
template <class T>
concept tensor_budget = std::same_as<T, sparsity> || std::same_as<T, prune_count> ||
                        std::same_as<T, per_row> || std::same_as<T, n_of_m>;

}  // namespace SECATEUR_NAMESPACE
