#include "backends/choose.h"

#include <algorithm>
#include <utility>

#include "backends/gloo/gloo_backend.h"
#include "backends/shm/attach.h"
#include "common/cores.h"

namespace hvd {
namespace {

bool is_on_one_host(const Group& group) {
  const std::vector<int>& hosts = group.session->welcome().host_of_rank;
  return std::all_of(group.members.begin(), group.members.end(),
                     [&](int member) { return hosts[member] == hosts[group.members.front()]; });
}

}  // namespace

BackendChoice choose_backend(const Group& group, bool allow_shared_memory, MergeMessages merge,
                             const InterruptCheck& check) {
  std::string refusal;
  if (!allow_shared_memory) {
    refusal = "HOROVOD_SHM turns shared memory off";
  } else if (!is_on_one_host(group)) {
    refusal = "the ranks are on several hosts";
  } else {
    ShmAttempt attempt =
        attach_shared_memory(group, Segment::Shape::for_ranks(group.size()), check);
    if (attempt.backend) return {.backend = std::move(attempt.backend)};
    refusal = std::move(attempt.refusal);
  }
  return {std::make_unique<GlooBackend>(group, std::move(merge), check), std::move(refusal)};
}

std::unique_ptr<Backend> make_solo_backend() {
  return std::make_unique<ShmBackend>(std::make_shared<Segment>(Segment::Shape::for_ranks(1)), 0,
                                      usable_cores());
}

}  // namespace hvd
