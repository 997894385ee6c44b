// oneCCL's allreduce as a contender. It runs on Intel MPI.
//
// Only scripts/benchmark installs oneCCL. Without it, the linters see an empty file.
#if __has_include(<oneapi/ccl.hpp>)

#include <mpi.h>

#include <oneapi/ccl.hpp>
#include <optional>
#include <stdexcept>

#include "contender.h"

namespace benchmark {
namespace {

std::optional<ccl::communicator>& world() {
  static std::optional<ccl::communicator> only;
  return only;
}

}  // namespace

Place join_job() {
  ccl::init();
  int thread_support = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_support);
  Place place{};
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.size);

  auto store = place.rank == 0 ? ccl::create_main_kvs() : nullptr;
  auto address = store ? store->get_address() : ccl::kvs::address_type{};
  MPI_Bcast(address.data(), static_cast<int>(address.size()), MPI_BYTE, 0, MPI_COMM_WORLD);
  if (!store) store = ccl::create_kvs(address);
  world() = ccl::create_communicator(place.size, place.rank, store);
  return place;
}

void run(Collective collective, std::span<float> input, std::span<float> output) {
  auto& communicator = world();
  if (collective != Collective::kAllreduce || !communicator) {
    throw std::runtime_error("only oneCCL's allreduce is timed");
  }
  ccl::allreduce(input.data(), output.data(), input.size(), ccl::reduction::sum, *communicator)
      .wait();
}

void leave_job() {
  world().reset();
  MPI_Finalize();
}

}  // namespace benchmark

#endif
