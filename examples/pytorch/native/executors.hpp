#pragma once

#include <chrono>
#include <cstdint>
#include <thread>
#include <utility>

#include <secateur/model.hpp>
#ifdef __CUDACC__
#include <secateur/adapters/executor_set.cuh>
#include <secateur/gpu.cuh>
#else
#include <secateur/adapters/executor_set.hpp>
#endif

#include "arrays.hpp"

// Runs work where the data is, with the GIL released.

namespace native {

/// That of the call which this thread is in.
inline thread_local std::uintptr_t current_stream = 0;

#ifdef __CUDACC__
inline constexpr bool has_cuda = true;
using executors = sec::executor_set<sec::cpu, sec::gpu>;

inline executors make_executors(int threads) {
  return executors(sec::cpu_options{threads}, [](sec::device /*which*/) {
    return reinterpret_cast<cudaStream_t>(current_stream);
  });
}
#else
inline constexpr bool has_cuda = false;
using executors = sec::executor_set<sec::cpu>;

inline executors make_executors(int threads) { return executors(sec::cpu_options{threads}); }
#endif

/// Never destroyed, since neither a forked child nor CUDA at exit could finish that.
inline executors* shared_executors = nullptr;

/// A forked child has none of the old executors' threads, so it must leave them be.
inline void start_executors(int threads, bool forked) {
  auto* const old = std::exchange(shared_executors, new executors(make_executors(threads)));
  if (!forked) {
    delete old;
  }
}

/// Python ends a daemon thread that wants the GIL at exit by unwinding it, which would abort the
/// process in a destructor. So that thread stays here instead.
class gil_released {
 public:
  gil_released() = default;
  gil_released(const gil_released&) = delete;
  gil_released& operator=(const gil_released&) = delete;
  ~gil_released() { retake(state_); }

 private:
  [[gnu::noinline]] static void retake(PyThreadState* state) {
    struct trap {
      bool armed = true;
      ~trap() {
        while (armed) {
          std::this_thread::sleep_for(std::chrono::hours(1));
        }
      }
    } unwinding;
    PyEval_RestoreThread(state);
    unwinding.armed = false;
  }

  PyThreadState* state_ = PyEval_SaveThread();
};

/// Returns `work(executor)`, which must touch no Python object.
template <class Work>
auto run_on(sec::location where, const Work& work) {
  if (!where.is_host()) {
    if (!has_cuda) {
      throw sec::error("the data is on " + to_string(where) +
                       ", but this package was built without CUDA; install it where nvcc is");
    }
    const nb::object ask = nb::module_::import_("secateur._arrays").attr("current_stream");
    current_stream = nb::cast<std::uintptr_t>(ask(where.gpu().ordinal));
  }
  const executors set = *shared_executors;
  const gil_released released;
  return set.run(where, work);
}

}  // namespace native
