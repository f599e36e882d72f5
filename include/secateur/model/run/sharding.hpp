#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "secateur/distributed/lockstep.hpp"
#include "secateur/model/run/snapshot.hpp"

// From whole tensors to a rank's slices of them, and back.

namespace SECATEUR_NAMESPACE {
namespace detail {

/// A view of the part of a whole tensor that `own` has the shape of.
inline any_tensor slice_of(const any_tensor& whole, const shard& part, const shape& own) {
  require_same_shape("the whole tensor", whole.shape(), "the one that the shard is of",
                     whole_shape(own, part));
  const std::int64_t skipped =
      own.size() == 0 ? 0 : part.offset * whole.stride(part.axis) * size_of(whole.type());
  const std::byte* const first = whole.data() + skipped;
  return listener_access::with(
      whole.is_writable() ? any_tensor(whole.location(), const_cast<std::byte*>(first),
                                       whole.type(), own, whole.strides())
                          : any_tensor(whole.location(), first, whole.type(), own, whole.strides()),
      listener_access::of(whole));
}

/// Views of a whole model, cut as the namesakes in `parts` are.
inline model slices_of(const model& whole, const model& parts) {
  model result = whole;
  for (const model_tensor& part : parts.tensors()) {
    if (part.shard && whole.find(part.name) != nullptr) {
      model_tensor& cut = result.at(part.name);
      for (auto& state : cut.state) {
        if (state.second.shape() == whole_shape(part.values.shape(), *part.shard)) {
          state.second = slice_of(state.second, *part.shard, part.values.shape());
        }
      }
      cut.values = about_tensor(
          part.name, [&] { return slice_of(cut.values, *part.shard, part.values.shape()); });
      cut.shard = part.shard;
    }
  }
  return result;
}

inline namespace SECATEUR_BASELINE {

/// The contiguous bytes of a whole tensor on rank 0, and none on the others.
template <class Executor>
buffer<host> gather_tensor(Executor& ex, lockstep& ranks, const any_tensor& own,
                           const shard& part) {
  const auto slots = static_cast<std::size_t>(ranks.size());
  std::vector<std::int64_t> extents(2 * slots);
  extents[ranks.rank()] = part.offset;
  extents[slots + ranks.rank()] = own.extent(part.axis);
  ranks.sum(std::span(extents));

  const shape all = whole_shape(own.shape(), part);
  buffer<host> result(ranks.rank() == 0 ? all.size() * size_of(own.type()) : 0);
  std::int64_t covered = 0;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const shape piece = with_extent(own.shape(), part.axis, extents[slots + rank]);
    buffer<host> bytes(piece.size() * size_of(own.type()));
    const any_tensor arrived(host{}, bytes.data(), own.type(), piece);
    if (rank == ranks.rank()) {
      require_within_reach(ex, own);
      copy_tensor(ex, {&own, arrived});
    }
    if (rank > 0 && piece.size() > 0) {
      ranks.broadcast({arrived.writable_data(), bytes.size()}, rank);
    }
    if (ranks.rank() == 0) {
      const any_tensor whole(host{}, result.data(), own.type(), all);
      copy_tensor(ex, {&arrived, slice_of(whole, {part.axis, extents[rank], part.whole}, piece)});
    }
    covered += piece[part.axis];
  }
  if (covered != part.whole) {
    fail("its shards have ", covered, " of the ", part.whole, " indices of axis ", part.axis);
  }
  return result;
}

/// On rank 0, views of the whole tensors.
struct gathered_model {
  model views;
  std::vector<buffer<host>> bytes;
};

template <class Executor>
gathered_model gather_model(Executor& ex, lockstep& ranks, const model& parts) {
  gathered_model result{parts, {}};
  std::vector<any_tensor> wholes;
  view_set seen;
  for_each_part(parts, [&](const model_part& one) {
    const std::optional<shard>& part = one.tensor.shard;
    const bool is_cut = one.values.shape() == one.tensor.values.shape();
    if (!part || (!is_cut && one.values.size() <= 1)) {
      return;
    }
    about_tensor(one.tensor.name, [&] {
      if (!is_cut) {
        fail("its state \"", *one.state, "\" has another shape, so how it is sharded is not known");
      }
      const std::size_t first = seen.first_like(one.values, wholes.size());
      const shape all = whole_shape(one.values.shape(), *part);
      ranks.expect_same(
          fingerprint_of(concat(one.tensor.name, one.state != nullptr ? *one.state : "", all,
                                one.values.type(), part->axis, " ", first)),
          "tensors and optimizer state");
      if (first == wholes.size()) {
        buffer<host>& bytes =
            result.bytes.emplace_back(gather_tensor(ex, ranks, one.values, *part));
        wholes.push_back(ranks.rank() == 0
                             ? any_tensor(host{}, bytes.data(), one.values.type(), all)
                             : one.values);
      }
      model_tensor& target = result.views.at(one.tensor.name);
      (one.state != nullptr ? target.state.at(*one.state) : target.values) = wholes[first];
      target.shard.reset();
    });
  });
  return result;
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// On rank 0, a copy on the host of the whole model that the ranks hold shards of; on the others,
/// an empty one. Tensors that are not sharded are those of rank 0. Collective.
template <executor Executor>
[[nodiscard]] snapshot gather(Executor& ex, const communicator& ranks, const model& parts) {
  snapshot whole;
  detail::lockstep(ranks, detail::lockstep::small_frame).run([&](detail::lockstep& all) {
    const detail::gathered_model found = detail::gather_model(ex, all, parts);
    whole = all.rank() == 0 ? snapshot(ex, found.views, snapshot_options{true}) : snapshot();
  });
  return whole;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
