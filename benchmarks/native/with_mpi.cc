// An MPI library as a contender. By default, its errors end the job.
#include <mpi.h>

#include "contender.h"

namespace benchmark {
namespace {

Place find_place() {
  Place place{};
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.size);
  return place;
}

}  // namespace

Place join_job() {
  MPI_Init(nullptr, nullptr);
  return find_place();
}

void run(Collective collective, std::span<float> input, std::span<float> output) {
  const void* from = input.data();
  void* to = output.data();
  const auto sent = static_cast<int>(input.size());
  const auto received = static_cast<int>(output.size());
  switch (collective) {
    case Collective::kAllreduce:
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      MPI_Allreduce(from == to ? MPI_IN_PLACE : from, to, sent, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      break;
    case Collective::kAllgather:
      MPI_Allgather(from, sent, MPI_FLOAT, to, sent, MPI_FLOAT, MPI_COMM_WORLD);
      break;
    case Collective::kBroadcast:
      MPI_Bcast(to, sent, MPI_FLOAT, 0, MPI_COMM_WORLD);
      break;
    case Collective::kAlltoall: {
      const int share = sent / find_place().size;
      MPI_Alltoall(from, share, MPI_FLOAT, to, share, MPI_FLOAT, MPI_COMM_WORLD);
      break;
    }
    case Collective::kReducescatter:
      MPI_Reduce_scatter_block(from, to, received, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
      break;
    case Collective::kSend:
      if (const Place place = find_place(); place.is_sender()) {
        MPI_Send(from, sent, MPI_FLOAT, place.counterpart(), 0, MPI_COMM_WORLD);
      } else {
        MPI_Recv(to, sent, MPI_FLOAT, place.counterpart(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      }
      break;
    case Collective::kExchange:
      throw std::runtime_error("only plain TCP has an exchange");
  }
}

void leave_job() { MPI_Finalize(); }

}  // namespace benchmark
