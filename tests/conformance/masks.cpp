#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <set>

#include <secateur/secateur.hpp>

#include "conformance/hot_paths.hpp"
#include "conformance/oracle.hpp"
#include "support/executors.hpp"

namespace test {
namespace {

/// Calls `body(ex, source, shape)` for random shapes on every executor.
template <class Body>
void for_random_shapes(std::uint64_t seed, const Body& body) {
  for (int i = 0; i < 60; ++i) {
    for (named_executor& one : executors()) {
      INFO("case ", i, " on ", one.name);
      random source(seed + i);
      const extents shape = any_extents(source, source.pick<std::int64_t>({70, 1000, 9000}));
      body(one.ex, source, shape);
    }
  }
}

/// Exactly the bytes of numpy.packbits, but with the padding set, which no call may look at.
shared_vector<std::uint8_t> packed(const flags& kept) {
  shared_vector<std::uint8_t> bytes((kept.size() + 7) / 8, 0xff);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    bytes[i / 8] ^= static_cast<std::uint8_t>((kept[i] ? 0U : 1U) << i % 8);
  }
  return bytes;
}

TEST_CASE("counting and logic agree with a vector of bools") {
  for_random_shapes(100, [](executor& ex, random& source, const extents& shape) {
    const flags a = any_flags(source, product(shape));
    const flags b = any_flags(source, product(shape));
    const shared_vector<std::uint8_t> a_bytes = packed(a);
    const sec::mask_view<space> left{a_bytes.data(), a_bytes.size(), shape};
    guarded_mask right(shape, b);
    const auto combined = [&](auto operation) {
      flags result(a.size());
      std::transform(a.begin(), a.end(), b.begin(), result.begin(), operation);
      return result;
    };
    CHECK(sec::count_kept(ex, left) == std::count(a.begin(), a.end(), true));
    CHECK(sec::count_pruned(ex, left) == std::count(a.begin(), a.end(), false));
    CHECK(sec::equal(ex, left, right.view()) == (a == b));
    CHECK((sec::hash(ex, left) == sec::hash(ex, right.view())) == (a == b));
    CHECK(flags_of(sec::mask_or(ex, left, right.view())) == combined(std::logical_or{}));

    const sec::mask copy{ex, left};
    CHECK(sec::equal(ex, copy, left));
    CHECK(sec::hash(ex, copy) == sec::hash(host_executor(), on_host(copy)));
    CHECK(sec::hash(ex, copy) == sec::hash(executors()[0].ex, left));
    CHECK(on_host(sec::mask_or(ex, copy, sec::mask_not(ex, left))) ==
          on_host(sec::mask{ex, shape}));

    sec::mask_and(ex, left, right.view(), right.view());
    ex.wait();
    CHECK(right.read() == combined(std::logical_and{}));
    sec::mask_not(ex, right.view(), right.view());
    ex.wait();
    CHECK(right.read() == combined(std::not_fn(std::logical_and{})));
  });
}

TEST_CASE("kept channels are those with any kept element") {
  for_random_shapes(200, [](executor& ex, random& source, const extents& shape) {
    const flags kept = any_flags(source, product(shape));
    const shared_vector<std::uint8_t> bytes = packed(kept);
    const sec::mask_view<space> bits{bytes.data(), bytes.size(), shape};
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      const unit_map units(shape, {.axis = axis});
      std::set<std::int64_t> expected;
      for (std::size_t i = 0; i < kept.size(); ++i) {
        if (kept[i]) {
          expected.insert(units.unit_of[i]);
        }
      }
      CHECK(sec::kept_channels(ex, bits, sec::channels{axis}) ==
            extents(expected.begin(), expected.end()));
      CHECK(sec::channel_mask(ex, bits, sec::channels{axis}).shape() == sec::shape{shape[axis]});
    }
  });
}

void check_apply(executor& ex, random& source, const extents& shape, sec::dtype type, bool dense) {
  const auto arrange = [&] { return dense ? arrangement::contiguous : any_arrangement(source); };
  std::vector<double> values = draw(source, distribution::gaussian, shape, type);
  for (double& value : values) {
    value =
        source.pick({value, value, -0.0, std::nan(""), -std::numeric_limits<double>::infinity()});
  }
  tensor in(values, shape, type, arrange(), source);
  tensor out(std::vector(values.size(), 7.0), shape, type, arrange(), source);
  tensor expected_in = in;
  tensor expected_out = out;
  const flags kept = any_flags(source, product(shape));
  for (std::int64_t i = 0; i < in.size(); ++i) {
    expected_in.set(i, kept[i] ? values[i] : 0.0);
    expected_out.set(i, kept[i] ? values[i] : 0.0);
  }
  const shared_vector<std::uint8_t> bytes = packed(kept);
  const sec::mask_view<space> bits{bytes.data(), bytes.size(), shape};
  sec::apply(ex, bits, std::as_const(in).view(), out.view());
  ex.wait();
  CHECK((out.storage() == expected_out.storage()));
  sec::apply(ex, bits, in.view());
  ex.wait();
  CHECK((in.storage() == expected_in.storage()));
}

TEST_CASE("apply writes +0 over anything, copies the rest, and touches no gap") {
  for_random_shapes(300, [](executor& ex, random& source, const extents& shape) {
    check_apply(ex, source, shape, any_dtype(source), false);
  });
  for (int i = 0; i < 18; ++i) {
    random source(350 + i);
    const must_launch hot({"hot_apply<" + std::to_string(sec::size_of(dense_dtype(i))) + ">"});
    check_apply(executors()[i % 2].ex, source, dense_extents(source), dense_dtype(i), true);
  }
}

/// From one layout to another, to its own, and in place.
void check_layouts(random& source, const extents& shape, arrangement order) {
  const sec::dtype type = any_dtype(source);
  const std::vector<double> values = draw(source, distribution::gaussian, shape, type);
  const tensor plain(values, shape, type);
  const tensor turned(values, shape, type, order, source);
  tensor masked_plain = plain;
  tensor masked_turned = turned;
  tensor blank = turned;
  shared_vector<std::uint8_t> bytes((values.size() + 7) / 8);
  for (std::int64_t i = 0; i < plain.size(); ++i) {
    blank.set(i, 7);
    if (source.chance(0.5)) {
      bytes[i / 8] |= 1U << i % 8;
    } else {
      masked_plain.set(i, 0);
      masked_turned.set(i, 0);
    }
  }
  const sec::mask_view<space> bits{bytes.data(), bytes.size(), shape};
  for (named_executor& one : executors()) {
    INFO(to_string(bits.shape()), " with strides ", to_string(turned.view().strides()), " of ",
         to_string(type), " on ", one.name);
    const auto check = [&](const tensor* in, tensor out, const tensor& expected) {
      sec::apply(one.ex, bits, in != nullptr ? in->view() : out.view(), out.view());
      one.ex.wait();
      CHECK(std::memcmp(out.storage().data(), expected.storage().data(), out.storage().size()) ==
            0);
    };
    check(&turned, plain, masked_plain);
    check(&plain, blank, masked_turned);
    check(&turned, blank, masked_turned);
    check(nullptr, turned, masked_turned);
  }
}

TEST_CASE("apply follows convolutions and matrices whose axes are in another order") {
  const extents shapes[] = {{5, 64, 3, 3},   {13, 96, 3, 3}, {150, 8, 3, 3},   {9, 75, 3, 3},
                            {2, 1100, 3, 3}, {4, 300, 2, 2}, {20, 128, 3},     {9, 130, 4, 4},
                            {5, 33, 13},     {70, 3, 7, 7},  {3, 64, 5, 5},    {7, 3, 17, 17},
                            {2, 24, 20, 20}, {40, 1, 3, 3},  {3, 17, 3, 3, 3}, {1100, 70},
                            {70, 530},       {6, 70, 80}};
  random source(380);
  for (const extents& shape : shapes) {
    check_layouts(source, shape, arrangement::channels_last);
    check_layouts(source, shape, arrangement::scrambled);
  }
}

TEST_CASE("a channel's fate reaches all its elements, in masks of many words") {
  const extents shapes[] = {{20, 4099}, {250, 37, 3, 3}, {1100, 64}, {4, 20, 1001}, {6, 16411}};
  random source(390);
  for (const extents& shape : shapes) {
    for (const int axis : {0, 1}) {
      const unit_map units(shape, {.axis = axis});
      const flags chosen = any_flags(source, units.count());
      std::vector<double> values;
      flags expected;
      flags before;
      flags tightened;
      for (const std::int64_t unit : units.unit_of) {
        values.push_back(chosen[unit] ? 1 : 0);
        expected.push_back(chosen[unit]);
        // The second half is whole, so that a channel of axis 1 is never empty.
        before.push_back(2 * before.size() > units.unit_of.size() || source.chance(0.5));
        tightened.push_back(before.back() && chosen[unit]);
      }
      const tensor weights(values, shape);
      const sec::l1 by{weights.view(), sec::channels{axis}};
      const sec::prune_count count{std::count(chosen.begin(), chosen.end(), false)};
      guarded_mask masks[] = {{shape, expected}, {shape, before}, {shape, tightened}};
      for (named_executor& one : executors()) {
        INFO(to_string(weights.view().shape()), " along axis ", axis, " on ", one.name);
        sec::mask bits{one.ex, masks[1].view()};
        sec::tighten(one.ex, by, count, bits);
        CHECK(sec::equal(one.ex, bits, masks[2].view()));
        sec::allocate(one.ex, by, count, bits);
        CHECK(sec::equal(one.ex, bits, masks[0].view()));
      }
    }
  }
}

TEST_CASE("masks convert to and from floating, bool and integer tensors") {
  for_random_shapes(400, [](executor& ex, random& source, const extents& shape) {
    const flags kept = any_flags(source, product(shape));
    std::vector<double> values;
    for (const bool one : kept) {
      values.push_back(one ? source.pick({1.0, -0.5, std::nan("")}) : source.pick({0.0, -0.0}));
    }
    tensor floats(values, shape, any_dtype(source), any_arrangement(source), source);
    guarded_mask bits(shape);
    sec::to_mask(ex, floats.view(), bits.view());
    ex.wait();
    CHECK(bits.read() == kept);
    sec::to_tensor(ex, bits.view(), floats.view());
    ex.wait();
    CHECK(same_bits(floats.values(), {kept.begin(), kept.end()}));

    const auto round_trip = [&]<class T>(T /*unused*/) {
      shared_vector<std::byte> data(kept.size() * sizeof(T));
      const sec::tensor_view view{space{}, reinterpret_cast<T*>(data.data()), shape};
      sec::to_tensor(ex, bits.view(), view);
      ex.wait();
      CHECK(std::equal(kept.begin(), kept.end(), view.data(),
                       [](bool one, T stored) { return stored == static_cast<T>(one); }));
      CHECK(flags_of(sec::to_mask(ex, view)) == kept);
    };
    round_trip(bool{});
    round_trip(std::int64_t{});
  });
}

}  // namespace
}  // namespace test
