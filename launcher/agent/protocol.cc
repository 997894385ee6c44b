#include "launcher/agent/protocol.h"

#include <tuple>

#include "common/wire.h"

namespace hvd {

// Encodes the field types that wire.h does not know. It finds these by argument-dependent lookup.
void write(WireWriter& wire, const launcher::Stream& stream) {
  wire.number(static_cast<std::uint64_t>(stream));
}

void read(WireReader& wire, launcher::Stream& stream) {
  stream = wire.choice(launcher::Stream::kStderr);
}

void write(WireWriter& wire, const launcher::Binding& binding) {
  wire.number(static_cast<std::uint64_t>(binding));
}

void read(WireReader& wire, launcher::Binding& binding) {
  binding = wire.choice(launcher::Binding::kNuma);
}

void write(WireWriter& wire, const Environment::Variables& variables) {
  wire.number(variables.size());
  for (const auto& [name, value] : variables) wire.text(name).text(value);
}

void read(WireReader& wire, Environment::Variables& variables) {
  for (std::size_t left = wire.count(); left > 0; --left) {
    const std::string name(wire.text());
    variables[name] = wire.text();
  }
}

namespace launcher {

auto fields_of(Placement& it) {
  return std::tie(it.rank, it.local_rank, it.cross_rank, it.cross_size);
}
auto fields_of(HostLayout& it) { return std::tie(it.name, it.ranks); }
auto fields_of(Program& it) {
  return std::tie(it.command, it.directory, it.variables, it.assigned, it.is_remote);
}
auto fields_of(MpiWorld::Host& it) { return std::tie(it.name, it.size); }
auto fields_of(MpiWorld& it) { return std::tie(it.name, it.hosts); }
auto fields_of(ExitStatus& it) {
  return std::tie(it.code, it.signal, it.start_error, it.is_out_of_memory, it.has_aborted_mpi);
}

namespace order {
auto fields_of(Connect& it) {
  return std::tie(it.addresses, it.port, it.secret, it.limit_milliseconds, it.is_same_machine,
                  it.host, it.silence_seconds, it.port_range);
}
auto fields_of(NewWorker& it) { return std::tie(it.worker, it.local_rank); }
auto fields_of(Start& it) {
  return std::tie(it.program, it.host, it.binding, it.share_count, it.first_share, it.is_scheduled,
                  it.new_workers, it.mpi_world, it.input_worker, it.preemption_seconds);
}
auto fields_of(Inspect& it) {
  return std::tie(it.program, it.host_name, it.position, it.host_count, it.address, it.port,
                  it.secret, it.limit_seconds);
}
auto fields_of(Signal& it) { return std::tie(it.worker, it.signal, it.to_group); }
auto fields_of(Input& it) { return std::tie(it.bytes); }
auto fields_of(Credit& it) { return std::tie(it.stream, it.bytes); }
auto fields_of(Ping& it) { return std::tie(it.serial, it.seeks_debuggers); }
auto fields_of(MpiRelease& it) { return std::tie(it.data); }
}  // namespace order

namespace report {
auto fields_of(Ready& it) { return std::tie(it.address, it.error, it.own_address, it.spare_port); }
auto fields_of(Started& it) { return std::tie(it.worker, it.pid); }
auto fields_of(Output& it) { return std::tie(it.worker, it.stream, it.bytes); }
auto fields_of(Exited& it) { return std::tie(it.worker, it.status); }
auto fields_of(Signalled& it) { return std::tie(it.signal); }
auto fields_of(Pong& it) {
  return std::tie(it.serial, it.stopped_workers, it.held_workers, it.handles_sigterm);
}
auto fields_of(Inspected& it) {
  return std::tie(it.directory_error, it.command_path, it.command_error);
}
auto fields_of(Measured& it) {
  return std::tie(it.interface, it.address, it.round_trip_nanoseconds, it.bits_per_second,
                  it.error);
}
auto fields_of(MpiEntered& it) { return std::tie(it.worker); }
auto fields_of(MpiFence& it) { return std::tie(it.rank_count, it.data); }
auto fields_of(MpiFinalized& it) { return std::tie(it.worker); }
auto fields_of(MpiAborted& it) { return std::tie(it.worker, it.code); }
auto fields_of(MpiFailed& it) { return std::tie(it.worker, it.error); }
auto fields_of(Finished& it) { return std::tie(it.error); }
}  // namespace report

std::string encode(const Order& order) { return encode_record(order); }
std::string encode(const Report& report) { return encode_record(report); }
Order decode_order(std::string_view frame) { return decode_record<Order>(frame); }
Report decode_report(std::string_view frame) { return decode_record<Report>(frame); }

}  // namespace launcher
}  // namespace hvd
