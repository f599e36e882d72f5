#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "executors.hpp"

namespace native {

/// The collectives of a Python object, which the library calls with the GIL released.
class python_group {
 public:
  explicit python_group(nb::handle group)
      : rank_(nb::cast<int>(group.attr("rank"))),
        size_(nb::cast<int>(group.attr("size"))),
        group_(group.inc_ref().ptr(), [](PyObject* object) {
          if (nb::is_alive()) {
            const nb::gil_scoped_acquire held;
            Py_DECREF(object);
          }
        }) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void sum(std::span<std::int64_t> values) const {
    call("sum", std::as_writable_bytes(values), "int64");
  }
  void sum(std::span<double> values) const {
    call("sum", std::as_writable_bytes(values), "float64");
  }
  void broadcast(std::span<std::byte> bytes, int root) const { call("broadcast", bytes, root); }

 private:
  template <class Argument>
  void call(const char* name, std::span<std::byte> bytes, Argument argument) const {
    if (!bytes.empty()) {
      const nb::gil_scoped_acquire held;
      const nb::object memory = nb::steal(PyMemoryView_FromMemory(
          reinterpret_cast<char*>(bytes.data()), std::ssize(bytes), PyBUF_WRITE));
      nb::handle(group_.get()).attr(name)(memory, argument);
    }
  }

  int rank_;
  int size_;
  std::shared_ptr<PyObject> group_;
};

/// PyTorch's wrappers have averaged the gradients by the time that a pruner sees them.
inline sec::distribution distribution_of(nb::handle group) {
  return {group.is_none() ? sec::communicator() : python_group(group), true};
}

}  // namespace native
