// What products.py calls: our product, and Eigen's on the same threads.

#include <cstdint>
#include <optional>
#include <vector>

#include <secateur/cpu/backend.hpp>
#include <secateur/packed/multiply.hpp>
#include <secateur/quant/observer.hpp>

#include "eigen_products.hpp"
#include "limits.hpp"

namespace {

namespace sec = secateur;

struct product_state {
  sec::cpu ex;
  std::optional<sec::bitmask_tensor<>> packed;
};

product_state& products() {
  static product_state only;
  return only;
}

template <class Work>
void over_rows(std::int64_t rows, const Work& work) {
  sec::cpu& ex = products().ex;
  sec::detail::parallel_for(
      ex, {ex, rows / 256, 1 << 20},
      [&](int, std::int64_t first, std::int64_t last) { work(first * 256, (last - first) * 256); });
}

}  // namespace

extern "C" {

/// Whether this machine has the instruction set.
bool use_instructions(int set) {
  const auto instructions = static_cast<sec::instruction_set>(set);
  if (is_supported(instructions)) {
    products().ex = sec::cpu{{.instructions = instructions}};
  }
  return is_supported(instructions);
}

/// Returns the packed bytes. With `int8` the weights are replaced by their quantized values.
std::int64_t pack_weights(void* data, int type, std::int64_t rows, std::int64_t columns,
                          bool int8) {
  auto& [ex, packed] = products();
  const sec::any_view w{data, static_cast<sec::dtype>(type), {rows, columns}};
  if (int8) {
    const auto params = sec::choose_params(ex, w, sec::int_grid{}, sec::channels{0});
    packed = sec::pack_bitmask(ex, sec::convert(ex, w, params));
    sec::unpack(ex, *packed, w);
  } else {
    packed = sec::pack_bitmask(ex, w);
  }
  return packed->view().byte_count();
}

void multiply_packed(const float* in, std::int64_t batch, float* out) {
  auto& [ex, packed] = products();
  sec::multiply(ex, *packed, sec::tensor_view{in, {batch, packed->shape()[1]}},
                sec::tensor_view{out, {batch, packed->shape()[0]}});
}

/// The plain read of that many bytes, which also empties the caches.
void read_floats(const float* data, std::int64_t count) {
  bench::read(sec::tensor_view{data, {count}}).forms[2]();
}

void multiply_eigen_dense(const float* weights, const bench::eigen_operands* given) {
  over_rows(given->rows, [&](std::int64_t first, std::int64_t count) {
    bench::eigen_dense(weights, *given, first, count);
  });
}

void multiply_eigen_csr(const std::int32_t* offsets, const std::int32_t* columns,
                        const float* values, const bench::eigen_operands* given) {
  over_rows(given->rows, [&](std::int64_t first, std::int64_t count) {
    bench::eigen_csr(offsets, columns, values, *given, first, count);
  });
}
}
