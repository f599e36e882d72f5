#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "executors.hpp"

namespace native {

/// It never changes, so threads may share it.
struct any_mask {
  std::variant<sec::mask<sec::host>, sec::mask<sec::device>> bits;

  [[nodiscard]] sec::location location() const {
    return std::visit([](const auto& one) { return sec::location(one.space()); }, bits);
  }
  [[nodiscard]] sec::shape shape() const {
    return std::visit([](const auto& one) { return one.shape(); }, bits);
  }

  /// Returns `use(mask)`, for the mask itself or a copy with the executor.
  template <class Executor, class User>
  auto with(Executor& ex, const User& use) const {
    using own = sec::mask<typename Executor::space_type>;
    if (location() == ex.space()) {
      return use(std::get<own>(bits));
    }
    return use(std::visit([&](const auto& one) { return own(one.to(ex)); }, bits));
  }
};

inline any_mask mask_from_flags(nb::handle flags) {
  array_holder arrays;
  const sec::any_tensor values = arrays.view(flags);
  return run_on(values.location(), [&](auto& ex) {
    any_mask made{sec::to_mask(ex, values)};
    ex.wait();
    return made;
  });
}

inline any_mask mask_from_bytes(const nb::bytes& data, const std::vector<std::int64_t>& extents) {
  const sec::mask_view<> bits(data.data(), data.size(), extents);
  sec::cpu ex{sec::cpu_options{1}};
  return {sec::mask<>(ex, bits)};
}

inline nb::bytes bytes_of(const any_mask& self) {
  sec::cpu ex{sec::cpu_options{1}};
  return self.with(ex, [](const sec::mask<>& bits) {
    return nb::bytes(bits.view().data(), static_cast<std::size_t>(bits.view().byte_count()));
  });
}

inline void bind_mask(nb::module_& scope) {
  nb::class_<any_mask>(scope, "Mask")
      .def_static("from_flags", mask_from_flags)
      .def_static("from_bytes", mask_from_bytes)
      .def("to_bytes", bytes_of)
      .def_prop_ro("shape", [](const any_mask& self) { return extents_of(self.shape()); })
      .def_prop_ro("device", [](const any_mask& self) { return to_string(self.location()); })
      .def("count_kept",
           [](const any_mask& self) {
             return run_on(self.location(), [&](auto& ex) {
               return self.with(ex, [&](const auto& bits) { return sec::count_kept(ex, bits); });
             });
           })
      .def("apply",
           [](const any_mask& self, nb::handle array) {
             array_holder arrays;
             const sec::any_tensor values = arrays.view(array);
             run_on(values.location(), [&](auto& ex) {
               self.with(ex, [&](const auto& bits) { sec::apply(ex, bits, values); });
             });
           })
      .def("write_flags", [](const any_mask& self, nb::handle array) {
        array_holder arrays;
        const sec::any_tensor out = arrays.view(array);
        run_on(out.location(), [&](auto& ex) {
          self.with(ex, [&](const auto& bits) { sec::to_tensor(ex, bits, out); });
        });
      });
}

}  // namespace native
