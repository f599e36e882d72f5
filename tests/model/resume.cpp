#include "model/trainer.hpp"

namespace test {
namespace {

TEST_CASE("a run that is saved at any step and resumed afresh ends where the unbroken run does") {
  constexpr int steps = 8;
  const bool thorough = std::is_same_v<space, sec::host>;
  for (const std::string curve : {"one_shot", "linear", "agp", "lottery"}) {
    if (!thorough && curve != "agp") {
      continue;
    }
    CAPTURE(curve);
    const sec::recipe given =
        busy_recipe(R"({"begin": 1, "end": 6, "every": 2, "curve": ")" + curve + "\"}");
    const folder here;
    executor ex;
    const auto finish = [&](trainer& net, sec::pruner& pruning) {
      while (pruning.steps() < steps) {
        net.step(ex, pruning);
      }
      sec::io::save_checkpoint(ex, net.model, pruning, here / "end");
      return here.read("end");
    };

    trainer unbroken(1);
    sec::pruner alone(ex, unbroken.model, given);
    const std::string expected = finish(unbroken, alone);
    const numbers fc = unbroken.read(ex, "fc");
    const numbers head = unbroken.read(ex, "head");
    CHECK(std::count(fc.begin(), fc.end(), 0) + std::count(head.begin(), head.end(), 0) == 34);

    // Neither saving nor converting changes the run.
    trainer saved(1);
    sec::pruner saving(ex, saved.model, given);
    for (int step = 0; step < steps; ++step) {
      sec::io::save_checkpoint(ex, saved.model, saving, here / std::to_string(step));
      CHECK(saving.convert(ex, saved.model).size() == 3);
      saved.step(ex, saving);
    }
    CHECK((finish(saved, saving) == expected));

    for (int step = 0; step < steps; step += thorough ? 1 : 4) {
      CAPTURE(step);
      trainer fresh(100 + step);
      sec::pruner resumed =
          sec::io::checkpoint(here / std::to_string(step)).resume(ex, fresh.model);
      CHECK(resumed.steps() == step);
      CHECK((finish(fresh, resumed) == expected));
      CHECK(same_bits(fresh.read(ex, "fc"), fc));
    }
  }
}

}  // namespace
}  // namespace test
