// libtorch is the other party, in both directions.

#include <dlpack/dlpack.h>

#include <ATen/DLConvertor.h>

#include <secateur/adapters/dlpack.hpp>
#include <secateur/adapters/libtorch.hpp>

#include "adapters/torch_fixtures.hpp"

namespace {

static_assert(!test::makes_criterion<sec::dlpack_ptr<>> && test::makes_criterion<DLTensor>);

TEST_CASE("a DLTensor may have a byte offset and null strides") {
  test::floats values{100, 8, -1, -7, 2, 3, 6, -5, 4};
  std::int64_t extents[] = {2, 4};
  const DLTensor tensor{values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, extents, nullptr, 4};
  CHECK(test::prune_half(tensor) == "10100110");
  CHECK(values == test::floats{100, 8, 0, -7, 0, 0, 6, -5, 0});

  const DLTensor scalar{values.data(), {kDLCPU, 0}, 0, {kDLFloat, 32, 1}, nullptr, nullptr, 0};
  CHECK(test::values_of(scalar) == test::floats{100});
}

TEST_CASE("a DLTensor's device is translated, and one that is unsound is refused") {
  float value = 0;
  std::int64_t extent = 1;
  DLTensor tensor{&value, {kDLCUDA, 2}, 1, {kDLFloat, 32, 1}, &extent, nullptr, 0};
  const auto with = [&](const auto& change) {
    DLTensor changed = tensor;
    change(changed);
    return sec::view_of(changed);
  };
  CHECK(sec::view_of(tensor).location() == sec::device{2});
  CHECK(with([](auto& t) { t.device = {kDLCUDAHost, 0}; }).location().is_host());
  CHECK(with([](auto& t) { t.device = {kDLCUDAManaged, 0}; }).location() == sec::device{});
  CHECK_ERROR("device 0 of type 8", with([](auto& t) { t.device = {kDLMetal, 0}; }));
  CHECK_ERROR("device -1 of type 2", with([](auto& t) { t.device.device_id = -1; }));
  CHECK_ERROR("32 bits and 4 lanes", with([](auto& t) { t.dtype.lanes = 4; }));
  CHECK_ERROR("code 0, 4 bits", with([](auto& t) { t.dtype = {kDLInt, 4, 1}; }));
  CHECK_ERROR("has 9 axes", with([](auto& t) { t.ndim = 9; }));
  CHECK_ERROR("has -1 axes", with([](auto& t) { t.ndim = -1; }));
  CHECK_ERROR("null shape", with([](auto& t) { t.shape = nullptr; }));

  tensor.data = nullptr;
  tensor.byte_offset = 64;
  CHECK_ERROR("a view of shape [1] was given a null pointer", sec::view_of(tensor));
  extent = 0;
  CHECK(sec::view_of(tensor).size() == 0);
}

TEST_CASE("a tensor from libtorch is pruned through DLPack, and given back once") {
  const at::Tensor w = at::tensor(test::weights()).view({2, 4}).t();
  {
    const sec::dlpack_ptr<> versioned{at::toDLPackVersioned(w)};
    const sec::dlpack_ptr<DLManagedTensor> legacy{at::toDLPack(w)};
    CHECK(w.storage().use_count() + w.use_count() > 3);
    CHECK(test::prune_half(versioned) == "10011100");
    CHECK(test::values_of(legacy) == test::floats{8, 0, 0, 6, -7, -5, 0, 0});

    versioned->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    CHECK_ERROR("read-only", test::prune_half(versioned));
    versioned->version = {2, 0};
    CHECK_ERROR("of DLPack 2.0, but only 1.x", sec::view_of(versioned));
  }
  CHECK(w.use_count() == 1);
  const sec::dlpack_ptr<> none;
  CHECK_ERROR("is null", sec::view_of(none));
}

TEST_CASE("an exported tensor holds its owner until the consumer is done") {
  auto values = std::make_shared<test::floats>(test::weights());
  const std::weak_ptr<test::floats> alive = values;
  const sec::tensor_view transposed{values->data(), {4, 2}, {1, 4}};
  at::Tensor versioned = at::fromDLPackVersioned(sec::to_dlpack(transposed, values).release());
  at::Tensor legacy = at::fromDLPack(sec::to_dlpack<DLManagedTensor>(transposed, values).release());
  values.reset();
  CHECK(versioned.equal(at::tensor(test::weights()).view({2, 4}).t()));
  CHECK(legacy.data_ptr() == transposed.data());
  versioned.reset();
  CHECK(!alive.expired());
  legacy.reset();
  CHECK(alive.expired());
}

TEST_CASE("an export says whether it is read-only, and where it is") {
  test::floats values = test::weights();
  CHECK(sec::to_dlpack(values)->flags == 0);
  CHECK(sec::to_dlpack(std::as_const(values))->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  CHECK_ERROR("cannot be read-only", sec::to_dlpack<DLManagedTensor>(std::as_const(values)));
  CHECK(sec::to_dlpack(sec::tensor_view{values.data(), {0}})->dl_tensor.data == nullptr);

  const DLDevice where =
      sec::to_dlpack(sec::tensor_view{sec::device{1}, values.data(), {8}})->dl_tensor.device;
  CHECK(where.device_type == kDLCUDA);
  CHECK(where.device_id == 1);
  CHECK_ERROR("needs the ordinal",
              sec::to_dlpack(sec::tensor_view{sec::device{}, values.data(), {8}}));
}

TEST_CASE("every storage type means the same to DLPack, libtorch and the library") {
  using enum sec::storage_type;
  const std::pair<sec::storage_type, at::ScalarType> types[] = {{float16, at::kHalf},
                                                                {bfloat16, at::kBFloat16},
                                                                {float32, at::kFloat},
                                                                {float64, at::kDouble},
                                                                {int8, at::kChar},
                                                                {int16, at::kShort},
                                                                {int32, at::kInt},
                                                                {int64, at::kLong},
                                                                {uint8, at::kByte},
                                                                {uint16, at::kUInt16},
                                                                {uint32, at::kUInt32},
                                                                {uint64, at::kUInt64},
                                                                {boolean, at::kBool},
                                                                {float8_e4m3, at::kFloat8_e4m3fn},
                                                                {float8_e5m2, at::kFloat8_e5m2},
                                                                {complex64, at::kComplexFloat}};
  for (const auto& [ours, theirs] : types) {
    const at::Tensor tensor = at::empty({3}, theirs);
    const sec::dlpack_ptr<> imported{at::toDLPackVersioned(tensor)};
    CHECK(sec::view_of(tensor).type() == ours);
    CHECK(sec::view_of(imported).type() == ours);
    CHECK((at::fromDLPackVersioned(sec::to_dlpack(tensor).release()).scalar_type() == theirs));
  }
}

}  // namespace
