#include "input/weight_norm.hpp"

#include <cmath>
#include <cstring>
#include <limits>

#include <secateur/secateur.hpp>

#include "report/statistics.hpp"

namespace cli {
namespace {

void store(std::vector<std::byte>& bytes, sec::dtype type, std::int64_t index, double value) {
  const auto put = [&](auto number) {
    std::memcpy(&bytes[static_cast<std::size_t>(index) * sizeof number], &number, sizeof number);
  };
  switch (type) {
    case sec::dtype::float16:
      return put(sec::half(static_cast<float>(value)));
    case sec::dtype::bfloat16:
      return put(sec::bfloat16(static_cast<float>(value)));
    case sec::dtype::float32:
      return put(static_cast<float>(value));
    case sec::dtype::float64:
      return put(value);
  }
}

sec::any_view<> elements_of(const stored_tensor& tensor) {
  return flat_view(tensor.bytes, tensor.floating_dtype().value());
}

std::int64_t run_of(const stored_tensor& direction, const stored_tensor& gain) {
  const sec::shape along = extents_of(gain);
  const sec::shape extents = extents_of(direction);
  std::int64_t run = direction.size();
  for (int axis = 0; axis < along.rank(); ++axis) {
    run /= extents[axis];
    if (along[axis] > 1) {
      return run;
    }
  }
  return direction.size();
}

/// A loader sums the squares in float, and would divide by zero.
bool vanishes(double norm) { return norm * norm < std::numeric_limits<float>::min(); }

}  // namespace

normed_layer::normed_layer(const stored_tensor& direction, const stored_tensor& gain)
    : direction_(direction),
      gain_(gain),
      type_(direction.floating_dtype().value()),
      run_(run_of(direction, gain)) {
  const sec::any_view<> gains = elements_of(gain);
  for (std::int64_t i = 0; i < gains.size(); ++i) {
    gains_.push_back(gains[i]);
  }
  old_norms_ = norms_of(direction.bytes);
}

std::vector<double> normed_layer::norms_of(std::span<const std::byte> direction) const {
  const sec::any_view<> values = flat_view(direction, type_);
  std::vector<double> norms(gains_.size());
  for (std::int64_t i = 0; i < values.size(); ++i) {
    const double value = values[i];
    norms[filter_at(i)] += value * value;
  }
  for (double& norm : norms) {
    norm = std::sqrt(norm);
  }
  return norms;
}

std::vector<std::byte> normed_layer::weight() const {
  const sec::any_view<> values = elements_of(direction_);
  std::vector<std::byte> result(direction_.bytes.size());
  for (std::int64_t i = 0; i < values.size(); ++i) {
    const std::size_t filter = filter_at(i);
    if (gains_[filter] != 0 && old_norms_[filter] != 0) {
      store(result, type_, i, values[i] * (gains_[filter] / old_norms_[filter]));
    }
  }
  return result;
}

std::vector<std::byte> normed_layer::gradient(const stored_tensor& of_direction,
                                              const stored_tensor& of_gain) const {
  // The direction's holds what is across each filter, and the gain's what is along it.
  const sec::any_view<> values = elements_of(direction_);
  const sec::any_view<> across = elements_of(of_direction);
  const sec::any_view<> along = elements_of(of_gain);
  std::vector<std::byte> result(static_cast<std::size_t>(values.size()) * sizeof(double));
  for (std::int64_t i = 0; i < values.size(); ++i) {
    const std::size_t filter = filter_at(i);
    if (const double norm = old_norms_[filter]; gains_[filter] != 0 && norm != 0) {
      store(result, sec::dtype::float64, i,
            across[i] * norm / gains_[filter] +
                along[static_cast<std::int64_t>(filter)] * values[i] / norm);
    }
  }
  return result;
}

void normed_layer::mask_gain(const sec::mask_view<>& bits) {
  for (std::size_t filter = 0; filter < gains_.size(); ++filter) {
    gains_[filter] = bits[static_cast<std::int64_t>(filter)] ? gains_[filter] : 0;
  }
}

void normed_layer::prune(sec::cpu& ex, const sec::mask_view<>& bits) {
  new_direction_.resize(direction_.bytes.size());
  sec::apply(ex, bits, sec::any_view{direction_.bytes.data(), type_, bits.shape()},
             sec::any_view{new_direction_.data(), type_, bits.shape()});
  const std::vector<double> norms = norms_of(new_direction_);
  for (std::size_t filter = 0; filter < norms.size(); ++filter) {
    gains_[filter] *= norms[filter] / old_norms_[filter];
  }
  restore_empty_filters(norms);
}

bool normed_layer::assign(std::vector<std::byte> weight) {
  new_direction_ = std::move(weight);
  const std::vector<double> norms = norms_of(new_direction_);
  gains_ = norms;
  return !restore_empty_filters(norms);
}

/// Gives each filter of zeros the gain 0 and its old direction. Returns whether there was one.
bool normed_layer::restore_empty_filters(const std::vector<double>& norms) {
  bool any = false;
  for (std::size_t filter = 0; filter < norms.size(); ++filter) {
    if (vanishes(norms[filter])) {
      gains_[filter] = 0;
      any = true;
    }
  }
  const sec::any_view<> old = elements_of(direction_);
  for (std::int64_t i = 0; any && i < old.size(); ++i) {
    if (const std::size_t filter = filter_at(i); vanishes(norms[filter])) {
      const bool usable = std::isfinite(old_norms_[filter]) && !vanishes(old_norms_[filter]);
      store(new_direction_, type_, i, usable ? old[i] : 1);
    }
  }
  return any;
}

void normed_layer::write_direction(rewrite& out) const { out.append(direction_, new_direction_); }

void normed_layer::write_gain(rewrite& out) const {
  std::vector<std::byte> bytes(gain_.bytes.size());
  for (std::size_t filter = 0; filter < gains_.size(); ++filter) {
    store(bytes, gain_.floating_dtype().value(), static_cast<std::int64_t>(filter), gains_[filter]);
  }
  out.append(gain_, bytes);
  out.count_follower();
}

}  // namespace cli
