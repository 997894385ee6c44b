#include "runtime/api/init_options.h"

#include <fmt/core.h>

#include "common/variables.h"
#include "runtime/api/arguments.h"

namespace hvd {
namespace {

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(ErrorKind::kInvalidArgument, otherwise);
}

ProgramCommunicator read_communicator(const hvd_communicator& given) {
  require(given.size >= 1 && given.size <= kMaxRanks && given.rank >= 0 && given.rank < given.size,
          fmt::format("the communicator says that this is rank {} of {}; a job has 1 to {} ranks",
                      given.rank, given.size, kMaxRanks));
  require(given.broadcast != nullptr, "the communicator's broadcast is NULL");
  return {given.rank, given.size, [&given](std::string& bytes) {
            if (given.broadcast(given.context, bytes.data(), bytes.size()) == 0) return;
            throw Error(ErrorKind::kJobFailed, "the communicator's broadcast failed");
          }};
}

}  // namespace

JoinRequest read_init_options(const hvd_init_options* options) {
  JoinRequest request;
  if (options == nullptr) return request;
  check_struct_size(options->struct_size, sizeof(*options), "hvd_init_options");
  if (options->interrupted != nullptr) {
    request.check = [options] {
      if (options->interrupted(options->context) == 0) return;
      throw Error(ErrorKind::kInterrupted, "init was interrupted");
    };
  }
  if (options->rank_count > 0) {
    require(options->ranks != nullptr, "ranks is NULL");
    require(options->rank_count <= kMaxRanks,
            fmt::format("the list of ranks is longer than the limit of {}", kMaxRanks));
    require(options->communicator == nullptr, "give a list of ranks or a communicator, not both");
    request.ranks.assign(options->ranks, options->ranks + options->rank_count);
  }
  if (options->agreement != nullptr) request.agreement = options->agreement;
  if (options->communicator != nullptr) {
    request.communicator = read_communicator(*options->communicator);
  }
  return request;
}

}  // namespace hvd
