#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "secateur/model/plan/tensor_plan.hpp"

// Where the units, rows and scales of a rule lie in a tensor, by its kind and axes.

namespace SECATEUR_NAMESPACE::detail {

/// What patterns and groups run along: the inputs, or the entry that an embedding looks up.
inline int group_axis(const tensor_plan& tensor) {
  return tensor.kind == layer_kind::embedding ? tensor.axes.output : tensor.axes.input;
}

/// One index of it is a row: an output, or an entry of an embedding.
inline int row_axis(const tensor_plan& tensor) {
  return tensor.kind == layer_kind::embedding ? tensor.axes.input : tensor.axes.output;
}

/// Whether output g * (out / groups) + j is column j of the rows of group g.
inline bool has_grouped_columns(const tensor_plan& tensor) {
  return tensor.kind == layer_kind::transposed_convolution && tensor.groups > 1;
}

/// One unit for each index of an axis, in each layer of a stack.
inline unit slices_along(int axis, const tensor_plan& tensor) {
  if (!tensor.axes.batch) {
    return channels{axis};
  }
  std::vector<std::int64_t> block(tensor.shape.begin(), tensor.shape.end());
  block[axis] = block[*tensor.axes.batch] = 1;
  return blocks{shape(block)};
}

inline unit outputs_of(const tensor_plan& tensor) {
  if (tensor.kind == layer_kind::bias && tensor.shape.rank() > 1) {
    return elements{};
  }
  if (has_grouped_columns(tensor)) {
    std::vector<std::int64_t> block(tensor.shape.begin(), tensor.shape.end());
    block[0] /= tensor.groups;
    block[1] = 1;
    return blocks{shape(block)};
  }
  return slices_along(tensor.axes.output, tensor);
}

inline unit lay_over(const rule_unit& by, const tensor_plan& tensor) {
  const std::optional<int> batch = tensor.axes.batch;
  return std::visit(
      [&]<class Unit>(const Unit& given) -> unit {
        if constexpr (std::is_same_v<Unit, blocks>) {
          std::vector<std::int64_t> extents(given.extents.begin(), given.extents.end());
          if (batch && given.extents.rank() < tensor.shape.rank()) {
            extents.resize(tensor.shape.rank() - 1, 1);
            extents.insert(extents.begin() + *batch, 1);
          }
          extents.resize(std::max<std::size_t>(extents.size(), tensor.shape.rank()), 1);
          return blocks{shape(extents)};
        } else if constexpr (std::is_same_v<Unit, input_groups>) {
          return groups{given.size, group_axis(tensor)};
        } else if constexpr (std::is_same_v<Unit, whole_tensor>) {
          return batch ? unit(channels{*batch}) : unit(given);
        } else if constexpr (std::is_convertible_v<Unit, unit>) {
          return given;
        } else {
          return outputs_of(tensor);
        }
      },
      by);
}

inline unit scales_of(const quantization& given, const tensor_plan& tensor) {
  if (given.per.index() != 0) {
    return lay_over(given.per, tensor);
  }
  if (const unit standard = given.grid.standard_unit(); !standard.spans_tensor()) {
    return groups{tiling(shape{1 << 20}, standard).block()[0], group_axis(tensor)};
  }
  if (tensor.shape.rank() < 2 || tensor.kind == layer_kind::bias) {
    return whole_tensor{};
  }
  return has_grouped_columns(tensor) ? outputs_of(tensor) : slices_along(row_axis(tensor), tensor);
}

/// Whether pruning one such unit takes a whole token or class from an embedding or a head.
inline bool takes_whole_rows(const unit& by, const tensor_plan& tensor) {
  if (tensor.kind != layer_kind::embedding && tensor.kind != layer_kind::head) {
    return false;
  }
  const tiling laid(tensor.shape, by);
  return (by.spans_tensor() || !laid.is_by_elements()) &&
         laid.grid().size() == laid.grid()[row_axis(tensor)];
}

/// Checks the kind, groups and axes against the shape, and counts the axes from the front.
inline void settle_layer(tensor_plan& tensor) {
  const int rank = tensor.shape.rank();
  const bool convolves =
      tensor.kind == layer_kind::convolution || tensor.kind == layer_kind::transposed_convolution;
  const int fewest = axes_of(tensor.kind, max_rank).batch ? 3 : 2;
  if (tensor.kind != layer_kind::other && secateur::is_weight(tensor.kind) && rank < fewest) {
    fail("shape ", tensor.shape, " cannot be that of a ", tensor.kind, " weight");
  }
  if (tensor.groups != 1 && !convolves) {
    fail("only a convolution has groups, but its kind is ", tensor.kind);
  }
  if (tensor.groups < 1 || (tensor.groups > 1 && tensor.shape[0] % tensor.groups != 0)) {
    fail("shape ", tensor.shape, " cannot have ", tensor.groups, " groups");
  }
  layer_axes& axes = tensor.axes;
  if (axes == axes_of(tensor.kind, rank)) {
    return;
  }
  axes.output = resolve_axis(axes.output, tensor.shape);
  axes.input = resolve_axis(axes.input, tensor.shape);
  if (axes.batch) {
    axes.batch = resolve_axis(*axes.batch, tensor.shape);
  }
  if (axes.output == axes.input || axes.batch == axes.output || axes.batch == axes.input) {
    fail("its output, input and batch axes must differ");
  }
  if (tensor.groups > 1 && axes != axes_of(tensor.kind, rank)) {
    fail("a convolution with groups must have the axes of its kind");
  }
}

/// Fails unless the layer has the activations that the criterion keeps a statistic of. Each index
/// of the input axis must be multiplied by one feature of the layer's input.
inline void check_activations(const tensor_plan& tensor, const any_criterion& by) {
  const bool of_inputs = by.traits().statistic == statistic_of::inputs;
  if (tensor.shape.rank() < 2 || !secateur::is_weight(tensor.kind) ||
      (of_inputs && (tensor.kind == layer_kind::embedding || tensor.groups > 1))) {
    fail(by.name(), " ranks linear layers and convolutions", of_inputs ? " of one group" : "",
         ", but this has kind ", tensor.kind, ", shape ", tensor.shape,
         tensor.groups > 1 ? concat(" and ", tensor.groups, " groups") : "",
         "; exclude it, or give it another rule");
  }
}

/// For what takes the layers of a stack one after another.
inline void require_batch_first(const tensor_plan& tensor, const char* what) {
  if (const int batch = tensor.axes.batch.value_or(0); batch != 0) {
    fail(what, " needs the layers of a stack on axis 0, but they are on axis ", batch);
  }
}

}  // namespace SECATEUR_NAMESPACE::detail
