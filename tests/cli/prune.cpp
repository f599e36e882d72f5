#include <cmath>

#include "cli/shell.hpp"

namespace test {
namespace {

/// Two layers, with a vector and an integer matrix that must pass through.
std::string model(const std::vector<float>& a = {1, -2, 3, -4, 8, 7, -6, 5},
                  const std::vector<float>& bias = {9, 9},
                  const std::vector<float>& b = {10, 40, 30, 20}) {
  return safetensors({{"steps", "[1,3]", "abc", "I8"},
                      {"b.weight", "[2,2]", floats(b)},
                      {"a.weight", "[2,4]", floats(a)},
                      {"a.bias", "[2]", floats(bias)}});
}

std::string pruned(const std::string& options) {
  const shell here;
  here.write("in", model());
  here.write("grads", safetensors({{"a.weight", "[2,4]", floats({9, 9, 9, 9, 0, 0, 1, 1})},
                                   {"b.weight", "[2,2]", raw<double>({9, 0, 0, 9}), "F64"}}));
  here.ok("prune in out " + options);
  CHECK(here.read("in") == model());
  return here.read("out");
}

TEST_CASE("each scope and pattern zeroes the right weights, and every other byte passes through") {
  CHECK(pruned("--sparsity 0.5") == model({0, 0, 0, 0, 8, 7, -6, 5}, {9, 9}, {0, 40, 30, 0}));
  CHECK(pruned("--sparsity 50% --threads 3") == pruned("--sparsity .5"));
  CHECK(pruned("--sparsity 0") == model());
  CHECK(pruned("--sparsity 50% --scope row") ==
        model({0, 0, 3, -4, 8, 7, 0, 0}, {9, 9}, {0, 40, 30, 0}));
  CHECK(pruned("--sparsity 50% --scope row --axis -1") ==
        model({0, 0, 0, 0, 8, 7, -6, 5}, {9, 9}, {0, 40, 30, 0}));
  CHECK(pruned("--sparsity 50% --scope global") == model({0, 0, 0, 0, 8, 7, 0, 0}));
  CHECK(pruned("--pattern 2:4") == model({0, 0, 3, -4, 8, 7, 0, 0}));
  CHECK(pruned("--pattern 1:2 --axis 0") ==
        model({0, 0, 0, 0, 8, 7, -6, 5}, {9, 9}, {0, 40, 30, 0}));
}

TEST_CASE("channel criteria take the bias with the channel, on axis 0 only") {
  const std::string expected = model({0, 0, 0, 0, 8, 7, -6, 5}, {0, 9}, {0, 0, 30, 20});
  CHECK(pruned("--sparsity 0.5 --by l1") == expected);
  CHECK(pruned("--sparsity 0.5 --by fpgm") == expected);
  CHECK(pruned("--sparsity 0.5 --by L2") ==
        model({0, 0, 0, 0, 8, 7, -6, 5}, {0, 9}, {10, 40, 0, 0}));
  CHECK(pruned("--sparsity 0.5 --by l1 --scope global") == expected);  // no layer is emptied
  CHECK(pruned("--sparsity 0.5 --by l1 --axis 1") ==
        model({0, 0, 3, -4, 0, 0, -6, 5}, {9, 9}, {0, 40, 0, 20}));
  CHECK(pruned("--sparsity 0.5 --by l1 --exclude '*.bias'") ==
        model({0, 0, 0, 0, 8, 7, -6, 5}, {9, 9}, {0, 0, 30, 20}));
}

TEST_CASE("a bias of another length is left alone, with a note") {
  const shell here;
  here.write("in",
             safetensors({{"c.weight", "[2,1]", floats({1, 2})}, {"c.bias", "[1]", floats({5})}}));
  CHECK(has(here.ok("prune in out --sparsity 0.5 --by l1"), "Note: c.bias is F32 [1]"));
  CHECK(here.read("out").ends_with(floats({0, 2, 5})));
}

TEST_CASE("taylor ranks by weight times gradient, by element or by channel") {
  CHECK(pruned("--sparsity 0.5 --by taylor --grads grads") ==
        model({1, -2, 3, -4, 0, 0, 0, 0}, {9, 9}, {10, 0, 0, 20}));
  CHECK(pruned("--sparsity 0.5 --by taylor --grads grads --axis 0") ==
        model({1, -2, 3, -4, 0, 0, 0, 0}, {9, 0}, {0, 0, 30, 20}));
}

TEST_CASE("globs narrow the default, and a full name adds a vector") {
  const std::string only_b = model({1, -2, 3, -4, 8, 7, -6, 5}, {9, 9}, {0, 40, 30, 0});
  CHECK(pruned("--sparsity 0.5 --include 'b*'") == only_b);
  CHECK(pruned("--include '*' --exclude 'a.*' --sparsity 0.5") == only_b);
  CHECK(pruned("--sparsity 0.5 --include a.bias --include 'b*'") ==
        model({1, -2, 3, -4, 8, 7, -6, 5}, {0, 9}, {0, 40, 30, 0}));
}

TEST_CASE("the report gives sparsity and the share of the squared norm kept") {
  const shell here;
  here.write("in", model());
  const std::string table = here.ok("prune in out --sparsity 0.5");
  CHECK(has(table, "a.weight  [2, 4]     50.0%      85.3%\n"));
  CHECK(has(table, "Pruned 6 of 12 weights in 2 tensors; left 2 tensors unchanged."));
  const auto report = here.json("prune out out --sparsity 0.25");
  CHECK(report["tensors"][1]["name"] == "b.weight");
  CHECK(report["total"]["pruned"] == 3);
  CHECK(report["total"]["sparsity"] == 0.5);
  CHECK(report["total"]["norm_kept"] == 1);
}

TEST_CASE("tensors longer than the buffer, of 16 bits, or of more than 8 axes are pruned") {
  const shell here;
  std::vector<std::uint16_t> values(1'500'003);
  std::vector<std::uint16_t> expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<std::uint16_t>(0x3c00 + i % 3);
    expected[i] = i % 3 == 0 ? 0 : values[i];
  }
  const auto file = [](const std::vector<std::uint16_t>& data) {
    return safetensors({{"h", "[3,500001]", raw(data), "F16"},
                        {"b", "[1,1,1,1,1,1,1,3,500001]", raw(data), "BF16"},
                        {"e", "[0,4]", ""}});
  };
  here.write("in", file(values));
  here.ok("prune in out --sparsity 0.3333333333");
  CHECK((here.read("out") == file(expected)));
}

TEST_CASE("--masks holds the packed bits of every tensor that was changed") {
  const shell here;
  here.write("in", model());
  here.ok("prune in out --sparsity 0.5 --by l1 --masks bits");
  const auto report = here.json("inspect bits");
  CHECK(report["metadata"]["mask/a.weight"] == "[2, 4]");
  CHECK(report["tensors"][0]["name"] == "mask/a.bias");
  CHECK(here.read("bits").ends_with("\x02\xf0\x0c"));
}

TEST_CASE("a file is pruned in place, keeps its mode, and a link's target is left alone") {
  const shell here;
  here.write("blob", model());
  std::filesystem::permissions(here / "blob", std::filesystem::perms(0640));
  std::filesystem::create_symlink("blob", here / "link");
  here.ok("prune link link --sparsity 0.5");
  CHECK(here.read("blob") == model());
  here.ok("prune blob ./blob --sparsity 0.5");
  CHECK(here.read("blob") == pruned("--sparsity 0.5"));
  CHECK(here.read("link") == here.read("blob"));
  CHECK(std::filesystem::status(here / "blob").permissions() == std::filesystem::perms(0640));
  CHECK(here.snapshot().size() == 2);
}

TEST_CASE("shards and folders come out as shards and folders") {
  const shell here;
  const std::string index =
      R"({"weight_map": {"a.weight": "1.safetensors", "a.bias": "2.safetensors"}})";
  here.write("m/model.safetensors.index.json", index);
  here.write("m/1.safetensors", safetensors({{"a.weight", "[2,1]", floats({1, 2})}}));
  here.write("m/2.safetensors", safetensors({{"a.bias", "[2]", floats({3, 4})}}));
  for (const char* name : {"config.json", "pool/config.json", "pytorch_model.bin", ".git/HEAD"}) {
    here.write(std::string("m/") + name, name);
  }
  const auto check_shards = [&](const std::string& where) {
    CHECK(here.read(where + "/1.safetensors").ends_with(floats({0, 2})));
    CHECK(here.read(where + "/2.safetensors").ends_with(floats({0, 4})));
  };
  const std::string options = " --sparsity 0.5 --by l1";

  CHECK(has(here.ok("prune m/ new/folder" + options), "Note: pytorch_model.bin"));
  check_shards("new/folder");
  CHECK(here.run("cd new/folder && find . -type f | LC_ALL=C sort | xargs").out ==
        "./1.safetensors ./2.safetensors ./config.json ./model.safetensors.index.json "
        "./pool/config.json\n");
  here.ok("prune m/model.safetensors.index.json other/i.json" + options);
  check_shards("other");
  CHECK(here.read("other/i.json") == index);
  CHECK(here.run("cd other && secateur prune i.json i.json --sparsity 1").status == 0);
  CHECK(here.read("other/1.safetensors").ends_with(floats({0, 0})));

  here.refuses("would replace those of the input",
               "prune m/model.safetensors.index.json m/b.json" + options);
  here.refuses("must be a shard index",
               "prune m/model.safetensors.index.json o.safetensors" + options);
  here.refuses("must be a folder", "prune m o.safetensors" + options);
  here.refuses("must be a safetensors file", "prune m/1.safetensors other" + options);
  here.write("stale/model.safetensors", model());
  here.refuses("another model's model.safetensors", "prune m stale" + options);

  here.ok("prune m m/inner" + options);
  here.ok("prune m m/inner" + options);
  CHECK_FALSE(std::filesystem::exists(here / "m/inner/inner"));
  here.ok("prune m m" + options);
  check_shards("m");
  CHECK(here.read("m/pytorch_model.bin") == "pytorch_model.bin");
}

TEST_CASE("bad files get one line, and what was at OUT stays whole") {
  const shell here;
  here.write("out", "precious");
  const auto refuses_file = [&](const std::string& cause, const std::string& content) {
    here.write("in", content);
    here.refuses(cause, "prune in out --sparsity 0.5 --force");
  };
  refuses_file("is truncated", model().substr(0, model().size() - 1));
  refuses_file("pickle", std::string("PK\x03\x04\0\0\x08\x08\0\0\0\0", 12));
  refuses_file("pickle", "\x80\x02\x8a\x0al\xfc\x9c\x46\xf9 j\xa8P\x19.");
  refuses_file("Git LFS pointer",
               "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
  refuses_file("not a safetensors file", "<!DOCTYPE html><html></html>");
  refuses_file("no F16, BF16, F32 or F64 weights", safetensors({{"q", "[1,1]", "x", "I8"}}));
  refuses_file("tensor \"b.weight\" has a NaN at index 2",
               model({1, 2, 3, 4, 5, 6, 7, 8}, {1, 2}, {1, 2, NAN, 4}));
  for (const char* options : {"--by fpgm", "--scope global", "--scope row --masks new/bits"}) {
    here.refuses("\"b.weight\" has a NaN at index 2",
                 std::string("prune in out --sparsity 0.5 --force ") + options);
  }
  here.refuses("No such file", "prune absent out --sparsity 0.5");
  here.write("two/a.safetensors", model());
  here.write("two/b.safetensors", model());
  here.refuses("name the file", "prune two elsewhere --sparsity 0.5");
}

TEST_CASE("a write that fails leaves no trace") {
  const shell here;
  here.write("m/model.safetensors",
             safetensors({{"w", "[100,100]", floats(std::vector(10000, 1.0F))}}));
  here.write("out", "precious");
  here.refuses("cannot write out: File too large",
               "prune m/model.safetensors out --sparsity 0.5 --force", "ulimit -f 8; ");
  here.refuses("File too large", "prune m new/m --sparsity 0.5", "ulimit -f 8; ");
  here.refuses("File too large", "prune m m --sparsity 0.5", "ulimit -f 8; ");
  REQUIRE(here.run("mkfifo pipe").status == 0);
  here.refuses("not a regular file", "prune m/model.safetensors pipe --sparsity 0.5");
  here.refuses("not a regular file", "inspect pipe");
}

TEST_CASE("options that make no sense are refused by name") {
  const shell here;
  here.write("in", model());
  here.write("grads", safetensors({{"a.weight", "[8]", floats(std::vector(8, 1.0F))}}));
  const std::pair<const char*, const char*> cases[] = {
      {"--sparsity 0.5, --pattern", ""},
      {"such as 0.5 or 50%", "--sparsity 50"},
      {"such as 0.5 or 50%", "--sparsity 0,5"},
      {"such as 0.5 or 50%", "--sparsity nan"},
      {"such as 0.5 or 50%", "--sparsity %"},
      {"such as 2:4", "--pattern 5:4"},
      {"excludes", "--pattern 2:4 --sparsity 0.5"},
      {"whole channels", "--pattern 2:4 --by l1"},
      {"--by", "--sparsity 0.5 --by l3"},
      {"--threads", "--sparsity 0.5 --threads 0"},
      {"no effect", "--sparsity 0.5 --axis 1"},
      {"\"a.weight\" of shape [2, 4] has no axis 2", "--sparsity 0.5 --by l1 --axis 2"},
      {"go together", "--sparsity 0.5 --by taylor"},
      {"its gradient is F32 [8]", "--sparsity 0.5 --by taylor --grads grads"},
      {"no gradient for tensor \"b.weight\"",
       "--sparsity 0.5 --by taylor --grads grads --include 'b*'"},
      {"--include 'c*' matches no tensor", "--sparsity 0.5 --include 'a*' --include 'c*'"},
      {"--exclude 'weight' matches no tensor", "--sparsity 0.5 --exclude weight"},
      {"full name", "--sparsity 0.5 --include '*.bias'"},
      {"leaves no tensor", "--sparsity 0.5 --exclude '*'"},
      {"would replace an input", "--sparsity 0.5 --masks ./in"},
      {"twice", "--sparsity 0.5 --masks ./out"}};
  for (const auto& [cause, options] : cases) {
    here.refuses(cause, std::string("prune in out ") + options);
  }
  here.refuses("give a command", "");
  CHECK(has(here.ok("prune --help"), "--sparsity"));
}

TEST_CASE("a terminal gets a progress bar") {
  const shell here;
  here.write("in", model());
  const result done = here.run("script -qec 'secateur prune in out --sparsity 0.5' log </dev/null");
  CHECK(has(done.out, "[..............................] 0% a.weight"));
}

TEST_CASE("inspect counts zeros of either sign, and names stay text everywhere") {
  const shell here;
  here.write("in", safetensors({{R"(<a>&\n\u001b[2J)", "[2,2]", floats({0, -0.0F, 0, 1})},
                                {"n", "[1]", "x", "U8"}}));
  const std::string table = here.ok("inspect in --plot p.svg");
  CHECK(has(table, R"(<a>&\u000a\u001b[2J  F32    [2, 2]     75.0%)"));
  CHECK(has(here.read("p.svg"), R"(>&lt;a&gt;&amp;\u000a\u001b[2J</text>)"));
  CHECK(has(here.read("p.svg"), "width='360'"));
  const auto report = here.json("inspect in");
  CHECK(report["tensors"][0]["name"] == "<a>&\n\x1b[2J");
  CHECK(report["tensors"][0]["zeros"] == 3);
  CHECK(report["tensors"][1]["sparsity"].is_null());
  here.refuses("would replace an input", "inspect in --plot in");
}

TEST_CASE("no command passes a name's control characters on, in a report or in an error") {
  const shell here;
  const std::string name = R"(]]>'\"\u001b[2J\u009b\u202e\r\uffff.weight)";
  here.write("in", safetensors({{name, "[2,2]", floats({1, 2, 3, 4})}}));
  here.write("bad", safetensors({{name, "[1,1]", floats({NAN})}}));
  const auto is_plain = [](const std::string& text) {
    return std::ranges::all_of(text, [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); });
  };
  for (const std::string command :
       {"inspect in --plot p.svg", "prune in out --sparsity 0.5 --masks m",
        "apply in out --masks m", "quantize in out --bits 8", "pack out packed",
        "unpack packed out"}) {
    CAPTURE(command);
    CHECK(is_plain(here.ok(command)));
    const std::string json = here.ok(command + " --json");
    CHECK(is_plain(json));
    CHECK(nlohmann::json::accept(json));
  }
  CHECK(is_plain(here.read("p.svg")));
  CHECK(has(here.read("p.svg"), R"(]]&gt;'"\u001b[2J\u009b\u202e\u000d\uffff.weight</text>)"));
  here.refuses(R"(\u001b[2J\u009b\u202e\u000d)", "prune bad out --sparsity 0.5");
}

TEST_CASE("a device that cannot be used is refused by name") {
  const shell here;
  here.write("in", safetensors({{"w", "[1,2]", floats({1, 2})}}));
  for (const std::string device : {"gpu", "cuda:", "cuda:-1", "cuda:0x"}) {
    here.refuses("give cpu, cuda or cuda:N", "prune in out --sparsity 0.5 --device " + device);
  }
  here.refuses(SECATEUR_HAS_CUDA ? "no GPU" : "built without CUDA",
               "prune in out --sparsity 0.5 --device cuda:99");
}

TEST_CASE("the scales of weights that are quantized already are left alone") {
  const shell here;
  const std::vector<entry> codes = {{"l.weight", "[2,2]", "abcd", "F8_E4M3"},
                                    {"l.weight_scale_inv", "[1,2]", floats({1, 2})}};
  const auto beside = [&](const std::vector<float>& other) {
    return safetensors({codes[0], codes[1], {"m.upscale", "[1,2]", floats(other)}});
  };
  here.write("in", beside({1, 2}));
  here.ok("prune in out --sparsity 0.5");
  CHECK(here.read("out") == beside({0, 2}));
  here.write("in", safetensors(codes));
  here.refuses("has no F16, BF16, F32 or F64 weights", "quantize in out --bits 4");
}

TEST_CASE("a bias that is included by name still goes with its channel") {
  const shell here;
  const auto layer_of = [](const std::vector<float>& bias, const std::vector<float>& weight) {
    return safetensors({{"c.bias", "[2]", floats(bias)}, {"c.weight", "[2,1]", floats(weight)}});
  };
  here.write("in", layer_of({9, 1}, {1, 2}));
  here.ok("prune in out --sparsity 0.5 --by l1 --include c.weight --include c.bias");
  CHECK(here.read("out") == layer_of({0, 1}, {0, 2}));
  here.refuses("is a vector", "prune in out --sparsity 0.5 --scope row --include c.bias");
}

TEST_CASE("nothing is overwritten, hidden or left behind in silence") {
  const shell here;
  for (const char* name : {"m/model.safetensors", "grads"}) {
    here.write(name, safetensors({{"w", "[1,2]", floats({1, 2})}}));
  }
  here.refuses("OUT grads would replace an input",
               "prune m/model.safetensors grads --sparsity 0.5 --by taylor --grads grads");
  here.refuses("take it for the model", "prune m out --sparsity 0.5 --masks out/model.safetensors");
  here.refuses("give a command", "prun m out");
  CHECK(here.run("mkdir words && ln -s ../words m/tokenizer").status == 0);
  CHECK(has(here.ok("prune m out --sparsity 0.5"), "Note: tokenizer is a link"));
}

}  // namespace
}  // namespace test
