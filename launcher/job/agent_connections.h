// The launcher's connections to all agents of a job, indexed by the hosts' numbers in the
// WorkerTable.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "launcher/job/launch_plan.h"
#include "launcher/remote/agent_link.h"
#include "launcher/supervisor/events.h"

namespace hvd::launcher {

// An order for a host that is gone is dropped.
class AgentConnections {
 public:
  // As in AgentLink. The start failure is empty for an agent that was cancelled.
  struct Handlers {
    std::function<void(const std::string& text)> on_note;
    std::function<void(const std::string& text)> on_warning;
    std::function<void(int host, const std::string& error)> on_start_failure;
    std::function<void(int host, const Report& report)> on_report;
    std::function<void(int host, const std::string& error)> on_end;
  };

  AgentConnections(EventLoop& loop, const LaunchPlan& plan, std::chrono::seconds preemption_grace,
                   LinkSettings settings, Handlers handlers);

  void add_routes(const std::vector<Route>& routes);
  // Also starts the host's agent, if it has none yet.
  void start_ranks(const action::StartRanks& start);

  void send(int host, const Order& order);
  // For an order that ends ranks. If the agent is still starting, this cancels it instead.
  void send_or_cancel(int host, const Order& order);
  // Abandons the host's agent. No handler runs for it after this.
  void give_up(int host);

  std::vector<int> connected_hosts() const;
  void renew_credit(int host, Stream stream);
  // Call it on SIGCHLD.
  void check_processes();

 private:
  struct Agent {
    Route route;
    std::unique_ptr<AgentLink> link;
    report::Ready ready;  // Empty until the agent is ready.
    std::vector<action::StartRanks> starts;
    std::vector<order::Signal> signals;  // Sent after `starts`.
  };

  void start_agent(int host, const Route& route);
  void send_starts(int host);
  void add_torchrun_variables(int host, Program& program) const;
  AgentLink* link_to(int host);

  EventLoop* loop_;
  const LaunchPlan* plan_;
  std::chrono::seconds preemption_grace_;
  LinkSettings settings_;
  Handlers handlers_;
  bool has_warned_ = false;
  bool has_torchrun_variables_;          // If so, no rank starts until the first host is ready.
  std::map<std::string, Route> routes_;  // By host name.
  // Agents that have ended stay here, since one of their handlers may still be running.
  std::map<int, Agent> agents_;
};

}  // namespace hvd::launcher
