// What test_quantization.py needs of the library, behind C functions that ctypes can call.

#include <algorithm>
#include <cstdint>

#include <secateur/secateur.hpp>

namespace sec = secateur;

/// Contiguous matrices. `block_rows` and `block_columns` give the unit; 0 stands for all.
struct bridge_problem {
  std::int64_t instructions, dtype, rows, columns, block_rows, block_columns;
  std::int64_t format;  ///< A float_format, or -1 for integers.
  std::int64_t bits, symmetric, is_signed, narrow;
  float* scales;
  float* zero_points;
  float* tensor_scale;
};

namespace {

struct context {
  explicit context(const bridge_problem& given)
      : problem(given),
        ex({.instructions = static_cast<sec::instruction_set>(given.instructions)}) {}

  [[nodiscard]] sec::shape shape() const { return {problem.rows, problem.columns}; }

  [[nodiscard]] sec::any_grid grid() const {
    if (problem.format >= 0) {
      return sec::float_grid{static_cast<sec::float_format>(problem.format)};
    }
    return sec::int_grid{static_cast<int>(problem.bits), problem.symmetric != 0,
                         problem.is_signed != 0, problem.narrow != 0};
  }

  [[nodiscard]] sec::unit unit() const {
    if (problem.block_rows > 0 && problem.block_columns > 0) {
      return sec::blocks{problem.block_rows, problem.block_columns};
    }
    return problem.block_rows + problem.block_columns == 0
               ? sec::unit(sec::whole_tensor{})
               : sec::channels{problem.block_rows > 0 ? 0 : 1};
  }

  [[nodiscard]] sec::any_view<> view(std::byte* data, std::int64_t batch = 0) const {
    const auto type = static_cast<sec::dtype>(problem.dtype);
    return {data + batch * shape().size() * size_of(type), type, shape()};
  }

  [[nodiscard]] sec::tensor_view<float> per_unit(float* data) const {
    return {data, sec::tiling(shape(), unit()).grid()};
  }

  sec::quant_params<> params() {
    if (problem.format >= 0) {
      return {ex,
              grid(),
              unit(),
              shape(),
              per_unit(problem.scales),
              sec::nvfp4_scale{*problem.tensor_scale}};
    }
    return {ex, grid(), unit(), shape(), per_unit(problem.scales), per_unit(problem.zero_points)};
  }

  template <class Policy>
  void observe(Policy policy, std::byte* data, std::int64_t batches) {
    sec::observer watcher{ex, policy, grid(), unit(), shape()};
    for (std::int64_t batch = 0; batch < batches; ++batch) {
      watcher.update(ex, view(data, batch));
    }
    const auto found = watcher.params(ex);
    std::copy_n(found.scales().data(), found.scales().size(), problem.scales);
    std::copy_n(found.zero_points().data(), found.scales().size(), problem.zero_points);
    *problem.tensor_scale = found.tensor_scale()[0];
  }

  const bridge_problem& problem;
  sec::cpu ex;
};

}  // namespace

extern "C" {

bool supports(int instructions) {
  return is_supported(static_cast<sec::instruction_set>(instructions));
}

/// `policy` is 0 for min/max, 1 for a moving average and 2 for MSE.
void observe(const bridge_problem* problem, int policy, std::byte* data, int batches) {
  context call(*problem);
  if (policy == 0) {
    call.observe(sec::min_max{}, data, batches);
  } else if (policy == 1) {
    call.observe(sec::moving_average{}, data, batches);
  } else {
    call.observe(sec::mse{}, data, batches);
  }
}

void forward(const bridge_problem* problem, std::byte* x, std::byte* y) {
  context call(*problem);
  sec::fake_quantize(call.ex, call.view(x), call.params(), call.view(y));
}

void backward(const bridge_problem* problem, std::byte* x, std::byte* dy, std::byte* dx,
              float* scales, float* zero_points) {
  context call(*problem);
  const auto params = call.params();
  sec::fake_quantize_backward(call.ex, call.view(x), call.view(dy), params, call.view(dx));
  sec::scale_gradient(call.ex, call.view(x), call.view(dy), params, call.per_unit(scales));
  sec::zero_point_gradient(call.ex, call.view(x), call.view(dy), params,
                           call.per_unit(zero_points));
}

void convert(const bridge_problem* problem, std::byte* x, std::byte* codes) {
  context call(*problem);
  sec::convert(call.ex, call.view(x), call.params(),
               sec::tensor_view{codes, {sec::code_bytes(call.grid(), call.shape().size())}});
}
}
