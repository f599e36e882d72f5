#include "statistics.hpp"

#include <secateur/secateur.hpp>

namespace cli {
namespace {

template <class Term, class... Others>
double sum(sec::cpu& ex, const Term& term, const sec::any_view<>& values, const Others&... others) {
  return values.size() == 0
             ? 0
             : sec::scores(ex, sec::summed_score{term, sec::whole_tensor{}, values, others...})[0];
}

}  // namespace

sec::any_view<> flat_view(std::span<const std::byte> bytes, sec::dtype type) {
  return {bytes.data(), type, {std::ssize(bytes) / size_of(type)}};
}

std::int64_t count_zeros(sec::cpu& ex, const sec::any_view<>& values) {
  return static_cast<std::int64_t>(
      sum(ex, [](double value) { return value == 0 ? 1.0 : 0.0; }, values));
}

double squared_norm(sec::cpu& ex, const sec::any_view<>& values) {
  return sum(ex, [](double value) { return value * value; }, values);
}

double squared_distance(sec::cpu& ex, const sec::any_view<>& a, const sec::any_view<>& b) {
  return sum(ex, [](double x, double y) { return (x - y) * (x - y); }, a, b);
}

}  // namespace cli
