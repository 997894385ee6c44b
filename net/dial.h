// Makes outgoing connections. All functions block, and return non-blocking sockets.
//
// The dial functions outlast an outage: while no endpoint has answered, they keep trying those that
// are silent or unreachable, until their limit.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/error.h"
#include "net/endpoint.h"
#include "net/secret.h"
#include "net/tls.h"

namespace hvd {

// Whether a later dial may succeed where one has failed with this error.
bool may_be_outage(const Error& error);

// Connects to a server that has its own protocol, such as sshd. An error gives only the reason, as
// in "Connection refused".
Descriptor connect_to(const Endpoint& endpoint, const WaitLimit& wait_limit);

// Connects to an AuthenticatingListener, and returns when both ends have proved the secret. The
// connection then goes on in the clear, and cannot have been relayed. An error reads
// "<address and port> (<reason>)".
Descriptor dial(const Endpoint& endpoint, const Secret& secret, const WaitLimit& wait_limit);

// Has either an open socket or an error. That is of kind kInterrupted if we stopped waiting early.
struct DialOutcome {
  Descriptor socket;
  std::optional<Error> error;

  std::string reason() const { return error ? error->what() : ""; }
};

// How much longer to wait for the other endpoints, once the one with this index has answered.
using Linger = std::function<Clock::duration(std::size_t answered)>;

// Dials all endpoints at once, so that one that drops packets delays no other. Returns an outcome
// for each, and throws only what the limit's interrupt check throws.
std::vector<DialOutcome> dial_all(const std::vector<Endpoint>& endpoints, const Secret& secret,
                                  const WaitLimit& wait_limit, const Linger& linger);

struct Reached {
  EncryptedSocket connection;
  Endpoint endpoint;
};

// Makes a connection that stays encrypted, to whichever address of `hosts` answers first. If none
// does, throws an Error of kind kTransport that reads "<address and port> (<reason>), ...".
Reached dial_encrypted(const std::vector<std::string>& hosts, std::uint16_t port,
                       const Credentials& credentials, const WaitLimit& wait_limit);

}  // namespace hvd
