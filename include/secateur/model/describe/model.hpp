#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/core/any_tensor.hpp"
#include "secateur/model/describe/layer.hpp"

namespace SECATEUR_NAMESPACE {

/// Says that a tensor is one rank's slice of a larger one. It may be all of that, or empty.
struct shard {
  int axis = 0;
  /// The index along the axis at which the slice starts.
  std::int64_t offset = 0;
  /// The extent of the whole tensor along the axis.
  std::int64_t whole = 0;
};

namespace detail {

inline shape with_extent(const shape& extents, int axis, std::int64_t extent) {
  std::vector<std::int64_t> changed(extents.begin(), extents.end());
  changed[axis] = extent;
  return changed;
}

inline shape whole_shape(const shape& own, const shard& part) {
  if (part.axis < 0 || part.axis >= own.rank() || part.offset < 0 || part.whole < 0 ||
      own[part.axis] > part.whole - part.offset) {
    fail("shape ", own, " cannot be the shard from index ", part.offset, " of ", part.whole,
         " on axis ", part.axis);
  }
  return with_extent(own, part.axis, part.whole);
}

}  // namespace detail

/// What a model knows of a tensor, beside its name and its values.
struct tensor_options {
  layer_kind kind = layer_kind::other;
  /// Of a convolution.
  std::int64_t groups = 1;
  /// The name of the model's tensor that has one entry for each output channel.
  std::string bias = {};
  std::optional<any_tensor> gradient = {};
  /// What an optimizer keeps for this tensor, by a key with no '/'. Floating state of the tensor's
  /// shape is masked with it, and all of it is rewound and saved.
  std::map<std::string, any_tensor> state = {};
  /// The tensor is on the host, and no placement of a checkpoint moves it.
  bool pinned_to_host = false;
  /// Without it, every rank has the whole tensor. Its gradient and state are sliced alike.
  std::optional<secateur::shard> shard = {};
  /// The keys of state whose elements are not the weight's, such as a preconditioner or a moment in
  /// a rotated basis. It is never masked, whatever its shape.
  std::set<std::string> unmasked_state = {};
  /// For a layout that no kind has. By default they are `axes_of` the kind.
  std::optional<layer_axes> axes = {};
};

/// One tensor of a model. It owns no values.
struct model_tensor : tensor_options {
  std::string name;
  any_tensor values;
};

/// Named views of the caller's tensors, of any type and in any place. Nothing keeps a model between
/// calls, so after a framework has moved its tensors, pass one with the new views. Two names for
/// one view are a shared weight.
class model {
 public:
  /// The reference lasts until the next `add`.
  model_tensor& add(std::string name, const any_tensor& values, tensor_options options = {}) {
    if (name.empty() || find(name) != nullptr) {
      detail::fail(name.empty() ? "a tensor of a model needs a name"
                                : "the model already has a tensor \"" + name + "\"");
    }
    if (options.pinned_to_host && !values.location().is_host()) {
      detail::fail("tensor \"", name, "\" is pinned to the host but is on ", values.location());
    }
    // Made apart, so that a failed allocation changes neither member.
    decltype(positions_) position{{name, tensors_.size()}};
    tensors_.push_back({std::move(options), std::move(name), values});
    positions_.merge(position);
    return tensors_.back();
  }

  /// In the order in which they were added, which breaks ties between tensors.
  [[nodiscard]] const std::vector<model_tensor>& tensors() const { return tensors_; }

  /// Null if there is none of that name.
  [[nodiscard]] const model_tensor* find(std::string_view name) const {
    const auto found = positions_.find(name);
    return found != positions_.end() ? &tensors_[found->second] : nullptr;
  }

  /// An error if there is none. Anything but the name may be changed.
  [[nodiscard]] const model_tensor& at(std::string_view name) const {
    const model_tensor* const found = find(name);
    if (found == nullptr) {
      detail::fail("the model has no tensor \"", name, "\"");
    }
    return *found;
  }
  [[nodiscard]] model_tensor& at(std::string_view name) {
    return const_cast<model_tensor&>(std::as_const(*this).at(name));
  }

 private:
  std::vector<model_tensor> tensors_;
  std::map<std::string, std::size_t, std::less<>> positions_;
};

namespace detail {

inline std::string named(std::string_view tensor) { return concat("tensor \"", tensor, "\""); }

/// Calls `work()`, and starts the message of any error from it with `subject()`.
template <class Subject, class Work>
decltype(auto) about([[maybe_unused]] const Subject& subject, const Work& work) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    return work();
  } catch (const error& failure) {
    fail(subject(), ": ", failure.cause());
  }
#else
  return work();
#endif
}

template <class Work>
decltype(auto) about_tensor(std::string_view name, const Work& work) {
  return about([name] { return named(name); }, work);
}

/// Whether both are the same elements of the same memory.
inline bool is_same_view(const any_tensor& a, const any_tensor& b) {
  bool same = a.size() > 0 && a.data() == b.data() && a.location().may_be(b.location()) &&
              a.type() == b.type() && a.shape() == b.shape();
  for (int axis = 0; same && axis < a.rank(); ++axis) {
    same = a.extent(axis) == 1 || a.stride(axis) == b.stride(axis);
  }
  return same;
}

/// Tells the views that it has been shown before from new ones.
class view_set {
 public:
  /// The number given with an earlier view of the same elements, or else `number`.
  std::size_t first_like(const any_tensor& view, std::size_t number) {
    for (auto [seen, end] = views_.equal_range(view.data()); seen != end; ++seen) {
      if (is_same_view(seen->second.first, view)) {
        return seen->second.second;
      }
    }
    if (view.size() > 0) {
      views_.emplace(view.data(), std::pair(view, number));
    }
    return number;
  }

 private:
  std::multimap<const std::byte*, std::pair<any_tensor, std::size_t>> views_;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
