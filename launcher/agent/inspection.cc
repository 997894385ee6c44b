#include "launcher/agent/inspection.h"

#include <fmt/core.h>

#include <chrono>

#include "common/variables.h"
#include "launcher/system/process.h"
#include "net/address_choice.h"
#include "net/dial.h"
#include "net/link_probe.h"
#include "rendezvous/session.h"

namespace hvd::launcher {
namespace {

constexpr int kRoundTrips = 50;
// Long enough to fill a fast link, and over in two seconds at 100 Mbit/s.
constexpr std::size_t kBurstBytes = std::size_t{8} << 20;
constexpr int kBursts = 3;

std::uint64_t nanoseconds(Clock::duration time) { return std::chrono::nanoseconds(time).count(); }

void measure_next_host(Session& session, const order::Inspect& order, const WaitLimit& wait_limit,
                       report::Measured& measured) {
  const ProbeTarget target(session.secret(), Log());
  session.put(fmt::format("check/address/{}", order.position), measured.address);
  session.put(fmt::format("check/port/{}", order.position), std::to_string(target.port()));
  const int next = (order.position + 1) % order.host_count;
  const std::string address = session.get(fmt::format("check/address/{}", next), wait_limit.check);
  const auto port =
      parse_integer(session.get(fmt::format("check/port/{}", next), wait_limit.check));
  // The hosts wait for each other between steps: bursts would disturb other hosts' latency
  // measurements, and our probe target must stay up until all are done.
  const auto await_all = [&](const char* key) {
    session.vote(key, order.host_count, "", wait_limit.check);
  };
  const Descriptor socket =
      dial(Endpoint::resolve(address, static_cast<std::uint16_t>(port.value_or(0))).front(),
           session.secret(), wait_limit);
  measured.round_trip_nanoseconds = nanoseconds(time_probe(socket, 1, kRoundTrips, wait_limit));
  await_all("check/timed");
  const std::uint64_t burst = nanoseconds(time_probe(socket, kBurstBytes, kBursts, wait_limit));
  measured.bits_per_second = kBurstBytes * 8 * std::nano::den / burst;
  await_all("check/measured");
}

}  // namespace

report::Inspected inspect_program(const Program& program) {
  report::Inspected found;
  try {
    enter_directory(program.directory);
  } catch (const Error& error) {
    found.directory_error = error.what();
  }
  if (program.command.empty()) return found;
  try {
    found.command_path = find_program(program.command.front(), Environment(program.variables));
  } catch (const StartError& error) {
    found.command_error = error.what();
  }
  return found;
}

report::Measured measure_network(const order::Inspect& order, const std::function<void()>& check) {
  const Environment environment(order.program.variables);
  const std::chrono::seconds limit(order.limit_seconds);
  report::Measured measured;
  try {
    Session session({order.address, order.port, Secret(order.secret)},
                    {.rank = order.position, .size = order.host_count, .host = order.host_name},
                    {Deadline::after(limit), check}, limit);
    const Interface chosen = session.choose_address(
        {.interface_names = split_list(environment.text(variables::kInterfaces).value_or("")),
         .silence_limit = limit,
         .check = check,
         .log = Log()});
    measured.interface = chosen.name;
    measured.address = chosen.address;
    if (order.host_count > 1) {
      measure_next_host(session, order, {Deadline::after(limit), check}, measured);
    }
    session.leave("");
  } catch (const Error& error) {
    measured.error = error.what();
  }
  return measured;
}

}  // namespace hvd::launcher
