#include "launcher/supervisor/worker_table.h"

#include <fmt/core.h>

#include <utility>

#include "common/rank_tally.h"
#include "rendezvous/messages.h"

namespace hvd::launcher {

int WorkerTable::add_host(std::string name) {
  const int host = static_cast<int>(hosts_.size());
  hosts_.push_back({std::move(name)});
  live_hosts_.insert(host);
  return host;
}

int WorkerTable::add_worker(int host, int local_rank, int rank) {
  const int worker = worker_count();
  workers_.push_back({host, local_rank, rank, rank});
  hosts_.at(host).running.insert(worker);
  running_.insert(worker);
  return worker;
}

bool WorkerTable::remove_worker(int worker) {
  hosts_[workers_.at(worker).host].running.erase(worker);
  return running_.erase(worker) > 0;
}

bool WorkerTable::remove_host(int host) {
  for (const int worker : std::exchange(hosts_.at(host).running, {})) running_.erase(worker);
  return live_hosts_.erase(host) > 0;
}

std::string WorkerTable::describe(int worker) const {
  const Worker& it = workers_.at(worker);
  const std::string name = describe_rank(it.rank, host_name(it.host));
  return it.rank == it.first_rank ? name : fmt::format("{} (tagged [{}])", name, it.first_rank);
}

std::string WorkerTable::describe_ranks(const std::set<int>& workers) const {
  std::set<int> ranks;
  for (const int worker : workers) ranks.insert(workers_.at(worker).rank);
  return RankTally::of({ranks.begin(), ranks.end()}).describe();
}

}  // namespace hvd::launcher
