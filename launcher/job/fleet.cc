#include "launcher/job/fleet.h"

#include <fmt/core.h>

#include <utility>

namespace hvd::launcher {

Fleet::Fleet(EventLoop& loop, const LaunchPlan& plan, LinkSettings settings, Handlers handlers)
    : loop_(&loop), plan_(&plan), settings_(std::move(settings)), handlers_(std::move(handlers)) {
  add_routes(plan.routes);
}

void Fleet::add_routes(const std::vector<Route>& routes) {
  for (const Route& route : routes) routes_.insert_or_assign(route.host, route);
}

void Fleet::start_ranks(const action::StartRanks& start) {
  if (!agents_.contains(start.host)) start_agent(start.host, routes_.at(start.layout.name));
  agents_.at(start.host).starts.push_back(start);
  send_starts(start.host);
}

void Fleet::start_agent(int host, const Route& route) {
  const auto note = [this, name = route.host](const std::string& text) {
    handlers_.on_note(name + ": " + text);
  };
  if (!route.is_local()) note("starting its agent " + route.describe());
  AgentLink::Handlers handlers{
      .on_note = note,
      .on_ready =
          [this, host, note](const std::string& address) {
            Agent& agent = agents_.at(host);
            if (!agent.route.is_local()) note("it reaches this host at " + address);
            agent.server_address = address;
            send_starts(host);
          },
      .on_start_failure =
          [this, host](const StartFailure& why) {
            handlers_.on_start_failure(host, why.describe());
          },
      .on_report = [this, host](const Report& report) { handlers_.on_report(host, report); },
      .on_end = [this, host](const std::string& error) { handlers_.on_end(host, error); }};
  LinkSettings settings = settings_;
  settings.host = host;
  // Discovered hosts may all turn out to be this machine, whose ranks then need no network.
  if (route.is_local() && plan_->routes.empty()) settings.addresses = {Endpoint::loopback().host()};
  agents_[host] = {route,
                   std::make_unique<AgentLink>(*loop_, route, settings, std::move(handlers))};
}

void Fleet::send_starts(int host) {
  Agent& agent = agents_.at(host);
  if (agent.server_address.empty()) return;
  for (action::StartRanks& start : std::exchange(agent.starts, {})) {
    order::Start order = plan_->start_order(
        start.layout,
        plan_->program_for(agent.route, agent.server_address, settings_.port, settings_.secret));
    order.program.variables[std::string(variables::kSize)] = std::to_string(start.job_size);
    order.recruits = std::move(start.recruits);
    agent.link->send(order);
  }
}

void Fleet::send(int host, const Order& order) {
  if (AgentLink* link = link_to(host)) link->send(order);
}

void Fleet::send_or_call_off(int host, const Order& order) {
  const AgentLink* link = link_to(host);
  if (link == nullptr || !link->is_starting()) return send(host, order);
  give_up(host);
  loop_->poster()([this, host] { handlers_.on_start_failure(host, ""); });
}

void Fleet::give_up(int host) {
  if (AgentLink* link = link_to(host)) link->call_off();
}

std::vector<int> Fleet::connected_hosts() const {
  std::vector<int> hosts;
  for (const auto& [host, agent] : agents_) {
    if (agent.link->is_connected()) hosts.push_back(host);
  }
  return hosts;
}

void Fleet::renew_credit(int host, Stream stream) {
  if (AgentLink* link = link_to(host)) link->renew_credit(stream);
}

void Fleet::check_processes() {
  for (const auto& [host, agent] : agents_) agent.link->check_process();
}

AgentLink* Fleet::link_to(int host) {
  const auto found = agents_.find(host);
  return found == agents_.end() ? nullptr : found->second.link.get();
}

}  // namespace hvd::launcher
