// Writes the job's output to the launcher's stdout and stderr, and to the files of
// --output-filename. No method blocks.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/output/line_merger.h"
#include "launcher/output/writer.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

// The files of --output-filename: DIR/rank.R/stdout and stderr.

// R is padded to the width of the last rank.
std::filesystem::path rank_file_path(const std::filesystem::path& directory, Source source,
                                     int rank_count);

// Only the constructor blocks. It creates and empties every file, and throws if it cannot.
class RankFiles {
 public:
  // `error` is an errno if bytes for `path` were lost.
  using ProgressHandler = std::function<void(Stream stream, const std::string& path, int error)>;

  RankFiles(EventLoop& loop, const std::filesystem::path& directory, int rank_count,
            ProgressHandler on_progress);

  void relay(Source source, std::string_view bytes, std::string_view stamp);

  std::size_t backlog() const { return writer_.backlog(); }

 private:
  std::map<int, LineMerger> mergers_;  // One for each file, so that no line is held back.
  Writer writer_;
};

class Console {
 public:
  // Runs on the loop after some output was written, or was lost to the errno `error`.
  using ProgressHandler = std::function<void(Stream stream, int error)>;

  Console(EventLoop& loop, const Options& options, const ProgressHandler& on_progress);

  void relay(Source source, std::string_view bytes);
  // Call it with all that is read from the launcher's standard input. Empty `bytes` mean EOF.
  void note_input(std::string_view bytes);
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
    bool is_terminal;
  };

  void open_files(EventLoop& loop, const Options& options, const ProgressHandler& on_progress);
  bool may_prompt(Source source) const;
  void show_prompts();
  std::string stamp() const;

  bool timestamps_;
  std::optional<int> input_worker_;  // Until the input ends.
  // When each source that may be prompting last wrote.
  std::map<Source, Clock::time_point> prompts_;
  Timer prompt_timer_;
  PerStream<std::shared_ptr<Sink>> sinks_;
  std::unique_ptr<RankFiles> files_;  // Null without --output-filename.
  bool has_named_lost_file_ = false;
};

}  // namespace hvd::launcher
