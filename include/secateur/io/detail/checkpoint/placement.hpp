#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/core/destination.hpp"
#include "secateur/io/spellings.hpp"

namespace SECATEUR_NAMESPACE::io {

/// Where the entries of a checkpoint go, other than those that are pinned to the host. A program
/// has GPUs if any of its files includes gpu.cuh.
class placement {
 public:
  /// Each where it was saved from.
  placement() = default;
  /// All in one place.
  placement(location where) : everything_(where) {}
  placement(host where) : everything_(where) {}
  placement(device where) : everything_(where) {}

  /// All on the first GPU or, if there is none, on the host.
  static placement automatic() {
    placement result;
    result.automatic_ = true;
    return result;
  }

  /// From each first place to its second, and the rest as saved.
  static placement mapped(std::vector<std::pair<location, location>> moves) {
    placement result;
    result.moves_ = std::move(moves);
    return result;
  }

  /// The place for an entry. An error if there is no such place.
  [[nodiscard]] location of(location saved) const {
    const bool needs_gpus = automatic_ || !moves_.empty() || !everything_.value_or(saved).is_host();
    return of(saved, needs_gpus && detail::program_gpus.count != nullptr
                         ? detail::program_gpus.count()
                         : 0);
  }

  /// The same on a machine with this many GPUs.
  [[nodiscard]] location of(location saved, int gpus) const {
    location chosen = saved;
    for (const auto& [from, to] : moves_) {
      chosen = from == saved ? to : chosen;
    }
    chosen = automatic_ ? (gpus > 0 ? location(device{0}) : host{}) : everything_.value_or(chosen);
    if (!chosen.is_host() && (gpus == 0 || chosen.gpu().ordinal >= gpus)) {
      std::string present = "cpu";
      for (int ordinal = 0; ordinal < gpus; ++ordinal) {
        present.append(", ").append(to_string(location(device{ordinal})));
      }
      detail::fail(
          chosen == saved ? "it was saved from " : "it is to go to ", chosen,
          ", but the devices present are ", present,
          detail::program_gpus.count == nullptr ? " (the program was built without CUDA)" : "",
          "; give a placement: one of those, a map of devices, or automatic");
    }
    return chosen;
  }

 private:
  std::optional<location> everything_;
  std::vector<std::pair<location, location>> moves_;
  bool automatic_ = false;
};

}  // namespace SECATEUR_NAMESPACE::io
