// The launcher's standard output and error while a job runs, and their copies in the files of
// --output-filename. No method blocks.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "launcher/output/line_merger.h"
#include "launcher/output/rank_files.h"
#include "launcher/output/writer.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

class Console {
 public:
  // Runs on the loop after some output was written, or was lost to the errno `error`.
  using ProgressHandler = std::function<void(Stream stream, int error)>;

  Console(EventLoop& loop, const Options& options, const ProgressHandler& on_progress);

  void relay(Source source, std::string_view bytes);
  // Writes the rank's unfinished lines.
  void flush(int worker, int rank);
  // The launcher's own words. A newline is added.
  void say(Stream stream, std::string_view text);

  // The console takes whatever it is given, so the caller bounds memory by heeding this.
  bool has_room(Stream stream) const;
  bool is_idle() const;

 private:
  struct Sink {
    Sink(EventLoop& loop, Stream stream, int rank_count, const ProgressHandler& on_progress);

    LineMerger merger;
    Writer writer;
  };

  void open_files(EventLoop& loop, const Options& options, const ProgressHandler& on_progress);
  std::string stamp() const;

  bool timestamps_;
  PerStream<std::shared_ptr<Sink>> sinks_;
  std::unique_ptr<RankFiles> files_;  // May be null.
  bool has_named_lost_file_ = false;
};

}  // namespace hvd::launcher
