#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <secateur/adapters/mpi.hpp>

#include "model/on_ranks.hpp"

void test::on_ranks(int count, const std::function<void(const secateur::communicator&)>& body) {
  const secateur::mpi_group world;
  MPI_Comm first = MPI_COMM_NULL;
  const bool takes_part = world.rank() < count && count <= world.size();
  MPI_Comm_split(MPI_COMM_WORLD, takes_part ? 0 : MPI_UNDEFINED, 0, &first);
  if (takes_part) {
    CHECK_NOTHROW(body(secateur::mpi_group(first)));
    MPI_Comm_free(&first);
  }
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int failures = doctest::Context(argc, argv).run();
  MPI_Finalize();
  return failures;
}
