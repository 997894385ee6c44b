#include "runtime/bootstrap/invitation.h"

#include <fmt/core.h>

#include <sstream>

namespace hvd {

std::string write_invitation(const RendezvousAddress& address) {
  std::string text = fmt::format("{} {} {}", address.port, address.secret.text(), address.host);
  if (text.size() > kInvitationBytes) text.resize(text.rfind(',', kInvitationBytes));
  text.resize(kInvitationBytes, ' ');
  return text;
}

std::optional<RendezvousAddress> read_invitation(std::string_view text) {
  std::istringstream words{std::string(text)};
  RendezvousAddress address;
  std::string secret;
  if (text.size() != kInvitationBytes || !(words >> address.port >> secret >> address.host)) {
    return std::nullopt;
  }
  address.secret = Secret(secret);
  return address;
}

}  // namespace hvd
