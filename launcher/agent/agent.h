// The daemon that starts and stops one host's ranks, as the launcher orders.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/deadline.h"
#include "launcher/agent/binding.h"
#include "launcher/agent/mpi_service.h"
#include "launcher/agent/protocol.h"
#include "launcher/agent/rank_io.h"
#include "launcher/system/event_loop.h"
#include "launcher/system/signals.h"
#include "net/channel.h"
#include "net/endpoint.h"
#include "net/resumable_channel.h"
#include "rendezvous/health/ping.h"

namespace hvd::launcher {

// The agent's own connection to the launcher's host, by which each end knows that the other is up.
// Orders travel through a remote shell, which may take hours to notice that a host has vanished,
// and stays silent long after an outage has ended.
class LauncherWatch {
 public:
  // `server` is the rendezvous server. A launcher that is merely stopped is not a loss. `on_close`
  // runs when the connection ends, as it also does at the end of every job.
  LauncherWatch(EventLoop& loop, Reached server, const order::Connect& connect, Task on_loss,
                Task on_close);

  // Call it whenever an order has come.
  void hear() { ping_timeout_.hear(); }

 private:
  bool is_broken() const;

  std::chrono::seconds silence_limit_;
  ResumableChannel channel_;
  PingTimeout ping_timeout_;
};

// Tells whether a SIGKILL came from the kernel's out-of-memory killer.
// Only root can read which process the kernel killed, so this watches the public count of kills.
class OomWatch {
 public:
  // Call it before the processes start, and then regularly.
  void look();
  bool has_just_killed();

 private:
  std::optional<std::int64_t> kills_;
  std::optional<Clock::time_point> last_kill_;
};

// While the launcher lives, the decisions are its supervisor's. The agent's process must be a
// single-threaded subreaper whose only children are those that the agent starts.
class Agent {
 public:
  Agent(Descriptor orders, Descriptor reports, std::optional<Tls> tls);

  static std::vector<int> signals_to_watch();

  // Returns when no process of the job is left, because all have exited or the launcher is gone.
  void run();

 private:
  // A signal that the scheduler sent to all processes, and the ranks that need no second copy of
  // it.
  struct SchedulerSignal {
    Clock::time_point time;
    std::set<int> workers;
  };

  void on_frame(std::string_view frame);
  void obey(const order::Connect& connect);
  void obey(const order::Inspect& inspect);
  void obey(const order::Start& start);
  void obey(const order::Retire& order);
  void obey(const order::Signal& order);
  void obey(const order::KillAll& order);
  void obey(const order::Input& input);
  void obey(const order::Credit& credit);
  void obey(const order::Ping& ping);
  void obey(const order::MpiRelease& release);
  void obey(const order::Goodbye& order);

  void on_signal(int signal);
  bool has_scheduler_signalled(int worker, int signal);
  void on_keeper_signal(int signal);
  void on_launcher_lost();
  void on_server_closed();
  void outlive_launcher();
  std::vector<int> find_held_workers() const;
  void kill_children_of_failed_rank(pid_t group);
  void require_launcher() const;
  void start_rank(const Program& program, int worker, Environment environment, Cpus cpus);
  Descriptor open_input_for(int worker);
  void collect_children();
  void on_exit(pid_t pid, const ExitStatus& status);
  void terminate_orphans();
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
  std::optional<LauncherWatch> launcher_watch_;
  std::optional<MpiService> mpi_;  // Set while ranks run.
  OomWatch oom_;
  ReservedPort spare_port_;  // On the first host, this reserves MASTER_PORT.

  std::map<int, pid_t> running_;      // By worker. Each leads a process group of the same id.
  std::set<pid_t> dismissed_groups_;  // Process groups that were already told to exit.
  std::map<int, int> abort_codes_;    // By worker, of those that have called MPI_Abort.
  std::map<int, SchedulerSignal> scheduler_signals_;  // By signal.
  std::map<pid_t, Timer> group_kills_;                // By process group.
  Clock::time_point preempted_at_;
  int preemption_signal_ = 0;  // The first signal to the keeper that ends the job.
  std::chrono::seconds preemption_grace_{};
  Timer exit_timer_{loop_};
  Timer orphan_timer_{loop_};
  pid_t keeper_ = ::getppid();
  int input_worker_ = 0;
  bool has_lost_launcher_ = false;
  bool has_server_closed_ = false;
  bool may_be_signalled_ = false;  // A rank has died of a signal that may be the scheduler's.
  bool is_scheduled_ = false;
  bool has_started_ = false;
  bool expects_more_ = false;
  bool has_signalled_orphans_ = false;
  bool is_killing_ = false;
  bool has_finished_ = false;
};

}  // namespace hvd::launcher
