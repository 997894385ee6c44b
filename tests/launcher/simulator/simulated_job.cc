#include "simulator/simulated_job.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <map>
#include <stdexcept>

#include "common/overloaded.h"
#include "launcher/supervisor/supervisor.h"
#include "rendezvous/rendezvous_set.h"
#include "support/random.h"

namespace hvd::launcher {
namespace {

using std::chrono::milliseconds;
using Task = std::function<void()>;

constexpr int kSteps = 60;
constexpr int kStepMilliseconds = 200;
constexpr int kSilenceMilliseconds = 3000;
constexpr int kChaosMilliseconds = 10'000;

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::logic_error(otherwise);
}

struct Process {
  enum class State : std::uint8_t { kOutside, kInInit, kTraining, kFrozen, kDead };

  int host = 0;
  int local_rank = 0;
  State state = State::kOutside;
  ConnectionId connection = 0;
  std::uint64_t generation = 0;
  int step = 0;
  bool was_told_of_change = false;
};
using enum Process::State;

class SimulatedJob {
 public:
  SimulatedJob(std::uint64_t seed, bool hides_state) : random_(seed), hides_state_(hides_state) {
    for (int host = 1 + random_.below(4); host > 0; --host) {
      hosts_.push_back({fmt::format("h{}", hosts_.size()), 1 + random_.below(3)});
    }
    const int size = static_cast<int>(total_slots(hosts_));
    outcome_.is_elastic = !random_.one_in(3);
    rules_ = {.start_count = size,
              .min_count = 1 + random_.below(size),
              .cooldown_seconds = {{1, 5}},
              .seed = static_cast<std::uint32_t>(seed)};
    rules_.max_count = rules_.min_count + random_.below(size);
    if (outcome_.is_elastic) {
      supervisor_.emplace(rules_, Timeouts());
    } else {
      supervisor_.emplace(place_ranks(hosts_, size));
    }
    rendezvous_.emplace(
        outcome_.is_elastic ? std::nullopt : std::optional(size),
        RendezvousCallbacks{[this](auto to, const auto& message) { send_down(to, message); },
                            [this](const ServerEvent& event) { server_events_.push_back(event); }});
  }

  SimulatedOutcome run() try {
    tell(event::HostsListed{hosts_});
    tell(event::LibraryUsed{});
    for (int left = random_.below(outcome_.is_elastic ? 7 : 2); left > 0; --left) {
      after(random_.below(kChaosMilliseconds), [this] { strike(); });
    }
    after(kChaosMilliseconds, [this] { tell(event::HostsListed{hosts_}); });
    after(0, [this] { train(); });
    while (!supervisor_->is_over()) advance();
    check_outcome();
    return outcome_;
  } catch (const std::exception& error) {
    outcome_.violation = error.what();
    return outcome_;
  }

 private:
  // ---- Time and messages ----

  void after(int delay, Task task) { tasks_.emplace(now_ + milliseconds(delay), std::move(task)); }

  // Messages on the same `line` are delivered in order.
  void send(const std::string& line, Task task) {
    Time& last = line_times_[line];
    last = std::max(last, now_ + milliseconds(random_.below(random_.one_in(10) ? 300 : 5)));
    tasks_.emplace(last, std::move(task));
  }

  void advance() {
    require(now_ < Time(std::chrono::seconds(300)), "the job hangs");
    const auto deadline = supervisor_->next_deadline();
    if (deadline && *deadline <= tasks_.begin()->first) {
      now_ = std::max(now_, *deadline);
      tell(event::TimePassed{});
      require(supervisor_->next_deadline().value_or(Time::max()) > now_, "a deadline stays due");
    } else {
      const auto next = tasks_.extract(tasks_.begin());
      now_ = next.key();
      next.mapped()();
    }
    while (!server_events_.empty()) {
      for (const ServerEvent& event : std::exchange(server_events_, {})) {
        std::visit(
            [this](const auto& it) {
              if constexpr (std::is_constructible_v<Event, decltype(it)>) this->tell(it);
            },
            event);
      }
    }
  }

  void note(const std::string& text) {
    outcome_.trace += fmt::format("{:6} {}\n", now_.time_since_epoch() / milliseconds(1), text);
  }

  // ---- The launcher ----

  const WorkerTable& worker_table() const { return supervisor_->worker_table(); }

  void tell(const Event& event) {
    for (const Action& action : supervisor_->handle(event, now_)) {
      std::visit(
          Overloaded{
              [this](const action::StartRanks& start) { start_ranks(start); },
              [this](const action::EndRank& end) {
                send_order(worker_table()[end.worker].host,
                           [=, this] { die(end.worker, {.signal = end.signal}); });
              },
              [this](const action::RetireHost& retire) {
                send_order(retire.host, [=, this] { retire_agent(retire.host); });
              },
              [](const action::KillHost&) { require(false, "a process had to be hunted down"); },
              [this](const action::Announce& words) { note(words.text); },
              [this](const action::Form& form) { form_generation(form.workers); },
              [this](const action::Dismiss& it) { rendezvous_->dismiss(it.worker, it.reason); },
              [this](const action::TellOfChange&) { rendezvous_->broadcast(HostsChanged{}); }},
          action);
    }
  }

  void form_generation(const std::vector<int>& workers) {
    const auto size = std::ssize(workers);
    require(size >= rules_.min_count && size <= rules_.max_count, "the size is out of bounds");
    std::vector<int> hosts;
    hosts.reserve(workers.size());
    for (const int worker : workers) hosts.push_back(worker_table()[worker].host);
    hosts.erase(std::unique(hosts.begin(), hosts.end()), hosts.end());
    require(std::set(hosts.begin(), hosts.end()).size() == hosts.size(),
            "a host's ranks are apart");
    require(processes_.at(workers.front()).step == committed_step_, "a committed step is lost");
    note(fmt::format("forming [{}]", fmt::join(workers, ", ")));
    rendezvous_->form(workers);
  }

  void lose_host(int host) {
    for (const int worker : worker_table().running_on(host)) {
      rendezvous_->rank_exited(worker, worker_table().host_name(host), "was lost");
    }
    tell(event::AgentEnded{host, "is down", /*is_unreachable=*/true});
  }

  // ---- Agents ----

  void send_order(int host, Task task) { over_agent_link("orders", host, std::move(task)); }
  void send_report(int host, Task task) { over_agent_link("reports", host, std::move(task)); }
  void over_agent_link(const char* direction, int host, Task task) {
    send(fmt::format("{} {}", direction, host), [this, host, run = std::move(task)] {
      if (!lost_hosts_.contains(host)) run();
    });
  }

  void start_ranks(action::StartRanks start) {
    if (!outcome_.is_elastic) {
      for (const Placement& it : start.layout.ranks)
        start.new_workers.push_back({it.rank, it.local_rank});
      retired_hosts_.insert(start.host);
    }
    send_order(start.host, [this, start] {
      for (const auto [worker, local_rank] : start.new_workers) {
        for (const auto& [other, process] : processes_) {
          require(process.state == kDead || process.local_rank != local_rank ||
                      worker_table().host_name(process.host) != start.layout.name,
                  "two processes share a slot");
        }
        processes_[worker] = {start.host, local_rank};
        after(random_.below(2000), [this, id = worker] { call_init(id); });
      }
    });
  }

  void retire_agent(int host) {
    retired_hosts_.insert(host);
    if (std::ranges::any_of(processes_, [&](const auto& each) {
          return each.second.host == host &&
                 (each.second.state != kDead || dying_.contains(each.first));
        })) {
      return;
    }
    send_report(host, [this, host] { tell(event::AgentEnded{host}); });
  }

  // ---- Workers ----

  void send_up(const Process& process, RankMessage message) {
    send(fmt::format("up {}", process.connection),
         [this, from = process.connection, sent = std::move(message)] {
           rendezvous_->receive(from, sent);
         });
  }

  void send_down(ConnectionId to, const ServerMessage& message) {
    send(fmt::format("down {}", to), [this, to, message] {
      const int worker = worker_at_.at(to);
      const Process& process = processes_.at(worker);
      if (process.connection == to && process.state < kFrozen) receive(worker, message);
    });
  }

  void call_init(int worker) {
    Process& process = processes_.at(worker);
    if (process.state != kOutside) return;
    process.state = kInInit;
    process.connection = worker_at_.size() + 1;
    process.was_told_of_change = false;
    worker_at_[process.connection] = worker;
    send_up(process, Join{.rank = worker,
                          .size = rules_.start_count,
                          .host = worker_table().host_name(process.host),
                          .is_elastic = outcome_.is_elastic,
                          .local_rank = process.local_rank});
  }

  void receive(int worker, const ServerMessage& message) {
    Process& process = processes_.at(worker);
    if (std::holds_alternative<LeaveAck>(message)) {
      if (const auto next = std::exchange(after_farewell_[worker], nullptr)) next();
    } else if (process.state == kOutside) {
      return;
    } else if (const auto* welcome = std::get_if<Welcome>(&message)) {
      process.state = kTraining;
      process.generation = welcome->generation;
      members_[welcome->generation].resize(welcome->host_of_rank.size(), -1);
      members_[welcome->generation][welcome->rank] = worker;
      outcome_.generations = static_cast<int>(members_.size());
    } else if (std::holds_alternative<HostsChanged>(message)) {
      process.was_told_of_change = true;
    } else if (std::holds_alternative<Dismissed>(message)) {
      leave_and_exit(worker, 0);
    } else {
      if (process.state == kTraining) send_up(process, ReportInterruption{"a step"});
      outcome_.is_elastic ? reset(worker) : leave_and_exit(worker, 1);
    }
  }

  void leave(int worker, Task next) {
    Process& process = processes_.at(worker);
    if (std::exchange(process.state, kOutside) == kInInit)
      send_up(process, ReportFailure{"gave up"});
    send_up(process, Leave{});
    after_farewell_[worker] = std::move(next);
  }
  void reset(int worker) {
    leave(worker, [this, worker] { call_init(worker); });
  }
  void leave_and_exit(int worker, int code) {
    leave(worker,
          [=, this] { after(random_.below(1500), [=, this] { die(worker, {.code = code}); }); });
  }

  void die(int worker, const ExitStatus& status) {
    Process& process = processes_.at(worker);
    if (std::exchange(process.state, kDead) == kDead) return;
    send(fmt::format("up {}", process.connection),
         [this, connection = process.connection] { rendezvous_->connection_lost(connection); });
    // An agent learns of an exit only after the process's sockets have closed.
    send(fmt::format("up {}", process.connection), [=, this, host = process.host] {
      send_report(host, [=, this] {
        rendezvous_->rank_exited(worker, worker_table().host_name(host), status.describe());
        tell(event::RankExited{worker, status, rendezvous_->first_to_leave(worker)});
      });
      dying_.erase(worker);
      if (retired_hosts_.contains(host)) retire_agent(host);
    });
    dying_.insert(worker);
  }

  // Runs one step (sync, train, commit) of the latest generation, if all its workers are present.
  void train() {
    after(kStepMilliseconds, [this] { train(); });
    if (members_.empty()) return;
    const auto& [generation, workers] = *members_.rbegin();
    bool has_change = false;
    for (const int worker : workers) {
      if (worker < 0 || processes_.at(worker).state != kTraining) return;
      if (processes_.at(worker).generation != generation) return;
      has_change |= processes_.at(worker).was_told_of_change;
    }
    committed_step_ = processes_.at(workers.front()).step + 1;
    for (const int worker : workers) {
      processes_.at(worker).step = committed_step_;
      if (!hides_state_) send_up(processes_.at(worker), ReportState{true});
      if (committed_step_ == kSteps) {
        leave_and_exit(worker, 0);
      } else if (has_change) {
        reset(worker);
      }
    }
  }

  // ---- Faults ----

  void strike() {
    std::vector<int> victims;
    for (const auto& [worker, process] : processes_) {
      if (process.state == kInInit || process.state == kTraining) victims.push_back(worker);
    }
    if (victims.empty()) return;
    const int worker = victims[random_.below(victims.size())];
    const int host = processes_.at(worker).host;
    const int kind = random_.below(outcome_.is_elastic ? 6 : 5);
    ++outcome_.faults;
    note(fmt::format("fault {} at worker {} on {}", kind, worker, worker_table().host_name(host)));
    culprit_ = worker_table().describe(worker);
    if (kind == 0) return die(worker, {.signal = SIGSEGV});
    if (kind == 1) return leave_and_exit(worker, 7);
    if (kind == 2 && !outcome_.is_elastic && rules_.start_count > 1) return die(worker, {});
    if (kind <= 3) return freeze(worker);
    if (kind == 4) return unplug(host);
    std::vector<Host> fewer = hosts_;
    std::erase_if(fewer, [this](const Host&) { return random_.one_in(3); });
    tell(event::HostsListed{fewer});
  }

  void freeze(int worker) {
    processes_.at(worker).state = kFrozen;
    after(kSilenceMilliseconds, [this, worker] {
      if (!worker_table().is_running(worker) || lost_hosts_.contains(worker_table()[worker].host))
        return;
      rendezvous_->rank_exited(worker, worker_table().host_name_of(worker), "froze");
      tell(event::RankFroze{worker, "froze"});
    });
  }

  void unplug(int host) {
    culprit_ = worker_table().host_name(host) + ", with";
    lost_hosts_.insert(host);
    for (auto& [worker, process] : processes_) {
      if (process.host == host) process.state = kDead;
    }
    after(kSilenceMilliseconds, [this, host] { lose_host(host); });
  }

  void check_outcome() {
    const JobOutcome outcome = supervisor_->outcome();
    outcome_.status = outcome.status;
    for (const std::string& line : outcome.lines) note(line);
    for (const auto& [worker, process] : processes_)
      require(process.state == kDead, "a process is left");
    require(outcome.status != 0 || committed_step_ == kSteps, "an unfinished job has succeeded");
    if (outcome.status == 0) return;
    require(outcome_.faults > 0, "a healthy job has failed");
    const std::string& cause = outcome.lines.back();
    if (!outcome_.is_elastic) {
      require(cause.starts_with(own_line(culprit_)), "the blame is not on " + culprit_);
    } else if (committed_step_ < kSteps) {
      require(cause.find("No hosts from previous set") != std::string::npos ||
                  cause.find("every host is blacklisted") != std::string::npos,
              "the job has ended though it could go on");
    }
  }

  testing::Random random_;
  bool hides_state_;
  SimulatedOutcome outcome_;
  std::vector<Host> hosts_;
  ElasticRules rules_;
  std::optional<Supervisor> supervisor_;
  std::optional<RendezvousSet> rendezvous_;
  std::vector<ServerEvent> server_events_;

  Time now_;
  std::multimap<Time, Task> tasks_;
  std::map<std::string, Time> line_times_;

  std::map<int, Process> processes_;  // By worker, as is the next.
  std::map<int, Task> after_farewell_;
  std::map<ConnectionId, int> worker_at_;
  std::map<std::uint64_t, std::vector<int>> members_;  // By generation.
  std::set<int> dying_;
  std::set<int> lost_hosts_;
  std::set<int> retired_hosts_;
  int committed_step_ = 0;
  std::string culprit_;
};

}  // namespace

SimulatedOutcome simulate_job(std::uint64_t seed, bool hides_state) {
  return SimulatedJob(seed, hides_state).run();
}

}  // namespace hvd::launcher
