// Writes the job's output to the launcher's stdout and stderr, and to the files of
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
  // Writes a message of the launcher itself, and a newline.
  void say(Stream stream, std::string_view text);

  // The console buffers without limit, so the caller must stop when this is false.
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
  std::unique_ptr<RankFiles> files_;  // Null without --output-filename.
  bool has_named_lost_file_ = false;
};

}  // namespace hvd::launcher
