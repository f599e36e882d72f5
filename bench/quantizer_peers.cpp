// Runs the row quantizers of ggml and FBGEMM on all threads.

#include <ggml-cpu.h>
#include <ggml.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "peer_threads.hpp"

namespace bench {

/// As FBGEMM's TensorQuantizationParams.
struct fbgemm_params {
  float scale;
  std::int32_t zero_point = 0;
  int precision = 8;
};

extern "C" {

/// The types are ggml's. Its quantizers take floats, so a row of another type is widened first.
void quantize_by_ggml(const std::byte* weights, int from, std::int64_t rows, std::int64_t columns,
                      int to, std::byte* blocks) {
  ggml_cpu_init();
  const ggml_from_float_t quantize = ggml_get_type_traits_cpu(ggml_type(to))->from_float;
  on_threads(rows, [=](std::int64_t first, std::int64_t last) {
    std::vector<float> wide(columns);
    for (std::int64_t row = first; row < last; ++row) {
      const void* const in = weights + row * ggml_row_size(ggml_type(from), columns);
      if (from == GGML_TYPE_F16) {
        ggml_cpu_fp16_to_fp32(static_cast<const ggml_fp16_t*>(in), wide.data(), columns);
      } else if (from == GGML_TYPE_BF16) {
        ggml_cpu_bf16_to_fp32(static_cast<const ggml_bf16_t*>(in), wide.data(), columns);
      }
      quantize(from == GGML_TYPE_F32 ? static_cast<const float*>(in) : wide.data(),
               blocks + row * ggml_row_size(ggml_type(to), columns), columns);
    }
  });
}

// FBGEMM's functions are those in PyTorch's library, whose operators would allocate their outputs.
// `scale_step` is 0 if all rows share a scale.

void convert_by_fbgemm(void (*quantize)(const float*, std::int8_t*, std::int64_t,
                                        const fbgemm_params&, int, int),
                       const float* weights, std::int64_t rows, std::int64_t columns,
                       const float* scales, std::int64_t scale_step, std::int8_t* codes) {
  on_threads(rows, [=](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      quantize(weights + row * columns, codes + row * columns, columns, {scales[row * scale_step]},
               0, 1);
    }
  });
}

void fake_by_fbgemm(void (*round)(const float*, float*, std::int64_t, const fbgemm_params&, int,
                                  int, float noise),
                    const float* weights, std::int64_t rows, std::int64_t columns,
                    const float* scales, std::int64_t scale_step, float* out) {
  on_threads(rows, [=](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      round(weights + row * columns, out + row * columns, columns, {scales[row * scale_step]}, 0, 1,
            0);
    }
  });
}

void ranges_by_fbgemm(void (*find)(const float*, float*, float*, std::int64_t),
                      const float* weights, std::int64_t rows, std::int64_t columns, float* lows,
                      float* highs) {
  on_threads(rows, [=](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      find(weights + row * columns, lows + row, highs + row, columns);
    }
  });
}
}

}  // namespace bench
