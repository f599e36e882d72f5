#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "secateur/prune/statistic.hpp"
#include "secateur/reconstruct/detail/patches.hpp"
#include "secateur/reconstruct/detail/tensor_matrix.hpp"

// From batches to sums of products over their tokens.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// How many tokens some sums hold. Products are added in place, which saves a matrix and a pass
/// over it, so one that throws leaves sums that must never be used.
struct token_count {
  std::int64_t tokens = 0;
  bool is_torn = false;

  void require_whole() const {
    if (is_torn) {
      fail("the linear algebra failed while it added to this statistic; reset or restore it");
    }
  }
};

/// For writing too.
template <class Space>
matrix_ref matrix_of(const statistic<Space>& sums) {
  auto* const floats = const_cast<float*>(reinterpret_cast<const float*>(sums.sums().data()));
  return {floats, sums.shape()[0], sums.shape()[1], sums.shape()[1], 1};
}

inline shape sums_shape(std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t most = 1 << 30;
  if (rows < 1 || columns < 1 || rows > most || columns > most) {
    fail("a layer has from 1 to 2^30 outputs and features, not ",
         columns < 1 || columns > most ? columns : rows);
  }
  return {rows, columns};
}

/// The middle axis is the features.
template <class Space>
axis_split split_of(const input_batch<Space>& batch) {
  return batch.window ? patch_geometry(batch.inputs.shape(), *batch.window).split()
                      : split_at(batch.inputs.shape(), batch.axis);
}

inline namespace SECATEUR_BASELINE {

/// The indices of the tokens that count.
template <class Executor, class Space>
std::vector<std::int64_t> counted_tokens(Executor& ex, const input_batch<Space>& batch,
                                         std::int64_t features) {
  const axis_split split = split_of(batch);
  if (split.extent != features && batch.window) {
    fail("images of shape ", batch.inputs.shape(), " under a kernel of shape ",
         batch.window->kernel, " have ", split.extent, " features, but the statistic has ",
         features);
  }
  if (split.extent != features) {
    fail("the input has shape ", batch.inputs.shape(), " but must have ", features,
         " features on axis ", batch.axis);
  }
  const std::int64_t tokens = split.outer * split.inner;
  std::vector<std::uint8_t> bits(static_cast<std::size_t>(ceil_div(tokens, 8)), 0xff);
  if (batch.tokens) {
    if (batch.tokens->size() != tokens) {
      fail("the input of shape ", batch.inputs.shape(), " has ", tokens,
           " tokens but their mask has shape ", batch.tokens->shape());
    }
    backend<Executor>::require_reachable(ex, *batch.tokens);
    backend<Executor>::read_bytes(ex, batch.tokens->data(), bits.size(), bits.data());
  }
  const mask_view<host> counts(bits.data(), bits.size(), shape{tokens});
  std::vector<std::int64_t> counted;
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (counts[token]) {
      counted.push_back(token);
    }
  }
  return counted;
}

/// Some tokens of a tensor as the rows of a matrix. They are finite, or it throws `nan_error`.
template <class Space>
class token_matrix : public float_matrix<Space> {
 public:
  template <class Executor>
  token_matrix(Executor& ex, const char* name, const any_view<Space>& values,
               const axis_split& split, const std::vector<std::int64_t>& tokens)
      : float_matrix<Space>(ex, values, offsets_of_tokens(values, split, tokens)) {
    if (const std::int64_t index = first_non_finite(ex, this->ref()); index >= 0) {
      const std::int64_t feature = index % this->ref().columns;
      const std::int64_t token = tokens[static_cast<std::size_t>(index / this->ref().columns)];
      detail::raise(nan_error(error(concat("the ", name, " is NaN or infinite at feature ", feature,
                                           " of token ", token)),
                              0, feature));
    }
  }

  /// From the batch's inputs, or its dense ones.
  template <class Executor>
  token_matrix(Executor& ex, const char* name, const unfolded<Space>& values,
               const input_batch<Space>& batch, const std::vector<std::int64_t>& tokens)
      : token_matrix(ex, name, values.view(), split_of(batch), tokens) {}

 private:
  static matrix_offsets offsets_of_tokens(const layout& values, const axis_split& split,
                                          const std::vector<std::int64_t>& tokens) {
    matrix_offsets offsets;
    for (const std::int64_t token : tokens) {
      offsets.rows.push_back(
          values.offset(token / split.inner * split.extent * split.inner + token % split.inner));
    }
    for (std::int64_t feature = 0; feature < split.extent; ++feature) {
      offsets.columns.push_back(values.offset(feature * split.inner));
    }
    return offsets;
  }
};

template <class Executor, class Space>
void add_inputs(Executor& ex, linear_algebra<Space>& algebra, const input_batch<Space>& batch,
                statistic<Space>& gram, std::optional<statistic<Space>>& cross, token_count& seen) {
  seen.require_whole();
  backend<Executor>::require_reachable(ex, gram.sums());
  const std::vector<std::int64_t> tokens = counted_tokens(ex, batch, gram.shape()[0]);
  if (batch.dense_inputs) {
    require_same_shape("the input", batch.inputs.shape(), "the dense input",
                       batch.dense_inputs->shape());
  }
  if (tokens.empty()) {
    return;
  }
  const unfolded<Space> given(ex, batch.inputs, batch.window);
  const token_matrix<Space> inputs(ex, "input", given, batch, tokens);
  const matrix_ref& x = inputs.ref();
  owned_matrix<Space> drift;
  if (batch.dense_inputs) {
    const unfolded<Space> given_dense(ex, *batch.dense_inputs, batch.window);
    const token_matrix<Space> dense(ex, "dense input", given_dense, batch, tokens);
    drift = owned_matrix<Space>(ex, x.rows, x.columns, x.columns);
    add_matrices(ex, dense.ref(), -1, x, drift);
    if (!cross) {
      cross.emplace(ex, gram.shape(), dtype::float32);
    }
  }
  seen.is_torn = true;
  algebra.add_gram(x, matrix_of(gram));
  if (drift.is_allocated()) {
    algebra.multiply(1, drift.ref().transposed(), x, 1, matrix_of(*cross));
  }
  seen = token_count{seen.tokens + x.rows, false};
}

template <class Executor, class Space>
void add_residuals(Executor& ex, linear_algebra<Space>& algebra, const any_view<Space>& residuals,
                   const input_batch<Space>& batch, statistic<Space>& sums, token_count& seen) {
  seen.require_whole();
  backend<Executor>::require_reachable(ex, sums.sums());
  const std::vector<std::int64_t> tokens = counted_tokens(ex, batch, sums.shape()[1]);
  const int axis = batch.window ? 1 : batch.axis;
  const axis_split wanted = split_of(batch);
  const axis_split split = split_at(residuals.shape(), axis);
  if (split.outer * split.inner != wanted.outer * wanted.inner || split.extent != sums.shape()[0]) {
    fail("the residual has shape ", residuals.shape(), " but must have the tokens of the input ",
         batch.inputs.shape(), " and ", sums.shape()[0], " outputs on axis ", axis);
  }
  if (tokens.empty()) {
    return;
  }
  const unfolded<Space> given(ex, batch.inputs, batch.window);
  const token_matrix<Space> x(ex, "input", given, batch, tokens);
  const token_matrix<Space> r(ex, "residual", residuals, split, tokens);
  seen.is_torn = true;
  algebra.multiply(1, r.ref().transposed(), x.ref(), 1, matrix_of(sums));
  seen = token_count{seen.tokens + x.ref().rows, false};
}

/// Saved sums of this shape, which must be finite.
template <class Executor, class Space>
statistic<Space> restored_sums(Executor& ex, const shape& extents, const any_view<Space>& saved,
                               std::int64_t tokens) {
  require_same_shape("the statistic", extents, "what was saved", saved.shape());
  statistic<Space> sums(ex, extents, dtype::float32);
  sums.restore(ex, saved, 0, tokens);
  require_possible(ex, sums, true);
  return sums;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
