#include <doctest/doctest.h>

#include <csignal>
#include <numeric>

#include "cli/shell.hpp"

namespace test {
namespace {

std::string one_weight(const std::string& name, const std::vector<float>& values = {1, 2}) {
  return safetensors({{name, "[1," + std::to_string(values.size()) + "]", floats(values)}});
}

std::string shard_file(int number, int count, const std::string& variant = "") {
  return "model" + variant + "-" + std::to_string(number) + "-of-" + std::to_string(count) +
         ".safetensors";
}

/// Shard i holds the tensor "PREFIXi.weight".
void write_sharded(const shell& here, const std::string& folder, int count,
                   const std::string& prefix = "l", const std::string& variant = "") {
  nlohmann::json places;
  for (int i = 1; i <= count; ++i) {
    const std::string name = prefix + std::to_string(i) + ".weight";
    here.write(folder + "/" + shard_file(i, count, variant), one_weight(name));
    places[name] = shard_file(i, count, variant);
  }
  here.write(folder + "/model.safetensors.index" + variant + ".json",
             nlohmann::json{{"weight_map", places}}.dump());
}

std::string listing_of(const shell& here, const std::string& folder) {
  return here.run("cd " + folder + " && find . -type f | cut -c3- | LC_ALL=C sort | xargs").out;
}

TEST_CASE("a shell pattern that matches shards costs none of them") {
  const shell here;
  write_sharded(here, "two", 2);
  here.ok("prune two masked --sparsity 0.5 --masks masks --include l1.weight");
  for (const char* command : {"prune --sparsity 0.5", "quantize --bits 8", "pack", "unpack",
                              "quantize --bits 8 --packed", "apply --masks masks"}) {
    here.refuses("such as \"l2.weight\"; choose another name, or give --force",
                 command + std::string(" two/*.safetensors"));
  }
  write_sharded(here, "four", 4);
  here.refuses("also given four/model-3-of-4.safetensors and 1 more; for a model in shards, name",
               "prune four/*.safetensors --sparsity 0.5");
  here.refuses("name its folder or its index", "inspect two/*.safetensors");
  here.refuses("it is a shard of model.safetensors.index.json",
               "pack two/model-1-of-2.safetensors two/model-1-of-2.safetensors");
  here.refuses("loaders would read it in place of",
               "prune two/model-1-of-2.safetensors two/model.safetensors --sparsity 0.5");
  CHECK(has(here.ok("prune two/*.safetensors --sparsity 0.5 --dry-run"), "a real run would stop"));
  here.ok("prune two/*.safetensors --sparsity 0.5 --force");
  CHECK(here.read("two/model-2-of-2.safetensors") == one_weight("l1.weight", {0, 2}));
}

TEST_CASE("a file is replaced only if it holds the input's tensors, in whichever form") {
  const shell here;
  here.write("in", safetensors({{"a", "[1,2]", floats({1, 2})}, {"b", "[1]", floats({3})}}));
  const std::pair<const char*, std::string> others[] = {
      {"does not open as a safetensors file", "PK\x03\x04, as torch.save writes"},
      {"\"a\" as F32 [1, 3]", one_weight("a", {1, 2, 3})},
      {"\"a\" as F16 [1, 2]", safetensors({{"a", "[1,2]", "1234", "F16"}})}};
  for (const auto& [cause, content] : others) {
    here.write("out", content);
    here.refuses(cause, "prune in out --sparsity 0.5");
  }
  here.write("out", one_weight("a"));  // from before the model gained a tensor
  here.ok("prune in out --sparsity 0.5");
  for (const std::string part : {"c.weight_", "c.parametrizations.weight.original", "c.weight_"}) {
    const bool is_short = part.ends_with('_');
    here.write("normed", safetensors({{part + (is_short ? "g" : "0"), "[1,1]", floats({1})},
                                      {part + (is_short ? "v" : "1"), "[1,2]", floats({1, 2})}}));
    here.ok("prune normed pruned --sparsity 0.5");
  }
  here.write("out", "");
  for (const char* command : {"quantize --bits 4 --packed", "pack --form csr", "unpack",
                              "pack --form bitmask", "prune --sparsity 0.5"}) {
    here.ok(command + std::string(" in out"));
  }
}

TEST_CASE("another training run is not replaced, though a result for it is") {
  const shell here;
  std::vector<float> values(128);
  std::iota(values.begin(), values.end(), 1.0F);
  here.write("epoch1", one_weight("w", values));
  values[127] = -1;
  here.write("epoch2", one_weight("w", values));
  here.refuses("its \"w\" was not made from the input's", "prune epoch* --sparsity 0.25");
  for (const std::string command :
       {"prune --sparsity 0.1", "quantize --bits 16 --packed", "quantize --format fp8"}) {
    here.ok(command + " epoch1 out");
    here.ok(command + " epoch2 out");
  }
  here.ok("quantize epoch2 fine --bits 16");
  here.ok("quantize epoch2 fine --bits 16 --asymmetric");
}

TEST_CASE("arguments in the wrong order do not cost the original") {
  const shell here;
  std::vector<float> values(128);
  std::iota(values.begin(), values.end(), 1.0F);
  const auto model = [&](std::size_t zero_rows) {
    std::vector<float> table = values;
    std::fill_n(table.begin(), 8 * zero_rows, 0.0F);
    return safetensors({{"table", "[16,8]", floats(table)}, {"w", "[16,8]", floats(values)}});
  };
  here.write("dense", model(0));
  here.ok("prune dense pruned --sparsity 0.5");
  here.ok("quantize dense rounded --bits 4");
  here.ok("pack pruned packed");
  for (const std::string command : {"quantize pruned dense --bits 8", "unpack packed dense",
                                    "prune rounded dense --sparsity 0.1"}) {
    here.refuses("was not made from the input's", command);
  }
  values[127] = -1;
  here.write("other", model(1));
  here.refuses("was not made from the input's", "prune dense other --sparsity 0.5");
}

TEST_CASE("another model's folder is refused, and --force leaves nothing of that model") {
  const shell here;
  write_sharded(here, "two", 2);
  write_sharded(here, "other", 2, "x");
  here.write("one/model.safetensors", one_weight("w"));
  here.refuses("\"x1.weight\"", "prune two other --sparsity 0.5");
  here.refuses("\"x1.weight\"", "pack two/model.safetensors.index.json other/i.json");
  write_sharded(here, "out", 3);
  here.write("out/notes", "mine");
  here.refuses("another model's model-1-of-3.safetensors", "prune two out --sparsity 0.5");
  here.refuses("another model's model.safetensors.index.json", "prune one out --sparsity 0.5");
  CHECK(has(here.ok("prune two out --sparsity 0.5 --force"), "removed 3 files of an earlier"));
  CHECK(listing_of(here, "out") ==
        "model-1-of-2.safetensors model-2-of-2.safetensors model.safetensors.index.json notes\n");
  here.ok("prune one out --sparsity 0.5 --force");
  CHECK(listing_of(here, "out") == "model.safetensors notes\n");
  here.ok("pack two out --force");
  CHECK(here.json("inspect out")["tensors"].size() == 2);
}

TEST_CASE("side files replace only their earlier copies") {
  const shell here;
  here.write("m/model.safetensors", one_weight("w"));
  here.write("m/config.json", "{}");
  here.write("m/part/model.safetensors", one_weight("v"));
  here.write("old/config.json", "of a model in another format");
  here.refuses("old/config.json: it is there already, and differs", "pack m old");
  here.ok("pack m out");
  here.write("m/config.json", "{ }");
  here.ok("prune m/part out/part --sparsity 0.5");
  here.ok("pack m out");
  CHECK(here.read("out/config.json") == "{ }");
  here.write("out/part/model.safetensors", one_weight("u"));
  here.refuses("\"u\"", "pack m out");
  write_sharded(here, "two", 2);
  here.refuses("is no shard index", "pack two/model.safetensors.index.json old/config.json");
}

TEST_CASE("masks and plots replace only their like, and gradients are never replaced") {
  const shell here;
  here.write("in", one_weight("w"));
  here.write("other", one_weight("v"));
  here.write("text", "precious");
  for (int run = 0; run < 2; ++run) {
    here.ok("prune in out --sparsity 0.5 --masks masks");
    here.ok("inspect in --plot plot");
  }
  here.refuses("--masks would put masks alone there", "prune in new --sparsity 0.5 --masks other");
  here.refuses("does not open as", "prune in new --sparsity 0.5 --masks text");
  here.refuses("masks of other tensors", "prune other new --sparsity 0.5 --masks masks");
  here.refuses("\"mask/w\"", "prune in masks --sparsity 0.5");
  here.refuses("no SVG picture", "inspect in --plot other");
  here.refuses("would replace an input", "inspect in --plot in --force");
  here.refuses("would replace an input", "prune in new --sparsity 0.5 --masks in --force");
  here.ok("inspect in --plot text --force");
  here.write("m/model.safetensors", one_weight("w"));
  here.write("g/model.safetensors", one_weight("w"));
  here.refuses("would replace an input", "prune m g --sparsity 0.5 --by taylor --grads g --force");
}

TEST_CASE("a checkpoint or a mask file is no input") {
  const shell here;
  std::filesystem::copy(SECATEUR_TEST_DATA "/checkpoint_v1.safetensors", here / "run");
  std::filesystem::copy(SECATEUR_TEST_DATA "/masks_v1.safetensors", here / "masks");
  for (const std::string command :
       {"prune --sparsity 0.5", "quantize --bits 4 --force", "pack", "apply --masks masks"}) {
    here.refuses("run is a secateur checkpoint, and no model", command + " run run");
    here.refuses("checkpoint of masks alone", command + " masks out");
  }
  here.write("in", one_weight("w"));
  here.refuses("holds a model or a checkpoint", "prune in out --sparsity 0.5 --masks run");
  here.ok("inspect run");
}

TEST_CASE("a variant is written under its own names, and other weights are named as left") {
  const shell here;
  write_sharded(here, "m", 2, "l", ".fp16");
  here.write("m/pytorch_model.bin.index.fp16.json", "{}");
  here.write("m/2_Dense/model.safetensors", one_weight("w"));
  here.write("m/checkpoint-500/optimizer.pt", "state");
  for (const std::string out : {"out --dry-run", "out", "out", "m"}) {
    const std::string notes = here.json("prune m " + out + " --sparsity 0.5")["notes"].dump();
    for (const char* name : {"2_Dense/model.safetensors", "checkpoint-500/optimizer.pt",
                             "pytorch_model.bin.index.fp16.json"}) {
      CHECK(has(notes, name));
    }
  }
  CHECK(listing_of(here, "out") ==
        "2_Dense/model.safetensors checkpoint-500/optimizer.pt model.fp16-1-of-2.safetensors "
        "model.fp16-2-of-2.safetensors model.safetensors.index.fp16.json\n");
  CHECK(here.read("out/model.fp16-2-of-2.safetensors") == one_weight("l2.weight", {0, 2}));
  write_sharded(here, "m", 2, "l", ".bf16");
  here.refuses("name the file that you mean", "pack m out");
  here.ok("pack m/model.safetensors.index.bf16.json out/model.safetensors.index.bf16.json");
  CHECK(here.read("out/model.fp16-2-of-2.safetensors") == one_weight("l2.weight", {0, 2}));
}

TEST_CASE("there may be more shards than descriptors") {
  const shell here;
  write_sharded(here, "m", 40);
  for (const std::string command :
       {"prune m m --sparsity 0.5", "quantize m q --bits 8 --packed", "unpack q q", "inspect q"}) {
    CHECK(here.run("ulimit -n 24; secateur " + command).err == "");
  }
  CHECK(here.json("inspect q")["total"]["zeros"] == 40);
}

TEST_CASE("a signal ends one long ranking, and leaves nothing") {
  const shell here;
  std::vector<float> values(std::size_t{1} << 21U);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(i % 1021);
  }
  // FPGM compares each of 262,144 rows with every other, which would take minutes.
  here.write("in", safetensors({{"w", "[262144,8]", floats(values)}}));
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    const result done = here.run(
        "env --default-signal secateur prune in new/out --by fpgm --sparsity 0.5 --threads 1 & "
        "while [ ! -d new ] && kill -0 $!; do sleep 0.01; done; sleep 0.1; kill -" +
        std::to_string(number) +
        " $!; timeout 20 sh -c 'while [ -d new ]; do sleep 0.01; done' || kill -9 $!; wait $!");
    CHECK(done.status == 128 + number);
    CHECK(has(done.err, "interrupted; nothing was written"));
    CHECK(here.run("ls -A").out == "in\n");
  }
}

TEST_CASE("a percentile that is typed as a share is a fault of the command line") {
  const shell here;
  here.write("in", one_weight("w"));
  const result done =
      here.run("secateur quantize in out --bits 8 --observer percentile --percentile 0.999");
  CHECK(done.status == 2);
  CHECK(done.err.starts_with("secateur: --percentile 0.999 would clip"));
  CHECK(has(done.err, "write 99.9\n"));
}

}  // namespace
}  // namespace test
