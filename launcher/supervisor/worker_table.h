// All hosts and workers that a job has had, and which of them are still running.
//
// Numbers are never reused: a host that returns to an elastic job gets a new one.
#pragma once

#include <set>
#include <string>
#include <vector>

namespace hvd::launcher {

class WorkerTable {
 public:
  struct Worker {
    int host = 0;
    int local_rank = 0;
    int first_rank = 0;  // Its output keeps this tag.
    int rank = 0;
  };

  int add_host(std::string name);
  int add_worker(int host, int local_rank, int rank);
  void set_rank(int worker, int rank) { workers_.at(worker).rank = rank; }
  // Both return false if it was already removed. Removing a host removes its workers too.
  bool remove_worker(int worker);
  bool remove_host(int host);

  const std::set<int>& running() const { return running_; }
  const std::set<int>& running_on(int host) const { return hosts_.at(host).running; }
  const std::set<int>& live_hosts() const { return live_hosts_; }
  bool is_running(int worker) const { return running_.contains(worker); }
  int worker_count() const { return static_cast<int>(workers_.size()); }

  const Worker& operator[](int worker) const { return workers_.at(worker); }
  const std::string& host_name(int host) const { return hosts_.at(host).name; }
  const std::string& host_name_of(int worker) const { return host_name((*this)[worker].host); }
  // "rank 2 on node1"
  std::string describe(int worker) const;
  // "ranks 2-3"
  std::string describe_ranks(const std::set<int>& workers) const;

 private:
  struct Agent {
    std::string name;
    std::set<int> running;
  };

  std::vector<Agent> hosts_;
  std::vector<Worker> workers_;
  std::set<int> live_hosts_;
  std::set<int> running_;
};

}  // namespace hvd::launcher
