// The three fixed-size messages by which both ends of a connection prove the job's secret.
//
//   listener -> caller   greeting: "HVD!", protocol version, nonce
//   caller -> listener   answer:   its own greeting, and its signature over both
//   listener -> caller   verdict:  its own signature over both, or zeros for a refusal
//
// The caller signs first, so a stranger gets nothing to guess the secret from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "net/secret.h"

namespace hvd {

// The version of all messages between our processes, and of the layout of shared memory.
inline constexpr std::uint8_t kProtocolVersion = 9;

inline constexpr std::size_t kGreetingBytes = 4 + 1 + 32;
inline constexpr std::size_t kAnswerBytes = kGreetingBytes + Secret::kSignatureBytes;
inline constexpr std::size_t kVerdictBytes = Secret::kSignatureBytes;

std::string make_greeting();

// Throws an Error of kind kProtocol unless `start` can be the beginning of a greeting or answer.
void check_greeting(std::string_view start);

std::string make_answer(const Secret& secret, std::string_view greeting);
bool is_valid_answer(const Secret& secret, std::string_view greeting, std::string_view answer);

std::string make_acceptance(const Secret& secret, std::string_view greeting,
                            std::string_view answer);
std::string make_refusal();
// Throws an Error of kind kProtocol unless the listener accepted us and knows the secret.
void check_verdict(const Secret& secret, std::string_view greeting, std::string_view answer,
                   std::string_view verdict);

}  // namespace hvd
