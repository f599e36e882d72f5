#include <ggml-alloc.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <algorithm>

#include <secateur/adapters/ggml.hpp>

#include "adapters/fixtures.hpp"

namespace {

ggml_context_ptr make_context(bool no_alloc = false) {
  return ggml_context_ptr(ggml_init({1 << 20, nullptr, no_alloc}));
}

void fill(ggml_tensor* tensor, const test::floats& values) {
  std::copy(values.begin(), values.end(), static_cast<float*>(tensor->data));
}

TEST_CASE("ggml multiplies by the pruned weight, whose rows are its outputs") {
  const ggml_context_ptr context = make_context();
  ggml_tensor* const w = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 4, 2);
  ggml_tensor* const x = ggml_new_tensor_1d(context.get(), GGML_TYPE_F32, 4);
  fill(w, test::weights());
  fill(x, {1, 10, 100, 1000});
  CHECK(sec::view_of(w).shape() == sec::shape{2, 4});
  CHECK(test::prune_half(w) == "10100110");

  ggml_tensor* const y = ggml_mul_mat(context.get(), w, x);
  ggml_cgraph* const graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, y);
  REQUIRE(ggml_graph_compute_with_ctx(context.get(), graph, 1) == GGML_STATUS_SUCCESS);
  CHECK(test::values_of(y) == test::floats{8 - 700, 60 - 500});
}

TEST_CASE("ggml's views, buffers and 16-bit types are read where they lie") {
  const ggml_context_ptr context = make_context(true);
  ggml_tensor* const w = ggml_set_name(ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, 4, 2), "w");
  ggml_tensor* const f16 = ggml_new_tensor_1d(context.get(), GGML_TYPE_F16, 8);
  ggml_tensor* const bf16 = ggml_new_tensor_1d(context.get(), GGML_TYPE_BF16, 8);
  CHECK_ERROR("ggml tensor \"w\" has no data", sec::view_of(w));
  const ggml_backend_buffer_ptr buffer(
      ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_cpu_buffer_type()));
  const test::floats values = test::weights();
  fill(w, values);
  ggml_fp32_to_fp16_row(values.data(), static_cast<ggml_fp16_t*>(f16->data), 8);
  ggml_fp32_to_bf16_row(values.data(), static_cast<ggml_bf16_t*>(bf16->data), 8);

  CHECK(test::values_of(f16) == values);
  CHECK(test::values_of(bf16) == values);
  CHECK(test::values_of(ggml_transpose(context.get(), w)) ==
        test::floats{8, 3, -1, 6, -7, -5, 2, 4});
  CHECK(test::values_of(ggml_view_2d(context.get(), w, 2, 2, w->nb[1], 4)) ==
        test::floats{-1, -7, 6, -5});
  CHECK(sec::view_of(f16, {1, 8}).shape() == sec::shape{1, 8});
  CHECK_ERROR("read-only", test::prune_half(static_cast<const ggml_tensor*>(w)));
  CHECK_ERROR("a stride of 10 bytes", sec::view_of(ggml_view_2d(context.get(), w, 2, 2, 10, 0)));
}

TEST_CASE("what ggml does not store as plain elements in one place is refused") {
  const ggml_context_ptr context = make_context();
  CHECK(sec::view_of(ggml_new_tensor_1d(context.get(), GGML_TYPE_I32, 2)).type() ==
        sec::storage_type::int32);
  CHECK_ERROR("is q4_0", sec::view_of(ggml_new_tensor_1d(context.get(), GGML_TYPE_Q4_0, 32)));
  CHECK_ERROR("is null", sec::view_of(static_cast<ggml_tensor*>(nullptr)));

  // This build of ggml has no such buffers.
  CHECK(sec::detail::ggml_buffer_location("CUDA12", "w") == sec::device{12});
  for (const char* name : {"CUDA0_Split", "CUDA", "Vulkan0"}) {
    CHECK_ERROR(name, sec::detail::ggml_buffer_location(name, "w"));
  }
}

}  // namespace
