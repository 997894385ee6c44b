#include "backends/shm/attach.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "backends/shm/file_server.h"
#include "common/cores.h"
#include "common/error.h"

namespace hvd {

ShmAttempt attach_shared_memory(const Group& group, Segment::Shape shape,
                                const InterruptCheck& check) {
  Session& session = *group.session;
  const std::string socket_key = group.name + "/shm/socket";
  std::shared_ptr<const Segment> segment;
  std::optional<FileServer> file_server;
  std::string objection;
  try {
    if (group.rank == 0) {
      Descriptor file = Segment::create_file(shape);
      segment = std::make_shared<Segment>(file, shape);
      file_server.emplace(std::move(file), session.secret(), group.log);
    } else if (const std::string name = session.get(socket_key, check); !name.empty()) {
      const WaitLimit wait_limit{Deadline::after(group.silence_limit), check};
      segment = std::make_shared<Segment>(fetch_file(name, session.secret(), wait_limit), shape);
    }
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInterrupted || error.kind() == ErrorKind::kJobFailed) throw;
    objection = fmt::format("{} has no access to this host's segment: {}",
                            group.describe(group.rank), error.what());
  }
  if (group.rank == 0) session.put(socket_key, file_server ? file_server->socket_name() : "");
  if (segment) {
    segment->add_cpus(allowed_cpus());
    segment->place_slots(group.rank);
  }

  std::string refusal = session.vote(group.name + "/shm/attached", group.size(), objection, check);
  if (!refusal.empty()) return {.refusal = std::move(refusal)};
  // Count the CPUs of all members, since ranks that are bound to different cores each see only
  // their own.
  const int cpus = segment->count_cpus();
  int cores = std::min(cpus, cgroup_core_quota().value_or(cpus));
  if (std::cmp_equal(allowed_cpus().size(), cpus)) {
    // Unbound ranks share those CPUs with the host's ranks that are not in this group.
    const std::vector<int>& hosts = session.welcome().host_of_rank;
    const auto neighbours = std::ranges::count(hosts, hosts[group.members.front()]);
    cores = cores * group.size() / static_cast<int>(neighbours);
  }
  auto backend = std::make_unique<ShmBackend>(segment, group.rank, cores);
  if (group.heap && group.size() > 1) backend->reduce_in_heaps(group);
  return {.backend = std::move(backend)};
}

}  // namespace hvd
