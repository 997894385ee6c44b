// The daemon that starts and stops one host's ranks, as the launcher orders.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/agent/binding.h"
#include "launcher/agent/input_feed.h"
#include "launcher/agent/lifeline.h"
#include "launcher/agent/oom_watch.h"
#include "launcher/agent/output_relay.h"
#include "launcher/agent/protocol.h"
#include "launcher/pmi/mpi_service.h"
#include "launcher/system/event_loop.h"
#include "launcher/system/signals.h"
#include "rendezvous/channel.h"

namespace hvd::launcher {

// The agent makes no decisions and has no timers: those are the supervisor's. Its process must be a
// single-threaded subreaper whose only children are those that the agent starts.
class Agent {
 public:
  Agent(Descriptor orders, Descriptor reports);

  static std::vector<int> signals_to_watch();

  // Returns when no process of the job is left, because all have exited or the launcher is gone.
  void run();

 private:
  // A signal that the scheduler sent to all processes, and the ranks that need no second copy of
  // it.
  struct Sweep {
    Clock::time_point time;
    std::set<int> workers;
  };

  void on_frame(std::string_view frame);
  void obey(const order::Meet& meet);
  void obey(const order::Inspect& inspect);
  void obey(const order::Start& start);
  void obey(const order::Retire& order);
  void obey(const order::Signal& order);
  void obey(const order::KillAll& order);
  void obey(const order::Input& input);
  void obey(const order::Credit& credit);
  void obey(const order::Ping& ping);
  void obey(const order::MpiRelease& release);

  void on_signal(int signal);
  bool was_swept(int worker, int signal);
  void require_launcher() const;
  void start_rank(const Program& program, int worker, Environment environment, Cpus cpus);
  Descriptor open_input_for(int worker);
  void collect_children();
  void on_exit(pid_t pid, const ExitStatus& status);
  void dismiss_strays();
  void on_mpi_report(const Report& report);
  void stop_serving_mpi();
  void finish(std::string error);
  void send(const Report& report);

  rlimit rank_descriptor_limit_;
  Environment own_environment_ = Environment::current();
  int orders_fd_;  // Owned by launcher_.
  EventLoop loop_;
  Channel launcher_;
  SignalWatch signals_;
  OutputRelay output_;
  std::optional<InputFeed> input_;
  std::optional<Lifeline> lifeline_;
  std::optional<MpiService> mpi_;  // Set while ranks run.
  OomWatch oom_;
  Descriptor spare_port_;  // On the first host, this reserves MASTER_PORT.

  std::map<int, pid_t> running_;      // By worker. Each leads a process group of the same id.
  std::set<pid_t> dismissed_groups_;  // Process groups that were already told to exit.
  std::map<int, int> abort_codes_;    // By worker, of those that have called MPI_Abort.
  std::map<int, Sweep> sweeps_;       // By signal.
  bool is_scheduled_ = false;
  bool has_started_ = false;
  bool expects_more_ = false;
  bool has_dismissed_strays_ = false;
  bool is_killing_ = false;
  bool has_finished_ = false;
};

}  // namespace hvd::launcher
