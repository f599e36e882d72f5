#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "secateur/model/run/copy.hpp"

namespace SECATEUR_NAMESPACE {

/// For a `snapshot`, or a pruner's rewind point.
struct snapshot_options {
  /// Keeps the copy on the host, to spare a GPU's memory. Otherwise each part is beside its tensor.
  bool on_host = false;
};

namespace detail {

using any_buffer = std::variant<buffer<host>, buffer<device>>;

/// State that is on the host beside a tensor on a GPU, as Adam's step count is, is there on
/// purpose.
inline bool stays_behind(location state, location tensor) {
  return state.is_host() && !tensor.is_host();
}

/// One tensor of a model, or a piece of its optimizer state.
struct model_part {
  const model_tensor& tensor;
  const std::string* state;  ///< Its key, or null.
  const any_tensor& values;

  [[nodiscard]] bool is_pinned() const {
    return tensor.pinned_to_host || stays_behind(values.location(), tensor.values.location());
  }
};

template <class Visitor>
void for_each_part(const model& tensors, const Visitor& visit) {
  for (const model_tensor& one : tensors.tensors()) {
    visit(model_part{one, nullptr, one.values});
    for (const auto& state : one.state) {
      visit(model_part{one, &state.first, state.second});
    }
  }
}

struct snapshot_access;

inline namespace SECATEUR_BASELINE {

template <class Executor>
any_buffer copy_any_to(Executor& ex, const any_buffer& from) {
  return std::visit([&](const auto& bytes) { return any_buffer(copy_to(ex, bytes)); }, from);
}

template <class Executor>
struct capture_part {
  Executor& ex;
  bool on_host;

  any_buffer operator()(const model_part& part) const {
    const any_tensor& from = part.values;
    require_within_reach(ex, from);
    const auto filled = [&](auto bytes) {
      copy_tensor(ex, {&from, shaped_like(from, bytes.space(), bytes.data())});
      return any_buffer(std::move(bytes));
    };
    return on_host || from.location().is_host()
               ? filled(buffer<host>(bytes_in(from)))
               : filled(backend<Executor>::make_buffer(ex, bytes_in(from)));
  }
};

template <class Executors>
struct capture_anywhere {
  const Executors& executors;
  bool on_host;

  any_buffer operator()(const model_part& part) const {
    return executors.run(part.values.location(), [&]<class Executor>(Executor& ex) {
      any_buffer bytes = capture_part<Executor>{ex, on_host}(part);
      ex.wait();
      return bytes;
    });
  }
};

}  // namespace SECATEUR_BASELINE

}  // namespace detail

/// A deep copy of a model's tensors and optimizer state, without its gradients. Shared weights stay
/// shared. A value: copies are deep.
class snapshot {
 public:
  snapshot() = default;
  snapshot(const snapshot&) = default;
  snapshot(snapshot&&) noexcept = default;
  // By value, so that a copy that cannot be allocated changes nothing.
  snapshot& operator=(snapshot other) noexcept {
    std::swap(layout_, other.layout_);
    std::swap(places_, other.places_);
    std::swap(blocks_, other.blocks_);
    return *this;
  }
  ~snapshot() = default;

  /// Each tensor is on the host or with the executor.
  template <executor Executor>
  SECATEUR_INLINE snapshot(Executor& ex, const model& tensors, snapshot_options options = {})
      : snapshot(tensors, detail::capture_part<Executor>{ex, options.on_host}) {
    ex.wait();
  }

  /// For tensors that are in any places that an `executor_set` serves.
  template <detail::set_of_executors Executors>
  SECATEUR_INLINE snapshot(const Executors& executors, const model& tensors,
                           snapshot_options options = {})
      : snapshot(tensors, detail::capture_anywhere<Executors>{executors, options.on_host}) {}

  /// Views of the copies, valid until the snapshot is assigned to or destroyed.
  [[nodiscard]] model view() & { return views_of(*this); }
  [[nodiscard]] model view() const& { return views_of(*this); }
  void view() const&& = delete;

  /// Writes the saved values into every tensor of a model, wherever it now is. Optimizer state that
  /// the snapshot lacks becomes zero, as in a new optimizer. A mismatch changes nothing.
  template <executor Executor>
  SECATEUR_INLINE void restore(Executor& ex, const model& tensors) const {
    const snapshot moved = is_within_reach(ex.space()) ? snapshot() : to(ex);
    const model saved = is_within_reach(ex.space()) ? view() : moved.view();
    detail::run_copies(
        ex, detail::plan_copies(ex, saved, "the snapshot", tensors, detail::odd_state::zero));
  }

  /// A copy in the space of `ex`. Tensors that are pinned to the host stay there.
  template <executor Executor>
  [[nodiscard]] SECATEUR_INLINE snapshot to(Executor& ex) const {
    snapshot result;
    result.layout_ = layout_;
    for (const block& one : blocks_) {
      result.blocks_.push_back(one.pinned ? one : block{detail::copy_any_to(ex, one.bytes), false});
    }
    result.places_ = places_;
    return result;
  }

  /// Whether an executor there can read all of it: each part is on the host or in that place.
  [[nodiscard]] bool is_within_reach(location where) const {
    for (const block& one : blocks_) {
      const auto* const bytes = std::get_if<detail::buffer<device>>(&one.bytes);
      if (bytes != nullptr && where != bytes->space()) {
        return false;
      }
    }
    return true;
  }

 private:
  friend struct detail::snapshot_access;

  struct block {
    detail::any_buffer bytes;
    bool pinned;
  };

  /// `copy(part)` gives the contiguous bytes of each distinct view.
  template <class Copy>
  snapshot(const model& tensors, const Copy& copy) : layout_(tensors) {
    detail::view_set seen;
    detail::for_each_part(tensors, [&](const detail::model_part& part) {
      if (places_.emplace_back(seen.first_like(part.values, blocks_.size())) == blocks_.size()) {
        block& added = blocks_.emplace_back();
        added.bytes = detail::about_tensor(part.tensor.name, [&] { return copy(part); });
        added.pinned = part.is_pinned();
      }
    });
  }

  template <class Self>
  static model views_of(Self& self) {
    auto place = self.places_.begin();
    const auto next = [&](const any_tensor& like) {
      return std::visit(
          [&](auto& bytes) { return detail::shaped_like(like, bytes.space(), bytes.data()); },
          self.blocks_[*place++].bytes);
    };
    model result;
    for (const model_tensor& one : self.layout_.tensors()) {
      model_tensor& made = result.add(one.name, next(one.values), one);
      made.gradient.reset();
      for (auto& state : made.state) {
        state.second = next(state.second);
      }
    }
    return result;
  }

  model layout_;                     ///< For names, types and shapes alone: its pointers are stale.
  std::vector<std::size_t> places_;  ///< The block of each part.
  std::vector<block> blocks_;
};

namespace detail {

struct snapshot_access {
  template <class Copy>
  static snapshot make(const model& tensors, const Copy& copy) {
    return {tensors, copy};
  }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
