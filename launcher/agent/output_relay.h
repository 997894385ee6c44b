// Forwards the stdout and stderr of a host's ranks, with credit-based flow control.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <string>

#include "launcher/agent/protocol.h"
#include "launcher/output/line_merger.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Without credit the pipes fill up and the ranks wait, as they would on a slow terminal.
class OutputRelay {
 public:
  OutputRelay(EventLoop& loop, std::function<void(report::Output)> send);

  void add(Source source, Descriptor pipe);
  void grant(Stream stream, int bytes);

  // Sends what the worker's pipes hold now, even without credit. A pipe holds little, and the
  // report of an exit must neither wait for a slow reader nor overtake the rank's last output.
  void drain(int worker);
  // Drains every pipe first.
  void close_all();

 private:
  void await(Source source);
  void pump(Source source);
  void drain(Source source, const Watch& pipe);
  // Returns what read() did.
  ssize_t send_chunk(Source source, const Watch& pipe);

  EventLoop* loop_;
  std::function<void(report::Output)> send_;
  std::map<Source, Watch> pipes_;
  PerStream<std::int64_t> credit_{{kOutputWindow, kOutputWindow}};
  // Sources that wait for credit, served in turn so that none starves.
  PerStream<std::deque<Source>> starved_;
  std::string buffer_ = std::string(kChunkBytes, '\0');
};

}  // namespace hvd::launcher
