#include "backends/choose.h"

#include <utility>

#include "backends/composed/composed_backend.h"
#include "backends/shm/attach.h"
#include "common/cores.h"

namespace hvd {
namespace {

ShmAttempt attach(const Group& group, const InterruptCheck& check) {
  return attach_shared_memory(group, Segment::Shape::for_ranks(group.size()), check);
}

BackendChoice try_shared_memory(const Group& group, const MergeMessages& merge,
                                const InterruptCheck& check) {
  const Topology topology(group);
  if (topology.hosts().size() == 1) {
    ShmAttempt attempt = attach(group, check);
    return {std::move(attempt.backend), std::move(attempt.refusal)};
  }
  if (std::ssize(topology.hosts()) == group.size()) return {.refusal = "no two ranks share a host"};

  // Between hosts, chunks pass through the slots while the network carries others.
  Group host = topology.host_group(group);
  host.heap.reset();
  ShmAttempt attempt = attach(host, check);
  std::string refusal =
      group.session->vote(group.name + "/composed", group.size(), attempt.refusal, check);
  if (!refusal.empty()) return {.refusal = std::move(refusal)};
  return {std::make_unique<ComposedBackend>(group, std::move(attempt.backend), merge, check)};
}

}  // namespace

BackendChoice choose_backend(const Group& group, bool allow_shared_memory, MergeMessages merge,
                             const InterruptCheck& check) {
  BackendChoice choice{.refusal = "HOROVOD_SHM turns shared memory off"};
  if (allow_shared_memory) choice = try_shared_memory(group, merge, check);
  if (!choice.backend)
    choice.backend = std::make_unique<TcpBackend>(group, std::move(merge), check);
  return choice;
}

std::unique_ptr<Backend> make_solo_backend() {
  return std::make_unique<ShmBackend>(std::make_shared<Segment>(Segment::Shape::for_ranks(1)), 0,
                                      usable_cores());
}

}  // namespace hvd
