// The one file of the suite that instantiates every criterion with every budget.

#include "conformance/solver.hpp"

#include <deque>

#include <secateur/secateur.hpp>

#include "conformance/oracle.hpp"

namespace test {
namespace {

struct difference {
  template <class Real>
  SECATEUR_HD Real operator()(Real weight, Real gradient) const {
    return weight - gradient;
  }
};

tensor first_of_each_unit(const layer& one) {
  const unit_map units(one.weight.shape(), one.unit);
  const std::vector<double> values = one.weight.values();
  std::vector<double> scores(units.count());
  for (std::int64_t i = one.weight.size() - 1; i >= 0; --i) {
    scores[units.unit_of[i]] = values[i];
  }
  return {scores, units.grid, one.weight.dtype()};
}

/// Calls `use(make)`, where `make(layer)` builds the criterion.
template <class User>
void with_criterion(method by, const User& use) {
  std::deque<tensor> given;
  switch (by) {
    case method::level:
      return use([](const layer& l) { return sec::level{l.weight.view()}; });
    case method::l1:
      return use([](const layer& l) { return sec::l1{l.weight.view(), to_unit(l.unit)}; });
    case method::l2:
      return use([](const layer& l) { return sec::l2{l.weight.view(), to_unit(l.unit)}; });
    case method::fpgm:
      return use(
          [](const layer& l) { return sec::fpgm{l.weight.view(), sec::channels{l.unit.axis}}; });
    case method::taylor:
    case method::taylor_of_sum:
      return use([by](const layer& l) {
        return sec::taylor_fo{l.weight.view(), l.gradient.view(), to_unit(l.unit),
                              by == method::taylor ? sec::taylor_form::sum_of_squares
                                                   : sec::taylor_form::square_of_sum};
      });
    case method::given:
      return use([&](const layer& l) {
        return sec::given_scores{given.emplace_back(first_of_each_unit(l)).view(), l.weight.shape(),
                                 to_unit(l.unit)};
      });
    case method::own:
      return use([](const layer& l) {
        return sec::score{difference{}, l.weight.view(), l.gradient.view()};
      });
    case method::own_summed:
      return use([](const layer& l) {
        return sec::summed_score{difference{}, to_unit(l.unit), l.weight.view(), l.gradient.view()};
      });
  }
}

template <class Criteria, class Budget, class Masks>
void run(executor& ex, bool tighten, const Criteria& by, const Budget& goal, Masks& masks) {
  if (tighten) {
    sec::tighten(ex, by, goal, masks);
  } else {
    sec::allocate(ex, by, goal, masks);
  }
}

}  // namespace

sec::unit to_unit(const unit_choice& unit) {
  if (unit.axis >= 0) {
    return sec::channels{unit.axis};
  }
  return unit.block.empty() ? sec::unit{} : sec::blocks{unit.block};
}

std::vector<flags> solve(executor& ex, const problem& task) {
  std::deque<guarded_mask> masks;
  std::vector<sec::writable_mask_view<space>> views;
  for (const layer& one : task.layers) {
    masks.push_back(task.tighten ? guarded_mask(one.weight.shape(), one.kept)
                                 : guarded_mask(one.weight.shape()));
    views.push_back(masks.back().view());
  }
  with_criterion(task.by, [&](const auto& make) {
    std::vector<decltype(make(task.layers[0]))> criteria;
    std::transform(task.layers.begin(), task.layers.end(), std::back_inserter(criteria), make);
    std::visit(
        [&]<class Budget>(const Budget& goal) {
          if constexpr (std::is_same_v<Budget, sec::global>) {
            run(ex, task.tighten, criteria, goal, views);
          } else {
            run(ex, task.tighten, criteria[0], goal, views[0]);
          }
        },
        task.goal);
    ex.wait();
  });
  std::vector<flags> result;
  std::transform(masks.begin(), masks.end(), std::back_inserter(result),
                 [](const guarded_mask& mask) { return mask.read(); });
  return result;
}

std::vector<double> read_scores(executor& ex, method by, const layer& one) {
  std::vector<double> result;
  with_criterion(by, [&](const auto& make) { result = sec::scores(ex, make(one)); });
  return result;
}

}  // namespace test
