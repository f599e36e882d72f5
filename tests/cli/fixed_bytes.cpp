#include <bit>
#include <cstdint>
#include <initializer_list>

#include "cli/shell.hpp"

// The command's output for fixed models must not change by a byte. The other tests say whether it
// is right; a digest here changes only with a result that the changelog lists.

namespace test {
namespace {

/// Integer arithmetic alone, so that every platform makes the same model.
std::string drawn_values(std::uint64_t& state, int count, bool is_bfloat) {
  std::string bytes;
  for (int i = 0; i < count; ++i) {
    int sum = 0;
    for (int term = 0; term < 3; ++term) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      sum += static_cast<int>(state >> 44U) - (1 << 19);
    }
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(sum) / 4194304.0F);
    bytes += is_bfloat ? raw<std::uint16_t>({static_cast<std::uint16_t>(bits >> 16U)})
                       : raw<std::uint32_t>({bits});
  }
  return bytes;
}

/// Two shards, so that the index is written too.
void write_fixed_model(const folder& here, const std::string& path, std::uint64_t seed,
                       bool is_bfloat) {
  struct tensor {
    const char* name;
    const char* shape;
    int count;
  };
  std::string places;
  const auto shard = [&](const std::string& file, std::initializer_list<tensor> tensors) {
    std::vector<entry> entries;
    for (const tensor& one : tensors) {
      entries.push_back({one.name, one.shape, drawn_values(seed, one.count, is_bfloat),
                         is_bfloat ? "BF16" : "F32"});
      places += (places.empty() ? "\"" : ", \"") + entries.back().name + "\": \"" + file + '"';
    }
    here.write(path + "/" + file, safetensors(entries));
  };
  shard("1.safetensors", {{"model.embed_tokens.weight", "[12,32]", 384},
                          {"model.up_proj.weight", "[16,64]", 1024},
                          {"model.up_proj.bias", "[16]", 16},
                          {"model.down_proj.weight", "[16,32]", 512},
                          {"model.norm.weight", "[16]", 16}});
  shard("2.safetensors", {{"model.conv.weight", "[8,32,2,2]", 1024},
                          {"model.conv.bias", "[8]", 8},
                          {"model.normed.weight_g", "[4,1,1]", 4},
                          {"model.normed.weight_v", "[4,32,2]", 256},
                          {"model.mlp.experts.gate_up_proj", "[3,16,32]", 1536},
                          {"model.mlp.experts.down_proj", "[3,32,8]", 768}});
  here.write(path + "/model.safetensors.index.json",
             R"({"metadata": {"total_size": 0}, "weight_map": {)" + places + "}}");
  here.write(path + "/config.json", R"({"model_type": "mixtral"})");
}

/// FNV-1a, of the names and contents of the files in `out`.
std::uint64_t digest_of_output(const folder& here, std::uint64_t hash) {
  std::vector<std::string> names;
  for (const auto& file : std::filesystem::directory_iterator(here / "out")) {
    names.push_back(file.path().filename().string());
  }
  std::sort(names.begin(), names.end());
  for (const std::string& name : names) {
    for (const std::string& text : {name, here.read("out/" + name)}) {
      for (const char byte : text) {
        hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3U;
      }
    }
  }
  return hash;
}

struct fixed_run {
  std::uint64_t digest;  ///< Of the output for float32, and then for bfloat16.
  const char* line;
};

void check_fixed_runs(std::initializer_list<fixed_run> runs) {
  const shell models[2];
  for (const bool is_bfloat : {false, true}) {
    const shell& here = models[is_bfloat ? 1 : 0];
    write_fixed_model(here, "in", 1, is_bfloat);
    write_fixed_model(here, "grads", 2, is_bfloat);
    here.write("scales", is_bfloat ? "bf16" : "f32");
    here.write("mixed", R"({"rules": [
        {"global": 0.6, "max_sparsity": 0.7, "quantize": {"bits": 4, "per": "group:8"}},
        {"names": "*.conv.weight", "by": "l2", "sparsity": 0.4, "multiple_of": 2},
        {"names": "*.experts.*", "pattern": "2:4", "quantize": {"bits": 8, "observer": "mse"}},
        {"names": "*.embed*", "exclude": true}]})");
    here.write("coupled", R"({"rules": [
        {"names": "model.[ud]*_proj.weight", "by": "l1", "sparsity": 0.5},
        {"names": "*.conv.weight", "by": "taylor", "unit": "block:2x4", "sparsity": 0.3}],
        "couplings": [{"names": ["model.[ud]*_proj.weight", "model.norm.weight"]}]})");
    const std::string scales = R"("scale_dtype": ")" + here.read("scales") + '"';
    std::string schemes = R"({"rules": [
        {"names": "*.up_proj.weight", "quantize": {"bits": 4, "per": "group:16", )";
    schemes.append(scales).append(R"(}},
        {"names": "*.down_proj.weight", "quantize": {"bits": 8, )");
    here.write("schemes", schemes.append(scales).append("}}]}"));
  }
  for (const fixed_run& run : runs) {
    std::uint64_t digest = 0xcbf29ce484222325U;
    for (const shell& here : models) {
      const result done = here.run("rm -rf out a b && secateur " + std::string(run.line));
      REQUIRE_MESSAGE(done.status == 0, std::string(run.line), ": ", done.err);
      digest = digest_of_output(here, digest);
    }
    CHECK_MESSAGE(digest == run.digest, std::string(run.line));
  }
}

// clang-format off

TEST_CASE("prune writes the bytes that it always has") {
  check_fixed_runs({
      {0x1682af48d6628db9, "prune in out --sparsity 0.5 --masks out/masks"},
      {0xd5a77e243117bd3d, "prune in out --sparsity 0.3 --scope row"},
      {0x418074d28f58b1b8, "prune in out --sparsity 0.3 --scope row --axis 1"},
      {0x5c01905815629975, "prune in out --sparsity 0.7 --scope global --masks out/masks"},
      {0xba5ce37ec07ddc56, "prune in out --sparsity 0.7 --scope global --exclude '*normed*'"},
      {0x12b031083db82d4e, "prune in out --sparsity 0.995 --scope global --exclude '*normed*'"},
      {0x84191a9ef1e47869, "prune in out --pattern 2:4"},
      {0x97da54ba10956a38, "prune in out --pattern 1:3 --axis 0"},
      {0xcfc543cafda745d2, "prune in out --by l1 --sparsity 0.5 --masks out/masks"},
      {0xa563e70929e95f54, "prune in out --by l1 --sparsity 0.4 --scope global"},
      {0x982ea56e40da1989, "prune in out --by l2 --sparsity 0.25 --axis 1"},
      {0xd99dd27c5eaa32ab, "prune in out --by l2 --sparsity 0.6 --scope global"},
      {0xe37d898751dad924,
       "prune in out --by l2 --sparsity 0.5 --include model.embed_tokens.weight"},
      {0x21b134ca46f2586a, "prune in out --by fpgm --sparsity 0.5 --masks out/masks"},
      {0x277f3fbbe2e104d6, "prune in out --by fpgm --sparsity 0.3 --scope global"},
      {0x293951c6b198eb97, "prune in out --by taylor --grads grads --sparsity 0.5"},
      {0xc56a0691840e8f73, "prune in out --by taylor --grads grads --sparsity 0.5 --scope row"},
      {0x3b0e4858c1e38c46, "prune in out --by taylor --grads grads --sparsity 0.5 --scope global"},
      {0x8374af4d9803a92a, "prune in out --by taylor --grads grads --sparsity 0.5 --axis 0"},
      {0x8d15261cae84d14f, "prune in out --by taylor --grads grads --pattern 2:4"},
      {0xc1b8322fc078eab4, "prune in out --recipe mixed --masks out/masks"},
      {0xd5f057cbab15a2e9, "prune in out --recipe coupled --grads grads"},
      {0x6c0753f42e3d7f42,
       "prune in a --by l1 --sparsity 0.5 --masks b && secateur apply in out --masks b"},
  });
}

TEST_CASE("quantize writes the bytes that it always has") {
  check_fixed_runs({
      {0x08bc55564833c14a, "quantize in out --bits 8"},
      {0xe498b136525fcda4, "quantize in out --bits 3 --per tensor --asymmetric"},
      {0x9a8d405df77bc672, "quantize in out --bits 4 --per group:8 --scale-dtype f16"},
      {0xbcf10bb4019cf556, "quantize in out --bits 4 --observer percentile --percentile 95"},
      {0x0e78733910b943e1,
       "quantize in out --bits 4 --observer mse --per group:32 --include '*up_proj.weight'"},
      {0xc5d68cb1e181dcf7,
       "quantize in out --bits 6 --observer entropy --per tensor --include '*.conv.*'"},
      {0x198d761c3b3841c3, "quantize in out --format fp8"},
      {0xe5cbdd3ef1066606, "quantize in out --format mxfp4"},
      {0xc2293a99941e72bf, "quantize in out --format nvfp4"},
      {0x7e7678cadcf22c35, "quantize in out --recipe mixed"},
      {0xebd92293b54f84cc, "quantize in out --recipe mixed --packed"},
      {0xa4d157ee25a3bdc8, "quantize in out --bits 5 --asymmetric --packed"},
      {0x27829f58fcb78034, "quantize in out --format nvfp4 --packed"},
      {0xa55588f9bc3c9b4f,
       "prune in a --sparsity 0.8 && secateur quantize a out --bits 8 --packed"},
  });
}

TEST_CASE("pack, unpack and export write the bytes that they always have") {
  check_fixed_runs({
      {0xab296e80385554ab, "prune in a --sparsity 0.6 && secateur pack a out"},
      {0xec40019b8643c485, "prune in a --sparsity 0.9 && secateur pack a out --form csr --exact"},
      {0xfc2aa74abbc31d2f,
       "prune in a --pattern 2:4 --axis -1 --include '*_proj*' && secateur pack a out"},
      {0xfe163578ea9edcc6,
       "prune in a --sparsity 0.6 && secateur pack a b && secateur unpack b out"},
      {0x1ba0bf80b1f49718,
       "quantize in a --bits 4 --packed && secateur unpack a out --exclude '*.conv.*'"},
      {0x9764df7bc433aeab,
       "quantize in a --bits 4 --per group:8 --scale-dtype $(cat scales) --packed && "
       "secateur export a out --format compressed-tensors"},
      {0x4241de6253996a34,
       "quantize in a --recipe schemes --packed && "
       "secateur export a out --format compressed-tensors"},
  });
}

// clang-format on

}  // namespace
}  // namespace test
