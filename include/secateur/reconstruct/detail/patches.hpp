#pragma once

#include <cstdint>
#include <optional>

#include "secateur/reconstruct/detail/matrices.hpp"
#include "secateur/reconstruct/input_batch.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// A convolution's window laid over [batch, channels, positions...].
class patch_geometry {
 public:
  patch_geometry(const shape& images, const convolution_window& window)
      : images_(images), axes_(window.kernel.rank()), kernel_(window.kernel) {
    if (axes_ < 1 || axes_ > 3 || images.rank() != axes_ + 2) {
      fail("a kernel of shape ", window.kernel, " does not fit images of shape ", images,
           ": they are [batch, channels] and the kernel's 1 to 3 axes");
    }
    for (int a = 0; a < axes_; ++a) {
      stride_[a] = entry("stride", window.stride, a, 1);
      padding_[a] = entry("padding", window.padding, a, 0);
      dilation_[a] = entry("dilation", window.dilation, a, 1);
      if (reach(a, entry("kernel", kernel_, a, 1)) > images[a + 2] + 2 * padding_[a]) {
        fail("a kernel of shape ", kernel_, " reaches beyond images of shape ", images);
      }
    }
  }

  [[nodiscard]] shape padded() const {
    std::int64_t extents[max_rank] = {images_[0], images_[1]};
    for (int a = 0; a < axes_; ++a) {
      extents[a + 2] = images_[a + 2] + 2 * padding_[a];
    }
    return {leading{extents, axes_ + 2}};
  }

  /// The offset of the images' first element among padded ones with these strides.
  [[nodiscard]] std::int64_t corner(const strides& steps) const {
    std::int64_t offset = 0;
    for (int a = 0; a < axes_; ++a) {
      offset += padding_[a] * steps[a + 2];
    }
    return offset;
  }

  /// [batch, positions..., channels, kernel...] over padded images with these strides.
  [[nodiscard]] layout patches(const strides& given) const {
    std::int64_t extents[max_rank] = {images_[0]};
    std::int64_t steps[max_rank] = {given[0]};
    extents[axes_ + 1] = images_[1];
    steps[axes_ + 1] = given[1];
    for (int a = 0; a < axes_; ++a) {
      extents[a + 1] = (padded()[a + 2] - reach(a, kernel_[a])) / stride_[a] + 1;
      steps[a + 1] = extents[a + 1] > 1 ? given[a + 2] * stride_[a] : 0;
      extents[axes_ + a + 2] = kernel_[a];
      steps[axes_ + a + 2] = kernel_[a] > 1 ? given[a + 2] * dilation_[a] : 0;
    }
    return {shape{leading{extents, 2 * axes_ + 2}}, strides{leading{steps, 2 * axes_ + 2}}};
  }

  /// Their tokens and features.
  [[nodiscard]] axis_split split() const {
    const axis_split at = split_at(patches(strides::row_major(padded())).shape(), axes_ + 1);
    return {at.outer, at.extent * at.inner, 1};
  }

 private:
  [[nodiscard]] std::int64_t reach(int axis, std::int64_t taps) const {
    return dilation_[axis] * (taps - 1) + 1;
  }

  [[nodiscard]] std::int64_t entry(const char* name, const shape& given, int axis,
                                   std::int64_t least) const {
    if (given.rank() == 0) {
      return least;
    }
    if (given.rank() != axes_ || given[axis] < least || given[axis] > (1 << 30)) {
      fail("the ", name, " is ", given, " but needs ", axes_, " values from ", least, " to 2^30");
    }
    return given[axis];
  }

  shape images_;
  int axes_;
  shape kernel_;
  std::int64_t stride_[3] = {};
  std::int64_t padding_[3] = {};
  std::int64_t dilation_[3] = {};
};

template <class Space>
struct copy_as_float {
  any_view<Space> from;
  tensor_view<float, Space> to;

  SECATEUR_HD void operator()(std::int64_t i) const { to[i] = static_cast<float>(from[i]); }
};

inline namespace SECATEUR_BASELINE {

/// A view in whose row-major order a window's patches follow each other. Without a window it is the
/// view that was given. It holds a copy of images that must be padded.
template <class Space>
class unfolded {
 public:
  template <class Executor>
  unfolded(Executor& ex, const any_view<Space>& images,
           const std::optional<convolution_window>& window)
      : view_(images) {
    if (!window) {
      return;
    }
    const patch_geometry geometry(images.shape(), *window);
    if (const shape extents = geometry.padded(); extents != images.shape()) {
      backend<Executor>::require_reachable(ex, images);
      const strides steps = strides::row_major(extents);
      padded_ = owned_matrix<Space>(ex, 1, extents.size(), extents.size());
      set_to_zero(ex, padded_);
      float* const data = padded_.ref().data;
      const tensor_view<float, Space> inside(ex.space(), data + geometry.corner(steps),
                                             images.shape(), steps);
      backend<Executor>::for_each(ex, images.size(), 16, copy_as_float<Space>{images, inside});
      view_ = any_view<Space>(ex.space(), data, dtype::float32, extents);
    }
    const layout patches = geometry.patches(view_.strides());
    view_ = any_view<Space>(view_.space(), view_.data(), view_.dtype(), patches.shape(),
                            patches.strides());
  }

  [[nodiscard]] const any_view<Space>& view() const { return view_; }

 private:
  owned_matrix<Space> padded_;
  any_view<Space> view_;
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
