#include "rendezvous/messages.h"

#include <fmt/core.h>

#include "common/wire.h"

namespace hvd {

static auto fields_of(Wait& m) {
  return std::tie(m.key, m.ticket, m.kind, m.name, m.number, m.peer, m.stage);
}
static auto fields_of(QueueActivity& m) {
  return std::tie(m.is_pairwise, m.is_on_gpu, m.process_set, m.waits, m.is_cut, m.pending_count,
                  m.is_blocked, m.has_joined, m.finished_count, m.last_finished, m.is_transferring);
}
static auto fields_of(QueueUsage& m) {
  return std::tie(m.is_pairwise, m.process_set, m.waiting_microseconds, m.transfer_microseconds,
                  m.operations);
}
static auto fields_of(Usage& m) { return std::tie(m.microseconds, m.steps, m.queues, m.is_idle); }
static auto fields_of(Limits& m) {
  return std::tie(m.silence_seconds, m.stall_warning_seconds, m.stall_shutdown_seconds,
                  m.deadlock_shutdown_seconds);
}
static auto fields_of(Join& m) {
  return std::tie(m.rank, m.size, m.host, m.shared_settings, m.members, m.limits, m.is_elastic,
                  m.local_rank);
}
static auto fields_of(TimeOut& m) { return std::tie(m.seconds); }
static auto fields_of(Put& m) { return std::tie(m.key, m.value); }
static auto fields_of(Get& m) { return std::tie(m.key); }
static auto fields_of(Vote& m) { return std::tie(m.key, m.quorum, m.objection); }
static auto fields_of(ReportFailure& m) { return std::tie(m.cause, m.unconnected); }
static auto fields_of(Depart& m) { return std::tie(m.progress); }
static auto fields_of(Leave& m) { return std::tie(m.progress); }
static auto fields_of(Heartbeat& m) { return std::tie(m.activity, m.lacks_descriptors, m.usage); }
static auto fields_of(DeclareSet& m) { return std::tie(m.id, m.ranks); }
static auto fields_of(ForgetSet& m) { return std::tie(m.set, m.key_prefix); }
static auto fields_of(ReportBrokenLink& m) { return std::tie(m.peer); }
static auto fields_of(ReportInterruption& m) { return std::tie(m.operation); }
static auto fields_of(ReportState& m) { return std::tie(m.has_committed); }
static auto fields_of(Stacks& m) { return std::tie(m.text); }
static auto fields_of(Warning& m) { return std::tie(m.topic, m.text); }
static auto fields_of(AskMissing& m) { return std::tie(m.answer_key, m.process_set, m.key); }
static auto fields_of(AgentHello& m) { return std::tie(m.host, m.silence_seconds); }
static auto fields_of(TimelineRequest& m) { return std::tie(m.action, m.path, m.marks_cycles); }
static auto fields_of(ControlTimeline& m) { return std::tie(m.answer_key, m.request); }
static auto fields_of(TimelineBatch& m) {
  return std::tie(m.rank, m.events, m.clock_offset, m.dropped_count);
}
static auto fields_of(TimelineEvents& m) { return std::tie(m.batch, m.serial); }
static auto fields_of(ReadClock& m) { return std::tie(m.sent); }
static auto fields_of(Welcome& m) {
  return std::tie(m.generation, m.host_names, m.host_of_rank, m.rank, m.local_ranks);
}
static auto fields_of(Value& m) { return std::tie(m.key, m.value); }
static auto fields_of(PeerLeft& m) { return std::tie(m.rank, m.progress); }
static auto fields_of(JobFailed& m) { return std::tie(m.cause); }
static auto fields_of(HostsChanged& m) { return std::tie(m.has_removals, m.has_additions); }
static auto fields_of(Dismissed& m) { return std::tie(m.reason); }
static auto fields_of(SetRecording& m) { return std::tie(m.is_on, m.marks_cycles, m.serial); }
static auto fields_of(ClockReading& m) { return std::tie(m.sent, m.time); }

std::string encode(const RankMessage& message) { return encode_record(message); }

std::string encode(const ServerMessage& message) { return encode_record(message); }

RankMessage decode_rank_message(std::string_view frame) {
  return decode_record<RankMessage>(frame);
}

ServerMessage decode_server_message(std::string_view frame) {
  return decode_record<ServerMessage>(frame);
}

std::string describe_rank(int rank, std::string_view host) {
  return fmt::format("rank {} on {}", rank, host);
}

std::string duplicate_rank_error(int rank) {
  return fmt::format(
      "another process is rank {} already; a child process inherits the HOROVOD_ variables of "
      "its rank, and must not call init",
      rank);
}

}  // namespace hvd
