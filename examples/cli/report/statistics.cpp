#include "report/statistics.hpp"

#include <cstring>

#include <secateur/secateur.hpp>

namespace cli {
namespace {

template <class Term, class... Others>
double sum(sec::cpu& ex, const Term& term, const sec::any_view<>& values, const Others&... others) {
  return values.size() == 0
             ? 0
             : sec::scores(ex, sec::summed_score{term, sec::whole_tensor{}, values, others...})[0];
}

/// -0 is the sign bit alone.
template <class Bits>
std::int64_t count_lone_signs(const sec::any_view<>& values) {
  std::int64_t count = 0;
  for (std::size_t i = 0; i < static_cast<std::size_t>(values.size()); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, values.data() + i * sizeof bits, sizeof bits);
    count += bits == std::numeric_limits<Bits>::min() ? 1 : 0;
  }
  return count;
}

}  // namespace

sec::any_view<> flat_view(std::span<const std::byte> bytes, sec::dtype type) {
  return {bytes.data(), type, {std::ssize(bytes) / size_of(type)}};
}

std::int64_t count_zeros(sec::cpu& ex, const sec::any_view<>& values) {
  return static_cast<std::int64_t>(
      sum(ex, [](double value) { return value == 0 ? 1.0 : 0.0; }, values));
}

std::int64_t count_negative_zeros(const sec::any_view<>& values) {
  const int width = size_of(values.dtype());
  return width == 2   ? count_lone_signs<std::int16_t>(values)
         : width == 4 ? count_lone_signs<std::int32_t>(values)
                      : count_lone_signs<std::int64_t>(values);
}

double squared_norm(sec::cpu& ex, const sec::any_view<>& values) {
  return sum(ex, [](double value) { return value * value; }, values);
}

double squared_distance(sec::cpu& ex, const sec::any_view<>& a, const sec::any_view<>& b) {
  return sum(ex, [](double x, double y) { return (x - y) * (x - y); }, a, b);
}

}  // namespace cli
