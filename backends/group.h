// What a backend needs to find the other members of its process set.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "common/log.h"
#include "rendezvous/session.h"

namespace hvd {

struct Group {
  Session* session = nullptr;
  // Keeps this group's keys apart from all others in the store.
  std::string name;
  std::vector<int> members;  // Their ranks in the job.
  int rank = 0;              // Our index in `members`.
  // How long a peer that is known to be there may take to answer.
  std::chrono::seconds silence_limit{30};
  Log log{LogLevel::kWarning};

  int size() const { return static_cast<int>(members.size()); }
  std::string describe(int member) const { return session->describe(members.at(member)); }
};

// Called now and then during set-up; it throws to end the wait.
using InterruptCheck = std::function<void()>;

}  // namespace hvd
