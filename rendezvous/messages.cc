#include "rendezvous/messages.h"

#include <fmt/core.h>

#include "common/record.h"

namespace hvd {

static auto fields_of(Join& m) {
  return std::tie(m.rank, m.size, m.host, m.shared_settings, m.members);
}
static auto fields_of(TimeOut& m) { return std::tie(m.seconds); }
static auto fields_of(Put& m) { return std::tie(m.key, m.value); }
static auto fields_of(Get& m) { return std::tie(m.key); }
static auto fields_of(Vote& m) { return std::tie(m.key, m.quorum, m.objection); }
static auto fields_of(ReportFailure& m) { return std::tie(m.cause); }
static auto fields_of(Leave& m) { return std::tie(m.progress); }
static auto fields_of(Welcome& m) { return std::tie(m.generation, m.host_names, m.host_of_rank); }
static auto fields_of(Value& m) { return std::tie(m.key, m.value); }
static auto fields_of(PeerLeft& m) { return std::tie(m.rank, m.progress); }
static auto fields_of(JobFailed& m) { return std::tie(m.cause); }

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

}  // namespace hvd
