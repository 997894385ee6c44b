// Runs the program's function for printing its stacks on a separate thread, so that heartbeats go
// on.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace hvd {

// Any thread may call it. A running print keeps this object alive.
class StackPrinter : public std::enable_shared_from_this<StackPrinter> {
 public:
  using Print = void (*)(int fd);
  using Answer = std::function<void(std::string text)>;

  void set(Print print);
  // Never waits. Requests that come during a print share its result.
  void request(Answer answer);

 private:
  void run(Print print);

  std::mutex mutex_;
  Print print_ = nullptr;
  std::vector<Answer> answers_;
};

}  // namespace hvd
