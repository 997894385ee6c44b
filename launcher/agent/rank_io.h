// Forwards the stdout and stderr of a host's ranks, with credit-based flow control.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "launcher/agent/protocol.h"
#include "launcher/output/line_merger.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Without credit the pipes fill up and the ranks wait, as they would on a slow terminal.
class OutputRelay {
 public:
  OutputRelay(EventLoop& loop, std::function<void(report::Output)> send);

  void add(Source source, Descriptor pipe);
  void grant(Stream stream, std::int64_t bytes);
  void lift_limit();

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

// Forwards the launcher's standard input to one rank's pipe.
class InputFeed {
 public:
  // `on_taken` runs when all bytes have been written to the pipe. It stops once the rank closes the
  // pipe.
  InputFeed(EventLoop& loop, Descriptor pipe, Task on_taken);

  // Empty `bytes` mean EOF. Call it again only after `on_taken`.
  void feed(std::string_view bytes);

 private:
  void write_pending();

  std::unique_ptr<Watch> pipe_;
  Task on_taken_;
  std::string pending_;
};

}  // namespace hvd::launcher
