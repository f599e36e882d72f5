#pragma once

#include <doctest/doctest.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "support/files.hpp"

namespace test {

inline std::string floats(const std::vector<float>& values) { return raw(values); }

inline bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

struct result {
  int status;
  std::string out;
  std::string err;
};

/// A folder to run the command in.
class shell : public folder {
 public:
  /// Runs a line of shell with the command on its path.
  [[nodiscard]] result run(const std::string& line) const {
    const folder logs;
    const std::string script = "cd '" + (*this / "").string() +
                               "' && PATH='" SECATEUR_BIN "':$PATH && (" + line + ") >'" +
                               (logs / "out").string() + "' 2>'" + (logs / "err").string() + "'";
    const int status = std::system(script.c_str());
    return {WEXITSTATUS(status), logs.read("out"), logs.read("err")};
  }

  /// The output of `secateur ARGUMENTS`, which must succeed in silence on standard error.
  std::string ok(const std::string& arguments) const {
    const result done = run("secateur " + arguments);
    INFO(arguments);
    REQUIRE(done.err == "");
    REQUIRE(done.status == 0);
    return done.out;
  }

  [[nodiscard]] nlohmann::json json(const std::string& arguments) const {
    return nlohmann::json::parse(ok(arguments + " --json"));
  }

  /// The command must fail with one line that holds `cause`, and change no file.
  void refuses(const std::string& cause, const std::string& arguments,
               const std::string& before = "") const {
    const auto files = snapshot();
    const result done = run(before + "secateur " + arguments);
    INFO(arguments, " said ", done.err);
    CHECK((done.status == 1 || done.status == 2));
    CHECK(done.err.starts_with("secateur: "));
    CHECK(has(done.err, cause));
    CHECK(std::count(done.err.begin(), done.err.end(), '\n') == 1);
    CHECK(done.out == "");
    CHECK((snapshot() == files));
  }
};

}  // namespace test
