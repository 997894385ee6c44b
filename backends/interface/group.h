// What a backend needs to find the other members of its process set.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/log.h"
#include "net/connector.h"
#include "rendezvous/session.h"

namespace hvd {

class SharedHeap;

struct Group {
  Session* session = nullptr;
  // The prefix of this group's keys in the store.
  std::string name;
  std::vector<int> members;  // Their ranks in the job.
  int rank = 0;              // Our index in `members`.
  // Makes this rank's TCP connections, for all its groups.
  std::shared_ptr<Connector> connector;
  // Where the program allocates tensors that ranks of one host reduce in place. It may be null.
  std::shared_ptr<SharedHeap> heap;
  // How long a peer that is known to be there may take to answer.
  std::chrono::seconds silence_limit{30};
  Log log{LogLevel::kWarning};

  int size() const { return static_cast<int>(members.size()); }
  std::string describe(int member) const { return session->describe(members.at(member)); }

  // The group of the members whose indices are in `chosen`, which must include ours.
  Group subgroup(std::string_view label, const std::vector<int>& chosen) const;
};

// Called regularly during set-up. It throws to interrupt the wait.
using InterruptCheck = std::function<void()>;

}  // namespace hvd
