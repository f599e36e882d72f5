#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/packed/format.hpp"
#include "secateur/io/detail/packed/stored_params.hpp"
#include "secateur/io/safetensors_file.hpp"
#include "secateur/packed/unpack.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// The arrays of one packed tensor, found in a file and checked. The file must outlive it.
class packed_content {
 public:
  /// It raises nothing.
  static result<std::shared_ptr<const packed_content>> read(const io::safetensors_file& file,
                                                            std::string_view name,
                                                            std::string_view json) {
    result<packed_description> description = description_reader::read(name, json);
    if (!description) {
      return description.error();
    }
    const auto content = std::make_shared<packed_content>(std::move(description).value());
    content->find_parts(file);
    if (const problem found = content->fault_ ? content->fault_ : content->check()) {
      return *found;
    }
    return std::shared_ptr<const packed_content>(content);
  }

  explicit packed_content(packed_description description)
      : description_(std::move(description)), extents_(description_.view_shape) {}

  [[nodiscard]] const packed_description& description() const { return description_; }
  [[nodiscard]] const shape& extents() const { return extents_; }
  [[nodiscard]] const std::vector<const io::stored_tensor*>& parts() const { return parts_; }
  [[nodiscard]] const std::optional<stored_params>& params() const { return params_; }

  [[nodiscard]] tensor_view<const std::byte> codes() const {
    return {values_.data(), {values_.size()}};
  }

  /// Codes get the scales in `table`, which `stored_params::expanded` has made.
  [[nodiscard]] packed_values<host> values(std::vector<float>& table) const {
    return params_ ? packed_values<host>(values_, count(), params_->view(table)) : floats();
  }

  /// The same with a table of its own, which the first call makes.
  [[nodiscard]] packed_values<host> values() const {
    if (params_) {
      const std::scoped_lock only(table_lock_);
      if (table_.empty()) {
        table_ = params_->expanded();
      }
    }
    return values(table_);
  }

  [[nodiscard]] bitmask_view<host> bitmask(const packed_values<host>& values) const {
    return {host{}, extents_, pattern_, offsets_, values};
  }
  [[nodiscard]] two_of_four_view<host> two_of_four(const packed_values<host>& values) const {
    return {host{}, extents_, pattern_, values};
  }
  [[nodiscard]] csr_view<host> csr(const packed_values<host>& values) const {
    return {host{}, extents_, offsets_, pattern_, values};
  }

  /// Calls `use(view)` for a sparse form, and keeps no table.
  template <class User>
  void visit(const User& use) const {
    std::vector<float> table = params_ ? params_->expanded() : std::vector<float>();
    if (description_.form == io::stored_form::bitmask) {
      use(bitmask(values(table)));
    } else if (description_.form == io::stored_form::two_of_four) {
      use(two_of_four(values(table)));
    } else {
      use(csr(values(table)));
    }
  }

 private:
  [[nodiscard]] std::int64_t count() const { return static_cast<std::int64_t>(description_.count); }
  [[nodiscard]] dtype type() const { return description_.tensor.floating_dtype().value(); }
  [[nodiscard]] packed_values<host> floats() const { return {values_, count(), type()}; }

  /// The views check the sizes of their own arrays, so only others give `elements`.
  std::span<const std::byte> take(const io::safetensors_file& file, const char* part,
                                  storage_type type, std::optional<std::int64_t> elements = {}) {
    const std::string name = packed_part_name(part, description_.tensor.name);
    const io::stored_tensor* const found = file.find(name);
    if (fault_) {
      return {};
    }
    if (found == nullptr) {
      fault_ = refusal("the file lacks its part ", in_quotes(name));
    } else if (found->type() != type) {
      fault_ = refusal("its part ", in_quotes(name), " is ", found->dtype, ", not ",
                       stored_names[static_cast<std::size_t>(type)]);
    } else if (elements && found->size() != *elements) {
      fault_ = refusal("its part ", in_quotes(name), " has ", found->size(), " elements, not ",
                       *elements);
    } else {
      parts_.push_back(found);
      return found->bytes;
    }
    return {};
  }

  void find_parts(const io::safetensors_file& file) {
    using enum storage_type;
    const std::optional<any_grid>& grid = description_.grid;
    if (description_.form == io::stored_form::codes) {
      if (!grid || count() != extents_.size()) {
        fault_ = refusal("the form codes needs a grid, and a code for each element");
        return;
      }
      values_ = take(file, "values", uint8, code_bytes(*grid, count()));
    } else {
      values_ = take(file, "values", grid ? uint8 : storage_type_for(type()));
    }
    if (description_.form == io::stored_form::bitmask) {
      pattern_ = take(file, "mask", uint8);
      offsets_ = take(file, "row_offsets", int64);
    } else if (description_.form == io::stored_form::two_of_four) {
      pattern_ = take(file, "indices", uint8);
    } else if (description_.form == io::stored_form::csr) {
      pattern_ = take(file, "column_indices", int32);
      offsets_ = take(file, "row_offsets", int32);
    }
    if (!grid) {
      return;
    }
    const tiling units(extents_, blocks{shape(description_.block)});
    stored_params params{units, {*grid}, {*grid}};
    params.scales.data = take(file, "scales", scale_storage(*grid), params.count()).data();
    if (!grid->is_symmetric()) {
      params.zero_points.data =
          take(file, "zero_points", zero_point_storage(*grid), params.count()).data();
    }
    if (has_tensor_scale(*grid)) {
      const std::span<const std::byte> bytes = take(file, "tensor_scale", float32, 1);
      params.tensor_scale = bytes.empty() ? 1 : load<float>(bytes.data());
    }
    params_ = params;
  }

  [[nodiscard]] problem check() const {
    if (problem found = params_ ? params_->check() : problem()) {
      return found;
    }
    // No view reads a scale to check itself.
    const packed_values<host> values =
        params_ ? packed_values<host>(values_, count(),
                                      params_access::view(params_->grid(), params_->units, {}))
                : floats();
    const auto problem_of = [](const auto& view) { return view ? problem() : view.error(); };
    switch (description_.form) {
      case io::stored_form::bitmask:
        return problem_of(bitmask_view<host>::try_from(extents_, pattern_, offsets_, values));
      case io::stored_form::two_of_four:
        return problem_of(two_of_four_view<host>::try_from(extents_, pattern_, values));
      case io::stored_form::csr:
        return problem_of(csr_view<host>::try_from(extents_, offsets_, pattern_, values));
      default:
        return {};
    }
  }

  packed_description description_;
  shape extents_;
  std::vector<const io::stored_tensor*> parts_;
  std::span<const std::byte> values_;
  std::span<const std::byte> pattern_;  ///< A mask, index nibbles, or columns.
  std::span<const std::byte> offsets_;
  std::optional<stored_params> params_;
  problem fault_;
  mutable std::mutex table_lock_;
  mutable std::vector<float> table_;
};

}  // namespace SECATEUR_NAMESPACE::detail
