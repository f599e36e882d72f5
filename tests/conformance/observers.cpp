#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <optional>

#include <secateur/secateur.hpp>

#include "conformance/hot_paths.hpp"
#include "conformance/quant_oracle.hpp"
#include "support/executors.hpp"

namespace test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

using sample = std::vector<float>;

sec::value_range range_of(const sample& values) {
  sec::value_range range;
  for (const float value : values) {
    range = {std::min(range.low, value), std::max(range.high, value)};
  }
  return range;
}

struct batch {
  tensor values;
  guarded_mask bits;
  std::vector<sample> seen;  ///< For each unit, what is finite and not pruned.
};

/// Three batches of different sizes of value, with some pruned and some not finite.
struct stream {
  /// A dense one is for the hot paths, and has a batch of each of their dtypes.
  stream(random& source, bool spanning, bool dense)
      : shape(dense ? dense_extents(source)
                    : any_extents(source, source.pick<std::int64_t>({70, 1000, 9000}))),
        grid(any_grid(source)),
        unit(dense ? dense_unit(source, shape, spanning) : any_unit(source, shape, spanning)),
        seen(unit.map.count()) {
    for (int i = 0; i < 3; ++i) {
      add_batch(source, dense ? dense_dtype(i) : any_dtype(source), dense);
    }
  }

  void add_batch(random& source, sec::dtype type, bool dense) {
    std::vector<double> values = draw(source, any_distribution(source), shape, type);
    const double factor = source.pick({1.0, -1.0, 0.01, 3.0});
    const double bad = source.pick({0.0, 0.0, 0.02});
    for (double& value : values) {
      value = source.chance(bad) ? source.pick<double>({infinity, -infinity, std::nan("")})
                                 : std::clamp(value * factor, -1e38, 1e38);
    }
    const flags kept =
        source.chance(0.4) ? any_flags(source, product(shape)) : flags(values.size(), true);
    batch& made = batches.emplace_back(batch{
        {values, shape, type, dense ? arrangement::contiguous : any_arrangement(source), source},
        {shape, kept},
        {}});
    made.seen.resize(seen.size());
    values = made.values.values();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (kept[i] && std::isfinite(values[i])) {
        made.seen[unit.map.unit_of[i]].push_back(static_cast<float>(values[i]));
        seen[unit.map.unit_of[i]].push_back(static_cast<float>(values[i]));
      }
      non_finite += kept[i] && !std::isfinite(values[i]) ? 1 : 0;
    }
  }

  template <class Policy>
  sec::observer<Policy, space> observed(executor& ex, Policy policy,
                                        std::initializer_list<int> order) {
    sec::observer result{ex, policy, grid, unit.given, shape};
    for (const int i : order) {
      const sec::masked input{batches[i].values.view(), batches[i].bits.view()};
      if (sec::count_pruned(ex, input.bits()) > 0) {
        result.update(ex, input);
      } else {
        result.update(ex, input.values());
      }
    }
    return result;
  }

  /// Whether the parameters are those of these ranges.
  [[nodiscard]] bool fit(const sec::quant_params<space>& chosen,
                         const std::vector<sec::value_range>& ranges, float largest) const {
    const sec::quant_params<> params = on_host(chosen);
    for (std::int64_t i = 0; i < std::ssize(ranges); ++i) {
      const reference_scale right = reference_fit(grid, ranges[i].low, ranges[i].high, largest);
      if (params.scales()[i] != right.scale || params.zero_points()[i] != right.zero_point ||
          params.tensor_scale()[0] != right.tensor_scale) {
        return false;
      }
    }
    return true;
  }

  extents shape;
  sec::any_grid grid;
  quant_unit unit;
  std::vector<sample> seen;
  std::vector<batch> batches;
  std::int64_t non_finite = 0;
};

float largest_in(const std::vector<sec::value_range>& ranges) {
  float largest = 0;
  for (const sec::value_range range : ranges) {
    largest = std::max({largest, -range.low, range.high});
  }
  return largest;
}

template <class Policy>
std::vector<std::int64_t> counts_in(const sec::observer<Policy, space>& watcher) {
  const auto copy = on_host(watcher);
  const auto counts = copy.state(host_executor()).counts;
  return {counts.data(), counts.data() + counts.size()};
}

template <class Policy>
bool has_ranges(executor& ex, const sec::observer<Policy, space>& watcher,
                const std::vector<sec::value_range>& ranges) {
  for (std::int64_t i = 0; i < std::ssize(ranges); ++i) {
    if (watcher.range(ex, i) != ranges[i]) {
      return false;
    }
  }
  return true;
}

/// If there are `hot` kernels, some dense streams follow, which must launch them.
template <class Body>
void for_random_streams(std::uint64_t seed, int count, bool spanning,
                        const std::vector<std::string>& hot, const Body& body) {
  std::optional<must_launch> launches;
  for (int i = 0; i < count + (hot.empty() ? 0 : 15); ++i) {
    if (i == count) {
      launches.emplace(hot);
    }
    random source(seed + i);
    stream data(source, spanning, i >= count);
    INFO("case ", i, ": ", to_string(data.grid), " on ", to_string(sec::shape{data.shape}));
    body(source, data);
  }
}

TEST_CASE("min/max holds the finite, unpruned range of each unit, merged or not") {
  for_random_streams(7000, 150, false, for_dense_dtypes("hot_fold"),
                     [](random& /*source*/, stream& data) {
                       std::vector<sec::value_range> ranges(data.seen.size());
                       std::transform(data.seen.begin(), data.seen.end(), ranges.begin(), range_of);
                       for (auto& [name, ex] : executors()) {
                         INFO(name);
                         auto watcher = data.observed(ex, sec::min_max{}, {2, 0});
                         watcher.merge(ex, data.observed(ex, sec::min_max{}, {1}));
                         CHECK(has_ranges(ex, watcher, ranges));
                         CHECK(watcher.non_finite(ex) == data.non_finite);
                         CHECK(data.fit(watcher.params(ex), ranges, largest_in(ranges)));
                       }
                     });
}

TEST_CASE("a moving average rounds each step, and resumes from its saved state") {
  for_random_streams(8000, 50, false, {}, [](random& source, stream& data) {
    const sec::moving_average policy{source.pick({0.01, 0.3})};
    const auto move = [&](float from, float to) {
      const volatile float step = static_cast<float>(policy.rate) * (to - from);
      return from + step;
    };
    std::vector<sec::value_range> ranges(data.seen.size());
    for (const batch& one : data.batches) {
      for (std::size_t i = 0; i < ranges.size(); ++i) {
        const sec::value_range own = range_of(one.seen[i]);
        if (ranges[i].empty()) {
          ranges[i] = own;
        } else if (!own.empty()) {
          ranges[i].low = move(ranges[i].low, own.low);
          ranges[i].high = std::max(ranges[i].low, move(ranges[i].high, own.high));
        }
      }
    }
    for (auto& [name, ex] : executors()) {
      INFO(name);
      auto watcher = data.observed(ex, policy, {2});
      watcher.restore(ex, data.observed(ex, policy, {0, 1}).state(ex));
      watcher.update(ex, sec::masked{data.batches[2].values.view(), data.batches[2].bits.view()});
      CHECK(has_ranges(ex, watcher, ranges));
      CHECK(watcher.non_finite(ex) == data.non_finite);
      CHECK(watcher.batches() == 3);
    }
  });
}

TEST_CASE("a state resumed from parameters goes on from their ranges when it observes again") {
  for_random_streams(8500, 40, false, {}, [](random& /*source*/, stream& data) {
    executor& ex = executors()[0].ex;
    const auto trained = data.observed(ex, sec::min_max{}, {0}).params(ex);
    sec::qat_state state{ex, sec::min_max{}, trained};
    tensor zeros(std::vector<double>(product(data.shape)), data.shape);
    state.set_observing(true);
    state.forward(ex, zeros.view(), zeros.view());
    const sec::quant_params<> before = on_host(trained);
    const sec::quant_params<> after = on_host(state.params());
    std::int64_t moved = 0;
    for (std::int64_t i = 0; i < before.scales().size(); ++i) {
      const double ratio = after.view().of_unit(i).scale() / before.view().of_unit(i).scale();
      moved +=
          std::abs(ratio - 1) < 1e-6 && after.zero_points()[i] == before.zero_points()[i] ? 0 : 1;
    }
    CHECK(moved == 0);
  });
}

double bin_width(const sample& values, int bins) {
  double width = 0x1p-126;
  while (width * bins <= largest_in({range_of(values)})) {
    width *= 2;
  }
  return width;
}

/// From the most negative bin up.
std::vector<std::int64_t> counts_of(const sample& values, int bins) {
  std::vector<std::int64_t> counts(std::size_t{2} * bins);
  const double width = bin_width(values, bins);
  for (const float value : values) {
    const auto steps = static_cast<std::int64_t>(std::abs(value) / width);
    ++counts[value < 0 ? bins - 1 - steps : bins + steps];
  }
  return counts;
}

TEST_CASE("histograms are exact, whatever the order of batches and merges") {
  for_random_streams(
      9000, 60, true, for_dense_dtypes("hot_histogram"), [](random& source, stream& data) {
        const sec::percentile policy{.bins = data.seen.size() > 50 ? 16 : source.pick({16, 2048})};
        std::vector<std::int64_t> expected;
        for (const sample& values : data.seen) {
          const std::vector<std::int64_t> counts = counts_of(values, policy.bins);
          expected.insert(expected.end(), counts.begin(), counts.end());
        }
        for (auto& [name, ex] : executors()) {
          INFO(name);
          const auto in_order = data.observed(ex, policy, {0, 1, 2});
          auto merged = data.observed(ex, policy, {});
          merged.restore(ex, data.observed(ex, policy, {1}).state(ex));
          merged.merge(ex, data.observed(ex, policy, {2, 0}));
          CHECK((counts_in(in_order) == expected));
          CHECK((counts_in(merged) == expected));
          CHECK(merged.non_finite(ex) == data.non_finite);
        }
      });
}

TEST_CASE("a histogram stays exact when its bins widen in the middle of a batch") {
  for (int i = 0; i < 12; ++i) {
    CAPTURE(i);
    random source(9500 + i);
    const sec::dtype type = dense_dtype(i);
    // Every 1500 values the scale jumps, up or down, at times by more bits than a bin's number has.
    const int reach = type == sec::dtype::float16 ? 12 : source.pick({3, 120});
    std::vector<double> values(40001);
    int exponent = -reach;
    for (std::size_t e = 0; e < values.size(); ++e) {
      exponent = e % 1500 == 1499 ? static_cast<int>(source.between(-reach, reach)) : exponent;
      values[e] = std::ldexp(source.normal(), exponent) * (source.chance(0.2) ? 0 : 1);
    }
    values[source.between(0, 40000)] = infinity;
    const tensor input(values, {40001}, type, any_arrangement(source), source);
    values = input.values();
    const flags kept = i < 6 ? flags(values.size(), true) : any_flags(source, input.size());
    guarded_mask bits(input.shape(), kept);
    sample seen;
    for (std::size_t e = 0; e < values.size(); ++e) {
      if (kept[e] && std::isfinite(values[e])) {
        seen.push_back(static_cast<float>(values[e]));
      }
    }
    for (auto& [name, ex] : executors()) {
      INFO(name);
      sec::observer watcher{ex, sec::percentile{.bins = 256}, sec::int_grid{}};
      watcher.update(ex, sec::masked{input.view(), bits.view()});
      CHECK((counts_in(watcher) == counts_of(seen, 256)));
      CHECK(watcher.range(ex) == range_of(seen));
      CHECK(watcher.non_finite(ex) + std::ssize(seen) ==
            std::count(kept.begin(), kept.end(), true));
    }
  }
}

/// By sorting. With a `width`, each end moves out to the edge of its bin.
sec::value_range percentile_of(const sample& values, int percent, bool symmetric, double width) {
  const sec::value_range all = range_of(values);
  const auto reach = [&](int sign, std::size_t excess) {
    sample sizes;
    for (const float value : values) {
      if (sign == 0 || (sign < 0) == (value < 0)) {
        sizes.push_back(std::abs(value));
      }
    }
    std::sort(sizes.rbegin(), sizes.rend());
    const double size = excess >= sizes.size() ? 0
                        : width > 0            ? (std::floor(sizes[excess] / width) + 1) * width
                                               : sizes[excess];
    return static_cast<float>(size);
  };
  const std::size_t excess = values.size() * (100 - percent) / 100;
  const float above = symmetric ? reach(0, excess) : reach(1, excess / 2);
  const float below = symmetric ? above : reach(-1, excess / 2);
  return all.empty() ? all
                     : sec::value_range{std::clamp(all.low, -below, above),
                                        std::clamp(all.high, -below, above)};
}

TEST_CASE("percentile agrees with sorting, to the bin for a histogram and exactly for groups") {
  for_random_streams(10000, 60, false, {"each_in_team"}, [](random& source, stream& data) {
    const int percent = source.pick({50, 90, 99, 100});
    const sec::percentile policy{static_cast<double>(percent), data.seen.size() > 50 ? 16 : 2048};
    const bool binned = data.unit.given.spans_tensor();
    std::vector<sec::value_range> ranges;
    std::vector<sec::value_range> chosen;
    for (const sample& values : data.batches[0].seen) {
      ranges.push_back(range_of(values));
      chosen.push_back(percentile_of(values, percent, data.grid.is_symmetric(),
                                     binned ? bin_width(values, policy.bins) : 0));
    }
    for (auto& [name, ex] : executors()) {
      INFO(name);
      CHECK(data.fit(data.observed(ex, policy, {0}).params(ex), chosen, largest_in(ranges)));
    }
  });
}

/// Gaussian, Laplacian, Student's t with 3 degrees of freedom, or what a ReLU leaves.
sample calibration_data(random& source, int kind, std::size_t size) {
  sample values(size);
  for (float& value : values) {
    const double x = source.normal();
    const double spread = std::hypot(source.normal(), source.normal(), source.normal());
    value = static_cast<float>(kind == 0   ? x
                               : kind == 1 ? x * std::sqrt(-2 * std::log(1 - source.uniform()))
                               : kind == 2 ? x / spread
                                           : std::max(x - 0.3, 0.0));
  }
  return values;
}

/// The scale and zero point, which must be the same on every executor.
template <class Policy>
reference_scale chosen_by(Policy policy, const sec::any_grid& grid, const sec::unit& by,
                          const sample& values) {
  shared_vector<float> shared(values.begin(), values.end());
  std::vector<reference_scale> found;
  for (auto& [name, ex] : executors()) {
    INFO(name);
    const auto params = on_host(sec::choose_params(ex, view_of(shared), grid, by, policy));
    found.push_back({params.scales()[0], params.zero_points()[0], params.tensor_scale()[0]});
    CHECK(found.back().scale == found[0].scale);
    CHECK(found.back().zero_point == found[0].zero_point);
  }
  return found[0];
}

double squared_error(const sec::any_grid& grid, reference_scale scale, const sample& values) {
  double sum = 0;
  for (const float value : values) {
    const double error = reference_quantize(grid, scale, value).value - value;
    sum += error * error;
  }
  return sum;
}

double least_squared_error(const sec::any_grid& grid, const sample& values) {
  const sec::value_range all = range_of(values);
  const int steps = grid.is_symmetric() ? 200 : 20;
  double least = infinity;
  for (int high = 1; high <= steps; ++high) {
    for (int low = grid.is_symmetric() ? high : 1; low <= (grid.is_symmetric() ? high : steps);
         ++low) {
      const reference_scale scale = reference_fit(
          grid, all.low * static_cast<float>(low) / static_cast<float>(steps),
          all.high * static_cast<float>(high) / static_cast<float>(steps), largest_in({all}));
      least = std::min(least, squared_error(grid, scale, values));
    }
  }
  return least;
}

TEST_CASE("mse comes close to the least error that trying every range finds") {
  random source(11000);
  const sec::any_grid grids[] = {sec::int_grid{}, sec::int_grid{.bits = 4},
                                 sec::int_grid{.bits = 4, .symmetric = false},
                                 sec::int_grid{.bits = 2, .symmetric = false, .is_signed = false},
                                 sec::float_grid{sec::float_format::mxfp4}};
  for (int kind = 0; kind < 4; ++kind) {
    for (const sec::any_grid& grid : grids) {
      INFO("kind ", kind, " on ", to_string(grid));
      const sample many = calibration_data(source, kind, 4000);
      CHECK(squared_error(grid, chosen_by(sec::mse{}, grid, sec::whole_tensor{}, many), many) <=
            1.02 * least_squared_error(grid, many));

      // The error of a few values is jagged, so a search can be judged only over many groups.
      double ours = 0;
      double least = 0;
      for (int i = 0; i < 16; ++i) {
        const sample few = calibration_data(source, kind, 64);
        const sec::value_range all = range_of(few);
        const double error =
            squared_error(grid, chosen_by(sec::mse{}, grid, sec::groups{64}, few), few);
        CHECK(error <=
              1.00001 * squared_error(grid, reference_fit(grid, all.low, all.high, 0), few));
        ours += error;
        least += least_squared_error(grid, few);
      }
      CHECK(ours <= (grid.bits() == 8 ? 1.1 : 1.03) * least);
    }
  }
}

TEST_CASE("searches of large units choose what one CPU thread does, or a range that is as good") {
  random source(13000);
  for (int kind = 0; kind < 4; ++kind) {
    const sample values = calibration_data(source, kind, 3001);
    const sec::int_grid grid{.bits = 4, .symmetric = kind % 2 == 0};
    const auto on_one_thread = [&](const auto& policy, const sec::unit& by) {
      const sec::tensor_view view{values.data(), {values.size()}};
      const auto params = sec::choose_params(host_executor(), view, grid, by, policy);
      return reference_scale{params.scales()[0], params.zero_points()[0]};
    };
    const auto check_same = [&](const auto& policy, const sec::unit& by) {
      const reference_scale ours = chosen_by(policy, grid, by, values);
      CHECK(ours.scale == on_one_thread(policy, by).scale);
      CHECK(ours.zero_point == on_one_thread(policy, by).zero_point);
    };
    for (const sec::unit& by : {sec::unit(sec::whole_tensor{}), sec::unit(sec::groups{4096})}) {
      check_same(sec::percentile{99}, by);
      CHECK(squared_error(grid, chosen_by(sec::mse{}, grid, by, values), values) <=
            1.00001 * squared_error(grid, on_one_thread(sec::mse{}, by), values));
    }
    check_same(sec::entropy{}, sec::whole_tensor{});
  }
}

/// The sum of P log(P / Q), with both written out, for each cut that the policy documents.
std::vector<std::pair<reference_scale, double>> entropy_losses(const sec::any_grid& grid,
                                                               const sample& values, int bins) {
  std::vector<std::int64_t> counts = counts_of(values, bins);
  counts[bins] = counts[bins + 1];
  counts[bins - 1] = counts[bins - 2];
  const double width = bin_width(values, bins);
  const sec::value_range all = range_of(values);
  const int used = static_cast<int>(largest_in({all}) / width) + 1;
  std::vector<std::pair<reference_scale, double>> losses;
  for (int cut = used; cut > used / 16; cut -= (used + 127) / 128) {
    const auto limit = static_cast<float>(cut * width);
    const reference_scale scale =
        reference_fit(grid, std::max(all.low, -limit), std::min(all.high, limit), 0);
    std::map<int, double> p;
    for (int bin = -bins; bin < bins; ++bin) {
      if (counts[bins + bin] > 0) {
        p[std::clamp(bin, -cut, cut - 1)] += static_cast<double>(counts[bins + bin]);
      }
    }
    const auto level = [&](int bin) {
      return reference_quantize(grid, scale, (bin + 0.5) * width).level + 0.0;
    };
    std::map<double, std::pair<double, int>> spread;
    for (const auto& [bin, count] : p) {
      spread[level(bin)].first += static_cast<double>(counts[bins + bin]);
      ++spread[level(bin)].second;
    }
    double loss = 0;
    for (const auto& [bin, count] : p) {
      loss += count * std::log(count / (spread[level(bin)].first / spread[level(bin)].second));
    }
    losses.emplace_back(scale, loss);
  }
  return losses;
}

TEST_CASE("entropy takes the cut with the least divergence") {
  random source(12000);
  for (int kind = 0; kind < 4; ++kind) {
    for (const sec::int_grid grid :
         {sec::int_grid{}, {.bits = 4}, {.bits = 5, .symmetric = false, .is_signed = false}}) {
      INFO("kind ", kind, " at ", grid.bits, " bits");
      const sample values = calibration_data(source, kind, 20000);
      const reference_scale ours = chosen_by(sec::entropy{512}, grid, sec::whole_tensor{}, values);
      double least = infinity;
      double our_loss = infinity;
      for (const auto& [scale, loss] : entropy_losses(grid, values, 512)) {
        least = std::min(least, loss);
        our_loss = scale.scale == ours.scale ? std::min(loss, our_loss) : our_loss;
      }
      CHECK(std::isfinite(least));
      CHECK(our_loss <= least + 1e-5);
    }
  }
}

}  // namespace
}  // namespace test
