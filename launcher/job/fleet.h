// The links to all agents of a job, by the hosts' numbers in the Crew.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "launcher/job/agent_link.h"
#include "launcher/job/launch_plan.h"
#include "launcher/supervisor/events.h"

namespace hvd::launcher {

// An order for a host that is gone is dropped.
class Fleet {
 public:
  // As those of AgentLink. An empty start failure is that of an agent that was called off.
  struct Handlers {
    std::function<void(const std::string& text)> on_note;
    std::function<void(int host, const std::string& error)> on_start_failure;
    std::function<void(int host, const Report& report)> on_report;
    std::function<void(int host, const std::string& error)> on_end;
  };

  Fleet(EventLoop& loop, const LaunchPlan& plan, LinkSettings settings, Handlers handlers);

  void add_routes(const std::vector<Route>& routes);
  // Starts the host's agent too, unless it has one.
  void start_ranks(const action::StartRanks& start);

  void send(int host, const Order& order);
  // For an order that ends something. An agent that is still starting is called off instead.
  void send_or_call_off(int host, const Order& order);
  // No handler runs for it after this.
  void give_up(int host);

  std::vector<int> connected_hosts() const;
  void renew_credit(int host, Stream stream);
  // Call it on SIGCHLD.
  void check_processes();

 private:
  struct Agent {
    Route route;
    std::unique_ptr<AgentLink> link;
    report::Ready ready;  // Empty until it is.
    std::vector<action::StartRanks> starts;
    std::vector<order::Signal> signals;  // For the ranks of `starts`.
  };

  void start_agent(int host, const Route& route);
  void send_starts(int host);
  void add_torchrun_variables(int host, Program& program) const;
  AgentLink* link_to(int host);

  EventLoop* loop_;
  const LaunchPlan* plan_;
  LinkSettings settings_;
  Handlers handlers_;
  bool has_torchrun_variables_;          // Then no rank starts before the first host is ready.
  std::map<std::string, Route> routes_;  // By host name.
  // One that has ended stays, since its own handler may still be running.
  std::map<int, Agent> agents_;
};

}  // namespace hvd::launcher
