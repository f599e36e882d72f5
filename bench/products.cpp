// What products.py calls: our products, and on the same threads Eigen's and the plain read.

#include <algorithm>
#include <cstdint>
#include <string>

#include <secateur/benchmark/passes.hpp>
#include <secateur/prepared.hpp>

#include "eigen_products.hpp"

namespace {

namespace sec = secateur;

sec::cpu& executor() {
  static sec::cpu only;
  return only;
}

template <class Work>
void over_rows(std::int64_t rows, const Work& work) {
  sec::cpu& ex = executor();
  const std::int64_t share = sec::detail::ceil_div(rows, std::int64_t{ex.threads()});
  sec::detail::parallel_for(ex, {ex, ex.threads(), 1 << 20},
                            [&](int, std::int64_t first, std::int64_t last) {
                              work(first * share, std::min(rows, last * share) - first * share);
                            });
}

}  // namespace

extern "C" {

/// Whether this machine has the instruction set. `dots` is for VNNI.
bool use_instructions(int set, bool dots) {
  const auto instructions = static_cast<sec::instruction_set>(set);
  if (is_supported(instructions)) {
    // The same threads and scratch serve.
    sec::detail::cpu_state& state = sec::detail::cpu_access::state(executor());
    state.options.instructions = instructions;
    state.tuning.dot_products = dots;
  }
  return is_supported(instructions);
}

/// `bits` is 0 for floats and -4 for MXFP4. Codes have a scale for each `group` of a row.
sec::prepared_layer* prepare_layer(const float* data, std::int64_t rows, std::int64_t columns,
                                   int bits, std::int64_t group, bool int8_activations,
                                   std::int64_t batch) {
  sec::cpu& ex = executor();
  const sec::tensor_view w{data, {rows, columns}};
  const sec::prepare_options options{.batch = batch, .int8_activations = int8_activations};
  if (bits == 0) {
    return new sec::prepared_layer(sec::prepare(ex, w, options));
  }
  const sec::any_grid grid = bits < 0
                                 ? sec::any_grid(sec::float_grid{sec::float_format::mxfp4})
                                 : sec::int_grid{.bits = bits, .scale_dtype = sec::dtype::float16};
  const auto params = sec::choose_params(ex, w, grid, sec::groups{group});
  return new sec::prepared_layer(sec::prepare(ex, sec::convert(ex, w, params), options));
}

void free_layer(const sec::prepared_layer* layer) { delete layer; }

std::int64_t layer_bytes(const sec::prepared_layer* layer) { return layer->byte_count(); }

const char* layer_name(const sec::prepared_layer* layer) {
  static std::string name;
  name = to_string(layer->kernel());
  return name.c_str();
}

void multiply_layer(const sec::prepared_layer* layer, const float* in, std::int64_t batch,
                    float* out) {
  sec::multiply(executor(), *layer, sec::tensor_view{in, {batch, layer->columns()}},
                sec::tensor_view{out, {batch, layer->rows()}});
}

/// Reads the bytes, in that many streams for each thread.
void read_bytes(const std::byte* data, std::int64_t count, std::int64_t streams) {
  sec::detail::pass_regions regions;
  regions.add({count, data});
  const sec::detail::pass_form form{.streams = static_cast<int>(streams),
                                    .distance = 4096 / streams,
                                    .pieces = executor().threads()};
  [[maybe_unused]] const volatile auto kept = sec::detail::run_pass(executor(), regions, form, 0);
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
