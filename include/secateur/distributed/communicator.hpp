#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include "secateur/core/error.hpp"

namespace SECATEUR_NAMESPACE {

/// The collectives that the library needs, on host memory. Each returns with its result in place:
/// `sum` adds the values of all ranks, and `broadcast` copies those of the root.
template <class T>
concept collectives = requires(T& group, std::span<std::int64_t> counts, std::span<double> reals,
                               std::span<std::byte> bytes) {
  { group.rank() } -> std::convertible_to<int>;
  { group.size() } -> std::convertible_to<int>;
  group.sum(counts);
  group.sum(reals);
  group.broadcast(bytes, 0);
};

/// Any `collectives`, with the type erased. Copies share them. The default is one rank alone.
///
/// A call that takes a communicator is collective: every rank must make it, in the same order. If
/// it fails on one rank, it throws the same error on all.
class communicator {
 public:
  static constexpr int max_size = 1 << 15;

  communicator() = default;
  template <class Group>
    requires(!std::same_as<Group, communicator> && collectives<Group>)
  communicator(Group group)
      : rank_(group.rank()),
        size_(group.size()),
        group_(std::make_shared<holder<Group>>(std::move(group))) {
    if (rank_ < 0 || rank_ >= size_ || size_ > max_size) {
      detail::fail("a communicator cannot be rank ", rank_, " of ", size_, "; the limit is ",
                   +max_size);
    }
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void sum(std::span<std::int64_t> values) const {
    if (size_ > 1) {
      group_->sum(values);
    }
  }
  void sum(std::span<double> values) const {
    if (size_ > 1) {
      group_->sum(values);
    }
  }
  void broadcast(std::span<std::byte> bytes, int root) const {
    if (size_ > 1) {
      group_->broadcast(bytes, root);
    }
  }

 private:
  struct erased {
    virtual ~erased() = default;
    virtual void sum(std::span<std::int64_t> values) = 0;
    virtual void sum(std::span<double> values) = 0;
    virtual void broadcast(std::span<std::byte> bytes, int root) = 0;
  };

  template <class Group>
  struct holder final : erased {
    explicit holder(Group given) : group(std::move(given)) {}

    void sum(std::span<std::int64_t> values) override { group.sum(values); }
    void sum(std::span<double> values) override { group.sum(values); }
    void broadcast(std::span<std::byte> bytes, int root) override { group.broadcast(bytes, root); }

    Group group;
  };

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<erased> group_;
};

}  // namespace SECATEUR_NAMESPACE
