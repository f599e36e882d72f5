#include "gpu/fixtures.hpp"
#include "model/trainer.hpp"

namespace test {
namespace {

using sec::io::placement;

/// Prunes by Taylor scores in the next round, with the weights as their own gradient.
template <class Executor>
std::string train_on(Executor& ex, sec::model tensors, sec::pruner& pruning) {
  for (const char* name : {"conv", "fc", "head"}) {
    tensors.at(name).gradient = tensors.at(name).values;
    pruning.forward(ex, name, tensors.at(name).values, tensors.at(name).state.at("momentum"));
  }
  pruning.accumulate(ex, tensors);
  pruning.next_round(ex, tensors);
  pruning.rewind(ex, tensors);
  const sec::snapshot copy(ex, tensors, sec::snapshot_options{true});
  const sec::model result = copy.view();
  const sec::any_tensor fc = result.at("fc").values;
  return {reinterpret_cast<const char*>(fc.data()), static_cast<std::size_t>(fc.size()) * 4};
}

TEST_CASE("state that was saved from one GPU trains on under every placement") {
  const int last = gpu_count() - 1;
  const sec::device origin{std::min(1, last)};
  const folder here;
  {
    sec::gpu ex{origin};
    trainer net(1);
    float count = 1;
    net.model.at("fc").state.emplace("step", sec::tensor_view{&count, {}});
    sec::pruner pruning(ex, net.model, busy_recipe(R"({"curve": "agp", "rounds": 3})"));
    net.step(ex, pruning);
    sec::io::save_checkpoint(ex, net.model, pruning, here / "f");
  }
  const sec::io::checkpoint saved(here / "f");
  CHECK(saved.saved_from("fc", "momentum") == origin);
  CHECK(saved.saved_from("generator").is_host());

  std::string expected;
  const auto check = [&](const placement& where, sec::location wanted) {
    const sec::io::load_options options{where};
    sec::snapshot loaded = saved.load_tensors(options);
    sec::pruner pruning = saved.load_pruner(options);
    const sec::model tensors = loaded.view();
    CHECK(pruning.location() == wanted);
    CHECK(tensors.at("fc").values.location() == wanted);
    CHECK(tensors.at("fc").state.at("momentum").location() == wanted);
    CHECK(tensors.at("tied").values.data() == tensors.at("head").values.data());
    CHECK(tensors.at("generator").values.location().is_host());
    CHECK(tensors.at("fc").state.at("step").location().is_host());
    std::string found;
    if (wanted.is_host()) {
      found = train_on(host_executor(), tensors, pruning);
    } else {
      sec::gpu ex{wanted.gpu()};
      found = train_on(ex, tensors, pruning);
    }
    expected = expected.empty() ? found : expected;
    CHECK((found == expected));
  };
  const sec::device first{0};
  check({}, origin);
  check(placement::mapped({std::pair<sec::location, sec::location>(origin, first)}), first);
  check(first, first);
  check(sec::device{last}, sec::device{last});
  check(placement::automatic(), first);
  check(sec::host{}, sec::host{});
  CHECK_ERROR("it is to go to cuda:99, but the devices present are cpu, cuda:0",
              saved.load_tensors(sec::io::load_options{sec::device{99}}));
}

TEST_CASE("a pruner's state follows the weights, and weights elsewhere are an error") {
  float values[] = {4, 3, 2, 1};
  sec::model on_cpu;
  on_cpu.add("w", sec::tensor_view{values, {2, 2}});
  sec::pruner pruning(
      host_executor(), on_cpu,
      recipe_of(rule_of(sec::sparsity{0.75}), sec::schedule::rounds(sec::curve::linear, 3)));
  pruning.set_rewind_point(host_executor(), on_cpu);
  pruning.step(host_executor(), on_cpu);

  sec::gpu ex{sec::device{gpu_count() - 1}};
  CHECK_ERROR("tensor \"w\": the data is on cpu but the executor is on cuda:",
              pruning.step(ex, on_cpu));
  CHECK(pruning.location().is_host());
  network moved;
  moved.add("w", {1, 3, 2, 9}, {2, 2});
  pruning.step(ex, moved.model);
  CHECK(pruning.location() == ex.space());
  pruning.rewind(ex, moved.model);
  CHECK(moved.read(ex, "w") == numbers{0, 3, 2, 0});
  pruning.step(host_executor(), on_cpu);
  CHECK(std::vector(values, values + 4) == std::vector<float>{0, 3, 0, 0});
}

}  // namespace
}  // namespace test
