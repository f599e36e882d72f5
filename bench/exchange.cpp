// Counts the collectives and the bytes of one global selection among ranks. Nothing is timed.

#include <algorithm>
#include <barrier>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <random>
#include <span>
#include <thread>
#include <vector>

#include <secateur/model.hpp>

namespace sec = secateur;

namespace {

struct traffic {
  std::size_t collectives = 0;
  std::size_t bytes = 0;
};

struct meeting {
  explicit meeting(int size) : arrived(size), offers(size), sent(size) {}

  std::barrier<> arrived;
  std::vector<const void*> offers;
  std::vector<traffic> sent;
};

struct counting_group {
  meeting* shared;
  int own;

  [[nodiscard]] int rank() const { return own; }
  [[nodiscard]] int size() const { return static_cast<int>(shared->offers.size()); }

  template <class T, class Read>
  void exchange(std::span<T> values, const Read& read) const {
    ++shared->sent[own].collectives;
    shared->sent[own].bytes += values.size_bytes();
    const std::vector<T> offer(values.begin(), values.end());
    shared->offers[own] = offer.data();
    shared->arrived.arrive_and_wait();
    read();
    shared->arrived.arrive_and_wait();
  }
  template <class T>
  void sum(std::span<T> values) const {
    exchange(values, [&] {
      std::fill(values.begin(), values.end(), 0);
      for (const void* offer : shared->offers) {
        std::transform(values.begin(), values.end(), static_cast<const T*>(offer), values.begin(),
                       std::plus{});
      }
    });
  }
  void broadcast(std::span<std::byte> bytes, int root) const {
    exchange(bytes, [&] {
      std::copy_n(static_cast<const std::byte*>(shared->offers[root]), bytes.size(), bytes.begin());
    });
  }
};

/// `select(ranks, sent)` returns how many weights its rank has pruned.
template <class Select>
bool report(const char* name, int size, std::int64_t weights, std::int64_t target,
            const Select& select) {
  meeting shared(size);
  std::vector<std::int64_t> pruned(size);
  {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back(
          [&, rank] { pruned[rank] = select(counting_group{&shared, rank}, shared.sent[rank]); });
    }
  }
  std::printf("| %s | %d | %lld | %zu | %zu |\n", name, size, static_cast<long long>(weights),
              shared.sent[0].collectives, shared.sent[0].bytes);
  std::int64_t total = 0;
  for (const std::int64_t own : pruned) {
    total += own;
  }
  if (total != target) {
    std::printf("%lld were pruned, which is wrong\n", static_cast<long long>(total));
  }
  return total == target;
}

/// A pruner's round on Gaussian weights, of which this share is zero.
bool report_pruner(const char* name, int size, double zeros) {
  constexpr std::int64_t height = 64 * 61;
  constexpr std::int64_t width = 32'000;
  return report(name, size, height * width, height * width / 10 * 3,
                [&](const sec::communicator& ranks, traffic& sent) {
                  const std::int64_t rows = height / size;
                  std::vector<float> weights(rows * width);
                  std::mt19937 random(ranks.rank());
                  std::normal_distribution<float> normal;
                  std::bernoulli_distribution is_zero(zeros);
                  std::generate(weights.begin(), weights.end(),
                                [&] { return is_zero(random) ? 0 : normal(random); });
                  sec::cpu ex;
                  sec::model tensors;
                  tensors.add("w", sec::tensor_view{weights.data(), {rows, width}}).shard =
                      sec::shard{0, rows * ranks.rank(), height};
                  sec::pruner pruning(ex, tensors, {{{.budget = sec::global{0.3}}}}, {ranks});
                  sent = {};
                  pruning.tighten(ex, tensors);
                  return rows * width - sec::count_kept(ex, pruning.mask_of(ex, "w"));
                });
}

/// The same search and closing exchange, for more weights than fit memory. The first `zeros` have
/// the key 0 and the others that of 1.0, so their digits can be counted by arithmetic.
bool report_search(const char* name, std::int64_t weights, std::int64_t zeros) {
  using sec::detail::digit_query;
  constexpr int size = 64;
  const std::int64_t target = weights / 10 * 3 + 1;
  return report(name, size, weights, target, [&](const sec::communicator& ranks, traffic&) {
    const std::int64_t begin = weights / size * ranks.rank();
    const std::int64_t end = begin + weights / size;
    const auto count = [&](const digit_query& query, std::int64_t* counts) {
      const auto add = [&](std::int64_t key, std::int64_t from, std::int64_t to) {
        if (query.key_span > 0) {
          if (const std::int64_t digit = query.digit(key, {}, from); digit >= 0) {
            counts[digit] += to - from;
          }
        } else if (key == query.lowest_key) {
          to = std::min(to, query.first_position + query.positions);
          for (std::int64_t digit = 0; digit < digit_query::most_digits; ++digit) {
            const std::int64_t first = query.first_position + digit * query.positions_per_digit;
            counts[digit] += std::max<std::int64_t>(
                0, std::min(to, first + query.positions_per_digit) - std::max(from, first));
          }
        }
      };
      add(0, begin, std::clamp(zeros, begin, end));
      add(0x3f800000, std::clamp(zeros, begin, end), end);
    };
    std::int64_t own = 0;
    sec::detail::lockstep(ranks, digit_query::most_digits).run([&](auto& all) {
      own = sec::detail::own_share(all, target, 32, weights, count);
    });
    return own;
  });
}

}  // namespace

int main() {
  std::printf("| Scores | Ranks | Weights | Collectives | Bytes from each rank |\n");
  std::printf("|---|---|---|---|---|\n");
  constexpr std::int64_t most = std::int64_t{1} << 40U;
  const bool exact[] = {report_pruner("Gaussian", 4, 0),
                        report_pruner("90% zero", 4, 0.9),
                        report_pruner("constant", 4, 1),
                        report_search("constant, counted", 70'000'000'000, 0),
                        report_search("constant, counted", most, 0),
                        report_search("90% zero, counted", most, most / 10 * 9)};
  return std::ranges::all_of(exact, std::identity{}) ? 0 : 1;
}
