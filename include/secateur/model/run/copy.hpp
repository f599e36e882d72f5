#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "secateur/core/buffer.hpp"
#include "secateur/mask/operations.hpp"
#include "secateur/model/describe/model.hpp"

// Copies between tensors of any type and strides, each on the host or with the executor.

namespace SECATEUR_NAMESPACE {
namespace detail {

inline std::size_t bytes_in(const any_tensor& tensor) {
  return static_cast<std::size_t>(tensor.size() * size_of(tensor.type()));
}

/// Contiguous memory with the type and shape of a tensor.
template <class Byte>
any_tensor shaped_like(const any_tensor& tensor, location where, Byte* data) {
  return {where, data, tensor.type(), tensor.shape()};
}

struct copy_element {
  const std::byte* from;  ///< Null stands for zeros.
  layout source;
  std::byte* to;
  layout target;
  std::int64_t width;
  std::uint64_t seed;  ///< Unless it is 0, each element comes from a random place.

  SECATEUR_HD void operator()(std::int64_t i) const {
    std::byte* const out = to + target.offset(i) * width;
    std::uint64_t random = scramble(static_cast<std::uint64_t>(i));
    // Zeros are as a rule weights that were pruned, so they are drawn again.
    for (int draws = seed == 0 ? 1 : 256; draws > 0; --draws) {
      random = scramble(random + seed);
      const auto drawn =
          static_cast<std::int64_t>(random % static_cast<std::uint64_t>(source.size()));
      const std::int64_t in = source.offset(seed == 0 ? i : drawn) * width;
      for (std::int64_t byte = 0; byte < width; ++byte) {
        const std::byte value = from != nullptr ? from[in + byte] : std::byte{};
        out[byte] = value;
        draws = value != std::byte{} ? 0 : draws;
      }
    }
  }
};

/// One tensor that is to take the values of another, or zeros.
struct tensor_copy {
  const any_tensor* from;
  any_tensor to;
  std::uint64_t seed = 0;
};

inline namespace SECATEUR_BASELINE {

template <class Executor>
void require_within_reach(Executor& ex, const any_tensor& tensor) {
  if (tensor.location().is_host()) {
    return;
  }
  if (!tensor.location().may_be(ex.space())) {
    fail("the data is on ", tensor.location(), " but the executor is on ", location(ex.space()));
  }
  backend<Executor>::require_reachable(ex, tensor_view{ex.space(), tensor.data(), {tensor.size()}});
}

/// Both are in one place.
template <class Executor>
void copy_within(Executor& ex, const tensor_copy& job) {
  const any_tensor& from = job.from != nullptr ? *job.from : job.to;
  const copy_element each{job.from != nullptr ? from.data() : nullptr,
                          from,
                          job.to.writable_data(),
                          job.to,
                          size_of(from.type()),
                          job.seed};
  const bool whole =
      job.from != nullptr && job.seed == 0 && from.is_contiguous() && job.to.is_contiguous();
  if (!job.to.location().may_be(ex.space())) {
    if (whole) {
      std::memcpy(each.to, each.from, bytes_in(from));
    }
    for (std::int64_t i = 0; !whole && i < from.size(); ++i) {
      each(i);
    }
  } else if (whole) {
    backend<Executor>::copy_bytes(ex, each.from, bytes_in(from), each.to);
  } else {
    backend<Executor>::for_each(ex, from.size(), 16, each);
  }
}

/// Both are within reach, with one type and shape.
template <class Executor>
void copy_tensor(Executor& ex, const tensor_copy& job) {
  using ops = backend<Executor>;
  if (job.to.size() == 0) {
    return;
  }
  if (job.from == nullptr || job.from->location().is_host() == job.to.location().is_host()) {
    return copy_within(ex, job);
  }
  // Only contiguous bytes can cross, so a side that is not contiguous gets a copy that is.
  typename ops::scratch scratch(ex);
  buffer<host> on_host;
  const std::size_t bytes = bytes_in(job.to);
  const auto stand_in = [&](const any_tensor& side) {
    if (side.location().is_host()) {
      on_host = buffer<host>(bytes);
      return shaped_like(side, host{}, on_host.data());
    }
    return shaped_like(side, ex.space(),
                       scratch.template take<std::byte>(static_cast<std::int64_t>(bytes)));
  };
  any_tensor from = *job.from;
  if (!from.is_contiguous() || job.seed != 0) {
    from = stand_in(from);
    copy_within(ex, {job.from, from, job.seed});
  }
  const any_tensor to = job.to.is_contiguous() ? job.to : stand_in(job.to);
  (to.location().is_host() ? ops::read_bytes : ops::write_bytes)(ex, from.data(), bytes,
                                                                 to.writable_data());
  if (!job.to.is_contiguous()) {
    copy_within(ex, {&to, job.to});
  }
}

/// What to do with optimizer state that only one of two models has.
enum class odd_state : std::uint8_t { refuse, zero, ignore_all };

/// Checks that every tensor of `to` can take the values of its namesake in `from`, which messages
/// call `source`, and lists the copies.
template <class Executor>
std::vector<tensor_copy> plan_copies(Executor& ex, const model& from, const std::string& source,
                                     const model& to, odd_state odd) {
  std::vector<tensor_copy> copies;
  view_set written;
  const auto add = [&](const any_tensor* saved, const any_tensor& target) {
    if (saved != nullptr && (saved->shape() != target.shape() || saved->type() != target.type())) {
      fail("it is ", target.type(), " ", target.shape(), " but ", source, " has ", saved->type(),
           " ", saved->shape());
    }
    static_cast<void>(target.writable_data());
    require_distinct_elements(target);
    require_within_reach(ex, target);
    const std::size_t first = written.first_like(target, copies.size());
    if (first == copies.size()) {
      copies.push_back({saved, target});
    } else if (saved != nullptr && copies[first].from != nullptr &&
               !is_same_view(*saved, *copies[first].from)) {
      fail("it shares its memory with another tensor, but in ", source, " they are apart");
    }
  };
  for (const model_tensor& target : to.tensors()) {
    const model_tensor* const saved = from.find(target.name);
    if (saved == nullptr) {
      fail(source, " has no ", named(target.name));
    }
    about_tensor(target.name, [&] { add(&saved->values, target.values); });
    if (odd == odd_state::ignore_all) {
      continue;
    }
    for (const auto& state : target.state) {
      const auto found = saved->state.find(state.first);
      if (found == saved->state.end() && odd == odd_state::refuse) {
        fail(source, " has no state \"", state.first, "\" for ", named(target.name));
      }
      about([&] { return concat("state \"", state.first, "\" of ", named(target.name)); },
            [&] { add(found != saved->state.end() ? &found->second : nullptr, state.second); });
    }
    for (const auto& state : saved->state) {
      if (odd == odd_state::refuse && !target.state.contains(state.first)) {
        fail(source, " has the state \"", state.first, "\" for ", named(target.name),
             ", but the model does not; add it, or turn the option optimizer_state off");
      }
    }
  }
  return copies;
}

template <class Executor>
void run_copies(Executor& ex, const std::vector<tensor_copy>& copies) {
  ex.wait();  // a pending fault would stop the copies on a GPU, but not those on the host
  for (const tensor_copy& job : copies) {
    copy_tensor(ex, job);
  }
  ex.wait();
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
