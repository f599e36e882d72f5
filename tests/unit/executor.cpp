#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory_resource>
#include <mutex>
#include <new>
#include <set>
#include <thread>
#include <vector>

#include <secateur/secateur.hpp>

#include "support/errors.hpp"
#include "support/tensor.hpp"

namespace {

std::atomic<std::int64_t> calls_to_new = 0;

}  // namespace

// NOLINTBEGIN(misc-new-delete-overloads): the replacements below come in matching pairs.
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++calls_to_new;
  void* const data = std::malloc(bytes + (bytes == 0 ? 1 : 0));
  return data != nullptr ? data : throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}
// NOLINTEND(misc-new-delete-overloads)

namespace test {
namespace {

class counting_memory : public std::pmr::memory_resource {
 public:
  std::int64_t allocations = 0;
  std::int64_t fail_at = -1;
  std::size_t held = 0;

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (allocations++ == fail_at) {
      throw std::bad_alloc();
    }
    held += bytes;
    return std::pmr::new_delete_resource()->allocate(bytes, alignment);
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override {
    held -= bytes;
    std::pmr::new_delete_resource()->deallocate(data, bytes, alignment);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

std::vector<float> gaussian(std::size_t size) {
  random source(1);
  std::vector<float> values(size);
  for (float& value : values) {
    value = static_cast<float>(source.normal());
  }
  return values;
}

TEST_CASE("an executor refuses options that it cannot honour") {
  CHECK_ERROR("threads is -1", sec::cpu{{.threads = -1}});
  const auto foreign = is_supported(sec::instruction_set::neon) ? sec::instruction_set::avx2
                                                                : sec::instruction_set::neon;
  CHECK_ERROR("cannot run " + to_string(foreign), sec::cpu{{.instructions = foreign}});
  CHECK(sec::cpu{}.threads() >= 1);
}

TEST_CASE("a lent pool does the work, and gives the mask that our threads give") {
  std::atomic<int> tasks = 0;
  const auto pool = [&](int count, sec::cpu_task task) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i, ++tasks) {
      threads.emplace_back(task, i);
    }
  };
  sec::cpu lent{{.threads = 4, .pool = pool}};
  sec::cpu own{{.threads = 2}};
  std::vector<float> values = gaussian(1 << 19);
  const sec::level by{sec::tensor_view{values.data(), {values.size()}}};
  CHECK(sec::allocate(lent, by, sec::sparsity{0.7}) == sec::allocate(own, by, sec::sparsity{0.7}));
  CHECK(tasks >= 4);
}

TEST_CASE("every item is done once, by helpers that are awake, asleep or falling asleep") {
  sec::cpu ex{{.threads = 4}};
  random source(2);
  for (int call = 0; call < 400; ++call) {
    std::this_thread::sleep_for(std::chrono::microseconds(source.pick({0, 0, 250, 600})));
    std::vector<std::atomic<int>> done(source.between(0, 300));
    const sec::detail::work_split work(ex, std::ssize(done), 64 << source.between(0, 12));
    std::atomic<bool> is_in_range = true;
    sec::detail::parallel_for(ex, work, [&](int worker, std::int64_t first, std::int64_t last) {
      if (worker >= work.workers || first >= last) {
        is_in_range = false;
      }
      std::for_each(done.begin() + first, done.begin() + last, [](auto& times) { ++times; });
    });
    REQUIRE(is_in_range);
    REQUIRE(std::count(done.begin(), done.end(), 1) == std::ssize(done));
  }
}

TEST_CASE("long work wakes every helper, though it has few elements or starts with free ones") {
  sec::cpu ex{{.threads = 3}};
  for (const std::int64_t free_items : {0, 0, 100}) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::mutex guard;
    std::set<std::thread::id> threads;
    std::atomic<bool> has_begun = false;
    sec::detail::parallel_for(ex, {ex, 1000, 1000}, [&](int, std::int64_t, std::int64_t last) {
      // All but the first slow range wait for the other threads, for a minute at most.
      const int waits = last <= free_items ? 0 : has_begun.exchange(true) ? 60'000 : 1;
      for (int i = 0; i < waits; ++i) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const std::lock_guard lock(guard);
        if (threads.insert(std::this_thread::get_id()); threads.size() == 3) {
          break;
        }
      }
    });
    REQUIRE(threads.size() == 3);
  }
}

TEST_CASE("warm calls into the caller's outputs allocate nothing") {
  counting_memory memory;
  std::vector<float> values = gaussian(1 << 18);
  const sec::tensor_view w{values.data(), {64, 4096}};
  const std::vector criteria(2, sec::level{w});
  {
    sec::cpu ex{{.threads = 2, .memory = &memory}};
    std::vector masks(2, sec::mask{ex, w.shape()});
    sec::qat_state by_rows{ex, sec::mse{64}, sec::int_grid{}, sec::channels{0}, w.shape()};
    sec::qat_state by_groups{ex, sec::percentile{}, sec::int_grid{}, sec::groups{512}, w.shape()};
    std::vector<std::byte> codes(values.size());
    const auto everything = [&] {
      by_rows.forward(ex, sec::masked{w, masks[0]}, w);
      by_groups.forward(ex, w, w);
      sec::convert(ex, w, by_rows.params(), sec::tensor_view{codes.data(), {codes.size()}});
      sec::allocate(ex, criteria, sec::global{0.3}, masks);
      sec::tighten(ex, sec::level{w}, sec::sparsity{0.4}, masks[0]);
      sec::tighten(ex, sec::level{w}, sec::per_row{0.45}, masks[0]);
      sec::tighten(ex, sec::level{w}, sec::n_of_m{2, 4}, masks[0]);
      sec::tighten(ex, sec::l1{w}, sec::sparsity{0.1}, masks[0]);
      sec::allocate(ex, sec::fpgm{w}, sec::sparsity{0.1}, masks[1]);
      sec::apply(ex, masks[0], w);
      return sec::count_kept(ex, masks[0]);
    };
    everything();
    const std::int64_t before = memory.allocations + calls_to_new;
    everything();
    const std::int64_t after = memory.allocations + calls_to_new;
    CHECK(after == before);
    CHECK(memory.held == ex.scratch_held());
    CHECK(memory.held > 0);
  }
  CHECK(memory.held == 0);
}

TEST_CASE("scratch grows by at most a quarter of a byte for each weight, and a mask to tighten") {
  std::vector<float> values = gaussian(1 << 22);
  const auto growth = [&](const auto& call) {
    double held[2] = {};
    for (const int i : {0, 1}) {
      sec::cpu ex{{.threads = 2}};
      const sec::tensor_view w{values.data(), {512 << i, 4096}};
      sec::mask bits{ex, w.shape()};
      call(ex, w, bits);
      held[i] = static_cast<double>(ex.scratch_held());
      ex.release_scratch();
      CHECK(ex.scratch_held() == 0);
    }
    CHECK(held[0] < 3 << 20);
    return (held[1] - held[0]) / (1 << 21);
  };
  const sec::sparsity half{0.5};
  CHECK(growth([&](auto& ex, auto w, auto& m) { sec::allocate(ex, sec::level{w}, half, m); }) <=
        0.25);
  CHECK(growth([&](auto& ex, auto w, auto& m) { sec::tighten(ex, sec::level{w}, half, m); }) <=
        0.375);
  CHECK(growth([&](auto& ex, auto w, auto& m) {
          sec::allocate(ex, sec::l1{w, sec::blocks{1, 2}}, half, m);
        }) <= 0.25);
}

TEST_CASE("a mask being tightened survives the failure of any one allocation") {
  std::vector<float> values = gaussian(1 << 17);
  const sec::level by{sec::tensor_view{values.data(), {values.size()}}};
  sec::cpu plain;
  const sec::mask before = sec::allocate(plain, by, sec::sparsity{0.2});
  int failures = 0;
  for (;; ++failures) {
    counting_memory memory;
    memory.fail_at = failures;
    sec::cpu ex{{.memory = &memory}};
    sec::mask bits = before;
    try {
      sec::tighten(ex, by, sec::sparsity{0.6}, bits);
      break;
    } catch (const std::bad_alloc&) {
      CHECK(bits == before);
    }
    sec::tighten(ex, by, sec::sparsity{0.6}, bits);
    CHECK(bits == sec::allocate(plain, by, sec::sparsity{0.6}));
  }
  CHECK(failures > 3);
}

TEST_CASE("a QAT state survives the failure of any one allocation") {
  std::vector<float> values = gaussian(1 << 12);
  const sec::tensor_view w{values.data(), {64, 64}};
  for (const sec::unit& by : {sec::unit(sec::channels{0}), sec::unit(sec::groups{16})}) {
    int failures = 0;
    for (;; ++failures) {
      counting_memory memory;
      memory.fail_at = failures;
      sec::cpu ex{{.memory = &memory}};
      sec::qat_state state{ex, sec::mse{64}, sec::float_grid{sec::float_format::nvfp4}, by,
                           w.shape()};
      try {
        state.forward(ex, w, w);
        break;
      } catch (const std::bad_alloc&) {
        CHECK(state.observer().batches() == 0);
        CHECK(state.observer().range(ex).empty());
        CHECK(!state.has_params());
      }
    }
    CHECK(failures > 2);
  }
}

}  // namespace
}  // namespace test
