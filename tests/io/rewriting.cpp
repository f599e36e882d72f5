#include <doctest/doctest.h>

#include <secateur/io/file_content.hpp>
#include <secateur/io/model_families.hpp>
#include <secateur/io/overwriting.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

// What a program of its own can ask of the calls under the command. tests/cli has the rest.

namespace test {
namespace {

std::span<const std::byte> spelled(std::string_view text) { return std::as_bytes(std::span(text)); }

std::string text_in(const secateur::io::safetensors_model& model, const char* name) {
  const std::span<const std::byte> bytes = model.find(name)->bytes;
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

struct two_shards : folder {
  two_shards() {
    write("m/1", safetensors({{"a", "[4]", "1234", "U8"}, {"b", "[2]", "56", "U8"}}));
    write("m/2", safetensors({{"c", "[1]", "7", "U8"}, {"d", "[1]", "8", "U8"}}));
    write("m/notes", "old");
    write("m/model.safetensors.index.json", R"({"metadata": {"total_size": 8},
        "weight_map": {"a": "1", "b": "1", "c": "2", "d": "2"}})");
  }
};

TEST_CASE("a model writer that changes tensors keeps each in its file, and the index follows") {
  const two_shards here;
  const secateur::io::safetensors_model model(here / "m");
  std::int64_t counted = 0;
  for (const bool dry_run : {true, false}) {
    secateur::io::file_batch batch;
    secateur::io::model_writer writer(batch, model, here / "out", {true, dry_run, {"notes"}});
    writer.append("a", spelled("ab"));
    writer.replace("b", {{"d", "U8", {3}, spelled("xyz")}, {"e", "I16", {1}, spelled("uv")}});
    writer.append("a", spelled("cd"));
    writer.replace("d", {});
    writer.replace_later("c", [] { return std::vector{std::byte{'k'}}; });
    writer.write_file("notes", "new");
    CHECK_ERROR("no tensor \"b\" left to replace", writer.replace("b", {}));
    CHECK_ERROR("with room for", writer.append("c", spelled("k")));
    writer.finish();
    writer.finish();
    batch.commit();
    CHECK(std::filesystem::exists(here / "out") == !dry_run);
    counted += writer.file_bytes();
  }
  CHECK(counted == 2 * std::ssize(here.read("out/1") + here.read("out/2")));
  const secateur::io::safetensors_model made(here / "out");
  CHECK(made.tensors().size() == 4);
  CHECK(text_in(made, "a") + text_in(made, "c") + text_in(made, "d") + text_in(made, "e") ==
        "abcdkxyzuv");
  CHECK(made.files()[0].find("d") != nullptr);
  CHECK(here.read("out/notes") == "new");
  CHECK(here.read("out/model.safetensors.index.json").find("\"total_size\": 10") !=
        std::string::npos);
}

TEST_CASE("a model writer refuses changes that would not make a model") {
  const two_shards here;
  const secateur::io::safetensors_model model(here / "m");
  const auto before = here.snapshot();
  const auto write = [&](bool changes_tensors,
                         const std::function<void(secateur::io::model_writer&)>& change) {
    secateur::io::file_batch batch;
    secateur::io::model_writer writer(batch, model, here / "m", {changes_tensors});
    change(writer);
    writer.finish();
    batch.commit();
  };
  CHECK_ERROR("without changes_tensors", write(false, [](auto& to) { to.replace("a", {}); }));
  CHECK_ERROR("\"c\" is taken",
              write(true, [](auto& to) { to.replace("a", {{"c", "U8", {1}, spelled("x")}}); }));
  CHECK_ERROR("has 1 bytes",
              write(true, [](auto& to) { to.replace("a", {{"x", "U8", {2}, spelled("x")}}); }));
  CHECK_ERROR("has 3 bytes", write(true, [](auto& to) {
                to.replace_later("a", [] { return std::vector<std::byte>(3); });
              }));
  CHECK_ERROR("given 1 of its 4", write(true, [](auto& to) { to.append("a", spelled("x")); }));
  CHECK((here.snapshot() == before));
}

TEST_CASE("a model writer does not relabel a packed format that it cannot read") {
  const folder here;
  const secateur::io::stored_tensor one{"a", "U8", {1}, spelled("x")};
  secateur::io::write_safetensors(here / "newer", {one}, {{"secateur.packed.version", "2"}});
  const secateur::io::safetensors_model model(here / "newer");
  secateur::io::file_batch batch;
  CHECK_ERROR("version 2", secateur::io::model_writer(batch, model, here / "out", {true}));
}

TEST_CASE("another model makes way only by force") {
  const two_shards here;
  here.write("out/model.safetensors", safetensors({{"z", "[1]", "0", "U8"}}));
  const secateur::io::safetensors_model model(here / "m");
  CHECK(content_of(model.files()[0]) == secateur::io::file_content::plain);
  CHECK(would_replace(model, here / "m", secateur::io::safetensors_model(here / "m/2")));
  CHECK(!would_replace(model, here / "out", model));
  secateur::io::file_batch batch;
  CHECK_ERROR("or give force = true to remove", make_way(batch, model, here / "out"));
  CHECK(make_way(batch, model, here / "out", {}, {true}) ==
        std::vector{here / "out/model.safetensors"});
  secateur::io::model_writer(batch, model, here / "out").finish();
  batch.commit();
  CHECK(!std::filesystem::exists(here / "out/model.safetensors"));
  CHECK(here.read("out/1") == here.read("m/1"));
}

TEST_CASE("a tensor has the family of the innermost part that holds it") {
  const folder here;
  const auto family_of = [&](const std::string& config, const char* tensor) {
    here.write("config.json", config);
    return std::string(secateur::io::model_families(here / "model.safetensors").of(tensor));
  };
  const std::string nested = R"({"text_config": {"model_type": "llama", "limit": [Infinity]},
      "decoder": {"head_config": {"model_type": "inner"}, "model_type": "gpt2"},
      "model_type": "whole"})";
  CHECK(family_of(nested, "model.language_model.up.weight") == "llama");
  CHECK(family_of(nested, "decoder.h.0.weight") == "gpt2");
  CHECK(family_of(nested, "decoder.head.weight") == "inner");
  CHECK(family_of("\xef\xbb\xbf" + nested, "encoder.weight") == "whole");
  CHECK(family_of(nested + ",", "encoder.weight").empty());
  CHECK(family_of("[1]", "encoder.weight").empty());
}

}  // namespace
}  // namespace test
