// Reads the output pipes of a host's ranks, as fast as the launcher's credit allows.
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

  // Sends what the pipes hold now, even without credit: a pipe holds little, and the news of an
  // exit must neither wait for a reader nor overtake the rank's last words.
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
  PerStream<std::deque<Source>> starved_;  // Served in turn, so that no rank drowns another out.
  std::string buffer_ = std::string(kChunkBytes, '\0');
};

}  // namespace hvd::launcher
