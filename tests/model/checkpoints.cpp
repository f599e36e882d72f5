#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "model/trainer.hpp"

namespace test {
namespace {

namespace io = sec::io;

/// A run that has had one round, and is accumulating for the next.
void save_example(const std::filesystem::path& path) {
  executor ex;
  trainer net(1);
  sec::pruner pruning(ex, net.model, busy_recipe(R"({"curve": "agp", "end": 6, "every": 3})"));
  for (int step = 0; step < 4; ++step) {
    net.step(ex, pruning);
  }
  io::checkpoint_writer().add(ex, net.model).add(pruning).set_text("epoch", "7").save(path);
}

sec::any_criterion signed_criterion(const char* name) {
  return sec::make_criterion<executor>(name,
                                       [](const auto& in) { return sec::given_scores{in.weight}; });
}

TEST_CASE("a checkpoint of version 1 opens whole, and trains on") {
  const std::filesystem::path kept = SECATEUR_TEST_DATA "/checkpoint_v1.safetensors";
  const io::checkpoint saved(kept);
  CHECK(saved.text("epoch") == "7");
  CHECK(!saved.text("other"));
  CHECK(saved.masks().at("tied").data() == saved.masks().at("head").data());
  executor ex;
  trainer net(2);
  sec::pruner pruning = saved.resume(ex, net.model);
  CHECK((pruning.steps() == 4 && pruning.rewind_point() != nullptr));
  CHECK(mask_text(ex, pruning, "bias") == to_text(saved.masks().at("bias")));

  const auto again = io::safetensors_file::from_bytes(
      io::checkpoint_writer().add(ex, net.model).add(pruning).set_text("epoch", "7").bytes());
  CHECK(std::ranges::equal(again.bytes(), io::safetensors_file(kept).bytes()));
  net.step(ex, pruning);
  net.step(ex, pruning);
  const numbers bias = net.read(ex, "bias");
  CHECK(std::count(bias.begin(), bias.end(), 0) == 4);
}

TEST_CASE("a recipe of version 1 keeps its meaning, however often it is saved") {
  // The first release wrote it after one of two rounds, and went on to these masks.
  const io::checkpoint saved(SECATEUR_TEST_DATA "/recipe_v1.safetensors");
  executor ex;
  sec::snapshot tensors = saved.load_tensors();
  const io::checkpoint again(io::safetensors_file::from_bytes(
      io::checkpoint_writer().add(saved.resume(ex, tensors.view())).bytes()));
  sec::pruner pruning = again.load_pruner();
  CHECK(pruning.recipe_version() == 1);
  pruning.next_round(ex, tensors.view());
  CHECK(mask_text(ex, pruning, "table.weight") ==
        "010001110100011101000111010001110100011101000111");
  CHECK(mask_text(ex, pruning, "faint.weight") == "0000000000000000");
  CHECK(mask_text(ex, pruning, "turned.weight") == "01101010011011001100110000001111");
  CHECK(pruning.convert(ex, tensors.view()).contains("clipped.weight"));  // at the percentile 0.999
}

TEST_CASE("Wanda's sums and a caller's criterion keep their meaning from before statistics") {
  // The input was {1, 5, 1, 10}, and "movement" was the caller's, for the weight's signed value.
  const io::checkpoint saved(SECATEUR_TEST_DATA "/wanda_v1.safetensors");
  CHECK_ERROR("\"movement\" is not the built-in one", saved.load_pruner());
  const sec::criterion_table own{signed_criterion("movement")};
  executor ex;
  sec::snapshot tensors = saved.load_tensors();
  sec::pruner pruning = saved.load_pruner({.criteria = own});
  CHECK(pruning.statistic_for(ex, "fc").sums()[3] == 100);
  pruning.next_round(ex, tensors.view());
  CHECK(mask_text(ex, pruning, "fc") == "01010011");
  CHECK(mask_text(ex, pruning, "own") == "0101");

  const sec::pruner newer(ex, tensors.view(), recipe_of(rule_of(sec::sparsity{0.5}, "movement")));
  const io::checkpoint again(
      io::safetensors_file::from_bytes(io::checkpoint_writer().add(newer).bytes()));
  CHECK((again.load_pruner({.criteria = own}).recipe().rules[0].by == "movement"));
}

TEST_CASE("the checksum is XXH64") {
  const auto hash = [](std::string_view text, std::uint64_t seed) {
    return sec::detail::xxh64(std::as_bytes(std::span(text)), seed);
  };
  CHECK(hash("", 0) == 0xef46db3751d8e999U);
  CHECK(hash("xxhash", 20141025) == 0xb559b98d844e0635U);
  CHECK(hash("Nobody inspects the spammish repetition", 0) == 0xfbcea83c8a378bf1U);
}

TEST_CASE("a changed byte, a cut or a newer version is refused by the file's name") {
  const folder here;
  save_example(here / "good");
  const std::string good = here.read("good");
  const std::size_t header = io::safetensors_file(here / "good").header_bytes().size();
  random source(5);
  for (int i = 0; i < 150; ++i) {
    std::string bad = good;
    const auto at = static_cast<std::size_t>(source.between(0, std::ssize(good) - 1));
    bad[at] = static_cast<char>(bad[at] ^ 1 << source.between(0, 7));
    here.write("bad", i % 10 == 0 ? good.substr(0, at) : bad);
    CAPTURE(at);
    CHECK_ERROR(at >= header && i % 10 != 0 ? "/bad is damaged" : "/bad",
                io::checkpoint(here / "bad"));
  }
  const auto replaced = [&](const std::string& from, const std::string& to) {
    here.write("bad", std::string(good).replace(good.find(from), from.size(), to));
    return io::checkpoint(here / "bad");
  };
  CHECK_ERROR("is damaged", replaced("secateur.checksum", "secateur.checksun"));
  CHECK_ERROR("format version 2; this release reads version 1",
              replaced(R"(version":"1")", R"(version":"2")"));
  here.write("bad", safetensors({}));
  CHECK_ERROR("holds no checkpoint", io::checkpoint(here / "bad"));
}

TEST_CASE("a forged checkpoint is refused before its numbers overflow or claim memory") {
  const folder here;
  save_example(here / "good");
  const io::safetensors_file good(here / "good");
  const auto load_with = [&](const std::map<std::string, nlohmann::json>& changes) {
    io::metadata text = good.metadata();
    auto state = nlohmann::json::parse(text.at(sec::detail::pruner_key));
    for (const auto& [place, value] : changes) {
      state.at(nlohmann::json::json_pointer(place)) = value;
    }
    text[sec::detail::pruner_key] = state.dump();
    const std::string bytes =
        io::safetensors_bytes(good.tensors(), sec::detail::sealed(good.tensors(), text));
    return io::checkpoint(io::safetensors_file::from_bytes(bytes)).load_pruner();
  };
  const auto wide = nlohmann::json::array({std::int64_t{3} << 55, 8});
  CHECK(load_with({}).steps() == 4);
  CHECK_ERROR("its recipe has version 3", load_with({{"/recipe/version", 3}}));
  CHECK_ERROR("but must have 2 for each of", load_with({{"/tensors/2/shape", wide}}));
  CHECK_ERROR("more than 2^60 elements",
              load_with({{"/tensors/1/shape", wide}, {"/tensors/2/shape", wide}}));
  CHECK_ERROR("but must have 32768 for each of",
              load_with({{"/recipe/rules/0/quantize_activations/bins", 16384}}));
  CHECK_ERROR(R"(has tensor "conv" twice)", load_with({{"/tensors/1/name", "conv"}}));
  for (const std::string entry : {"taylor~1fc", "weights~1fc"}) {
    CHECK_ERROR("a count from 0 to 2^56",
                load_with({{"/counts/" + entry + "/batches", INT64_MAX}}));
  }
}

TEST_CASE("a checkpoint that does not fit the model is refused by name, and nothing changes") {
  const folder here;
  save_example(here / "f");
  const io::checkpoint saved(here / "f");
  executor ex;
  const auto refuses = [&](const std::string& cause, const auto& change) {
    trainer net(2);
    const numbers before = net.read(ex, "conv");
    change(net, net.model.at("head"));
    CHECK_ERROR(cause, saved.resume(ex, net.model));
    CHECK(net.read(ex, "conv") == before);
    CHECK(net.generator == 2);
  };
  refuses("[2, 16] but tensor \"head\" has shape [4, 8]",
          [](trainer& net, sec::model_tensor& head) {
            head.values = net.own("x", tensor(numbers(32), {4, 8}));
          });
  refuses("tensor \"head\": it is float16 [2, 16] but", [](trainer& net, sec::model_tensor& head) {
    head.values = net.own("x", tensor(numbers(32), {2, 16}, sec::dtype::float16));
  });
  refuses(R"(state "momentum" of tensor "head": it is float32 [1])", [](trainer& net, auto& head) {
    head.state.at("momentum") = net.own("x", tensor({0}, {1}));
  });
  refuses("has no state \"variance\"",
          [](trainer&, auto& head) { head.state.emplace("variance", head.values); });
  refuses("optimizer_state off", [](trainer&, auto& head) { head.state.clear(); });
  refuses("they are apart", [](trainer&, auto& head) { head.state.at("momentum") = head.values; });
  refuses("has no tensor \"new\"", [](trainer& net, auto&) { net.add("new", {1}, {1}); });

  network part;
  part.add("bias", numbers(8, 5), {8});
  saved.restore(ex, part.model, {.optimizer_state = false});
  CHECK(part.read(ex, "bias")[7] == saved.tensors().at("bias").values.view()[7]);
}

TEST_CASE("a saved recipe finds the caller's own criterion in the table") {
  executor ex;
  network net;
  net.add("w", {-4, 3, -2, 1}, {2, 2});
  const sec::criterion_table own{signed_criterion("signed")};
  const auto given = io::parse_recipe(R"({"rules": [{"by": "signed", "sparsity": 0.5}]})", own);
  const folder here;
  io::save_checkpoint(ex, net.model, sec::pruner(ex, net.model, given), here / "f");
  const io::checkpoint saved(here / "f");
  CHECK_ERROR("rule 1: there is no criterion \"signed\"", saved.resume(ex, net.model));
  saved.resume(ex, net.model, {.criteria = own}).step(ex, net.model);
  CHECK(net.read(ex, "w") == numbers{0, 3, 0, 1});

  sec::recipe twice = given;
  twice.rules.push_back(rule_of(
      sec::sparsity{0.5}, sec::make_criterion<executor>(
                              "signed", [](const auto& in) { return sec::level{in.weight}; })));
  CHECK_ERROR("another criterion is called \"signed\"", sec::plan_for(net.model, twice));
  CHECK_ERROR("has tensor \"w\" already",
              io::checkpoint_writer().add(ex, net.model).add(ex, net.model));
}

TEST_CASE("the scales of every grid come back bit for bit, however extreme") {
  executor ex;
  const folder here;
  for (const std::string grid :
       {R"("bits": 16, "scale_dtype": "float16", "symmetric": false)", R"("signed": false)",
        R"("format": "fp8_e5m2", "scale_dtype": "bfloat16")", R"("format": "mxfp4")",
        R"("format": "mxfp8_e4m3")", R"("format": "nvfp4")"}) {
    for (const double size : {0.0, 1e-42, 1.0, 3e38}) {
      CAPTURE(grid);
      CAPTURE(size);
      network net;
      const sec::any_tensor w = net.add("w", {size, -size / 3, 0, size / 1e6}, {2, 2}).values;
      sec::pruner pruning(ex, net.model,
                          io::parse_recipe(R"({"rules": [{"quantize": {)" + grid + "}}]}"));
      pruning.forward(ex, "w", w, net.own("before", tensor(numbers(4), {2, 2})));
      io::save_checkpoint(ex, net.model, pruning, here / "f");
      sec::pruner again = io::checkpoint(here / "f").load_pruner();
      again.evaluate(ex, "w", w, net.own("after", tensor(numbers(4), {2, 2})));
      CHECK(same_bits(net.read(ex, "after"), net.read(ex, "before")));
    }
  }
}

TEST_CASE("whenever the writer is killed, the old checkpoint or a new one opens") {
  const folder here;
  sec::cpu ex{{.threads = 1}};
  std::vector<std::int32_t> values(200'000);
  sec::model tensors;
  tensors.add("generation", sec::tensor_view{values.data(), {values.size()}});
  const auto save = [&](std::int32_t generation) {
    std::fill(values.begin(), values.end(), generation);
    io::checkpoint_writer().add(ex, tensors).save(here / "f");
  };
  const auto start = std::chrono::steady_clock::now();
  save(0);
  const auto one_save = std::chrono::steady_clock::now() - start;
  random source(11);
  std::int32_t latest = 0;
  for (int i = 0; i < 40; ++i) {
    const pid_t writer = ::fork();
    REQUIRE(writer >= 0);
    if (writer == 0) {
      for (std::int32_t generation = latest + 1;; ++generation) {
        save(generation);
      }
    }
    std::this_thread::sleep_for(one_save * 3 * source.uniform());
    ::kill(writer, SIGKILL);
    ::waitpid(writer, nullptr, 0);
    io::checkpoint(here / "f").restore(ex, tensors);
    CHECK(values[0] >= std::exchange(latest, values[0]));
    CHECK(std::count(values.begin(), values.end(), latest) == std::ssize(values));
  }
}

}  // namespace
}  // namespace test
