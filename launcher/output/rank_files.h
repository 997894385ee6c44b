// The files of --output-filename: DIR/rank.R/stdout and stderr.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "launcher/output/line_merger.h"
#include "launcher/output/writer.h"

namespace hvd::launcher {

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

}  // namespace hvd::launcher
