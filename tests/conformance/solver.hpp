#pragma once

#include <vector>

#include "conformance/problem.hpp"
#include "support/executors.hpp"

namespace test {

/// One mask for each layer.
std::vector<flags> solve(executor& ex, const problem& task);
std::vector<double> read_scores(executor& ex, method by, const layer& one);

sec::unit to_unit(const unit_choice& unit);

}  // namespace test
