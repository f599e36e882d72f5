#include "conformance/oracle.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <list>
#include <map>
#include <memory_resource>

namespace test {
namespace {

using unit_values = std::pmr::vector<double>;

void advance(extents& index, const extents& shape) {
  for (std::int64_t axis = std::ssize(shape) - 1; axis >= 0 && ++index[axis] == shape[axis];
       --axis) {
    index[axis] = 0;
  }
}

std::vector<double> masked_values(const tensor& source, const flags* kept) {
  std::vector<double> values = source.values();
  for (std::size_t i = 0; kept != nullptr && i < values.size(); ++i) {
    values[i] = (*kept)[i] ? values[i] : 0;
  }
  return values;
}

flags kept_units(const unit_map& units, const flags* kept) {
  flags result(units.count());
  for (std::size_t i = 0; i < units.unit_of.size(); ++i) {
    result[units.unit_of[i]] = result[units.unit_of[i]] || kept == nullptr || (*kept)[i];
  }
  return result;
}

reference_score fpgm_score(const std::pmr::vector<unit_values>& filters, const flags& alive,
                           std::size_t i) {
  double sum = 0;
  for (std::size_t j = 0; j < filters.size(); ++j) {
    double square = 0;
    for (std::size_t k = 0; alive[j] && k < filters[i].size(); ++k) {
      square += (filters[i][k] - filters[j][k]) * (filters[i][k] - filters[j][k]);
    }
    sum += std::sqrt(square);
  }
  return {sum, 1e-5 * sum};
}

reference_score element_score(method by, double w, double g, bool in_float) {
  if (by == method::own) {
    return {in_float ? static_cast<float>(w) - static_cast<float>(g) : w - g};
  }
  const double change = in_float ? static_cast<float>(w) * static_cast<float>(g) : w * g;
  return {change * change};
}

reference_score summed_score(method by, const unit_values& w, const unit_values& g) {
  double sum = 0;
  double magnitudes = 0;
  bool integers = true;
  for (std::size_t i = 0; i < w.size(); ++i) {
    const double term = by == method::l1              ? std::abs(w[i])
                        : by == method::l2            ? w[i] * w[i]
                        : by == method::taylor        ? (w[i] * g[i]) * (w[i] * g[i])
                        : by == method::taylor_of_sum ? w[i] * g[i]
                                                      : w[i] - g[i];
    sum += term;
    magnitudes += std::abs(term);
    integers = integers && term == std::floor(term);
  }
  // Sums of small integers are exact in any order, so their ties must go in index order.
  const double share = integers && magnitudes < 0x1p53 ? 0 : 1e-6;
  if (by == method::l2) {
    return {std::sqrt(sum), share * std::sqrt(sum)};
  }
  return by == method::taylor_of_sum ? reference_score{sum * sum, share * magnitudes * magnitudes}
                                     : reference_score{sum, share * magnitudes};
}

struct contender {
  reference_score score;
  bool was_kept;
  bool is_kept;
};

/// Units compete with those that share their key.
extents contest_of(const budget& goal, extents index) {
  if (const auto* rows = std::get_if<sec::per_row>(&goal)) {
    return {index[(rows->axis() + index.size()) % index.size()]};
  }
  if (const auto* groups = std::get_if<sec::n_of_m>(&goal)) {
    index[(groups->axis_for(static_cast<int>(index.size())) + index.size()) % index.size()] /=
        groups->m();
    return index;
  }
  return {};
}

std::int64_t count_to_prune(const budget& goal, std::int64_t units) {
  return std::visit(
      [units]<class Budget>(const Budget& one) -> std::int64_t {
        if constexpr (std::is_same_v<Budget, sec::prune_count>) {
          return one.count();
        } else if constexpr (std::is_same_v<Budget, sec::n_of_m>) {
          return std::max<std::int64_t>(units - one.n(), 0);
        } else {
          return std::llrint(one.share() * static_cast<double>(units));
        }
      },
      goal);
}

std::string fault_in_contest(const budget& goal, std::pmr::list<contender>& units) {
  // A list's sort is stable.
  units.sort([](const contender& a, const contender& b) {
    return a.was_kept != b.was_kept ? b.was_kept : a.was_kept && a.score.value < b.score.value;
  });
  const auto count = [&](bool contender::* flag) {
    return std::count_if(units.begin(), units.end(),
                         [&](const contender& u) { return !(u.*flag); });
  };
  const std::int64_t k =
      std::max(count_to_prune(goal, std::ssize(units)), count(&contender::was_kept));
  if (count(&contender::is_kept) != k) {
    return "pruned " + std::to_string(count(&contender::is_kept)) + ", not " + std::to_string(k);
  }
  // No pruned unit may be certain to rank after a kept one.
  double lowest_kept = std::numeric_limits<double>::infinity();
  bool exact_kept = false;
  for (const contender& unit : units) {
    const reference_score score = unit.score;
    if (unit.is_kept) {
      lowest_kept = std::min(lowest_kept, score.value + score.tolerance);
      exact_kept = exact_kept || score.tolerance == 0;
    } else if (score.value - score.tolerance > lowest_kept ||
               (exact_kept && score.tolerance == 0)) {
      return "pruned a unit of score " + std::to_string(score.value) + " out of order";
    }
  }
  return "";
}

}  // namespace

unit_map::unit_map(const extents& shape, const unit_choice& unit) : grid(shape.size()) {
  extents block = unit.block.empty() ? extents(shape.size(), 1) : unit.block;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (unit.axis >= 0 && static_cast<int>(axis) != unit.axis) {
      block[axis] = std::max<std::int64_t>(shape[axis], 1);
    }
    grid[axis] = (shape[axis] + block[axis] - 1) / block[axis];
    single_elements = single_elements && std::min(block[axis], shape[axis]) <= 1;
  }
  extents index(shape.size());
  for (std::int64_t left = product(shape); left > 0; --left, advance(index, shape)) {
    std::int64_t number = 0;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      number = number * grid[axis] + index[axis] / block[axis];
    }
    unit_of.push_back(number);
  }
}

std::vector<reference_score> reference_scores(method by, const layer& one, bool masked) {
  const unit_map units(one.weight.shape(), one.unit);
  const flags* const kept = masked && by != method::given ? &one.kept : nullptr;
  std::pmr::monotonic_buffer_resource arena;
  const auto by_unit = [&](const tensor& source) {
    std::pmr::vector<unit_values> parts(units.count(), &arena);
    const std::vector<double> values = masked_values(source, kept);
    for (std::size_t i = 0; i < values.size(); ++i) {
      parts[units.unit_of[i]].push_back(values[i]);
    }
    return parts;
  };
  const auto w = by_unit(one.weight);
  const auto g = by_unit(one.gradient);
  const flags alive = kept_units(units, kept);
  const bool in_float =
      one.weight.dtype() != sec::dtype::float64 && one.gradient.dtype() != sec::dtype::float64;
  const bool taylor = by == method::taylor || by == method::taylor_of_sum;

  std::vector<reference_score> scores;
  for (std::size_t u = 0; u < w.size(); ++u) {
    if (by == method::level || by == method::given) {
      scores.push_back({by == method::level ? std::abs(w[u][0]) : w[u][0]});
    } else if (by == method::fpgm) {
      scores.push_back(fpgm_score(w, alive, u));
    } else if (by == method::own || (taylor && units.single_elements)) {
      scores.push_back(element_score(by, w[u][0], g[u][0], in_float));
    } else {
      scores.push_back(summed_score(by, w[u], g[u]));
    }
  }
  return scores;
}

std::string fault_in(const problem& task, const std::vector<flags>& masks) {
  std::pmr::monotonic_buffer_resource arena;  // ASan makes small allocations slow
  std::pmr::map<extents, std::pmr::list<contender>> contests(&arena);
  for (std::size_t t = 0; t < task.layers.size(); ++t) {
    const layer& one = task.layers[t];
    const unit_map units(one.weight.shape(), one.unit);
    const flags before = kept_units(units, task.tighten ? &one.kept : nullptr);
    const flags after = kept_units(units, &masks[t]);
    for (std::size_t i = 0; i < masks[t].size(); ++i) {
      if (masks[t][i] != (after[units.unit_of[i]] && (!task.tighten || one.kept[i]))) {
        return "element " + std::to_string(i) + " was revived or parted from its unit";
      }
    }
    const std::vector<reference_score> scores = reference_scores(task.by, one, task.tighten);
    extents index(units.grid.size());
    for (std::size_t u = 0; u < scores.size(); ++u, advance(index, units.grid)) {
      contests[contest_of(task.goal, index)].push_back({scores[u], before[u], after[u]});
    }
  }
  for (auto& [key, units] : contests) {
    if (std::string fault = fault_in_contest(task.goal, units); !fault.empty()) {
      return fault;
    }
  }
  return "";
}

}  // namespace test
