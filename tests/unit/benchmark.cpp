#include <doctest/doctest.h>

#include <atomic>
#include <limits>
#include <random>
#include <set>
#include <string>
#include <vector>

#include <secateur/benchmark.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

// Nothing here is timed: the races run on a stopwatch that the contenders move themselves.

namespace test {
namespace {

namespace kit = secateur::bench;
using octets = std::vector<std::byte>;

octets random_octets(std::mt19937& random, std::size_t size) {
  octets made(size);
  for (std::byte& one : made) {
    one = static_cast<std::byte>(random());
  }
  return made;
}

/// Takes any form, and up to three regions of odd sizes at odd addresses, with gaps round them.
void check_random_pass(secateur::cpu& ex, secateur::instruction_set set, std::mt19937& random) {
  using namespace secateur::detail;
  enum kind : std::uint8_t { reading, in_place, copying, combining };
  const auto below = [&](int count) { return static_cast<int>(random() % count); };
  const auto what = static_cast<kind>(below(4));
  const pass_form form{1 << below(4), std::int64_t{4096} * below(3),
                       static_cast<pass_stores>(below(what == copying ? 3 : 2)), 1 + below(5), set};
  const int key = form.stores == pass_stores::by_memcpy ? 0 : 1 + below(255);
  const octets first = random_octets(random, 20'000);
  const octets second = random_octets(random, first.size());
  octets out = random_octets(random, first.size());
  octets expected = out;
  std::byte expected_seen{};
  pass_regions regions;
  for (int at = below(64), left = 1 + below(3); left > 0; --left) {
    const int size = below(below(2) == 0 ? 200 : 6000);
    const std::byte* const from = what == in_place ? &out[at] : &first[at + below(64)];
    const std::byte* const with = what == combining ? &second[at + below(64)] : nullptr;
    regions.add({size, from, with, what == reading ? nullptr : &out[at]});
    for (int i = 0; i < size; ++i) {
      if (what == reading) {
        expected_seen ^= from[i];
      } else {
        expected[at + i] =
            from[i] ^ static_cast<std::byte>(key) ^ (with != nullptr ? with[i] : std::byte{});
      }
    }
    at += size + below(70);
  }
  // A byte that was passed over, or taken twice, would be missing from an exclusive or.
  CHECK(run_pass(ex, regions, form, key) == static_cast<int>(expected_seen));
  CHECK(out == expected);
}

TEST_CASE("a pass takes each byte once and no other, in every form and at any alignment") {
  using enum secateur::instruction_set;
  secateur::cpu ex{{.threads = 3}};
  std::mt19937 random(1);
  for (const auto set : {portable, avx2, avx512}) {
    for (int i = 0; i < 200 && is_supported(set); ++i) {
      check_random_pass(ex, set, random);
    }
  }
}

TEST_CASE("every form of a limit does what its name says") {
  secateur::cpu ex{{.threads = 2}};
  std::mt19937 random(2);
  constexpr std::int64_t size = 5003;
  const octets first = random_octets(random, size);
  const octets second = random_octets(random, size);
  octets both(size);
  for (std::int64_t i = 0; i < size; ++i) {
    both[i] = first[i] ^ second[i];
  }
  octets out = second;
  const kit::bytes a{first.data(), size};
  const kit::bytes b{second.data(), size};
  const kit::bytes to{out.data(), size};
  const auto check = [&](const kit::limit& one, const octets& expected, std::int64_t traffic) {
    std::set<std::string> names;
    for (const kit::contender& form : one.forms) {
      std::copy(second.begin(), second.end(), out.begin());
      form.run();
      CHECK_MESSAGE(out == expected, one.name, ": ", form.name);
      names.insert(form.name);
    }
    CHECK(names.size() == one.forms.size());
    CHECK(names.contains("1 stream, on one thread"));
    CHECK(names.contains("8 streams, prefetching 4096 bytes ahead"));
    CHECK(one.bytes == traffic * size);
  };
  check(kit::read(ex, {a, to}), second, 2);
  check(kit::scale(ex, {to}), second, 2);
  check(kit::copy(ex, a, to), first, 2);
  check(kit::combine(ex, a, b, to), both, 3);
  check(kit::combine(ex, a, to, to), both, 3);
}

TEST_CASE("a limit takes a tensor's axes in any order, and refuses what it cannot pass over") {
  using secateur::tensor_view;
  secateur::cpu ex{{.threads = 1}};
  float values[24] = {};
  const kit::bytes reversed = secateur::any_view<>(tensor_view{values + 3, {4, 6}, {-1, 4}});
  CHECK(reversed.data() == reinterpret_cast<std::byte*>(values));
  CHECK(reversed.size() == sizeof values);

  const tensor_view<const float> fixed{values, {12}};
  CHECK_ERROR("fill their memory", kit::bytes(tensor_view{values, {4, 3}, {6, 1}}));
  CHECK_ERROR("fill their memory", kit::bytes(tensor_view{values, {4, 6}, {0, 1}}));
  CHECK_ERROR("fill their memory", kit::bytes(tensor_view{values, {2, 2}, {0, 3}}));
  CHECK_ERROR("fill their memory", kit::bytes(tensor_view{values, {2, 2, 2}, {3, 3, 1}}));
  CHECK_ERROR("null pointer", kit::bytes(static_cast<float*>(nullptr), 4));
  CHECK_ERROR("no bytes", kit::read(ex, {{values, 0}}));
  CHECK_ERROR("read-only", kit::scale(ex, {fixed}));
  CHECK_ERROR("read-only", kit::copy(ex, {values + 12, 12}, fixed));
  CHECK_ERROR("48 bytes but the output has 44", kit::copy(ex, fixed, {values + 12, 11}));
  CHECK_ERROR("overlaps", kit::copy(ex, fixed, {values, 12}));
  CHECK_ERROR("overlaps", kit::combine(ex, fixed, fixed, {values + 11, 12}));
  CHECK_ERROR("0 bytes", kit::cold(ex, 0));
  CHECK_ERROR("negative", kit::share(ex, -1, [](std::int64_t, std::int64_t) {}));
}

TEST_CASE("memory that tensors share counts once towards a limit") {
  secateur::cpu ex{{.threads = 1}};
  std::mt19937 random(3);
  char memory[60] = {};
  for (int i = 0; i < 50; ++i) {
    std::vector<kit::bytes> tensors{{memory + 30, 1}};
    std::set<std::int64_t> covered{30};
    for (int left = 4; left > 0; --left) {
      const auto first = static_cast<std::int64_t>(random() % 40);
      const auto count = static_cast<std::int64_t>(random() % 20);
      tensors.emplace_back(memory + first, count);
      for (std::int64_t at = first; at < first + count; ++at) {
        covered.insert(at);
      }
    }
    CHECK(kit::read(ex, tensors).bytes == std::ssize(covered));
    CHECK(kit::scale(ex, tensors).bytes == 2 * std::ssize(covered));
  }
}

TEST_CASE("share gives out each index once, and emptying the caches keeps its memory") {
  secateur::cpu ex{{.threads = 3}};
  const kit::work evict = kit::cold(ex, 100'003).before;
  evict();
  std::vector<std::atomic<int>> visits(1001);
  kit::share(ex, std::ssize(visits), [&](std::int64_t first, std::int64_t last) {
    while (first < last) {
      ++visits[first++];
    }
  });
  CHECK(std::count(visits.begin(), visits.end(), 1) == 1001);
}

TEST_CASE("the last caches are counted once each, and no more of them than there are threads") {
  const folder cores;
  const auto bytes = [&](int threads) {
    return secateur::detail::last_caches(threads, (cores / "").string());
  };
  CHECK(bytes(2) == 0);
  for (const int core : {0, 1, 2, 4, 5}) {
    const std::string cache = "cpu" + std::to_string(core) + "/cache/index3/";
    cores.write(cache + "size", core < 4 ? "32768K\n" : "98304K\n");
    cores.write(cache + "shared_cpu_list", core < 4 ? "0-3\n" : "4-5\n");
  }
  CHECK(bytes(1) == 32 << 20);
  CHECK(bytes(6) == 128 << 20);
}

TEST_CASE("a spread has the quartiles that NumPy gives") {
  const auto quartiles = [](const std::vector<double>& values) {
    const kit::spread found = kit::spread_of(values);
    return std::vector{found.low, found.median, found.high};
  };
  CHECK(quartiles({7}) == std::vector<double>{7, 7, 7});
  CHECK(quartiles({3, 1}) == std::vector{1.5, 2.0, 2.5});
  CHECK(quartiles({8, 1, 4, 2}) == std::vector{1.75, 3.0, 5.0});
  CHECK(quartiles({1000, 2, 1, 4, 3}) == std::vector<double>{2, 3, 4});
  CHECK_ERROR("no values", kit::spread_of({}));
  CHECK_ERROR("not finite", kit::spread_of({1, std::numeric_limits<double>::quiet_NaN()}));
}

/// A machine on which a contender takes as long as it says, times `slowness`.
struct pretended_machine {
  double now = 0;
  double slowness = 1;
  std::string log;

  kit::contender taking(double seconds, const std::string& name) {
    return {name, [=, this] {
              now += seconds * slowness;
              log += name;
            }};
  }
  kit::conditions rounds(int count) {
    return {.rounds = count, .patience_seconds = 1e9, .stopwatch = [this](const kit::work& run) {
              const double start = now;
              run();
              return now - start;
            }};
  }
};

TEST_CASE("a race is against the fastest form, and a drifting machine moves no ratio") {
  pretended_machine machine;
  kit::limit read{"read", {}};
  for (const int seconds : {5, 3, 9, 4, 2, 7, 6}) {
    read.forms.push_back(machine.taking(seconds, std::to_string(seconds)));
  }
  bool is_disturbed = true;
  read.forms[4].prepare = [&] { machine.slowness = std::exchange(is_disturbed, false) ? 3 : 1; };
  read.forms[5].prepare = [&] { machine.slowness = 1; };
  CHECK(kit::fastest(read.forms, machine.rounds(1)) == 4);

  read.forms = {machine.taking(4, "slow"), machine.taking(2, "quick")};
  kit::conditions under = machine.rounds(5);
  int turns = -4;  // those that choose the form
  under.before = [&] {
    const int round = std::max(0, turns++) / 3;
    machine.slowness = 1 + round;
  };
  const kit::standings found =
      kit::race(read, {machine.taking(3, "mine"), machine.taking(1, "a cheat")}, under);
  CHECK(found.form == "quick");
  CHECK(found.limit.seconds == std::vector<double>{4, 6, 8, 10, 12});
  CHECK(found.contenders[0].ms.low == 9000);
  CHECK(found.contenders[0].over(found.contenders[1]).median == 3);
  CHECK(to_string(found) ==
        "read     8000.000 ms\n"
        "mine    12000.000 ms    1.50 limits (1.50 to 1.50)\n"
        "a cheat  4000.000 ms    0.50 limits (0.50 to 0.50), faster than the limit\n");
}

TEST_CASE("each turn is prepared and then meets the conditions, both off the clock") {
  pretended_machine machine;
  kit::contender mine = machine.taking(3, "m");
  mine.prepare = machine.taking(100, "p").run;
  kit::conditions under = machine.rounds(2);
  under.before = machine.taking(100, "-").run;
  under.calls = 2;
  const kit::standings found = kit::race({"read", {machine.taking(2, "r")}}, {mine}, under);
  CHECK(machine.log == "-rrp-mm-rrp-mmp-mm-rr");
  CHECK(found.contenders[0].seconds == std::vector<double>{3, 3});
}

TEST_CASE("a slow contender leaves the race early, but not before its third round") {
  pretended_machine machine;
  const kit::limit read{"read", {machine.taking(1, "r")}};
  kit::conditions under = machine.rounds(9);
  under.patience_seconds = 10;
  const kit::standings found =
      kit::race(read, {machine.taking(2, "a"), machine.taking(50, "b")}, under);
  CHECK(found.limit.seconds.size() == 5);
  CHECK(found.contenders[0].seconds.size() == 5);
  CHECK(found.contenders[1].seconds.size() == 3);
  CHECK(found.contenders[1].ratio.median == 50);
}

TEST_CASE("noise does not count as beating a limit") {
  CHECK(kit::result{"", {}, {}, {0.8, 0.9, 0.94}}.beats_limit());
  CHECK_FALSE(kit::result{"", {}, {}, {0.8, 0.9, 0.96}}.beats_limit());
  CHECK(kit::result{"", {}, {}, {0.8, 0.9, 0.96}}.beats_limit(0));
}

TEST_CASE("a race that cannot be run says why") {
  pretended_machine machine;
  const kit::limit read{"read", {machine.taking(1, "r")}};
  CHECK_ERROR("no form", kit::race({"read", {}}, {}, machine.rounds(1)));
  CHECK_ERROR("given 0 of 1", kit::race(read, {}, machine.rounds(0)));
  CHECK_ERROR("given 21 of -1", kit::race(read, {}, kit::warm(-1)));
  CHECK_ERROR("stopwatch", kit::race(read, {}, {.stopwatch = {}}));
  CHECK_ERROR("\"mine\" has nothing", kit::race(read, {{"mine", {}}}, machine.rounds(1)));
  CHECK_ERROR("too quick", kit::race(read, {machine.taking(0, "mine")}, machine.rounds(1)));
}

}  // namespace
}  // namespace test
