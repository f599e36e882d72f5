#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <vector>

#include "secateur/model/run/pruner.hpp"

namespace SECATEUR_NAMESPACE {

/// The caller's part of each round, in the order of the calls. Any may be empty, and any may give
/// the model new views.
struct round_callbacks {
  /// Before pruning. It calls `accumulate` for each batch, or leaves one gradient in the model.
  std::function<void()> collect_gradients = {};
  /// After pruning and rewinding. It calls `apply` after each optimizer step.
  std::function<void(const round_report&)> fine_tune = {};
  /// The higher the better; a NaN is never best.
  std::function<double(const round_report&)> evaluate = {};
};

/// For `run_rounds`.
struct round_options {
  /// Rewinds after pruning, as a lottery does.
  bool rewind = false;
  /// Keeps the state of every round, not only that of the best.
  bool keep_all = false;
};

/// A model and its pruner at the end of a round, on the host.
struct round_state {
  snapshot tensors;
  secateur::pruner pruner;
};

/// One round of `run_rounds`, after its fine-tuning.
struct round_result {
  round_report report;
  /// NaN with no `evaluate`.
  double score = std::numeric_limits<double>::quiet_NaN();
  std::optional<round_state> state = {};
};

/// All the rounds of `run_rounds`, in order.
struct run_result {
  std::vector<round_result> rounds = {};
  /// The position of the round with the highest score, the later of equals.
  std::optional<std::size_t> best = {};
};

inline namespace SECATEUR_BASELINE {

/// Runs the rounds that the schedule has left. The model ends as the last one leaves it. If a
/// callback throws, the pruner is at the latest round that it pruned, and can go on from there.
template <executor Executor>
run_result run_rounds(Executor& ex, pruner& pruning, const model& tensors,
                      const round_callbacks& callbacks, round_options options = {}) {
  if (options.rewind && pruning.rewind_point() == nullptr) {
    detail::fail("the rounds are to rewind, but there is no point; call set_rewind_point first");
  }
  run_result result;
  while (!pruning.is_finished()) {
    if (callbacks.collect_gradients) {
      callbacks.collect_gradients();
    }
    round_result round{pruning.next_round(ex, tensors)};
    if (options.rewind) {
      pruning.rewind(ex, tensors);
    }
    if (callbacks.fine_tune) {
      callbacks.fine_tune(round.report);
      pruning.apply(ex, tensors);
    }
    if (callbacks.evaluate) {
      round.score = callbacks.evaluate(round.report);
    }
    const bool best =
        result.best ? round.score >= result.rounds[*result.best].score : !std::isnan(round.score);
    if (best || options.keep_all) {
      detail::host_destination home;
      round.state = round_state{snapshot(ex, tensors, snapshot_options{true}), pruning.to(home)};
    }
    if (best && result.best && !options.keep_all) {
      result.rounds[*result.best].state.reset();
    }
    result.best = best ? result.rounds.size() : result.best;
    result.rounds.push_back(std::move(round));
  }
  return result;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
