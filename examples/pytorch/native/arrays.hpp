#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <secateur/model/describe/model.hpp>

// From DLPack arrays to the library's views.

namespace native {

namespace nb = nanobind;
namespace sec = secateur;

inline sec::storage_type type_of(nb::dlpack::dtype given) {
  // DLPack's code for each storage_type.
  constexpr int codes[] = {2, 4, 2, 2, 0, 0, 0, 0, 1, 1, 1, 1, 6, 10, 12, 5};
  for (std::size_t i = 0; i < std::size(codes); ++i) {
    const auto type = static_cast<sec::storage_type>(i);
    if (given.code == codes[i] && given.bits == 8 * size_of(type) && given.lanes == 1) {
      return type;
    }
  }
  throw sec::error("the DLPack dtype with code " + std::to_string(given.code) + " and " +
                   std::to_string(given.bits) + " bits is not supported");
}

/// Keeps arrays alive, with no copy, for as long as their views are used.
class array_holder {
 public:
  sec::any_tensor view(nb::handle object) {
    nb::ndarray<> writable;
    if (nb::try_cast(object, writable, false)) {
      return view_at(writable.data(), arrays_.emplace_back(writable));
    }
    if (!nb::try_cast(object, arrays_.emplace_back(), false)) {
      throw nb::type_error(("expected an array that supports DLPack, not " +
                            nb::cast<std::string>(nb::str(object.type())))
                               .c_str());
    }
    return view_at(arrays_.back().data(), arrays_.back());
  }

 private:
  template <class Data>
  static sec::any_tensor view_at(Data* data, const nb::ndarray<nb::ro>& array) {
    sec::location where;
    if (array.device_type() == nb::device::cuda::value) {
      where = sec::device{array.device_id()};
    } else if (array.device_type() == nb::device::cuda_managed::value) {
      where = sec::device{};
    } else if (array.device_type() != nb::device::cpu::value &&
               array.device_type() != nb::device::cuda_host::value) {
      throw sec::error("the array is on a DLPack device of type " +
                       std::to_string(array.device_type()) + ", not on the host or a CUDA GPU");
    }
    return {where, data, type_of(array.dtype()), std::span(array.shape_ptr(), array.ndim()),
            std::span(array.stride_ptr(), array.ndim())};
  }

  std::vector<nb::ndarray<nb::ro>> arrays_;
};

struct held_model {
  void add(const std::string& name, nb::handle values, sec::layer_kind kind, std::int64_t groups,
           const std::string& bias, nb::handle gradient,
           const std::map<std::string, nb::object>& state, bool pinned,
           const std::optional<std::array<std::int64_t, 3>>& shard,
           const std::set<std::string>& unmasked) {
    sec::tensor_options options{kind, groups, bias};
    options.pinned_to_host = pinned;
    options.unmasked_state = unmasked;
    if (shard) {
      options.shard = sec::shard{static_cast<int>((*shard)[0]), (*shard)[1], (*shard)[2]};
    }
    if (!gradient.is_none()) {
      options.gradient = arrays.view(gradient);
    }
    for (const auto& one : state) {
      options.state.emplace(one.first, arrays.view(one.second));
    }
    tensors.add(name, arrays.view(values), std::move(options));
  }

  array_holder arrays;
  sec::model tensors;
};

inline std::vector<std::int64_t> extents_of(const sec::shape& extents) {
  return {extents.begin(), extents.end()};
}

}  // namespace native
