// A job whose ranks are threads of the test process.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "rendezvous/server.h"
#include "rendezvous/session.h"

namespace hvd::testing {

// A real rendezvous server on loopback, with a thread of its own. Any thread may call it.
class LocalJob {
 public:
  explicit LocalJob(int size);
  LocalJob(const LocalJob&) = delete;
  LocalJob& operator=(const LocalJob&) = delete;
  ~LocalJob();

  RendezvousAddress address() const { return address_; }

  // Reports an exit as the launcher would, for host "localhost". Returns once the server knows.
  void rank_exited(int rank, const std::string& how);

 private:
  RendezvousAddress address_;
  std::unique_ptr<asio::io_context> loop_;
  Server server_;
  std::thread thread_;
};

// Runs `body` on one thread per rank, with signals blocked, and rethrows the first exception. If
// the others are still waiting for that rank long after, it prints the exception and aborts.
void run_ranks(int size, const std::function<void(int rank)>& body);

// Catch2's assertions are not thread-safe, so ranks use this instead. It throws.
void expect(bool holds, std::string_view message, const char* file = __builtin_FILE(),
            int line = __builtin_LINE());

// Returns the Error that `action` throws. If there is none, it throws as expect() does.
Error error_of(const std::function<void()>& action, const char* file = __builtin_FILE(),
               int line = __builtin_LINE());

}  // namespace hvd::testing
