#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/model/describe/glob.hpp"

namespace SECATEUR_NAMESPACE {

/// Finds the names that globs match, without trying every name for each of many globs.
class name_index {
 public:
  /// The text must outlive the index.
  explicit name_index(std::vector<std::string_view> names) : names_(std::move(names)) {
    for (std::size_t i = 0; i < names_.size(); ++i) {
      starts_.push_back({static_cast<std::uint32_t>(i), 0});
    }
    sort(starts_);
  }

  /// The positions of the names for which `matches_glob` holds, ascending.
  [[nodiscard]] std::vector<std::size_t> matching(std::string_view glob) {
    const std::size_t literal = glob.find_first_of("*?[");
    std::span<const tail> tried =
        starting_with(starts_, glob.substr(0, literal), literal == std::string_view::npos);
    // Sorting every tail costs about as much as this many passes over the names.
    constexpr std::size_t passes = 256;
    if (tails_.empty() && misses_ > passes * names_.size()) {
      sort_tails();
    }
    for (std::size_t at = literal; !tails_.empty() && at < glob.size();) {
      const std::size_t end = std::min(glob.find_first_of("*?[", at), glob.size());
      if (end > at) {
        const auto holding = starting_with(tails_, glob.substr(at, end - at), end == glob.size());
        tried = holding.size() < tried.size() ? holding : tried;
      }
      at = end + (end < glob.size() ? detail::wildcard_length(glob.substr(end)) : 0);
    }
    std::vector<std::size_t> found;
    // A name with brackets matches itself too.
    for (const std::span<const tail> some : {tried, starting_with(starts_, glob, true)}) {
      for (const tail& one : some) {
        if (matches_glob(glob, names_[one.name])) {
          found.push_back(one.name);
        } else {
          ++misses_;
        }
      }
    }
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }

 private:
  /// A name from some byte on.
  struct tail {
    std::uint32_t name;
    std::uint32_t offset;
  };

  [[nodiscard]] std::string_view text(tail one) const {
    return names_[one.name].substr(one.offset);
  }

  void sort(std::vector<tail>& some) const {
    std::sort(some.begin(), some.end(), [this](tail a, tail b) { return text(a) < text(b); });
  }

  void sort_tails() {
    for (const tail& start : starts_) {
      for (std::size_t at = 0; at < names_[start.name].size(); ++at) {
        tails_.push_back({start.name, static_cast<std::uint32_t>(at)});
      }
    }
    sort(tails_);
  }

  [[nodiscard]] std::span<const tail> starting_with(const std::vector<tail>& sorted,
                                                    std::string_view part, bool and_ending) const {
    const auto first = std::partition_point(sorted.begin(), sorted.end(),
                                            [&](tail one) { return text(one) < part; });
    return {first, std::partition_point(first, sorted.end(), [&](tail one) {
              return and_ending ? text(one) == part : text(one).starts_with(part);
            })};
  }

  std::vector<std::string_view> names_;
  std::vector<tail> starts_;
  std::vector<tail> tails_;
  std::size_t misses_ = 0;
};

}  // namespace SECATEUR_NAMESPACE
