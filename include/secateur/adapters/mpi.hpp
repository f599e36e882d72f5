#pragma once

#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "secateur/distributed/communicator.hpp"

namespace SECATEUR_NAMESPACE {

/// The ranks of an MPI communicator, which must outlive this. It converts to a `communicator`.
class mpi_group {
 public:
  explicit mpi_group(MPI_Comm group = MPI_COMM_WORLD) : group_(group) {
    int started = 0;
    if (check(MPI_Initialized(&started)); started == 0) {
      detail::fail("MPI is not initialised; call MPI_Init first");
    }
    check(MPI_Comm_rank(group, &rank_));
    check(MPI_Comm_size(group, &size_));
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void sum(std::span<std::int64_t> values) const { sum_as(values, MPI_INT64_T); }
  void sum(std::span<double> values) const { sum_as(values, MPI_DOUBLE); }
  void broadcast(std::span<std::byte> bytes, int root) const {
    in_pieces(bytes, [&](void* data, int count) {
      return MPI_Bcast(data, count, MPI_BYTE, root, group_);
    });
  }

 private:
  /// MPI's counts are ints.
  template <class T, class Call>
  static void in_pieces(std::span<T> values, const Call& call) {
    constexpr std::size_t piece = std::size_t{1} << 27U;
    for (std::size_t at = 0; at < values.size(); at += piece) {
      check(call(values.data() + at, static_cast<int>(std::min(piece, values.size() - at))));
    }
  }

  template <class T>
  void sum_as(std::span<T> values, MPI_Datatype type) const {
    in_pieces(values, [&](void* data, int count) {
      return MPI_Allreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, group_);
    });
  }

  static void check(int result) {
    if (result != MPI_SUCCESS) {
      char text[MPI_MAX_ERROR_STRING] = {};
      int length = 0;
      MPI_Error_string(result, text, &length);
      detail::fail("MPI failed: ", std::string_view(text, static_cast<std::size_t>(length)));
    }
  }

  MPI_Comm group_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace SECATEUR_NAMESPACE
