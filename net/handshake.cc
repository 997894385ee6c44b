#include "net/handshake.h"

#include <fmt/core.h>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::string_view kMagic = "HVD!";

// Signing the role too prevents one end's signature from being replayed as the other's.
std::string transcript(std::string_view role, std::string_view greeting, std::string_view answer) {
  return fmt::format("{}{}{}", role, greeting, answer.substr(0, kGreetingBytes));
}

}  // namespace

std::string make_greeting() {
  std::string greeting(kMagic);
  greeting.push_back(static_cast<char>(kProtocolVersion));
  return greeting + random_text(kGreetingBytes - greeting.size());
}

void check_greeting(std::string_view start) {
  if (!kMagic.starts_with(start.substr(0, kMagic.size()))) {
    throw Error(ErrorKind::kProtocol, "the other end does not speak Roundel's protocol");
  }
  if (start.size() <= kMagic.size()) return;
  const auto version = static_cast<std::uint8_t>(start[kMagic.size()]);
  if (version != kProtocolVersion) {
    throw Error(ErrorKind::kProtocol,
                fmt::format("the other end speaks protocol version {}, and this one {}; install "
                            "the same version of Roundel for the launcher and for every rank",
                            version, kProtocolVersion));
  }
}

std::string make_answer(const Secret& secret, std::string_view greeting) {
  const std::string own = make_greeting();
  return own + secret.sign(transcript("caller", greeting, own));
}

bool is_valid_answer(const Secret& secret, std::string_view greeting, std::string_view answer) {
  return secret.has_signed(transcript("caller", greeting, answer), answer.substr(kGreetingBytes));
}

std::string make_acceptance(const Secret& secret, std::string_view greeting,
                            std::string_view answer) {
  return secret.sign(transcript("listener", greeting, answer));
}

std::string make_refusal() {
  std::string zeros(kVerdictBytes, '\0');
  return zeros;
}

void check_verdict(const Secret& secret, std::string_view greeting, std::string_view answer,
                   std::string_view verdict) {
  if (verdict == make_refusal()) {
    throw Error(ErrorKind::kProtocol,
                "it refused our secret; HOROVOD_SECRET may be left over from another job");
  }
  if (!secret.has_signed(transcript("listener", greeting, answer), verdict)) {
    throw Error(ErrorKind::kProtocol, "it does not know this job's secret");
  }
}

}  // namespace hvd
