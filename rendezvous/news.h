// What the rendezvous server tells its owner.
//
// A worker is a process, by the launcher's number for it. That is its rank, unless the job is
// elastic or a subset of the launch.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "common/log.h"
#include "rendezvous/messages.h"

namespace hvd {

enum class Fault : std::uint8_t {
  kGone,      // The owner has said so itself.
  kVanished,  // The worker's connection ended, though its process may live.
  kSilence,
  kLink,   // Between the two workers.
  kStall,  // The workers are those who kept the others waiting. In a deadlock there are none.
  // By the first worker. It gets the error too, and may form the next generation. Any others are
  // those with which it could make no connection.
  kReported,
};

namespace news {

// A worker of an elastic job waits in init, or has ceased to.
struct Arrived {
  int worker = 0;
};
struct Withdrew {
  int worker = 0;
};
struct Formed {
  std::vector<int> workers;  // By rank.
};
// The first failure of a generation.
struct Failed {
  Fault fault = Fault::kGone;
  std::string cause;
  std::vector<int> workers;
};
// It is about to be given up. An owner that knows why may first call Server::rank_exited().
struct Silent {
  int worker = 0;
  int seconds = 0;
};
// What a worker was in, or tried to start, when its generation had ended.
struct Interrupted {
  int worker = 0;
  std::string operation;
};
struct HoldsState {
  int worker = 0;
  bool has_committed = false;
};
struct StacksCame {
  int worker = 0;
  std::string text;
};
struct Notice {
  LogLevel level = LogLevel::kWarning;
  std::string text;
};

}  // namespace news

using News =
    std::variant<news::Arrived, news::Withdrew, news::Formed, news::Failed, news::Silent,
                 news::Interrupted, news::HoldsState, news::StacksCame, news::Notice, Warning>;

using ConnectionId = std::uint64_t;

// Where the server's state machines put what they have to say. Neither calls them back.
struct Outlets {
  std::function<void(ConnectionId to, const ServerMessage& message)> send;
  std::function<void(News news)> tell = [](const News& /*news*/) {};
};

}  // namespace hvd
