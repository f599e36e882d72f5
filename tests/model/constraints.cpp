#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <optional>
#include <tuple>

#include <secateur/model/run/unit_solver.hpp>

#include "model/network.hpp"

namespace test {
namespace {

constexpr bool on_cpu = std::is_same_v<space, sec::host>;

TEST_CASE("a floor keeps one weight in each tensor, and an impossible one says what is possible") {
  executor ex;
  network net;
  net.add("A", {.01, .02, .03, .04}, {1, 4});
  net.add("B", {1, 2, 3, 4}, {1, 4});
  sec::rule all = rule_of(sec::global{0.5});
  all.min_kept = 1;
  sec::pruner pruning(ex, net.model, recipe_of(all));
  CHECK(pruning.next_round(ex, net.model).pruned == 4);
  CHECK(mask_text(ex, pruning, "A") == "0001");
  CHECK(mask_text(ex, pruning, "B") == "0111");
  all.min_kept = 3;
  CHECK_ERROR("prune 4 of the 8 units of its tensors, but the most possible is 2",
              sec::pruner(ex, net.model, recipe_of(all)));
  all.min_kept = 0;
  all.min_sparsity = 0.75;
  CHECK_ERROR("the fewest possible is 6", sec::pruner(ex, net.model, recipe_of(all)));
}

TEST_CASE("convolution groups lose equal shares, but a depthwise one loses whole groups") {
  using enum sec::layer_kind;
  executor ex;
  network net;
  net.add("grouped", {1, 2, 3, 4}, {4, 1, 1}, layer_of(convolution, 2));
  net.add("depthwise", {1, 2, 3, 4}, {4, 1, 1}, layer_of(convolution, 4));
  // Outputs 0 and 1 come from row 0, and outputs 2 and 3 from row 1.
  net.add("transposed", {2, 1, 3, 4}, {2, 2, 1}, layer_of(transposed_convolution, 2, "bias"));
  net.add("bias", {5, 6, 7, 8}, {4});
  net.add("table", {1, 9, 2, 9}, {2, 2}, layer_of(embedding));
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::sparsity{0.5}, "l1", {"*"})));
  pruning.next_round(ex, net.model);
  CHECK(mask_text(ex, pruning, "grouped") == "0101");
  CHECK(mask_text(ex, pruning, "depthwise") == "0011");
  CHECK(mask_text(ex, pruning, "transposed") == "1001");
  CHECK(net.read(ex, "bias") == numbers{5, 0, 0, 8});
  CHECK(mask_text(ex, pruning, "table") == "0101");
}

TEST_CASE("a bias goes with its channel, unless a later rule excludes it") {
  for (const bool excluded : {false, true}) {
    executor ex;
    network net;
    net.add("w", {1, 1, 3, 3}, {2, 2}, layer_of(sec::layer_kind::linear, 1, "b"));
    net.add("b", {5, 5}, {2});
    sec::recipe given = recipe_of(rule_of(sec::prune_count{1}, "l2"));
    sec::rule leave = rule_of({}, {}, {"b"});
    leave.exclude = true;
    given.rules.insert(excluded ? given.rules.end() : given.rules.begin(), leave);
    sec::pruner(ex, net.model, given).next_round(ex, net.model);
    const numbers w = net.read(ex, "w");
    const numbers b = net.read(ex, "b");
    CHECK(numbers{w[0] + w[1] + b[0], w[2] + w[3] + b[1]} == numbers{excluded ? 5.0 : 0.0, 11});
  }
}

TEST_CASE("a channel that a follower has lost goes from the tensors that it follows") {
  executor ex;
  network net;
  net.add("w", {1, 2, 3}, {3, 1}, layer_of(sec::layer_kind::linear, 1, "b"));
  net.add("b", {1, 1, 0}, {3});
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::prune_count{1}, "l1")));
  pruning.set_mask(ex, "b", sec::to_mask(ex, net.memory.at("b").view()));
  pruning.next_round(ex, net.model);
  CHECK(net.read(ex, "w") == numbers{1, 2, 0});
}

TEST_CASE("a shared weight has one mask, and is counted once") {
  executor ex;
  network net;
  net.add("embed", {1, 2, 5, 6}, {2, 2});
  net.add("other", {3, 4, 7, 8}, {2, 2});
  net.model.add("head", net.model.at("embed").values);
  sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::global{0.375})));
  const sec::round_report report = pruning.next_round(ex, net.model);
  CHECK(report.weights == 8);
  CHECK(report.pruned == 3);
  CHECK(&pruning.mask_of(ex, "head") == &pruning.mask_of(ex, "embed"));
  CHECK(net.read(ex, "other") == numbers{0, 4, 7, 8});

  const sec::any_tensor whole = net.model.at("other").values;
  net.model.add("turned", {whole.location(), whole.writable_data(), whole.type(), {2, 2}, {1, 2}});
  CHECK_ERROR("different views of one memory",
              sec::pruner(ex, net.model, recipe_of(rule_of(sec::global{0.5}))));
}

TEST_CASE("counting weights prunes the shortest prefix that reaches the target") {
  executor ex;
  network net;
  net.add("thin", {1, 5, 6, 7}, {4, 1});
  net.add("wide", {1, 1, 1, 1, 9, 9, 9, 9}, {2, 4});
  sec::rule all = rule_of(sec::global{0.25}, "l1");
  all.count = sec::counting::weights;
  sec::pruner pruning(ex, net.model, recipe_of(all));
  const sec::budget_report report = pruning.next_round(ex, net.model).budgets.at(0);
  CHECK(std::tuple(report.total, report.target, report.reached) == std::tuple(12, 3, 5));
  CHECK(mask_text(ex, pruning, "thin") == "0111");
  CHECK(mask_text(ex, pruning, "wide") == "00001111");

  network edges;  // the last block of each row has one weight
  edges.add("w", {5, 5, 1, 1, 2, 2}, {2, 3});
  all.unit = sec::blocks{1, 2};
  all.budget = sec::sparsity{0.5};
  sec::pruner(ex, edges.model, recipe_of(all)).next_round(ex, edges.model);
  CHECK(edges.read(ex, "w") == numbers{5, 5, 0, 0, 0, 0});
}

/// Walks the sorted units twice: for the floors, and then for whatever the caps leave.
std::vector<flags> lowest_within(const std::vector<numbers>& values, std::vector<flags> kept,
                                 std::vector<sec::detail::count_limits> limits, std::int64_t k) {
  std::vector<std::tuple<double, std::size_t, std::size_t>> order;
  std::vector<std::int64_t> gone;
  for (std::size_t t = 0; t < values.size(); ++t) {
    k -= gone.emplace_back(std::count(kept[t].begin(), kept[t].end(), false));
    for (std::size_t i = 0; i < values[t].size(); ++i) {
      order.emplace_back(std::abs(values[t][i]), t, i);
    }
  }
  std::sort(order.begin(), order.end());
  for (const bool floors : {true, false}) {
    for (const auto& [score, t, i] : order) {
      if (kept[t][i] && (floors ? gone[t] < limits[t].least : k > 0 && gone[t] < limits[t].most)) {
        kept[t][i] = false;
        ++gone[t];
        --k;
      }
    }
  }
  return kept;
}

TEST_CASE("a global budget with floors and caps prunes the lowest weights that they leave") {
  for (int i = 0; i < (on_cpu ? 40 : 4); ++i) {
    CAPTURE(i);
    random source(9000 + i);
    network net;
    sec::recipe given;
    std::vector<numbers> values;
    std::vector<flags> before;
    std::vector<sec::detail::count_limits> limits;
    sec::detail::count_limits possible;
    double total = 0;
    const sec::dtype usual = any_dtype(source);
    const distribution kind =
        source.chance(0.5) ? distribution::gaussian : any_distribution(source);
    for (int t = 0, count = static_cast<int>(source.between(2, 9)); t < count; ++t) {
      // Eighths of these sizes are whole.
      const extents shape{8, source.between(1, on_cpu && i == 0 ? 4000 : 150)};
      const sec::dtype type = source.chance(0.9) ? usual : any_dtype(source);
      numbers drawn = draw(source, kind, shape, type);
      const double scale = source.pick({1.0, 1.0, 0.5, 0.125});
      std::for_each(drawn.begin(), drawn.end(), [&](double& value) { value *= scale; });
      const std::string name = std::to_string(t);
      net.add(name, tensor(drawn, shape, type, any_arrangement(source), source));
      values.push_back(net.memory.at(name).values());
      before.emplace_back(drawn.size(), true);
      for (std::size_t w = 0; i % 3 == 2 && w < drawn.size(); ++w) {
        before.back()[w] = source.chance(0.8);
      }
      const std::int64_t low = source.chance(0.4) ? 0 : source.between(0, 4);
      const std::int64_t high = source.chance(0.3) ? 8 : source.between(low, 8);
      sec::rule& own = given.rules.emplace_back(rule_of({}, {}, {name}));
      own.min_sparsity = static_cast<double>(low) / 8;
      own.max_sparsity = static_cast<double>(high) / 8;
      own.may_empty = true;
      limits.push_back({low * shape[1], high * shape[1]});
      possible = {possible.least + limits.back().least, possible.most + limits.back().most};
      total += static_cast<double>(drawn.size());
    }
    const std::int64_t k = source.chance(0.1) ? source.pick({possible.least, possible.most})
                                              : source.between(possible.least, possible.most);
    for (sec::rule& own : given.rules) {
      own.budget = sec::global{static_cast<double>(k) / total};
    }
    const std::vector<flags> expected = lowest_within(values, before, limits, k);
    for (named_executor& named : executors()) {
      INFO(named.name);
      sec::pruner pruning(named.ex, net.model, given);
      for (std::size_t t = 0; t < values.size(); ++t) {
        guarded_mask old({8, std::ssize(values[t]) / 8}, before[t]);
        pruning.set_mask(named.ex, std::to_string(t), sec::mask<space>(named.ex, old.view()));
      }
      const sec::round_report report = pruning.tighten(named.ex, net.model);
      CHECK(report.budgets.at(0).reached == report.pruned);
      for (std::size_t t = 0; t < values.size(); ++t) {
        REQUIRE((flags_of(pruning.mask_of(named.ex, std::to_string(t))) == expected[t]));
      }
    }
  }
}

/// Coupled layers, and every way in which they may lose channels.
struct channel_set {
  int channels = 0;
  std::vector<int> groups;
  int multiple = 1;
  int least = 0;
  int most = 0;
  numbers scores;

  [[nodiscard]] bool allows(unsigned gone) const {
    const int count = std::popcount(gone);
    bool fits = count >= least && count <= most && (channels - count) % multiple == 0;
    for (const int parts : groups) {
      const int length = channels / parts;
      for (int part = 0; part < parts; ++part) {
        fits = fits && std::popcount(gone >> part * length & ((1U << length) - 1)) * parts == count;
      }
    }
    return fits;
  }
  [[nodiscard]] double cost(unsigned gone) const {
    double sum = 0;
    for (int c = 0; c < channels; ++c) {
      sum += (gone >> c & 1U) != 0 ? scores[c] : 0;
    }
    return sum;
  }
};

/// The least total score for each number of channels that can go.
std::map<int, double> cheapest_by_count(const std::vector<channel_set>& sets) {
  std::map<int, double> best{{0, 0}};
  for (const channel_set& set : sets) {
    std::map<int, double> next;
    for (unsigned gone = 0; gone < 1U << set.channels; ++gone) {
      for (auto so_far = best.begin(); so_far != best.end() && set.allows(gone); ++so_far) {
        const double cost = so_far->second + set.cost(gone);
        double& least = next.try_emplace(so_far->first + std::popcount(gone), cost).first->second;
        least = std::min(least, cost);
      }
    }
    best = next;
  }
  return best;
}

channel_set add_channel_set(random& source, const std::string& name, network& net,
                            sec::recipe& given) {
  channel_set set;
  set.channels = source.pick({4, 5, 6, 7, 8, 8, 9});
  set.multiple = source.pick({1, 1, 2, 3, 4});
  set.least = source.chance(0.3) ? static_cast<int>(source.between(0, 3)) : 0;
  set.most = set.channels - (source.chance(0.5) ? static_cast<int>(source.between(0, 2)) : 0);
  set.scores.resize(set.channels);
  const int base = source.pick({1, 1, set.channels % 3 == 0 ? 3 : set.channels % 2 == 0 ? 2 : 1});
  for (int member = 0, count = source.pick({1, 1, 2}); member < count; ++member) {
    const int parts =
        set.groups.emplace_back(set.channels == 8 ? base * source.pick({1, 2}) : base);
    numbers weights;
    for (double& score : set.scores) {
      score += weights.emplace_back(static_cast<double>(source.between(0, 12)));
    }
    const std::string layer = name + ".conv" + std::to_string(member);
    net.add(layer, weights, {set.channels, 1, 1}, layer_of(sec::layer_kind::convolution, parts));
  }
  net.add(name + ".norm", numbers(set.channels, 1), {set.channels});
  given.couplings.push_back(sec::coupling{std::vector{name + ".*"}});
  sec::rule& own = given.rules.emplace_back(rule_of({}, "l1", {name + ".*"}));
  own.multiple_of = set.multiple;
  own.min_sparsity = static_cast<double>(set.least) / set.channels;
  own.min_kept = set.channels - set.most;
  return set;
}

TEST_CASE("channels under every constraint at once are those that brute force finds") {
  executor ex;
  int exact = 0;
  int refused = 0;
  const int cases = on_cpu ? 600 : 12;
  for (int i = 0; i < cases; ++i) {
    CAPTURE(i);
    random source(9500 + i);
    network net;
    sec::recipe given;
    std::vector<channel_set> sets;
    int total = 0;
    int least = 0;
    int most = 0;
    for (int s = 0, count = static_cast<int>(source.between(2, 4)); s < count; ++s) {
      total += sets.emplace_back(add_channel_set(source, std::to_string(s), net, given)).channels;
      least += sets.back().least;
      most += sets.back().most;
    }
    const int k = static_cast<int>(source.between(0, total));
    for (std::size_t s = 0; s < sets.size(); ++s) {
      given.rules[s].budget = sec::global{static_cast<double>(k) / total};
      given.rules[s].may_empty = i % 2 == 0;
      if (i % 2 != 0 && k < total && sets[s].most == sets[s].channels) {
        --sets[s].most;
        --most;
      }
    }
    const std::map<int, double> best = cheapest_by_count(sets);
    const auto can_only_vanish = [](const channel_set& set) {
      const int groups = *std::max_element(set.groups.begin(), set.groups.end());
      return std::lcm(set.multiple, groups) > set.channels;
    };
    if (best.empty() || std::any_of(sets.begin(), sets.end(), can_only_vanish) || k < least ||
        k > most) {
      CHECK_ERROR("possible", sec::pruner(ex, net.model, given));
      ++refused;
      continue;
    }
    const auto nearest = std::min_element(best.begin(), best.end(), [&](auto a, auto b) {
      return std::abs(a.first - k) < std::abs(b.first - k);
    });
    sec::pruner pruning(ex, net.model, given);
    const sec::budget_report report = pruning.next_round(ex, net.model).budgets.at(0);
    CHECK(report.target == k);
    CHECK(report.reached == nearest->first);
    ex.wait();
    exact += report.reached == k ? 1 : 0;
    // A schedule gets there too, whatever the scores do on the way.
    given.schedule = sec::schedule::rounds(sec::curve::agp, 4);
    sec::pruner gradual(ex, net.model, given);
    std::int64_t reached = 0;
    while (!gradual.is_finished()) {
      for (auto& [name, values] : net.memory) {
        values.set(source.between(0, values.size() - 1), 20 * source.uniform());
      }
      reached = gradual.next_round(ex, net.model).budgets.at(0).reached;
      ex.wait();
    }
    CHECK(reached == nearest->first);

    double cost = 0;
    int count = 0;
    for (std::size_t s = 0; s < sets.size(); ++s) {
      const std::string name = std::to_string(s);
      std::string kept = mask_text(ex, pruning, name + ".norm");
      for (std::size_t member = 0; member < sets[s].groups.size(); ++member) {
        CHECK(mask_text(ex, pruning, name + ".conv" + std::to_string(member)) == kept);
      }
      std::reverse(kept.begin(), kept.end());
      const auto gone = static_cast<unsigned>(~std::stoul(kept, nullptr, 2) % (1U << kept.size()));
      CHECK(sets[s].allows(gone));
      cost += sets[s].cost(gone);
      count += std::popcount(gone);
    }
    CHECK(count == nearest->first);
    CHECK(cost == nearest->second);
  }
  CHECK(exact > cases / 4);
  CHECK(exact + refused < cases + (on_cpu ? 0 : 1));
}

TEST_CASE("trading bundles finds the knapsack's optimum in sets of many channels") {
  for (int i = 0; i < (on_cpu ? 60 : 0); ++i) {
    CAPTURE(i);
    random source(9900 + i);
    std::vector<sec::detail::scored_units> sets(source.between(2, 5));
    numbers best{0};
    for (auto& set : sets) {
      set.step = source.pick({1, 3, 4, 7, 8, 16});
      set.scores.resize(set.step * source.between(1, 300 / set.step));
      const auto top = source.pick<std::int64_t>({3, 100, 10000});
      std::generate(set.scores.begin(), set.scores.end(), [&] { return source.between(0, top); });
      set.pruned.resize(set.scores.size());
      set.limits.most = std::ssize(set.scores);
      numbers sums = set.scores;
      std::sort(sums.begin(), sums.end());
      sums.insert(sums.begin(), 0);
      std::partial_sum(sums.begin(), sums.end(), sums.begin());
      numbers next(best.size() + set.scores.size(), HUGE_VAL);
      for (std::size_t gone = 0; gone < sums.size(); gone += set.step) {
        for (std::size_t others = 0; others < best.size(); ++others) {
          next[gone + others] = std::min(next[gone + others], sums[gone] + best[others]);
        }
      }
      best = next;
    }
    const std::int64_t k = source.between(0, std::ssize(best) - 1);
    const std::int64_t reached = sec::detail::solve_units(sets, k);
    for (std::int64_t other = 0; other < std::ssize(best); ++other) {
      REQUIRE((std::isinf(best[other]) || std::abs(other - k) >= std::abs(reached - k)));
    }
    double cost = 0;
    for (const auto& set : sets) {
      cost = std::inner_product(set.scores.begin(), set.scores.end(), set.pruned.begin(), cost);
    }
    CHECK(cost == best[reached]);
  }
}

TEST_CASE("rounds keep every constraint, revive nothing and end at the target") {
  executor ex;
  for (int i = 0; i < (on_cpu ? 40 : 2); ++i) {
    CAPTURE(i);
    random source(9800 + i);
    network net;
    const bool by_channels = i % 2 == 0;
    const auto draw_weights = [&](double scale) {
      numbers values(64);
      std::generate(values.begin(), values.end(), [&] { return source.normal() * scale; });
      return values;
    };
    const std::vector<std::string> names{"a", "b", "c"};
    for (const std::string& name : names) {
      net.add(name, draw_weights(1), {32, 2, 1}, layer_of(sec::layer_kind::convolution, 2));
    }
    sec::rule all = rule_of(sec::global{0.5}, by_channels ? source.pick({"l1", "fpgm"}) : "level");
    all.min_sparsity = 0.375;
    all.max_sparsity = 0.75;
    all.multiple_of = by_channels ? 4 : 1;
    sec::pruner pruning(ex, net.model, recipe_of(all, sec::schedule::rounds(sec::curve::agp, 5)));
    std::vector<std::string> before(3, std::string(64, '1'));
    for (int round = 1; round <= 5; ++round) {
      for (const std::string& name : names) {
        net.write(ex, name, draw_weights(std::exp(2 * source.normal())));
      }
      const sec::round_report report = pruning.next_round(ex, net.model);
      for (std::size_t t = 0; t < names.size(); ++t) {
        const std::string now = mask_text(ex, pruning, names[t]);
        const auto gone = std::count(now.begin(), now.end(), '0');
        CHECK(std::equal(now.begin(), now.end(), before[t].begin(), std::less_equal{}));
        CHECK((gone <= 48 && (round < 5 || gone >= 24)));
        CHECK((!by_channels || (gone % 8 == 0 && 2 * std::count(&now[0], &now[32], '0') == gone)));
        before[t] = now;
      }
      CHECK((round < 5 || report.pruned == 96));
    }
  }
}

}  // namespace
}  // namespace test
