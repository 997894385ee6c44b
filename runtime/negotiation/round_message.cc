#include "runtime/negotiation/round_message.h"

#include <limits>
#include <unordered_map>
#include <utility>
#include <vector>

namespace hvd {
namespace {

struct Parts {
  std::string_view senders;
  std::string_view body;
};

Parts split(std::string_view message) {
  WireReader reader(message);
  const std::string_view senders = reader.text();
  return {senders, reader.rest()};
}

RankTally decode_senders(std::string_view bytes) {
  WireReader reader(bytes);
  return RankTally::read(reader);
}

std::string header_for(const RankTally& senders) {
  std::string tally;
  WireWriter tally_writer(tally);
  senders.write(tally_writer);
  std::string header;
  WireWriter(header).text(tally);
  return header;
}

Announcement read_announcement(WireReader& reader) {
  Announcement announcement;
  if (const auto id = reader.number(std::numeric_limits<std::uint32_t>::max()); id > 0) {
    announcement.cached_id = static_cast<std::uint32_t>(id - 1);
  } else {
    announcement.description = reader.text();
  }
  const std::uint64_t sequence_and_flags = reader.number();
  announcement.sequence = sequence_and_flags >> 3;
  announcement.is_blocked_on = (sequence_and_flags & 1) != 0;
  announcement.precedes_join = (sequence_and_flags & 2) != 0;
  announcement.is_on_demand = (sequence_and_flags & 4) != 0;
  return announcement;
}

}  // namespace

std::string message_header(int rank) { return header_for(RankTally(rank)); }

void append_announcement(std::string& message, const Announcement& announcement) {
  WireWriter writer(message);
  if (announcement.cached_id) {
    writer.number(*announcement.cached_id + 1);
  } else {
    writer.number(0).text(announcement.description);
  }
  writer.number(announcement.sequence << 3 | (announcement.is_on_demand ? 4 : 0) |
                (announcement.precedes_join ? 2 : 0) | (announcement.is_blocked_on ? 1 : 0));
}

std::optional<std::string_view> common_body(std::string_view message) {
  const Parts parts = split(message);
  if (parts.senders.empty()) return std::nullopt;
  return parts.body;
}

void for_each_announcement(std::string_view message, const AnnouncementVisitor& visit) {
  const Parts parts = split(message);
  RankTally senders = parts.senders.empty() ? RankTally() : decode_senders(parts.senders);
  for (WireReader reader(parts.body); !reader.at_end();) {
    const Announcement announcement = read_announcement(reader);
    if (parts.senders.empty()) senders = RankTally::read(reader);
    visit(announcement, senders);
  }
}

std::string merge_messages(std::string_view lower, std::string_view upper) {
  if (const auto body = common_body(lower); body && body == common_body(upper)) {
    RankTally senders = decode_senders(split(lower).senders);
    senders.add(decode_senders(split(upper).senders));
    return header_for(senders).append(*body);
  }

  using Tallies = std::unordered_map<std::string, RankTally>;
  Tallies tallies;
  std::vector<const Tallies::value_type*> in_order;
  for (const std::string_view message : {lower, upper}) {
    for_each_announcement(message, [&](const Announcement& announcement, const RankTally& senders) {
      std::string bytes;
      append_announcement(bytes, announcement);
      const auto [entry, is_new] = tallies.try_emplace(std::move(bytes));
      entry->second.add(senders);
      if (is_new) in_order.push_back(&*entry);
    });
  }
  std::string merged;
  WireWriter writer(merged);
  writer.text("");
  for (const auto* entry : in_order) {
    merged += entry->first;
    entry->second.write(writer);
  }
  return merged;
}

}  // namespace hvd
