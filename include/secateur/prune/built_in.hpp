#pragma once

#include <cstddef>
#include <string_view>

#include "secateur/prune/activations.hpp"
#include "secateur/prune/lamp.hpp"
#include "secateur/prune/magnitudes.hpp"
#include "secateur/prune/movement.hpp"
#include "secateur/prune/random.hpp"
#include "secateur/prune/slim.hpp"
#include "secateur/prune/taylor.hpp"
#include "secateur/prune/wanda.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// A definition without its code.
struct declaration {
  std::string_view name;
  criterion_traits traits;
  /// What a checkpoint calls its statistic.
  std::string_view stored_as = "statistic";
};

template <class Definition>
constexpr declaration declaration_of() {
  declaration result{Definition::name, Definition::traits};
  if constexpr (requires { Definition::stored_as; }) {
    result.stored_as = Definition::stored_as;
  }
  return result;
}

template <class... Definitions>
struct definition_list {
  static constexpr declaration declared[sizeof...(Definitions)] = {
      declaration_of<Definitions>()...};
};

/// The criteria that recipes can name. A new one goes at the end.
using built_in_criteria =
    definition_list<by_level, by_l1, by_l2, by_fpgm, by_taylor, by_taylor_square_of_sum, by_wanda,
                    by_slim, by_apoz, by_mean_activation, by_movement, by_lamp, by_random>;

/// The first so many names are refused for a caller's criteria. Programs were free to use the later
/// ones before they were built in, so theirs go first.
inline constexpr std::size_t reserved_criteria = 7;

}  // namespace SECATEUR_NAMESPACE::detail
