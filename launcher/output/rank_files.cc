#include "launcher/output/rank_files.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <set>
#include <utility>

#include "common/descriptor.h"
#include "common/error.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {
namespace {

namespace fs = std::filesystem;

int channel_of(Source source) { return (2 * source.rank) + static_cast<int>(source.stream); }
Source source_of(int channel) { return {channel / 2, static_cast<Stream>(channel % 2)}; }

// Without O_NONBLOCK, a named pipe that nobody reads would hang the launcher.
Descriptor open_file(const fs::path& path, int flags) {
  constexpr mode_t kAsUmaskAllows = 0666;
  return Descriptor(
      ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | flags, kAsUmaskAllows));
}

void create_empty(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error && open_file(path, O_TRUNC)) return;
  const int code = error ? error.value() : errno;
  throw system_error(fmt::format("create {} for --output-filename", path.string()), code);
}

// The writer thread's cache of open files. A large job has more files than a process may keep open.
class OpenFiles {
 public:
  OpenFiles(fs::path directory, int rank_count)
      : directory_(std::move(directory)), rank_count_(rank_count) {}

  int append(int channel, std::string_view bytes) {
    constexpr std::size_t kMaxOpen = 256;
    if (!files_.contains(channel)) {
      if (files_.size() == kMaxOpen) files_.erase(std::prev(files_.end()));
      const fs::path path = rank_file_path(directory_, source_of(channel), rank_count_);
      // An elastic job may grow past the ranks that it began with.
      const bool is_new = source_of(channel).rank >= rank_count_ && begun_.insert(channel).second;
      std::error_code ignored;
      if (is_new) fs::create_directories(path.parent_path(), ignored);
      Descriptor file = open_file(path, O_APPEND | (is_new ? O_TRUNC : 0));
      if (!file) return errno;
      files_.emplace(channel, std::move(file));
    }
    return write_all(files_.at(channel).get(), bytes);
  }

 private:
  fs::path directory_;
  int rank_count_;
  std::map<int, Descriptor> files_;
  std::set<int> begun_;
};

}  // namespace

fs::path rank_file_path(const fs::path& directory, Source source, int rank_count) {
  const std::size_t width = std::to_string(rank_count - 1).size();
  return directory / fmt::format("rank.{:0{}}", source.rank, width) / name_of(source.stream);
}

RankFiles::RankFiles(EventLoop& loop, const fs::path& directory, int rank_count,
                     ProgressHandler on_progress)
    : writer_(
          loop,
          [files = std::make_shared<OpenFiles>(directory, rank_count)](
              int channel, std::string_view bytes) { return files->append(channel, bytes); },
          [directory, rank_count, report = std::move(on_progress)](int channel, int error) {
            const Source source = source_of(channel);
            report(source.stream, rank_file_path(directory, source, rank_count), error);
          }) {
  for (int rank = 0; rank < rank_count; ++rank) {
    for (const Stream stream : kStreams) {
      create_empty(rank_file_path(directory, {rank, stream}, rank_count));
    }
  }
}

void RankFiles::relay(Source source, std::string_view bytes, std::string_view stamp) {
  LineMerger& merger = mergers_.try_emplace(channel_of(source), /*hold_limit=*/0).first->second;
  writer_.write(merger.add(source, bytes, stamp), channel_of(source));
}

}  // namespace hvd::launcher
