#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "model/on_ranks.hpp"
#include "model/trainer.hpp"

namespace test {
namespace {

constexpr bool every_size = std::is_same_v<space, sec::host>;

/// Where each rank's slice ends. Every rank draws the same, and they are often empty.
extents draw_ends(random& source, std::int64_t extent, int ranks) {
  extents ends(ranks, extent);
  const bool one_has_all = source.chance(0.2);
  std::generate(ends.begin(), ends.end() - 1, [&] {
    return one_has_all ? extent * source.between(0, 1) : source.between(0, extent);
  });
  std::sort(ends.begin(), ends.end());
  ends.insert(ends.begin(), 0);
  return ends;
}

/// Views of a rank's slices of a model. An axis of -1 leaves a tensor whole.
struct sliced {
  sliced(const sec::model& whole, const sec::communicator& ranks, random& source,
         const std::function<int(const sec::model_tensor&)>& axis_of)
      : model(whole) {
    for (const sec::model_tensor& all : whole.tensors()) {
      const int axis = axis_of(all);
      if (axis < 0) {
        continue;
      }
      const extents ends = draw_ends(source, all.values.extent(axis), ranks.size());
      const auto cut = [&](const sec::any_tensor& view) -> sec::any_tensor {
        extents shape(view.shape().begin(), view.shape().end());
        shape[axis] = ends[ranks.rank() + 1] - ends[ranks.rank()];
        const std::int64_t skipped = shape[axis] > 0 ? ends[ranks.rank()] * view.stride(axis) : 0;
        return {view.location(), view.writable_data() + skipped * size_of(view.type()), view.type(),
                shape, view.strides()};
      };
      sec::model_tensor& own = model.at(all.name);
      own.shard = sec::shard{axis, ends[ranks.rank()], ends.back()};
      own.values = cut(all.values);
      own.gradient = all.gradient ? std::optional(cut(*all.gradient)) : std::nullopt;
      for (auto& state : own.state) {
        state.second = cut(state.second);
      }
    }
  }

  sec::model model;
};

/// The rank's own masks are its slices of those of one process.
void check_slices(executor& ex, sec::pruner& part, sec::pruner& alone) {
  for (const sec::tensor_plan& one : part.plan()) {
    if (!one.pruned_in) {
      continue;
    }
    const flags all = flags_of(alone.mask_of(ex, one.name));
    const sec::shard cut = one.shard.value_or(sec::shard{});
    const std::int64_t inner = product(extents(one.shape.begin() + cut.axis + 1, one.shape.end()));
    flags expected;
    for (std::int64_t i = 0; i < std::ssize(all); ++i) {
      const std::int64_t index = i / inner % one.shape[cut.axis] - cut.offset;
      if (index >= 0 && index < one.local_shape[cut.axis]) {
        expected.push_back(all[i]);
      }
    }
    CHECK_MESSAGE((flags_of(part.mask_of(ex, one.name)) == expected), one.name);
  }
}

TEST_CASE("shards along any axis give the masks of one process under the other criteria") {
  for (int i = 0; i < 12; ++i) {
    on_ranks(3, [i](const sec::communicator& ranks) {
      CAPTURE(i);
      random source(13000 + i);
      executor ex;
      const auto make = [&](const extents& of) {
        numbers values(product(of));
        for (double& value : values) {
          value = static_cast<double>(source.between(-9, 20));  // so that sums are exact
        }
        return tensor(values, of);
      };
      network net;
      net.add("w", make({8, 5}), layer_of(sec::layer_kind::linear)).gradient =
          net.own("g", make({8, 5}));
      net.add("scale", make({8}));
      const char* const names[] = {"random",   "random", "movement",
                                   "movement", "slim",   "mean_activation"};
      sec::recipe given = recipe_of(rule_of(sec::sparsity{0.5}, names[i / 2]));
      given.rules[0].unit =
          i / 2 % 2 == 1 ? sec::rule_unit{sec::output_channels{}} : sec::rule_unit{};
      given.siblings["w"] = "scale";
      const sliced own(net.model, ranks, source,
                       [&](const sec::model_tensor& one) { return one.name == "w" ? i % 2 : -1; });
      sec::pruner alone(ex, net.model, given);
      sec::pruner part(ex, own.model, given, sec::distribution{ranks});
      alone.accumulate(ex, net.model);
      part.accumulate(ex, own.model);
      for (int rank = 0; rank < ranks.size() && i >= 10; ++rank) {
        const tensor outputs = make({std::int64_t{2} * rank, 8});
        alone.accumulate_outputs(ex, "w", outputs.view());
        if (rank == ranks.rank()) {
          part.accumulate_outputs(ex, "w", outputs.view());
        }
      }
      const std::optional<sec::pruner> whole = part.gathered(ex);
      part = alone.distributed(ex, own.model, sec::distribution{ranks});
      alone.tighten(ex, net.model);
      part.tighten(ex, own.model);
      check_slices(ex, part, alone);
      if (whole) {
        sec::pruner gathered = *whole;
        gathered.tighten(ex, net.model);
        check_slices(ex, gathered, alone);
      }
      CHECK_ERROR("criterion lamp is not supported",
                  sec::plan_for(own.model, recipe_of(rule_of(sec::global{0.5}, "lamp"))));
    });
  }
}

/// Over several batches, the norms of the parts do not give that of the whole.
struct by_gradient_norms {
  static constexpr sec::criterion_traits traits{.statistic = sec::statistic_of::gradients,
                                                .units = sec::ranked_units::outputs,
                                                .shards = sec::over_shards::root_of_squares};
  auto measure(const sec::criterion_input<>& in) const { return sec::l2{in.gradient(), in.unit}; }
  auto operator()(const sec::criterion_input<>& in) const {
    return in.ranking_by(in.statistic().sums());
  }
};

TEST_CASE("shards cut the units of a statistic of gradients only if its parts add up") {
  float values[4] = {};
  sec::model net;
  net.add("w", sec::tensor_view{values, {2, 2}}).shard = sec::shard{1, 0, 4};
  const sec::recipe given = recipe_of(
      rule_of(sec::sparsity{0.5}, sec::make_criterion<sec::cpu>("norms", by_gradient_norms{})));
  CHECK_ERROR("criterion norms is not supported", sec::plan_for(net, given));
  net.at("w").shard = sec::shard{0, 0, 4};
  CHECK(sec::plan_for(net, given).size() == 1);
  CHECK(sec::any_criterion("taylor_square_of_sum").is_taylor());
  CHECK(sec::any_criterion("wanda").is_wanda());
  CHECK((!given.rules[0].by.is_taylor() && !given.rules[0].by.is_wanda()));
}

TEST_CASE("ranks with shards choose exactly the masks of one process, ties included") {
  for (int i = 0; i < (every_size ? 48 : 8); ++i) {
    on_ranks(1 + i % 4, [i](const sec::communicator& ranks) {
      CAPTURE(i);
      random source(12000 + i);
      executor ex;
      const bool by_channels = i % 3 == 2;
      const distribution kind = source.pick({distribution::gaussian, distribution::constant,
                                             distribution::heavy_ties, distribution::mostly_zero});
      network net;
      for (const std::string name : {"a", "b", "c"}) {
        const extents shape{12, source.between(1, i == 1 ? 600 : 20), source.between(1, 3)};
        const sec::dtype type = any_dtype(source);
        const auto make = [&](const extents& of, double for_zero = 0) {
          numbers values = draw(source, kind, of, type);
          for (double& value : values) {
            value = by_channels ? std::round(value * 4) : value;  // so that sums are exact
            value = value == 0 ? for_zero : value;
          }
          return tensor(values, of, type, any_arrangement(source), source);
        };
        net.add(name, make(shape), layer_of(sec::layer_kind::convolution, 1, name + ".bias"))
            .gradient = net.own(name + " gradient", make(shape, 1));
        net.add(name + ".bias", make({12}));
      }
      sec::rule all =
          rule_of(source.chance(0.6) ? sec::any_budget(sec::global{0.5}) : sec::sparsity{0.5},
                  source.pick({by_channels ? "l1" : "level", "taylor"}));
      all.unit = by_channels ? sec::rule_unit{sec::output_channels{}} : sec::rule_unit{};
      all.min_sparsity = source.pick({0.0, 0.0, 0.4});
      all.max_sparsity = source.pick({1.0, 0.6});
      const sec::recipe given = recipe_of(all, sec::schedule::rounds(sec::curve::agp, 2));
      const sliced own(net.model, ranks, source, [&](const sec::model_tensor& one) {
        return static_cast<int>(source.between(-1, one.values.rank() - 1));
      });
      sec::pruner alone(ex, net.model, given);
      sec::pruner part(ex, own.model, given, sec::distribution{ranks, true});
      for (const double fraction : {0.6, 1.0}) {
        const sec::round_report expected = alone.tighten(ex, net.model, fraction);
        const sec::round_report found = part.tighten(ex, own.model, fraction);
        CHECK((found.pruned == expected.pruned && found.weights == expected.weights));
        check_slices(ex, part, alone);
      }
      CHECK(part.is_same_on_all_ranks(ex));
    });
  }
}

TEST_CASE("ranks add the squares of L2, keep rows and patterns, and refuse the rest by name") {
  on_ranks(2, [](const sec::communicator& ranks) {
    executor ex;
    network net;
    // By the sum of the halves' norms, the first row would be the larger.
    net.add("w", {3, 0, 4, 0, 6, 0, 0, 0}, {2, 4});
    const auto run = [&](int axis, const std::string& rule) {
      const sec::any_tensor all = net.model.at("w").values;
      const sec::shape half = axis == 0 ? sec::shape{1, 4} : sec::shape{2, 2};
      sec::model own;
      own.add("w", {all.location(),
                    all.data() + std::int64_t{ranks.rank()} * (axis == 0 ? 16 : 8),
                    all.type(),
                    half,
                    {4, 1}})
          .shard = sec::shard{axis, ranks.rank() * half[axis], all.extent(axis)};
      const sec::recipe given = sec::io::parse_recipe(R"({"rules": [{)" + rule + "}]}");
      sec::pruner part(ex, own, given, sec::distribution{ranks});
      sec::pruner alone(ex, net.model, given);
      CHECK(part.tighten(ex, own).pruned == alone.tighten(ex, net.model).pruned);
      check_slices(ex, part, alone);
      return part;
    };
    run(1, R"("by": "l2", "sparsity": 0.5)");
    run(0, R"("per_row": 0.5)");
    sec::pruner part = run(0, R"("pattern": "1:2", "quantize": {})");
    const sec::any_tensor slice = net.own("slice", tensor({1, 2, 3, 4}, {1, 4}));
    CHECK_ERROR("gather it first", part.forward(ex, "w", slice, slice));
    CHECK_ERROR("has shards", sec::io::checkpoint_writer().add(part));
    CHECK_ERROR("\"w\": per_row, whose rows it cuts, is not supported",
                run(1, R"("per_row": 0.5)"));
    CHECK_ERROR("a pattern", run(1, R"("pattern": "2:4")"));
    CHECK_ERROR("criterion fpgm is not supported", run(0, R"("by": "fpgm", "sparsity": 0.5)"));
    CHECK_ERROR("a unit of shape [1, 2]",
                run(0, R"("by": "l1", "unit": "group:2", "sparsity": 0.5)"));
  });
}

TEST_CASE("ranks with Taylor scores [1, 4] and [3, 1] both prune the first weight") {
  on_ranks(2, [](const sec::communicator& ranks) {
    executor ex;
    network net;
    const numbers gradient = ranks.rank() == 0 ? numbers{1, 2} : numbers{std::numbers::sqrt3, 1};
    net.add("w", {1, 1}, {1, 2}).gradient = net.own("g", tensor(gradient, {1, 2}));
    sec::taylor_accumulator local{ex, {1, 2}};
    local.update(ex, net.memory.at("w").view(), net.memory.at("g").view());
    const auto total = sec::reduce(ex, ranks, sec::reduce(ex, ranks, local));
    CHECK(total.batches() == 2);
    CHECK(sec::scores(ex, sec::taylor_fo{total})[1] == 5);

    sec::mask bits = sec::allocate(ex, sec::taylor_fo{local}, sec::prune_count{1});
    CHECK(!sec::is_same_on_all_ranks(ex, ranks, bits));
    sec::broadcast(ex, ranks, bits, 1);
    CHECK(sec::is_same_on_all_ranks(ex, ranks, bits));
    CHECK(flags_of(bits) == flags{true, false});

    sec::pruner pruning(ex, net.model, recipe_of(rule_of(sec::prune_count{1}, "taylor")),
                        sec::distribution{ranks});
    CHECK_ERROR("call accumulate", pruning.step(ex, net.model));
    pruning.accumulate(ex, net.model);
    pruning.step(ex, net.model);
    CHECK(mask_text(ex, pruning, "w") == "01");
  });
}

template <class Policy>
void check_observed_together(const sec::communicator& ranks, Policy policy) {
  executor ex;
  random source(77);
  const auto make = [&] {
    return sec::observer{ex, policy, sec::int_grid{4, false}, sec::channels{0}, {3, 1}};
  };
  const auto scales = [&](const auto& watcher) {
    const auto params = on_host(watcher.params(ex));
    return std::vector(params.scales().data(), params.scales().data() + 3);
  };
  auto alone = make();
  auto together = make();
  auto local = make();
  for (int batch = 1; batch < 4; ++batch) {
    network net;
    numbers values = draw(source, distribution::gaussian, {3, 40}, sec::dtype::float32);
    values[batch] = HUGE_VAL;
    values[50] *= 10 * batch;
    net.add("x", values, {3, 40});
    const sliced own(net.model, ranks, source, [](const auto& /*tensor*/) { return 1; });
    alone.update(ex, net.memory.at("x").view());
    local.update(ex, own.model.at("x").values.view(ex.space()));
    sec::update(ex, ranks, together, own.model.at("x").values.view(ex.space()));
    CHECK(scales(together) == scales(alone));
  }
  CHECK(together.non_finite(ex) == 3);
  if constexpr (!std::is_same_v<Policy, sec::moving_average>) {
    const auto twice = sec::reduce(ex, ranks, sec::reduce(ex, ranks, local));
    CHECK(scales(twice) == scales(alone));
    CHECK(twice.non_finite(ex) == 3);
  }
}

TEST_CASE("ranks that each observe a slice get the scales of one process") {
  for (int count = every_size ? 1 : 3; count <= (every_size ? 4 : 3); ++count) {
    on_ranks(count, [](const sec::communicator& ranks) {
      check_observed_together(ranks, sec::min_max{});
      check_observed_together(ranks, sec::moving_average{0.3});
      check_observed_together(ranks, sec::percentile{80, 64});
    });
  }
}

TEST_CASE("ranks that train on different data have the same masks and scales after every step") {
  for (int count = every_size ? 1 : 2; count <= (every_size ? 4 : 2); ++count) {
    for (const std::string curve : {"agp", "lottery"}) {
      on_ranks(count, [&](const sec::communicator& ranks) {
        executor ex;
        trainer net(1);
        net.generator += std::uint64_t{1000} * ranks.rank();
        sec::pruner pruning(ex, net.model,
                            busy_recipe(R"({"end": 6, "every": 2, "curve": ")" + curve + "\"}"),
                            sec::distribution{ranks});
        while (!pruning.is_finished()) {
          net.step(ex, pruning);
          CHECK(pruning.is_same_on_all_ranks(ex));
        }
        const numbers fc = net.read(ex, "fc");
        const numbers head = net.read(ex, "head");
        CHECK(std::count(fc.begin(), fc.end(), 0) + std::count(head.begin(), head.end(), 0) == 34);
        if (ranks.rank() == 1) {
          pruning.set_mask(ex, "bias", sec::mask{ex, {8}});
        }
        CHECK(pruning.is_same_on_all_ranks(ex) == (count == 1));
      });
    }
  }
}

TEST_CASE("an error on one of the ranks is raised on all, and changes nothing") {
  on_ranks(3, [](const sec::communicator& ranks) {
    executor ex;
    const bool odd_one = ranks.rank() == 2;
    const sec::distribution among{ranks};
    network net;
    const auto set = [&](const numbers& values, std::int64_t offset) {
      ex.wait();
      net.model = {};
      net.add("whole", {1, 2}, {1, 2});
      net.add("w", values, {2, std::ssize(values) / 2}).shard = sec::shard{1, offset, 6};
    };
    const sec::recipe half = recipe_of(rule_of(sec::sparsity{0.5}));
    set({1, 2, 3, 4}, odd_one ? 3 : 2 * ranks.rank());
    CHECK_ERROR("shards of tensor \"w\" do not cover", sec::pruner(ex, net.model, half, among));
    set({1, 2, 3, 4}, std::int64_t{2} * ranks.rank());
    CHECK_ERROR(
        "the same recipe",
        sec::pruner(ex, net.model, odd_one ? recipe_of(rule_of(sec::sparsity{0.6})) : half, among));
    CHECK_ERROR(
        "on rank 2: rule 1: \"x\" matches no",
        sec::pruner(ex, net.model,
                    odd_one ? recipe_of(rule_of(sec::sparsity{0.5}, {}, {"x"})) : half, among));
    sec::pruner pruning(ex, net.model, half, among);

    set({1, 2, 3, odd_one ? std::nan("") : 4}, std::int64_t{2} * ranks.rank());
    CHECK_THROWS_WITH_AS(pruning.step(ex, net.model),
                         "secateur: on rank 2: the score at index 11 of tensor \"w\" is NaN",
                         sec::nan_error);
    set(odd_one ? numbers{1, 2} : numbers{1, 2, 3, 4}, std::int64_t{2} * ranks.rank());
    CHECK_ERROR("on rank 2: the pruner's mask or scales have shape [2, 2]",
                pruning.step(ex, net.model));
    CHECK(mask_text(ex, pruning, "whole") == "11");
    set({1, 2, 3, 4}, std::int64_t{2} * ranks.rank());
    CHECK_ERROR("the same step", pruning.tighten(ex, net.model, odd_one ? 0.5 : 1));
    CHECK_ERROR("on rank 0: cannot create",
                sec::io::save_checkpoint(ex, net.model, pruning, "/dev/null/a/b"));
    net.add("extra", {1}, {odd_one ? extents{1} : extents{1, 1}});
    CHECK_ERROR("the same tensors", sec::pruner(ex, net.model, half, among));
    CHECK(pruning.next_round(ex, net.model).pruned == 7);
  });
}

TEST_CASE("a run that four ranks saved resumes on one, two or three") {
  const sec::recipe given = sec::io::parse_recipe(R"({"rules": [
      {"by": "taylor", "global": 0.6, "max_sparsity": 0.7},
      {"names": ["conv", "wide"], "by": "taylor", "unit": "channel", "sparsity": 0.5}],
      "schedule": {"curve": "lottery", "end": 4, "every": 2}})");
  const auto fill = [](network& net, std::uint64_t seed) {
    random source(seed);
    for (const std::string name : {"conv", "wide", "fc", "head"}) {
      const auto make = [&] {
        numbers values(60);
        std::generate(values.begin(), values.end(), [&] { return source.between(-9, 9); });
        return tensor(values, {6, 10});
      };
      sec::model_tensor& made = net.add(name, make());
      made.gradient = net.own(name + " gradient", make());
      made.state.emplace("momentum", net.own(name + " momentum", make()));
    }
  };
  const auto axis_of = [](const sec::model_tensor& one) {
    return one.name == "conv" || one.name == "fc" ? 0 : 1;
  };
  const auto run = [&](executor& ex, sec::pruner& pruning, const sec::model& tensors, int last) {
    while (pruning.steps() < last) {
      pruning.accumulate(ex, tensors);
      if (pruning.step(ex, tensors)) {
        pruning.rewind(ex, tensors);
      }
    }
  };
  const auto shared_file = [](const sec::communicator& ranks, const folder& own) {
    std::string path = (own / "run").string();
    path.resize(4096);
    ranks.broadcast(std::as_writable_bytes(std::span(path)), 0);
    return path.substr(0, path.find('\0'));
  };
  const folder here;
  for (const int count : {4, 1, 2, 3}) {
    on_ranks(count, [&](const sec::communicator& ranks) {
      executor ex;
      const std::string path = shared_file(ranks, here);
      network whole;
      fill(whole, 1);
      sec::pruner alone(ex, whole.model, given);
      alone.set_rewind_point(ex, whole.model);
      run(ex, alone, whole.model, 3);
      network net;
      fill(net, count == 4 ? 1 : 2);
      random source(count);
      const sliced own(net.model, ranks, source, axis_of);
      if (count == 4) {
        sec::pruner part(ex, own.model, given, sec::distribution{ranks});
        part.set_rewind_point(ex, own.model, sec::snapshot_options{true});
        run(ex, part, own.model, 3);
        sec::io::save_checkpoint(ex, own.model, part, path);
      } else if (std::filesystem::exists(path)) {  // MPI may have fewer than four
        sec::io::resume_options options;
        options.among.ranks = ranks;
        CHECK((sec::io::checkpoint(path).saved_from("fc") == sec::location(ex.space())));
        sec::pruner part = sec::io::checkpoint(path).resume(ex, own.model, options);
        for (const sec::model_tensor& one : whole.model.tensors()) {
          net.write(ex, one.name + " gradient", whole.read(ex, one.name + " gradient"));
        }
        run(ex, alone, whole.model, 4);
        run(ex, part, own.model, 4);
        check_slices(ex, part, alone);
        const sec::snapshot all = sec::gather(ex, ranks, own.model);
        if (ranks.rank() == 0) {
          all.restore(ex, net.model);
          for (const std::string name : {"conv", "wide", "fc", "head momentum"}) {
            CHECK(net.read(ex, name) == whole.read(ex, name));
          }
        }
      }
    });
  }
}

TEST_CASE("replicas in one process merge their sums and ranges, on any devices") {
  executor& first = executors().front().ex;
  executor& second = executors().back().ex;
  network net;
  net.add("w", {1, 1}, {1, 2}).gradient = net.own("g", tensor({2, 1}, {1, 2}));
  sec::rule one = rule_of(sec::prune_count{1}, "taylor");
  one.quantize_activations = sec::quantization{};
  sec::pruner pruning(first, net.model, recipe_of(one));
  sec::pruner replica = pruning.to(second);
  pruning.accumulate(first, net.model);
  net.write(first, "g", {0, 127.5});
  replica.accumulate(second, net.model);
  const sec::any_tensor batch = net.model.at("w").gradient.value();
  replica.forward_activations(second, "w", batch, batch);
  pruning.merge(first, replica);
  pruning.step(first, net.model);
  CHECK(mask_text(first, pruning, "w") == "01");
  CHECK(on_host(pruning.activation_qat(first, "w").params()).scales()[0] == 1);
  CHECK_ERROR("one step", pruning.merge(first, replica));

  sec::pruner moving(first, net.model, recipe_of(rule_of(sec::prune_count{1}, "movement")));
  moving.accumulate(first, net.model);
  moving.step(first, net.model);
  CHECK_ERROR("count them twice", moving.merge(first, moving.to(second)));
}

}  // namespace
}  // namespace test
