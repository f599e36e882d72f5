#include <doctest/doctest.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <functional>
#include <thread>

#include <secateur/io/detail/files/spool_file.hpp>
#include <secateur/io/model_writer.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/tensor.hpp"

namespace test {
namespace {

/// What the calls below, which stand in for the C library's in this program, make of a file system.
struct mishaps {
  int countdown = -1;  ///< The call at which `happen` runs.
  std::function<bool()> happen;
  bool has_links = true;
  bool syncs = true;
} file_system;

template <class... Arguments>
int system_call(long number, Arguments... arguments) {
  const bool is_due = file_system.countdown == 0;
  file_system.countdown -= file_system.countdown >= 0 ? 1 : 0;
  if (is_due && !file_system.happen()) {
    errno = EIO;
    return -1;
  }
  return number == SYS_fsync && !file_system.syncs
             ? 0
             : static_cast<int>(::syscall(number, arguments...));
}

}  // namespace
}  // namespace test

extern "C" {
int mkdirat(int folder, const char* name, mode_t mode) noexcept {
  return test::system_call(SYS_mkdirat, folder, name, mode);
}
int renameat(int from, const char* old_name, int to, const char* new_name) noexcept {
  return test::system_call(SYS_renameat2, from, old_name, to, new_name, 0);
}
int unlinkat(int folder, const char* name, int flags) noexcept {
  return test::system_call(SYS_unlinkat, folder, name, flags);
}
int fsync(int file) { return test::system_call(SYS_fsync, file); }
int linkat(int from, const char* old_name, int to, const char* new_name, int flags) noexcept {
  errno = EPERM;
  return test::file_system.has_links
             ? test::system_call(SYS_linkat, from, old_name, to, new_name, flags)
             : -1;
}
int access(const char* name, int mode) noexcept {
  return test::file_system.has_links || !std::string_view(name).starts_with("/proc/")
             ? ::faccessat(AT_FDCWD, name, mode, 0)
             : -1;
}
}

namespace test {
namespace {

using file_contents = std::map<std::string, std::string>;

/// Spares a test the wait for the disk, and ends its mishaps.
class quick_disk {
 public:
  quick_disk() {
    file_system.syncs = false;
    if (::access("/dev/shm", W_OK) == 0) {
      ::setenv("TMPDIR", "/dev/shm", 1);
    }
  }
  ~quick_disk() {
    file_system = mishaps();
    ::setenv("TMPDIR", before_.c_str(), 1);
  }

 private:
  std::filesystem::path before_ = std::filesystem::temp_directory_path();
};

void add_text(sec::io::file_batch& batch, const std::filesystem::path& path,
              const std::string& text) {
  batch.add(path, std::as_bytes(std::span(text)));
}

/// Runs a job in another process, which is killed at this call. False if it gets to its end.
bool is_killed_at(int call, const std::function<void()>& job) {
  const pid_t child = ::fork();
  if (child == 0) {
    file_system.countdown = call;
    file_system.happen = [] { return std::raise(SIGKILL) == 0; };
    ::_exit(error_from(job) == "no error" ? 0 : 1);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  REQUIRE((WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 0));
  return WIFSIGNALED(status);
}

/// Three shards with one byte each, of which one is in a subfolder and one is a link.
class counting_model : public folder {
 public:
  counting_model() {
    write("m/model.safetensors.index.json", R"({"weight_map": {"a": "a", "b": "in/b", "c": "c"}})");
    write("m/a", safetensors({{"a", "[1]", "0", "U8"}}));
    write("m/in/b", safetensors({{"b", "[1]", "0", "U8"}}));
    write("blobs/c", safetensors({{"c", "[1]", "0", "U8"}}));
    std::filesystem::create_symlink("../blobs/c", *this / "m/c");
  }

  /// Adds 1 to each, in place, so that doing it twice shows.
  void count() const {
    const sec::io::safetensors_model model(*this / "m");
    sec::io::file_batch batch;
    sec::io::model_writer writer(batch, model, *this / "m");
    for (const sec::io::stored_tensor& tensor : model.tensors()) {
      const std::byte next[] = {static_cast<std::byte>(std::to_integer<int>(tensor.bytes[0]) + 1)};
      writer.append(tensor.name, next);
    }
    add_text(batch, *this / "log", "done");
    batch.commit();
  }

  [[nodiscard]] std::string counts(const std::string& name = "m") const {
    const sec::io::safetensors_model model(*this / name);
    std::string text;
    for (const sec::io::stored_tensor& tensor : model.tensors()) {
      text += static_cast<char>(tensor.bytes[0]);
    }
    return text;
  }

  /// What a loader sees that knows of no journal. Empty if it finds no model.
  [[nodiscard]] std::string raw_counts() const {
    return std::filesystem::exists(*this / "m/model.safetensors.index.json")
               ? std::string{read("m/a").back(), read("m/in/b").back(), read("m/c").back()}
               : "";
  }

  [[nodiscard]] bool has_hidden_files() const {
    return std::ranges::any_of(snapshot(), [](const auto& one) {
      return one.first.find(".secateur") != std::string::npos;
    });
  }

  /// Kills a writer as soon as its first shard is new, or its index too.
  void break_off(bool at_the_index = false) const {
    REQUIRE(is_killed_at(-1, [&] {
      file_system.countdown = 0;
      file_system.happen = [&] {
        file_system.countdown = 0;
        const bool is_time = at_the_index ? raw_counts() == "111" : read("m/a").back() == '1';
        return !is_time || std::raise(SIGKILL) == 0;
      };
      count();
    }));
  }
};

TEST_CASE("wherever a writer is killed, its model is all old or all new, and a rerun clears up") {
  const quick_disk disk;
  for (const bool has_links : {true, false}) {
    file_system.has_links = has_links;
    int undone = 0;
    bool stood = false;
    for (int call = 0;; ++call) {
      CAPTURE(call);
      const counting_model here;
      if (!is_killed_at(call, [&] { here.count(); })) {
        break;
      }
      const std::string raw = here.raw_counts();
      CHECK((raw.empty() || raw == "000" || raw == "111"));
      const std::string seen = here.counts();
      CHECK((seen == "111" || (seen == "000" && !stood)));
      stood = seen == "111";
      CHECK(std::filesystem::is_symlink(here / "m/c") == !stood);
      undone += raw.empty() ? 1 : 0;
      here.count();
      CHECK(here.raw_counts() == (stood ? "222" : "111"));
      CHECK(here.read("blobs/c").back() == '0');
      CHECK_FALSE(here.has_hidden_files());
    }
    CHECK(undone >= 4);
    CHECK(stood);
  }
}

TEST_CASE("wherever the writer of one file is killed, the file is whole, and the next clears up") {
  const quick_disk disk;
  const folder here;
  const auto save = [&](const std::string& name, const std::string& text) {
    sec::io::file_batch batch;
    add_text(batch, here / name, text);
    batch.commit();
  };
  for (const bool has_links : {true, false}) {
    file_system.has_links = has_links;
    save("file", "old");
    for (int call = 0; is_killed_at(call, [&] { save("file", "new"); }); ++call) {
      const std::string text = here.read("file");
      CHECK((text == "old" || text == "new"));
      save("other", "");
      CHECK(here.snapshot() == file_contents{{"file", text}, {"other", ""}});
    }
    CHECK(here.read("file") == "new");
  }
}

TEST_CASE("writers of single files share a folder at every point") {
  const quick_disk disk;
  for (int call = 0; call < 4; ++call) {
    const folder here;
    sec::io::file_batch first;
    add_text(first, here / "first", "1");
    file_system.countdown = call;
    file_system.happen = [&] {
      sec::io::file_batch second;
      add_text(second, here / "second", "2");
      second.commit();
      return true;
    };
    first.commit();
    CHECK(here.snapshot() == file_contents{{"first", "1"}, {"second", "2"}});
  }
}

TEST_CASE("undoing can itself be killed at any point") {
  const quick_disk disk;
  for (int call = 0;; ++call) {
    const counting_model here;
    here.break_off(true);
    REQUIRE(here.raw_counts() == "111");
    const bool is_killed = is_killed_at(call, [&] { static_cast<void>(here.counts()); });
    const std::string raw = here.raw_counts();
    CHECK((raw.empty() || raw == "000" || raw == "111"));
    CHECK(here.counts() == "000");
    if (!is_killed) {
      CHECK(call > 5);
      break;
    }
  }
}

TEST_CASE("whichever call fails, a batch is done whole or says that it is not") {
  const quick_disk disk;
  for (int call = 0; file_system.countdown < 0; ++call) {
    const counting_model here;
    file_system.happen = [] { return false; };
    file_system.countdown = call;
    const bool is_done = error_from([&] { here.count(); }) == "no error";
    const int left = std::exchange(file_system.countdown, -1);
    CHECK(here.raw_counts() == (is_done ? "111" : "000"));
    file_system.countdown = left;
  }
}

TEST_CASE("a half-replaced model is undone in a copy of its folder, and for one shard") {
  const quick_disk disk;
  const counting_model here;
  here.break_off();
  using enum std::filesystem::copy_options;
  std::filesystem::copy(here / "m", here / "copy", recursive | copy_symlinks);
  CHECK(here.counts("copy") == "000");
  CHECK(here.counts("m/a") == "0");
  CHECK(here.raw_counts() == "000");
}

TEST_CASE("undoing leaves a file that was put there since") {
  const quick_disk disk;
  const counting_model here;
  here.break_off();
  here.write("m/a", safetensors({{"a", "[1]", "7", "U8"}}));
  CHECK(here.counts() == "700");
}

TEST_CASE(
    "a journal reaches nothing outside its folder, and removes no file that it does not know") {
  const quick_disk disk;
  const auto open_with = [](const std::string& record) {
    const counting_model here;
    here.write("m/.git/config", "mine");
    std::filesystem::create_directory_symlink("../blobs", here / "m/door");
    const file_contents before = here.snapshot();
    here.write("m/.secateur-journal/old.0", "planted");
    here.write("m/.secateur-journal/list",
               (record.empty() ? "d 0 " + (here / "planted").string() : record) + '\0');
    std::string said = error_from([&] { return here.counts(); });
    std::filesystem::remove_all(here / "m/.secateur-journal");
    CHECK((here.snapshot() == before));
    return said;
  };
  for (const char* record :
       {"", "d 0 ../planted", "d 0 in/../../planted", "d 0 .git/hook", "d 0 ", "x 0 a", "d a"}) {
    CHECK(open_with(record).find("is damaged or names a file outside") != std::string::npos);
  }
  CHECK(open_with("d 0 door/planted").find("cannot be undone") != std::string::npos);
  for (const char* record : {"a 0 a", "r 0 a", "d 0 a"}) {
    CHECK(open_with(record) == "no error");
  }
}

TEST_CASE("a writer clears away nothing of a live one's") {
  const quick_disk disk;
  file_system.has_links = false;
  const folder here;
  sec::io::file_batch slow;
  add_text(slow, here / "slow", "1");
  CHECK_FALSE(here.snapshot().empty());
  CHECK_FALSE(is_killed_at(-1, [&] {
    sec::io::file_batch quick;
    add_text(quick, here / "quick", "2");
    quick.commit();
  }));
  slow.commit();
  CHECK(here.snapshot() == file_contents{{"quick", "2"}, {"slow", "1"}});
}

TEST_CASE("a reader waits for a live writer, and undoes none of its steps") {
  const quick_disk disk;
  const counting_model here;
  std::string seen;
  std::thread reader;
  file_system.countdown = 0;
  file_system.happen = [&] {
    if (here.read("m/a").back() == '0') {
      file_system.countdown = 0;
    } else {
      reader = std::thread([&] { seen = here.counts(); });
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return true;
  };
  here.count();
  reader.join();
  CHECK(seen == "111");
  CHECK_FALSE(here.has_hidden_files());
}

TEST_CASE("files have no names while they are written, where the file system can do that") {
  const folder here;
  if (sec::detail::open_unnamed(AT_FDCWD, (here / "").c_str()).get() >= 0) {
    sec::io::file_batch batch;
    add_text(batch, here / "file", "1");
    sec::detail::spool_file spool(here / "file");
    CHECK(here.snapshot().empty());
  }
}

TEST_CASE("a batch writes more files than there are descriptors, in any order, and keeps modes") {
  const quick_disk disk;
  const folder here;
  here.write("0", "old");
  std::filesystem::permissions(here / "0", std::filesystem::perms::owner_read);
  CHECK_FALSE(is_killed_at(-1, [&] {
    const rlimit few{40, 40};
    ::setrlimit(RLIMIT_NOFILE, &few);
    sec::io::file_batch batch;
    std::vector<sec::io::file_batch::file*> files(100);
    for (std::size_t i = 0; i < files.size(); ++i) {
      files[i] = &batch.add(here / std::to_string(i));
      files[i]->write(0, std::as_bytes(std::span("#", 1)));
    }
    for (std::size_t i = 0; i < files.size(); ++i) {
      const std::string text = std::to_string(i);
      files[i]->write(1, std::as_bytes(std::span(text)));
    }
    batch.commit();
  }));
  file_contents expected;
  for (int i = 0; i < 100; ++i) {
    expected[std::to_string(i)] = "#" + std::to_string(i);
  }
  CHECK(here.snapshot() == expected);
  CHECK(std::filesystem::status(here / "0").permissions() == std::filesystem::perms::owner_read);
}

TEST_CASE("a cancelled batch leaves no trace, and one that has committed says so") {
  const folder here;
  sec::io::file_batch batch;
  add_text(batch, here / "new/file", "1");
  CHECK(batch.cancel());
  CHECK_ERROR("cancelled", add_text(batch, here / "new/other", "2"));
  CHECK_ERROR("cancelled", batch.commit());
  CHECK(here.snapshot().empty());
  sec::io::file_batch done;
  add_text(done, here / "file", "1");
  done.commit();
  CHECK_FALSE(done.cancel());
  CHECK(here.snapshot() == file_contents{{"file", "1"}});
}

TEST_CASE("a folder's model is found under the names that loaders give to variants") {
  const auto chosen_from = [](const std::vector<std::string>& names) {
    const folder here;
    for (const std::string& name : names) {
      here.write(name, "");
    }
    return sec::detail::model_in_folder(here / "").filename().string();
  };
  const std::string unet = "diffusion_pytorch_model";
  const std::vector<std::string> folders[] = {
      {"model.fp16.safetensors", "masks.safetensors", "config.json"},
      {"model.safetensors.index.fp16.json", "model.fp16-00001-of-00002.safetensors",
       "model.fp16-00002-of-00002.safetensors", "adapter.safetensors"},
      {"model.safetensors", "model.fp16.safetensors"},
      {unet + ".safetensors", unet + ".fp16.safetensors", unet + ".safetensors.index.bf16.json"},
      {unet + ".safetensors.index.json", unet + ".safetensors.index.fp16.json"},
      {unet + ".safetensors.fp16.index.json", unet + "-00001-of-00002.fp16.safetensors",
       unet + "-00002-of-00002.fp16.safetensors"}};
  for (const std::vector<std::string>& names : folders) {
    CHECK(chosen_from(names) == names[0]);
  }
  CHECK_ERROR("both model.bf16.safetensors and model.safetensors.index.fp16.json; name the file",
              chosen_from({"model.bf16.safetensors", "model.safetensors.index.fp16.json"}));
  CHECK_ERROR("name one of the folders in it that do: unet, vae",
              chosen_from({"model_index.json", "unet/" + unet + ".safetensors",
                           "vae/" + unet + ".fp16.safetensors", "tokenizer/vocab.json"}));
}

}  // namespace
}  // namespace test
