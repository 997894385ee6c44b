#include "launcher/job/agent_connections.h"

#include <fmt/core.h>

#include <utility>

#include "launcher/plan/program.h"

namespace hvd::launcher {

AgentConnections::AgentConnections(EventLoop& loop, const LaunchPlan& plan,
                                   std::chrono::seconds preemption_grace, LinkSettings settings,
                                   Handlers handlers)
    : loop_(&loop),
      plan_(&plan),
      preemption_grace_(preemption_grace),
      settings_(std::move(settings)),
      handlers_(std::move(handlers)),
      has_torchrun_variables_(
          has_torchrun_variables(plan.options, user_environment(plan.options, plan.inherited))) {
  add_routes(plan.routes);
}

void AgentConnections::add_routes(const std::vector<Route>& routes) {
  for (const Route& route : routes) routes_.insert_or_assign(route.host, route);
}

void AgentConnections::start_ranks(const action::StartRanks& start) {
  if (!agents_.contains(start.host)) start_agent(start.host, routes_.at(start.layout.name));
  agents_.at(start.host).starts.push_back(start);
  send_starts(start.host);
}

void AgentConnections::start_agent(int host, const Route& route) {
  const auto note = [this, name = route.host](const std::string& text) {
    handlers_.on_note(name + ": " + text);
  };
  if (!route.is_local()) note("starting its agent " + route.describe());
  AgentLink::Handlers handlers{
      .on_note = note,
      .on_fallback =
          [this, name = route.host](const std::string& text) {
            // A scheduler's remote shell fails for all hosts alike, so one warning is enough.
            const bool is_first = !std::exchange(has_warned_, true);
            (is_first ? handlers_.on_warning : handlers_.on_note)(name + ": " + text);
          },
      .on_ready =
          [this, host, note](const report::Ready& ready) {
            Agent& agent = agents_.at(host);
            agent.ready = ready;
            if (!agent.route.is_local()) {
              note("it reaches this host at " + agent.ready.address);
            }
            send_starts(host);
            if (host != 0) return;
            for (const auto& [other, waiting] : agents_) send_starts(other);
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
  agents_[host] = {
      .route = route,
      .link = std::make_unique<AgentLink>(*loop_, route, settings, std::move(handlers))};
}

void AgentConnections::send_starts(int host) {
  Agent& agent = agents_.at(host);
  const std::string& address = agent.ready.address;
  if (address.empty()) return;
  const auto first = agents_.find(0);
  const bool is_first_ready = first != agents_.end() && first->second.ready.spare_port != 0;
  if (has_torchrun_variables_ && !is_first_ready) return;
  for (action::StartRanks& start : std::exchange(agent.starts, {})) {
    order::Start order = plan_->start_order(
        start.layout, plan_->program_for(agent.route, address, settings_.port, settings_.secret));
    order.program.variables[std::string(variables::kSize)] = std::to_string(start.job_size);
    order.new_workers = std::move(start.new_workers);
    order.input_worker = plan_->options.stdin_rank;
    order.preemption_seconds = static_cast<int>(preemption_grace_.count());
    if (has_torchrun_variables_) add_torchrun_variables(host, order.program);
    agent.link->send(order);
  }
  for (const order::Signal& signal : std::exchange(agent.signals, {})) agent.link->send(signal);
}

void AgentConnections::add_torchrun_variables(int host, Program& program) const {
  const Agent& first = agents_.at(0);
  // If rank 0 runs on the launcher's machine, each host uses the address at which it reached the
  // launcher.
  const bool is_beside = first.route.is_local() && !plan_->is_on_one_machine();
  add_torchrun_place(
      program, plan_->options,
      {.master_address = is_beside ? agents_.at(host).ready.address : first.ready.own_address,
       .master_port = first.ready.spare_port,
       .host = host,
       .host_count = static_cast<int>(plan_->layout.size()),
       .is_on_one_machine = plan_->is_on_one_machine()});
}

void AgentConnections::send(int host, const Order& order) {
  AgentLink* link = link_to(host);
  if (link == nullptr) return;
  Agent& agent = agents_.at(host);
  const auto* signal = std::get_if<order::Signal>(&order);
  if (signal != nullptr && !agent.starts.empty()) return agent.signals.push_back(*signal);
  link->send(order);
}

void AgentConnections::send_or_cancel(int host, const Order& order) {
  const AgentLink* link = link_to(host);
  if (link == nullptr) return;
  const bool awaits_first_host = link->is_connected() && !agents_.at(host).starts.empty();
  if (!link->is_starting() && !awaits_first_host) return send(host, order);
  give_up(host);
  loop_->poster()([this, host] { handlers_.on_start_failure(host, ""); });
}

void AgentConnections::give_up(int host) {
  if (AgentLink* link = link_to(host)) link->cancel();
}

std::vector<int> AgentConnections::connected_hosts() const {
  std::vector<int> hosts;
  for (const auto& [host, agent] : agents_) {
    if (agent.link->is_connected()) hosts.push_back(host);
  }
  return hosts;
}

void AgentConnections::renew_credit(int host, Stream stream) {
  if (AgentLink* link = link_to(host)) link->renew_credit(stream);
}

void AgentConnections::check_processes() {
  for (const auto& [host, agent] : agents_) agent.link->check_process();
}

AgentLink* AgentConnections::link_to(int host) {
  const auto found = agents_.find(host);
  return found == agents_.end() ? nullptr : found->second.link.get();
}

}  // namespace hvd::launcher
