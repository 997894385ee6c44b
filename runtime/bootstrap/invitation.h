// Encodes the rendezvous server's address and secret, and passes them from rank 0 to the other
// ranks.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "rendezvous/session.h"

namespace hvd {

// Every encoded address has this size, so that one broadcast carries it.
inline constexpr std::size_t kInvitationBytes = 1024;

// Overwrites every rank's bytes with those of rank 0. All have the same length.
using Broadcast = std::function<void(std::string& bytes)>;

// The format is "<port> <secret> <address>,<address>", padded with blanks. Addresses that do not
// fit are left out.
std::string write_invitation(const RendezvousAddress& address);
std::optional<RendezvousAddress> read_invitation(std::string_view text);

}  // namespace hvd
