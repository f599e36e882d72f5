#include <doctest/doctest.h>

#include <secateur/io/mask_file.hpp>
#include <secateur/io/model_writer.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

namespace io = sec::io;

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::span<const std::byte> bytes_of(const std::string& text) {
  return std::as_bytes(std::span(text));
}

io::safetensors_file open(const std::string& content) {
  const folder here;
  here.write("f", content);
  return io::safetensors_file(here / "f");
}

TEST_CASE("unaligned, empty, scalar and foreign tensors are all read") {
  const auto file = open(safetensors({{"z", "[3]", "abc", "U8"},
                                      {"w", "[1,2]", raw<float>({1.5, -2})},
                                      {"empty", "[0,18446744073709551615]", ""},
                                      {"scalar", "[]", raw<double>({7}), "F64"},
                                      {"nibbles", "[1,1,1,1,1,1,1,1,4]", "xy", "F4"}}));
  CHECK(file.tensors().size() == 5);
  CHECK(file.tensors()[0].name == "empty");
  CHECK(file.tensors()[0].size() == 0);
  CHECK(file.find("w")->view()[1] == -2);
  CHECK(file.find("scalar")->view()[0] == 7);
  CHECK(text_of(file.find("nibbles")->bytes) == "xy");
  CHECK(file.find("missing") == nullptr);
  CHECK(file.metadata() == io::metadata{{"format", "pt"}});
  CHECK_ERROR("\"z\" is U8", file.find("z")->view());
  CHECK(open(with_header(" {\"__metadata__\":null}  ")).tensors().empty());
}

TEST_CASE("a damaged file is refused with the cause") {
  const std::string good = safetensors({{"w", "[2]", "12345678"}});
  const auto described = [](const std::string& fields, const std::string& data) {
    return with_header(R"({"w":{"dtype":"U8",)" + fields + "}}", data);
  };
  CHECK_ERROR("is empty", open(""));
  for (std::size_t size = 1; size < good.size(); ++size) {
    CHECK_ERROR("is truncated", open(good.substr(0, size)));
  }
  CHECK_ERROR("1 bytes after its last tensor", open(good + "x"));
  CHECK_ERROR("not a JSON object", open(with_header("{\"\xff\":1}")));
  CHECK_ERROR("not a JSON object", open(with_header(std::string(100000, '['))));
  CHECK_ERROR("\"k\" is not a string", open(with_header(R"({"__metadata__":{"k":1}})")));
  CHECK_ERROR("unknown dtype \"I4\"", open(safetensors({{"w", "[2]", "1", "I4"}})));
  CHECK_ERROR("not the size of F32 [3]", open(safetensors({{"w", "[3]", "12345678"}})));
  CHECK_ERROR("not the size", open(safetensors({{"w", "[4294967296,4294967296]", ""}})));
  CHECK_ERROR("has no data_offsets", open(described(R"("shape":[1])", "a")));
  CHECK_ERROR("malformed", open(described(R"("shape":[-1],"data_offsets":[0,1])", "a")));
  CHECK_ERROR("follows a gap", open(described(R"("shape":[1],"data_offsets":[1,2])", "ab")));
  CHECK_ERROR("overlaps",
              open(with_header(R"({"a":["U8",[2],[0,2]],"b":["U8",[1],[1,2]]})", "ab")));
}

TEST_CASE("the try_ forms give back the error that the others throw") {
  const folder here;
  const std::string good = safetensors({{"w", "[2]", "12345678"}});
  here.write("good", good);
  here.write("cut", good.substr(0, 20));
  CHECK(io::safetensors_file::try_open(here / "good")->find("w")->size() == 2);
  CHECK(io::safetensors_file::try_from_bytes(good)->find("w")->size() == 2);
  for (const char* name : {"cut", "missing", "."}) {
    const auto refused = io::safetensors_file::try_open(here / name);
    REQUIRE(!refused);
    CHECK_ERROR(refused.error().what(), io::safetensors_file(here / name));
  }
  CHECK(io::safetensors_file::try_from_bytes("", "it").error().cause() == "it is empty");
}

TEST_CASE("a key that is given twice must mean one thing") {
  const std::string a = R"("a":["U8",[2],[0,2]])";
  CHECK(open(with_header("{" + a + "," + a + "}", "xy")).tensors().size() == 1);
  CHECK_ERROR("two descriptions", open(with_header("{" + a + R"(,"a":["I8",[2],[0,2]]})", "xy")));
  CHECK_ERROR("two descriptions",
              open(with_header("{" + a + R"(,"\u0061":["U8",[2],[2,4]]})", "wxyz")));
  CHECK_ERROR("has shape twice", open(with_header(R"({"a":{"shape":[],"shape":[]}})")));
  CHECK_ERROR("two values", open(with_header(R"({"__metadata__":{"k":"a","k":"b"}})")));
  CHECK_ERROR("given twice", open(with_header(R"({"__metadata__":{},"__metadata__":{}})")));
}

TEST_CASE("random damage gives an error or a file whose tensors lie within it") {
  const std::string good = safetensors({{"a", "[2,1]", "12345678"}, {"b", "[3]", "abc", "U8"}});
  random source(1);
  for (int i = 0; i < 1500; ++i) {
    std::string content = good;
    content[source.between(0, std::ssize(good) - 1)] =
        source.chance(0.5) ? static_cast<char>(source.between('0', '9'))
                           : static_cast<char>(source.between(0, 255));
    const std::string message = error_from([&] {
      const auto file = open(content);
      for (const io::stored_tensor& tensor : file.tensors()) {
        CHECK(content.find(text_of(tensor.bytes)) != std::string::npos);
      }
    });
    CHECK((message == "no error" || message.starts_with("secateur: ")));
  }
}

TEST_CASE("the writer aligns tensors, and the reader gives back what was written") {
  const folder here;
  const float values[] = {1, 2, 3, 4, 5, 6};
  const std::string odd = "abc";
  io::write_safetensors(here / "f",
                        {{"a", "U8", {3}, bytes_of(odd)},
                         io::stored_tensor::of("b\"\n", sec::tensor_view{values, {2, 3}})},
                        {{"key", "value"}});
  const io::safetensors_file file(here / "f");
  CHECK(file.find("b\"\n")->view().as<const float>()(1, 2) == 6);
  CHECK(text_of(file.find("a")->bytes) == odd);
  CHECK(file.metadata().at("key") == "value");

  const auto before = here.snapshot();
  const io::stored_tensor a{"a", "U8", {3}, bytes_of(odd)};
  CHECK_ERROR("\"a\" is taken", io::write_safetensors(here / "f", {a, a}));
  CHECK_ERROR("not the size", io::write_safetensors(here / "f", {{"a", "U8", {4}, a.bytes}}));
  CHECK_ERROR("not UTF-8", io::write_safetensors(here / "f", {a}, {{"k", "\xff"}}));
  CHECK_ERROR("contiguous", io::stored_tensor::of("t", sec::tensor_view{values, {2, 3}, {1, 2}}));
  CHECK(here.snapshot() == before);
}

TEST_CASE("an index is checked against its shards, and cannot leave its folder") {
  const folder here;
  here.write("m/1", safetensors({{"a", "[1]", "1234"}}));
  here.write("m/2", safetensors({{"a", "[1]", "1234"}, {"b", "[1]", "1234"}}));
  const auto open_index = [&](const std::string& map) {
    here.write("m/i.json", R"({"weight_map":)" + map + "}");
    return io::safetensors_model(here / "m/i.json");
  };
  CHECK(open_index(R"({"b":"2"})").tensors().size() == 2);
  CHECK_ERROR("which lacks it", open_index(R"({"b":"1"})"));
  CHECK_ERROR("\"a\" is in two shards", open_index(R"({"a":"1","b":"2"})"));
  CHECK_ERROR("No such file", open_index(R"({"a":"3"})"));
  CHECK_ERROR("inside the model's folder", open_index(R"({"a":"x/../../m/1"})"));
  CHECK_ERROR("inside the model's folder",
              open_index(R"({"a":")" + (here / "m/1").string() + "\"}"));
  CHECK_ERROR("weight_map", open_index("[]"));
  CHECK_ERROR("not valid JSON", open_index("{"));
}

TEST_CASE("no link takes an index out of its folder, except as in a download cache") {
  const folder here;
  const std::string shard = safetensors({{"a", "[1]", "1234"}});
  for (const char* name : {"snapshots/main/sub/own", "snapshots/main/.hidden", "blobs/1", "secret",
                           "snapshots/main2/1"}) {
    here.write(name, shard);
  }
  const char* const links[][2] = {{"inside", "sub/own"},    {"cached", "../../blobs/1"},
                                  {"out", "../../secret"},  {"near", "../main2/1"},
                                  {"twice", "out"},         {"above", "../.."},
                                  {"store", "../../blobs"}, {"loop", "loop"}};
  for (const auto& [name, target] : links) {
    std::filesystem::create_symlink(target, here / "snapshots/main" / name);
  }
  std::filesystem::create_directory_symlink("snapshots/main", here / "latest");
  const auto open_shard = [&](const std::string& name) {
    here.write("latest/i.json", R"({"weight_map": {"a": ")" + name + "\"}}");
    return io::safetensors_model(here / "latest/i.json");
  };
  for (const char* name : {"sub/own", "./sub//own", "inside", "cached"}) {
    CHECK(open_shard(name).tensors().size() == 1);
  }
  for (const char* name : {"out", "near", "twice", "above/secret", "store/1"}) {
    CHECK_ERROR("a link leads out of it", open_shard(name));
  }
  for (const char* name : {"", ".", "../../secret", ".hidden", R"(inside\u0000)"}) {
    CHECK_ERROR("inside the model's folder", open_shard(name));
  }
  CHECK_ERROR("symbolic links", open_shard("loop"));
}

TEST_CASE("a model is written again without reading or writing through links that lead out") {
  const folder here;
  here.write("secret", "key");
  here.write("blobs/1", safetensors({{"a", "[1]", "1234"}}));
  here.write("blobs/2", R"({"weight_map": {"a": "sub/shard"}})");
  here.write("blobs/3", "{}");
  here.write("snapshots/main/words/list", "");
  std::filesystem::create_directory(here / "snapshots/main/sub");
  const char* const links[][2] = {{"sub/shard", "../../../blobs/1"},
                                  {"model.safetensors.index.json", "../../blobs/2"},
                                  {"config.json", "../../blobs/3"},
                                  {"notes", "../../secret"}};
  for (const auto& [name, target] : links) {
    std::filesystem::create_symlink(target, here / "snapshots/main" / name);
  }
  const io::safetensors_model model(here / "snapshots/main");
  const auto write = [&](const std::string& target) {
    io::file_batch batch;
    io::model_writer writer(batch, model, here / target);
    writer.finish();
    batch.commit();
    return writer.skipped_links();
  };
  CHECK(write("copy") == std::vector<std::filesystem::path>{"notes"});
  CHECK(here.read("copy/config.json") == "{}");
  CHECK(here.read("copy/sub/shard") == here.read("blobs/1"));
  CHECK_FALSE(std::filesystem::exists(here / "copy/notes"));
  for (const std::string name : {"sub", "words"}) {
    std::filesystem::create_directory(here / name);
    std::filesystem::create_directory_symlink("../blobs", here / name / name);
    const auto before = here.snapshot();
    CHECK_ERROR("a link leads out of the folder", write(name));
    CHECK((here.snapshot() == before));
  }
}

TEST_CASE("a message is one line of text, whatever names and paths it quotes") {
  CHECK_ERROR(R"(tensor "\u001b]0;\u0007\u009b\u202e\u000a" has no dtype)",
              open(with_header(R"({"\u001b]0;\u0007\u009b\u202e\n": {}})")));
  CHECK_ERROR("caf\u00e9\\xff\\u000d", io::safetensors_file("caf\u00e9\xff\r"));
}

TEST_CASE("a batch that fails at its last rename puts back the files before it") {
  const folder here;
  here.write("old", "before");
  const std::string content = "after";
  {
    io::file_batch batch;
    for (const char* name : {"old", "deep/er/new", "blocked"}) {
      batch.add(here / name, bytes_of(content));
    }
    std::filesystem::create_directory(here / "blocked");
    CHECK_ERROR("cannot replace", batch.commit());
  }
  CHECK(here.snapshot() == std::map<std::string, std::string>{{"blocked", ""}, {"old", "before"}});
}

TEST_CASE("a model writer takes each tensor whole or not at all") {
  const folder here;
  here.write("in", safetensors({{"b", "[4]", "1234", "U8"}, {"a", "[2]", "56", "U8"}}));
  const io::safetensors_model model(here / "in");
  const std::string piece = "xy";
  io::file_batch batch;
  io::model_writer writer(batch, model, here / "out");
  writer.append("b", bytes_of(piece));
  CHECK_ERROR("was given 2 of its 4 bytes", writer.finish());
  writer.append("b", bytes_of(piece));
  CHECK_ERROR("room for 2 more", writer.append("b", bytes_of(piece)));
  writer.finish();
  batch.commit();
  CHECK(here.read("out") == safetensors({{"b", "[4]", "xyxy", "U8"}, {"a", "[2]", "56", "U8"}}));
}

TEST_CASE("a mask file of version 1 opens, with a checksum or without") {
  const std::filesystem::path kept = SECATEUR_TEST_DATA "/masks_v1.safetensors";
  const io::safetensors_file file(kept);
  const io::named_masks masks = io::read_masks(file);
  CHECK(masks.at("fc.weight").shape() == sec::shape{2, 5});
  CHECK(to_text(masks.at("fc.weight")) == "0000011111");
  CHECK(to_text(masks.at("fc.bias")) == "01");
  const folder here;
  io::write_masks(here / "f", masks);
  const io::safetensors_file sealed(here / "f");
  CHECK(to_text(io::read_masks(sealed).at("fc.weight")) == "0000011111");
  CHECK(sealed.metadata().contains("secateur.checksum"));

  const auto read = [&](const io::metadata& text) {
    io::write_safetensors(here / "f", file.tensors(), text);
    const io::safetensors_file changed(here / "f");
    return io::read_masks(changed).size();
  };
  io::metadata text = file.metadata();
  CHECK_ERROR("holds no masks", read({}));
  text["mask/fc.weight"] = "[2, 50]";
  CHECK_ERROR("not the size of a mask of shape [2, 50]", read(text));
  text["secateur.version"] = "2";
  CHECK_ERROR("format version 2", read(text));
}

}  // namespace
}  // namespace test
