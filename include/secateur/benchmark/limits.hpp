#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "secateur/benchmark/passes.hpp"
#include "secateur/benchmark/race.hpp"
#include "secateur/core/any_view.hpp"
#include "secateur/core/tensor_view.hpp"

namespace SECATEUR_NAMESPACE {
namespace bench {

/// The memory of a tensor of any type, whose axes may be in any order. It is an error if the
/// elements leave gaps, or share memory.
class bytes {
 public:
  template <class T>
  bytes(T* data, std::int64_t count) : bytes(tensor_view<T>(data, {count})) {}
  template <class T>
  bytes(const tensor_view<T>& view)
      : bytes(view, reinterpret_cast<const std::byte*>(view.data()), sizeof(T),
              !std::is_const_v<T>) {}
  bytes(const any_view<>& view)
      : bytes(view, view.data(), size_of(view.dtype()), view.is_writable()) {}

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const std::byte* data() const { return data_; }
  /// An error if the memory was given as read-only.
  [[nodiscard]] std::byte* writable_data() const {
    if (!is_writable_) {
      detail::fail("a limit cannot write to a read-only tensor of ", size_, " bytes");
    }
    return const_cast<std::byte*>(data_);
  }

 private:
  bytes(const detail::layout& view, const std::byte* data, std::int64_t width, bool is_writable)
      : data_(data), size_(view.size() * width), is_writable_(is_writable) {
    if (size_ == 0) {
      return;
    }
    std::vector<std::pair<std::int64_t, std::int64_t>> axes;  // each one's step and extent
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (view.extent(axis) > 1) {
        axes.emplace_back(std::abs(view.stride(axis)), view.extent(axis));
      }
    }
    std::sort(axes.begin(), axes.end());
    std::int64_t filled = 1;
    for (const auto& [step, extent] : axes) {
      if (step != filled) {
        detail::fail("a limit needs elements that fill their memory, but was given shape ",
                     view.shape(), " with strides ", view.strides());
      }
      filled *= extent;
    }
    data_ += detail::offsets_of(view).first * width;
  }

  const std::byte* data_;
  std::int64_t size_;
  bool is_writable_;
};

}  // namespace bench

namespace detail {
inline namespace SECATEUR_BASELINE {

inline std::string name_of_pass(const pass_form& form) {
  const char* const sharing = form.pieces == 1 ? ", on one thread" : "";
  if (form.stores == pass_stores::by_memcpy) {
    return concat("memcpy in ", form.pieces, " pieces");
  }
  return concat(form.streams, form.streams == 1 ? " stream" : " streams",
                form.distance > 0 ? concat(", prefetching ", form.distance, " bytes ahead") : "",
                form.stores == pass_stores::past_cache ? ", non-temporal stores" : "", sharing);
}

inline std::vector<pass_form> pass_forms(int threads, std::int64_t bytes,
                                         std::initializer_list<pass_stores> kinds) {
  // Many pieces let a thread make up for a slower one. Small work may not repay any thread.
  constexpr std::int64_t piece = 1 << 18;
  std::vector<std::int64_t> sharings{std::max<std::int64_t>(bytes / piece, threads)};
  if (threads > 1 && bytes < 16 * piece) {
    sharings = {1, threads};
  }
  std::vector<pass_form> forms;
  for (const pass_stores stores : kinds) {
    if (stores == pass_stores::by_memcpy) {
      forms.push_back({.stores = stores, .pieces = threads});
    } else if (stores == pass_stores::plain || portable_lines::can_bypass_cache) {
      for (const std::int64_t pieces : sharings) {
        for (const int streams : {1, 2, 4, 8}) {
          for (const std::int64_t distance : {0, 1024, 4096, 8192}) {
            forms.push_back({streams, distance, stores, pieces});
          }
        }
      }
    }
  }
  return forms;
}

inline bench::limit limit_of(cpu& ex, const char* name, pass_regions regions, int traffic,
                             std::initializer_list<pass_stores> kinds) {
  if (regions.bytes() == 0) {
    fail("the limit \"", name, "\" was given no bytes");
  }
  const auto shared = std::make_shared<const pass_regions>(std::move(regions));
  bench::limit made{name, {}, traffic * shared->bytes()};
  for (const pass_form& form : pass_forms(ex.threads(), shared->bytes(), kinds)) {
    made.forms.push_back({name_of_pass(form), [&ex, shared, form] {
                            volatile std::uint8_t kept = 0;  // so that no load or store is dropped
                            kept = run_pass(ex, *shared, form, kept);
                          }});
  }
  return made;
}

/// Takes once what tensors share, as tied weights do.
inline pass_regions distinct_regions(std::vector<bench::bytes> tensors, bool in_place) {
  const std::less<> before;
  std::sort(tensors.begin(), tensors.end(),
            [&](const auto& a, const auto& b) { return before(a.data(), b.data()); });
  pass_regions regions;
  const std::byte* taken = nullptr;
  for (const bench::bytes& one : tensors) {
    const pass_region whole{one.size(), one.data(), nullptr,
                            in_place ? one.writable_data() : nullptr};
    if (const std::byte* const end = one.data() + one.size(); before(taken, end)) {
      regions.add(whole.part(before(one.data(), taken) ? taken - one.data() : 0, one.size()));
      taken = end;
    }
  }
  return regions;
}

inline void require_output_for(const char* name, const bench::bytes& in, const bench::bytes& out,
                               bool may_be_same) {
  if (in.size() != out.size()) {
    fail(name, ": an input has ", in.size(), " bytes but the output has ", out.size());
  }
  const std::less<> before;
  if (before(in.data(), out.data() + out.size()) && before(out.data(), in.data() + in.size()) &&
      !(may_be_same && in.data() == out.data())) {
    fail(name, ": the output overlaps an input; the limit of work in place is `scale`");
  }
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

// Each limit runs on the threads of `ex`, in the processor's widest registers, and has forms with
// 1, 2, 4 and 8 streams a thread, with and without prefetching. `ex` and the tensors must outlive
// it.
namespace bench {

/// The limit of work that reads each of these tensors once, and writes little. Memory that
/// several of them share counts once, here and in `scale`.
inline limit read(cpu& ex, const std::vector<bytes>& tensors) {
  return detail::limit_of(ex, "read", detail::distinct_regions(tensors, false), 1,
                          {detail::pass_stores::plain});
}

/// The limit of work that rewrites these tensors in place. It leaves their values as they are.
inline limit scale(cpu& ex, const std::vector<bytes>& tensors) {
  using enum detail::pass_stores;
  return detail::limit_of(ex, "scale", detail::distinct_regions(tensors, true), 2,
                          {plain, past_cache});
}

/// The limit of work that reads one tensor and writes another as large. It overwrites `to`.
inline limit copy(cpu& ex, const bytes& from, const bytes& to) {
  using enum detail::pass_stores;
  detail::require_output_for("copy", from, to, false);
  detail::pass_regions regions;
  regions.add({from.size(), from.data(), nullptr, to.writable_data()});
  return detail::limit_of(ex, "copy", std::move(regions), 2, {plain, past_cache, by_memcpy});
}

/// The limit of work that reads two tensors and writes one, all of one size, as a backward pass
/// does. It overwrites `to`, which may be one of the two.
inline limit combine(cpu& ex, const bytes& first, const bytes& second, const bytes& to) {
  using enum detail::pass_stores;
  detail::require_output_for("combine", first, to, true);
  detail::require_output_for("combine", second, to, true);
  detail::pass_regions regions;
  regions.add({first.size(), first.data(), second.data(), to.writable_data()});
  return detail::limit_of(ex, "combine", std::move(regions), 3, {plain, past_cache});
}

}  // namespace bench
}  // namespace SECATEUR_NAMESPACE
