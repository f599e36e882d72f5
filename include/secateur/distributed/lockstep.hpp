#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/distributed/communicator.hpp"
#include "secateur/mask/operations.hpp"

// How the ranks of one call keep in step, so that none is ever left waiting.
//
// Every exchange starts with a sum of one frame, whose size is fixed for the call, and the call
// ends with one. So whichever exchange the others have reached, a rank that has failed can meet
// them there, with a flag set. What does not fit a frame follows one, once all ranks are known to
// be there.

namespace SECATEUR_NAMESPACE::detail {

inline std::uint64_t fingerprint_of(std::span<const std::byte> bytes, std::uint64_t hash = 0) {
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, std::min<std::size_t>(8, bytes.size() - at));
    hash = scramble(hash + word + 1);
  }
  return hash;
}
inline std::uint64_t fingerprint_of(std::string_view text, std::uint64_t hash = 0) {
  return fingerprint_of(std::as_bytes(std::span(text)), hash);
}

class lockstep {
 public:
  static constexpr std::size_t small_frame = 256;

  /// The ranks must have the same `subject`, such as the layer that they are at.
  lockstep(const communicator& ranks, std::size_t frame, std::uint64_t subject = 0)
      : ranks_(ranks), frame_(ranks.size() > 1 ? header + frame : 0), subject_(subject) {}

  [[nodiscard]] int rank() const { return ranks_.rank(); }
  [[nodiscard]] int size() const { return ranks_.size(); }

  /// From the next exchange on, it is an error if the ranks' fingerprints differ.
  void expect_same(std::uint64_t fingerprint, const char* what) {
    fingerprint_ = fingerprint;
    what_ = what;
  }

  /// Whether all ranks have the same number. Each of them gets the same answer.
  bool is_same(std::uint64_t number) {
    std::int64_t moments[moment_count];
    write_moments(number, moments);
    sum(moments);
    return has_one_value(moments);
  }

  /// Returns if every rank has come this far.
  void meet() { exchange({}, 0); }

  void sum(std::span<std::int64_t> values) {
    const bool fits = header + values.size() <= frame_.size();
    exchange(fits ? values : std::span<std::int64_t>(), values.size());
    if (!fits) {
      talk([&] { ranks_.sum(values); });
    }
  }

  /// Not every library gives all ranks the same bits, so those of rank 0 count.
  void sum(std::span<double> values) {
    exchange({}, values.size());
    talk([&] {
      ranks_.sum(values);
      ranks_.broadcast(std::as_writable_bytes(values), 0);
    });
  }

  void broadcast(std::span<std::byte> bytes, int root) {
    exchange({}, bytes.size());
    talk([&] { ranks_.broadcast(bytes, root); });
  }

  /// Ends the call, as its last exchange. After it, the caller may change its state.
  void close() {
    meet();
    closed_ = true;
  }

  /// The same with no exchange, where nothing can have failed since the last.
  void close_quietly() { closed_ = true; }
  /// After an error that every rank has, too.
  [[nodiscard]] bool is_closed() const { return closed_; }

  /// Calls `work(*this)`, and closes unless that did.
  template <class Work>
  void run(const Work& work) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
    try {
      work(*this);
    } catch (const std::exception& failure) {
      if (size() == 1 || closed_) {
        throw;
      }
      failure_ = &failure;
      meet();
    }
#else
    work(*this);
#endif
    if (!closed_) {
      close();
    }
  }

 private:
  static constexpr std::size_t moment_count = 8;
  static constexpr std::size_t header = 1 + moment_count;

  /// Each quarter, and its square. Their sums show whether the quarters vary at all.
  static void write_moments(std::uint64_t number, std::int64_t* out) {
    for (std::size_t i = 0; i < moment_count; i += 2, number >>= 16U) {
      out[i] = static_cast<std::int64_t>(number & 0xffffU);
      out[i + 1] = out[i] * out[i];
    }
  }
  [[nodiscard]] bool has_one_value(const std::int64_t* sums) const {
    bool same = true;
    for (std::size_t i = 0; i < moment_count; i += 2) {
      same = same && sums[i] * sums[i] == sums[i + 1] * size();
    }
    return same;
  }

  /// If the communicator itself fails, nothing more can be said through it.
  template <class Talk>
  void talk(const Talk& collective) {
    closed_ = true;
    collective();
    closed_ = false;
  }

  void exchange(std::span<std::int64_t> values, std::size_t length) {
    if (size() == 1) {
      return;
    }
    std::fill(frame_.begin(), frame_.end(), 0);
    frame_[0] = failure_ != nullptr ? 1 : 0;
    write_moments(scramble(fingerprint_ + subject_ + length), &frame_[1]);
    std::copy(values.begin(), values.end(), frame_.begin() + header);
    closed_ = true;
    ranks_.sum(std::span(frame_));
    if (frame_[0] > 0) {
      raise_first_failure();
    }
    if (!has_one_value(&frame_[1])) {
      fail("the ranks do not have the same ", what_);
    }
    closed_ = false;
    std::copy_n(frame_.begin() + header, values.size(), values.begin());
  }

  [[noreturn]] void raise_first_failure() {
    std::vector<std::int64_t> failed(size());
    failed[rank()] = failure_ != nullptr ? 1 : 0;
    ranks_.sum(std::span(failed));
    const auto first =
        static_cast<int>(std::find(failed.begin(), failed.end(), 1) - failed.begin());
    struct {
      std::int64_t tensor = -1;
      std::int64_t index = 0;
      char cause[1008] = {};
    } report;
#if defined(__cpp_rtti) || defined(_CPPRTTI)
    if (const auto* const nan = dynamic_cast<const nan_error*>(failure_)) {
      report.tensor = nan->tensor();
      report.index = nan->index();
    }
#endif
    if (failure_ != nullptr) {
      const std::string_view text = failure_->what();
      const std::string_view prefix = "secateur: ";
      text.copy(report.cause, sizeof report.cause - 1,
                text.starts_with(prefix) ? prefix.size() : 0);
    }
    ranks_.broadcast(std::as_writable_bytes(std::span(&report, 1)), first);
    const error everywhere(concat("on rank ", first, ": ", report.cause));
    if (report.tensor >= 0) {
      raise(nan_error(everywhere, report.tensor, report.index));
    }
    raise(everywhere);
  }

  communicator ranks_;
  std::vector<std::int64_t> frame_;
  std::uint64_t subject_;
  std::uint64_t fingerprint_ = 0;
  const char* what_ = "shapes";
  const std::exception* failure_ = nullptr;
  bool closed_ = false;
};

}  // namespace SECATEUR_NAMESPACE::detail
