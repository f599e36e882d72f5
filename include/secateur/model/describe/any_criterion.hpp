#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "secateur/model/run/ranker.hpp"
#include "secateur/prune/built_in.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

struct criterion_access;

/// The position of a name among those built in.
inline std::optional<std::size_t> find_built_in(std::string_view name) {
  for (std::size_t i = 0; i < std::size(built_in_criteria::declared); ++i) {
    if (name == built_in_criteria::declared[i].name) {
      return i;
    }
  }
  return std::nullopt;
}

}  // namespace detail

/// The criterion of a rule: a built-in one by its name, or one from `make_criterion`.
class any_criterion {
 public:
  /// docs/models.md lists the names, as does the error for any other.
  any_criterion(std::string_view name = detail::built_in_criteria::declared[0].name)
      : name_(name), built_in_(detail::find_built_in(name)) {
    if (!built_in_) {
      std::string known;
      for (const detail::declaration& one : detail::built_in_criteria::declared) {
        known.append(one.name).append(", ");
      }
      detail::fail("there is no criterion \"", name, "\"; those built in are ", known,
                   "and one of your own needs a criterion_table");
    }
    traits_ = detail::built_in_criteria::declared[built_in_.value_or(0)].traits;
  }
  any_criterion(const char* name) : any_criterion(std::string_view(name)) {}

  /// Every name that the constructor takes.
  [[nodiscard]] static constexpr auto built_in_names() {
    std::array<std::string_view, std::size(detail::built_in_criteria::declared)> names;
    for (std::size_t i = 0; i < names.size(); ++i) {
      names[i] = detail::built_in_criteria::declared[i].name;
    }
    return names;
  }

  [[nodiscard]] const std::string& name() const { return name_; }
  /// What it reads, and where it can be used.
  [[nodiscard]] const criterion_traits& traits() const { return traits_; }
  /// Whether it ranks only by batches that a pruner has accumulated.
  [[nodiscard]] bool needs_batches() const {
    return traits_.statistic != statistic_of::nothing &&
           !(traits_.statistic == statistic_of::gradients && traits_.reads_gradient);
  }
  /// Whether it is either of the built-in forms of Taylor's.
  [[nodiscard]] bool is_taylor() const {
    return name_ == detail::by_taylor::name || name_ == detail::by_taylor_square_of_sum::name;
  }
  [[nodiscard]] bool is_wanda() const { return name_ == detail::by_wanda::name; }

  friend bool operator==(const any_criterion&, const any_criterion&) = default;

 private:
  friend struct detail::criterion_access;

  std::string name_;
  std::optional<std::size_t> built_in_;
  criterion_traits traits_;
  /// Each is null, or the `ranker` for the executor of that space.
  std::shared_ptr<const void> on_host_;
  std::shared_ptr<const void> on_device_;
};

/// The caller's own criteria, by which recipes and checkpoints can name them.
using criterion_table = std::vector<any_criterion>;

namespace detail {

/// Whether it is built in, and yet may be that of a caller's criterion.
inline bool is_open_name(std::string_view name) {
  return find_built_in(name).value_or(0) >= reserved_criteria;
}

struct criterion_access {
  static std::optional<std::size_t> built_in(const any_criterion& by) { return by.built_in_; }

  /// The start of the name of its statistic in a checkpoint.
  static std::string entry_prefix(const any_criterion& by) {
    return concat(
        (by.built_in_ ? built_in_criteria::declared[*by.built_in_] : declaration{}).stored_as, "/");
  }

  static any_criterion called(std::string name, const criterion_traits& traits) {
    if (find_built_in(name) && !is_open_name(name)) {
      fail("the criterion \"", name, "\" is built in; give yours another name");
    }
    any_criterion result;
    result.name_ = std::move(name);
    result.built_in_.reset();
    result.traits_ = traits;
    return result;
  }

  template <class Executor, class Criterion>
  static auto& code(Criterion& by) {
    return std::is_same_v<typename Executor::space_type, host> ? by.on_host_ : by.on_device_;
  }
};

inline namespace SECATEUR_BASELINE {

template <class Executor, ranker_job Job, class... Definitions>
std::shared_ptr<const ranker<Executor>> ranker_at(std::size_t position,
                                                  definition_list<Definitions...> /*unused*/) {
  std::shared_ptr<const ranker<Executor>> found;
  std::size_t at = 0;
  ((found = at++ == position ? make_ranker<Executor, Job>(Definitions{}) : found), ...);
  return found;
}

template <ranker_job Job, class Executor>
std::shared_ptr<const ranker<Executor>> ranker_for(Executor& /*ex*/, const any_criterion& by) {
  if (const auto position = criterion_access::built_in(by)) {
    return ranker_at<Executor, Job>(*position, built_in_criteria{});
  }
  const std::shared_ptr<const void>& code = criterion_access::code<Executor>(by);
  if (!code) {
    fail("the criterion \"", by.name(), "\" was not made for this kind of executor; name it in ",
         "make_criterion<cpu, gpu>");
  }
  return std::static_pointer_cast<const ranker<Executor>>(code);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// The caller's own criterion for rules, built for the executors named. `definition(in)` or
/// `definition(ex, in)` takes a `criterion_input`, and returns a `score`, `summed_score`,
/// `given_scores` or any other criterion. It may have a `static constexpr criterion_traits traits`.
/// If those name a statistic, `definition.measure(batch)` returns the criterion whose scores a
/// batch adds to it.
template <executor... Executors, class Definition>
[[nodiscard]] any_criterion make_criterion(std::string name, const Definition& definition) {
  static_assert(sizeof...(Executors) > 0, "secateur: name an executor, as in make_criterion<cpu>");
  constexpr criterion_traits traits = detail::traits_of<Definition>();
  static_assert(
      traits.units == ranked_units::outputs ||
          (traits.statistic != statistic_of::outputs && traits.sibling != sibling_use::per_output),
      "secateur: a criterion that reads a value for each output needs ranked_units::outputs");
  constexpr bool ranks = (detail::can_rank<Definition, Executors>() && ...);
  static_assert(ranks,
                "secateur: a definition needs a const operator() that takes a criterion_input, or "
                "an executor and one, and returns a criterion");
  constexpr bool measures =
      (detail::can_measure<Definition, typename Executors::space_type>() && ...);
  static_assert(measures,
                "secateur: a definition with a statistic needs a const measure() that takes a "
                "criterion_input (for gradients) or an activation_batch, and returns a criterion");
  using access = detail::criterion_access;
  any_criterion result = access::called(std::move(name), traits);
  if constexpr (ranks && measures) {
    ((access::code<Executors>(result) = detail::make_ranker<Executors>(definition)), ...);
  }
  return result;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
