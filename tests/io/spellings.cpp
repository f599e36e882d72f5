#include <doctest/doctest.h>

#include <bit>
#include <charconv>
#include <cstdint>
#include <limits>
#include <random>
#include <string>

#include <secateur/io/spellings.hpp>
#include <secateur/model/describe/glob.hpp>

namespace test {
namespace {

TEST_CASE("a number is rounded to the nearest, and refused if the type cannot hold it") {
  using secateur::io::parse_number;
  CHECK(parse_number<double>("12.3e-2") == 0.123);
  CHECK(parse_number<double>("9007199254740993.0000000000000000001") == 9007199254740994.0);
  CHECK(parse_number<float>("16777217.00000000001") == 16777218.0F);
  CHECK(parse_number<double>("5e-324") == std::numeric_limits<double>::denorm_min());
  CHECK(parse_number<double>("0e99999999999999999999") == 0.0);
  for (const char* text : {"", "-", ".", "+1", " 1", "1 ", "1,5", "0x1", "1e", "e1", "1e309",
                           "1e-400", "1e99999999999999999999", "infinit"}) {
    CHECK_MESSAGE(!parse_number<double>(text), std::string(text));
  }
}

#ifdef __cpp_lib_to_chars
TEST_CASE("numbers are read as from_chars reads them") {
  std::mt19937 source(3);
  const char* const parts[] = {"0", "1", "5", "9",   "30",   "17976931348623157", ".", "e",
                               "E", "-", "+", "inf", "INITY"};
  for (int i = 0; i < 20000; ++i) {
    std::string text;
    for (auto length = source() % 7; length > 0; --length) {
      text += parts[source() % std::size(parts)];
    }
    double theirs = 0;
    const auto [end, code] = std::from_chars(text.data(), text.data() + text.size(), theirs);
    const auto ours = secateur::io::parse_number<double>(text);
    REQUIRE_MESSAGE(ours.has_value() == (code == std::errc{} && end == text.data() + text.size()),
                    text);
    REQUIRE_MESSAGE(
        std::bit_cast<std::uint64_t>(ours.value_or(theirs)) == std::bit_cast<std::uint64_t>(theirs),
        text);
  }
}
#endif

TEST_CASE("a glob goes by characters, and has no escapes") {
  using secateur::matches_glob;
  CHECK(matches_glob("caf?.*", "caf\u00e9.weight"));
  CHECK(!matches_glob("*??", "\u00e9"));
  CHECK(matches_glob("[\u03b1-\u03b3]", "\u03b2"));
  CHECK(!matches_glob("[!\u03b1-\u03b3]", "\u03b2"));
  CHECK(matches_glob("a?b",
                     "a\xff"
                     "b"));
  CHECK(matches_glob("a\\*", "a\\b"));
  CHECK(matches_glob("a[*][[]0]", "a*[0]"));
  CHECK(!matches_glob("a[*]", "ab"));
}

}  // namespace
}  // namespace test
