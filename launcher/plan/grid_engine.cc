#include "launcher/plan/allocation.h"
#include "launcher/plan/hostfile.h"

namespace hvd::launcher {

// Only a job in a parallel environment has PE_HOSTFILE. It has a line for each queue of each host:
// "node1 4 all.q@node1 UNDEFINED".
std::optional<Allocation> find_grid_engine_allocation(const Environment& environment,
                                                      const FileReader& read) {
  const auto path = environment.text("PE_HOSTFILE");
  if (!path && !(environment.text("SGE_JOB_SPOOL_DIR") && environment.text("JOB_ID"))) {
    return std::nullopt;
  }
  HostList list;
  if (path) {
    for_each_line(read(*path, kMaxHostfileBytes), *path,
                  [&](std::string_view line, int /*number*/) {
                    const std::vector<std::string_view> words = split_words(line);
                    list.add(words[0], parse_slots(words.size() > 1 ? words[1] : "", 0));
                  });
  } else {
    list.add("localhost");
  }
  std::vector<Host> hosts = list.hosts();
  if (hosts.empty()) throw input_error("PE_HOSTFILE names no host with a slot");
  if (const int here = count_devices(environment, "CUDA_VISIBLE_DEVICES")) give_each(hosts, here);
  return Allocation{Scheduler::kGridEngine, hosts};
}

}  // namespace hvd::launcher
