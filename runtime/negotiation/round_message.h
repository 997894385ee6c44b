// Encodes the messages of a negotiation round, and merges those of many ranks into one.
//
//   message = senders, body       body = announcement...
//
// Ranks that run the same program mostly send the same body, which then stands once for all its
// senders. Only where bodies differ are the senders left empty, and each announcement is followed
// by its own.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/rank_tally.h"

namespace hvd {

// Says that a rank has submitted an operation.
struct Announcement {
  std::optional<std::uint32_t> cached_id;
  std::string_view description;  // Encoded; absent if cached.
  std::uint64_t sequence = 0;
  // The rank waits for this operation, and has no other.
  bool is_blocked_on = false;
  // The rank announced the operation before, and is now joining. The rank must not be counted
  // twice.
  bool precedes_join = false;
  // The rank starts nothing else until this has finished. See Demand.
  bool is_on_demand = false;
};

// What each message of `rank` starts with.
std::string message_header(int rank);
void append_announcement(std::string& message, const Announcement& announcement);

// The body that all senders of the message share, or nothing if they differ.
std::optional<std::string_view> common_body(std::string_view message);

using AnnouncementVisitor = std::function<void(const Announcement&, const RankTally& senders)>;
void for_each_announcement(std::string_view message, const AnnouncementVisitor& visit);

// A MergeMessages function for the backends.
std::string merge_messages(std::string_view lower, std::string_view upper);

}  // namespace hvd
