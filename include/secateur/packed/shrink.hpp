#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "secateur/core/any_tensor.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/core/tensor_like.hpp"

// A smaller dense tensor from the rows and columns that stay.

namespace SECATEUR_NAMESPACE {

/// What stays of a tensor, as ascending indices such as `kept_channels` gives. By default all does.
struct shrink_plan {
  /// Along axis 0.
  std::optional<std::vector<std::int64_t>> rows = {};
  /// Along axis 1, counted through the groups: column j of group g is g * extent + j. So they are
  /// the input channels of a convolution, and the output channels of a transposed one.
  std::optional<std::vector<std::int64_t>> columns = {};
  /// Of a convolution. A group may go whole; the others must keep as many rows as each other, and
  /// as many columns.
  std::int64_t groups = 1;
};

namespace detail {

inline std::vector<std::int64_t> indices_from(std::int64_t first, std::int64_t count) {
  std::vector<std::int64_t> all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

/// A plan that has been checked against a shape. A vector has one column.
struct checked_cut {
  checked_cut(const shape& extents, const shrink_plan& plan) {
    if (extents.rank() < (plan.columns || plan.groups != 1 ? 2 : 1)) {
      fail("shape ", extents, " has no ", extents.rank() == 0 ? "rows" : "columns or groups");
    }
    if (plan.groups < 1 || (plan.groups > 1 && extents[0] < plan.groups) ||
        extents[0] % plan.groups != 0) {
      fail("shape ", extents, " cannot have ", plan.groups, " groups");
    }
    width = extents.rank() > 1 ? extents[1] : 1;
    rows = plan.rows ? *plan.rows : indices_from(0, extents[0]);
    columns = plan.columns ? *plan.columns : indices_from(0, width * plan.groups);
    const auto heights = count_by_group(rows, extents[0] / plan.groups, plan.groups, "row");
    const auto widths = count_by_group(columns, width, plan.groups, "column");

    std::vector<std::int64_t> smaller(extents.begin(), extents.end());
    std::int64_t first = 0;
    for (std::int64_t g = 0; g < plan.groups; ++g) {
      if (heights[g] == 0 && widths[g] == 0) {
        continue;
      }
      first = groups++ == 0 ? g : first;
      if (heights[g] != heights[first] || widths[g] != widths[first]) {
        fail("group ", first, " keeps ", heights[first], " rows and ", widths[first],
             " columns but group ", g, " keeps ", heights[g], " and ", widths[g],
             "; those that stay must be alike");
      }
    }
    groups = std::max<std::int64_t>(groups, 1);
    smaller[0] = std::ssize(rows);
    if (extents.rank() > 1) {
      smaller[1] = widths[first];
    }
    result = smaller;
  }

  std::vector<std::int64_t> rows;
  std::vector<std::int64_t> columns;
  std::int64_t width = 1;   ///< The columns of a group, before.
  std::int64_t groups = 0;  ///< After.
  shape result;

 private:
  static std::vector<std::int64_t> count_by_group(const std::vector<std::int64_t>& indices,
                                                  std::int64_t each, std::int64_t count,
                                                  const char* what) {
    std::vector<std::int64_t> counts(count);
    std::int64_t last = -1;
    for (const std::int64_t index : indices) {
      if (index < 0 || index >= each * count) {
        fail("cannot keep ", what, " ", index, " of ", each * count);
      }
      if (index <= last) {
        fail(what, " ", index, " follows ", what, " ", last, ", but they must ascend");
      }
      ++counts[index / each];
      last = index;
    }
    return counts;
  }
};

struct gather_element {
  const std::byte* from;
  layout source;
  std::byte* to;
  layout target;
  const std::int64_t* rows;
  const std::int64_t* columns;
  std::int64_t old_width;
  std::int64_t width;
  std::int64_t group_rows;
  std::int64_t inner;
  std::int64_t bytes;

  SECATEUR_HD void operator()(std::int64_t i) const {
    const std::int64_t row = i / inner / width;
    const std::int64_t column = columns[row / group_rows * width + i / inner % width] % old_width;
    const std::byte* const in =
        from + source.offset((rows[row] * old_width + column) * inner + i % inner) * bytes;
    std::byte* const out = to + target.offset(i) * bytes;
    for (std::int64_t byte = 0; byte < bytes; ++byte) {
      out[byte] = in[byte];
    }
  }
};

}  // namespace detail

/// The shape that the plan leaves of a tensor. An error if it does not fit.
[[nodiscard]] inline shape shrunk_shape(const shape& extents, const shrink_plan& plan) {
  return detail::checked_cut(extents, plan).result;
}

/// The groups that it leaves.
[[nodiscard]] inline std::int64_t shrunk_groups(const shape& extents, const shrink_plan& plan) {
  return detail::checked_cut(extents, plan).groups;
}

inline namespace SECATEUR_BASELINE {

/// Copies what stays of `in`, bit for bit, to a tensor of its type and of `shrunk_shape`. Both are
/// with the executor, and may have any type and strides. On a GPU it waits.
template <executor Executor>
void shrink(Executor& ex, const any_tensor& in, const shrink_plan& plan, const any_tensor& out) {
  using ops = detail::backend<Executor>;
  detail::checked_cut cut(in.shape(), plan);
  detail::require_same_shape("what stays", cut.result, "the output", out.shape());
  if (in.type() != out.type()) {
    detail::fail("the input is ", in.type(), " but the output is ", out.type());
  }
  std::byte* const target = out.writable_data();
  detail::require_distinct_elements(out);
  if (out.size() == 0) {
    return;
  }
  for (const any_tensor* const one : {&in, &out}) {
    detail::require_same_place("the data", one->location(), "the executor", ex.space());
    ops::require_reachable(ex, tensor_view{ex.space(), one->data(), {one->size()}});
  }
  if (detail::overlap(in, in.data(), out, target, size_of(in.type()))) {
    detail::fail("the output overlaps the input, but a tensor cannot shrink in place");
  }

  const std::int64_t height = out.extent(0);
  const std::int64_t width = out.rank() > 1 ? out.extent(1) : 1;
  std::vector<std::int64_t>& both = cut.rows;
  both.insert(both.end(), cut.columns.begin(), cut.columns.end());
  typename ops::scratch scratch(ex);
  auto* const indices = scratch.template take<std::int64_t>(std::ssize(both));
  ops::write_bytes(ex, both.data(), both.size() * sizeof(std::int64_t), indices);
  const detail::gather_element each{in.data(),
                                    in,
                                    target,
                                    out,
                                    indices,
                                    indices + height,
                                    cut.width,
                                    width,
                                    height / cut.groups,
                                    out.size() / height / width,
                                    size_of(in.type())};
  ops::for_each(ex, out.size(), 16, each);
  ex.wait();
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
