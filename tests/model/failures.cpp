#include <cstdlib>
#include <functional>
#include <new>

#include "model/trainer.hpp"

// Each case makes the first of some events fail, then the second, and so on to the last.

namespace test {
namespace {

/// Counts events on this thread while it is armed, and fails one of them.
struct tripwire {
  bool armed = false;
  std::int64_t events = 0;
  std::int64_t failing = -1;

  bool trips() { return armed && events++ == failing; }
};

thread_local tripwire allocation_wire;
thread_local tripwire callback_wire;

}  // namespace
}  // namespace test

// NOLINTBEGIN(misc-new-delete-overloads): the replacements below come in matching pairs.
[[gnu::noinline]] void* operator new(std::size_t bytes, std::align_val_t alignment) {
  void* data = nullptr;
  if (test::allocation_wire.trips() ||
      ::posix_memalign(&data, std::max(sizeof data, static_cast<std::size_t>(alignment)), bytes) !=
          0) {
    throw std::bad_alloc();
  }
  return data;
}
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  return operator new(bytes, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}
[[gnu::noinline]] void operator delete(void* data, std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
[[gnu::noinline]] void operator delete(void* data, std::size_t /*bytes*/,
                                       std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
// NOLINTEND(misc-new-delete-overloads)

namespace test {
namespace {

struct callback_failure {};

void caller_code() {
  if (callback_wire.trips()) {
    throw callback_failure{};
  }
}

/// Whether the call ended, with this one of the wire's events failing.
bool ends_despite(tripwire& wire, std::int64_t failing, const std::function<void()>& call) {
  wire = {true, 0, failing};
  bool ended = false;
  try {
    call();
    ended = true;
  } catch (const std::bad_alloc&) {
    ended = false;
  } catch (const callback_failure&) {
    ended = false;
  }
  wire.armed = false;
  return ended;
}

sec::recipe recipe_with_callbacks() {
  sec::recipe given = busy_recipe(R"({"begin": 1, "end": 9, "every": 2, "curve": "linear"})");
  const auto make = [](const sec::criterion_input<>& in) {
    caller_code();
    return sec::level{in.weight};
  };
  given.rules.push_back(
      rule_of(sec::per_row{0.5}, sec::make_criterion<sec::cpu>("own", make), {"extra"}));
  given.rules.push_back(rule_of(sec::n_of_m{1, 4}, "wanda", {"calibrated"}));
  return given;
}

struct wider_trainer : trainer {
  wider_trainer() : trainer(1) {
    add("extra", {3, 1, 4, 1, 5, 9, 2, 6}, {2, 4});
    add("calibrated", {2, 7, 1, 8, 2, 8, 1, 8}, {2, 4}, layer_of(sec::layer_kind::linear));
  }
};

/// A model and a pruner with every kind of state, one step before a round. The executor hands even
/// the smallest work to a pool of the caller's.
struct failing_scene {
  failing_scene() {
    sec::detail::cpu_access::state(ex).tuning.task_elements = 1;
    net.step(ex, pruning);
    net.step(ex, pruning);
    pruning.accumulate_inputs(ex, "calibrated", features);
  }

  /// Every bit of the model, its gradients and the pruner.
  [[nodiscard]] std::string state() {
    sec::detail::checkpoint_content content;
    content.add_pruner(sec::detail::pruner_access::state(pruning));
    std::string all = sec::detail::checksum_of(content.tensors, content.text);
    for (const auto& one : net.memory) {
      all += raw(one.second.storage());
    }
    return all + std::to_string(net.generator);
  }

  /// Returns how many of the failures reached the caller. The others must have done no harm.
  std::int64_t fail_each(tripwire& wire, const std::function<void()>& call) {
    const sec::pruner saved = pruning;
    const std::map<std::string, tensor> memory = net.memory;
    const std::uint64_t generator = net.generator;
    const auto restore = [&] {
      pruning = saved;
      for (const auto& one : memory) {
        net.write(ex, one.first, one.second.values());
      }
      net.generator = generator;
    };
    const auto ends = [&](std::int64_t failing) {
      ex.release_scratch();
      return ends_despite(wire, failing, call);
    };
    const std::string before = state();
    REQUIRE(ends(-1));
    const std::int64_t events = wire.events;
    const std::string after = state();
    restore();
    std::int64_t failures = 0;
    for (std::int64_t n = 0; n < events; ++n) {
      CAPTURE(n);
      if (ends(n)) {
        REQUIRE((state() == after));
        restore();
      } else {
        ++failures;
        // Damage would stay, so the many failures of allocations are checked together.
        REQUIRE((&wire == &allocation_wire || state() == before));
      }
    }
    CHECK((state() == before));
    REQUIRE(ends(-1));
    CHECK((state() == after));
    restore();
    return failures;
  }

  /// Returns the failures of all calls together.
  std::int64_t fail_each_call(tripwire& wire) {
    const sec::pruner replica = pruning;
    const sec::any_tensor out = tensor_out.view();
    const sec::any_tensor weight = net.model.at("fc").values;
    const sec::mask bits =
        sec::allocate(ex, sec::level{net.memory.at("fc").view()}, sec::sparsity{0.5});
    const sec::snapshot zeros = [&] {
      wider_trainer other;
      other.write(ex, "fc", numbers(24, 0));
      other.write(ex, "bias", numbers(8, 0));
      return sec::snapshot(ex, other.model);
    }();
    const sec::any_qat_state<> stream = pruning.activation_qat(ex, "fc");
    const std::pair<std::string, std::function<void()>> calls[] = {
        {"step", [&] { pruning.step(ex, net.model); }},
        {"tighten", [&] { pruning.tighten(ex, net.model); }},
        {"apply", [&] { pruning.apply(ex, net.model); }},
        {"accumulate", [&] { pruning.accumulate(ex, net.model); }},
        {"accumulate_inputs", [&] { pruning.accumulate_inputs(ex, "calibrated", features); }},
        {"set_rewind_point", [&] { pruning.set_rewind_point(ex, net.model); }},
        {"rewind", [&] { pruning.rewind(ex, net.model); }},
        {"reinitialize", [&] { pruning.reinitialize(ex, net.model, 1); }},
        {"forward", [&] { pruning.forward(ex, "fc", weight, out); }},
        {"forward in place", [&] { pruning.forward(ex, "fc", weight, weight); }},
        {"forward_activations", [&] { pruning.forward_activations(ex, "fc", weight, weight); }},
        {"convert", [&] { static_cast<void>(pruning.convert(ex, net.model)); }},
        {"set_mask", [&] { pruning.set_mask(ex, "fc", bits); }},
        {"merge", [&] { pruning.merge(ex, replica); }},
        {"merge of QAT states", [&] { pruning.activation_qat(ex, "fc").merge(ex, stream); }},
        {"assignment", [&] { pruning = replica; }},
        {"restore", [&] { zeros.restore(ex, net.model); }}};
    std::int64_t failures = 0;
    for (const auto& one : calls) {
      CAPTURE(one.first);
      failures += fail_each(wire, one.second);
    }
    return failures;
  }

  sec::cpu ex{{.threads = 2, .pool = [](int count, sec::cpu_task task) {
                 caller_code();
                 while (count-- > 0) {
                   task(count);
                 }
               }}};
  wider_trainer net;
  sec::pruner pruning{ex, net.model, recipe_with_callbacks()};
  const sec::any_tensor features = net.own("features", tensor({1, 2, 3, 4}, {1, 4}));
  tensor tensor_out{numbers(24, 0), {3, 8}};
};

TEST_CASE("whichever allocation of a pruner's call fails, the model and the pruner are as before") {
  CHECK(failing_scene().fail_each_call(allocation_wire) > 300);
}

TEST_CASE("whenever the caller's pool or criterion throws, a call is done whole or not at all") {
  CHECK(failing_scene().fail_each_call(callback_wire) > 3);
}

TEST_CASE("whichever allocation fails, resuming changes nothing" * doctest::skip()) {
  failing_scene scene;
  const sec::io::checkpoint saved(sec::io::safetensors_file::from_bytes(
      sec::io::checkpoint_writer().add(scene.ex, scene.net.model).add(scene.pruning).bytes()));
  sec::io::resume_options options;
  options.criteria.push_back(scene.pruning.recipe().rules[3].by);
  scene.pruning.step(scene.ex, scene.net.model);
  CHECK(scene.fail_each(allocation_wire, [&] {
    scene.pruning = saved.resume(scene.ex, scene.net.model, options);
  }) > 300);
}

TEST_CASE("whichever allocation fails, a model does not hold half of a tensor") {
  float value = 0;
  for (std::int64_t n = 0;; ++n) {
    sec::model tensors;
    const auto add = [&] { tensors.add(std::string(40, 'w'), sec::tensor_view{&value, {}}); };
    if (ends_despite(allocation_wire, n, add)) {
      break;
    }
    CHECK(tensors.tensors().empty());
    CHECK_NOTHROW(add());
  }
}

TEST_CASE("whichever allocation fails, a batch of files leaves no trace") {
  const folder here;
  here.write("old", "before");
  const auto before = here.snapshot();
  const auto write = [&] {
    sec::io::file_batch batch;
    for (const char* name : {"old", "new/file"}) {
      batch.add(here / name, std::as_bytes(std::span("after")));
    }
    batch.commit();
  };
  std::int64_t n = 0;
  for (; !ends_despite(allocation_wire, n, write); ++n) {
    REQUIRE((here.snapshot() == before));
  }
  CHECK(n > 10);
}

TEST_CASE("rounds go on from where a callback threw, and end where an unbroken run does") {
  executor ex;
  const auto run = [&](std::int64_t failing) {
    network net;
    net.add("w", {4, 1, 3, 2}, {1, 4});
    sec::pruner pruning(
        ex, net.model,
        recipe_of(rule_of(sec::sparsity{0.75}), sec::schedule::rounds(sec::curve::linear, 3)));
    sec::round_callbacks callbacks;
    callbacks.collect_gradients = caller_code;
    callbacks.fine_tune = [](const sec::round_report& /*round*/) { caller_code(); };
    callbacks.evaluate = [](const sec::round_report& /*round*/) { return caller_code(), 0.0; };
    const auto rounds = [&] { sec::run_rounds(ex, pruning, net.model, callbacks); };
    CHECK_FALSE(ends_despite(callback_wire, failing, rounds));
    CHECK(pruning.steps() == (failing + 2) / 3);
    rounds();
    return net.read(ex, "w");
  };
  for (std::int64_t n = 0; n < 9; ++n) {
    CHECK(run(n) == numbers{4, 0, 0, 0});
  }
}

}  // namespace
}  // namespace test
