#include "launcher/output/console.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

#include "common/error.h"

namespace hvd::launcher {
namespace {

constexpr std::size_t kMaxBacklog = std::size_t{1} << 20;

// Unfinished lines share a budget, so that a large job cannot exhaust the launcher's memory.
std::size_t hold_limit_for(int rank_count) {
  constexpr std::size_t kBudgetPerStream = std::size_t{64} << 20;
  constexpr std::size_t kLongestWholeLine = std::size_t{4} << 20;
  return std::min(kBudgetPerStream / static_cast<std::size_t>(rank_count), kLongestWholeLine);
}

bool are_one_file(int first_fd, int second_fd) {
  struct stat first{};
  struct stat second{};
  return ::fstat(first_fd, &first) == 0 && ::fstat(second_fd, &second) == 0 &&
         first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

}  // namespace

Console::Sink::Sink(EventLoop& loop, Stream stream, int rank_count,
                    const ProgressHandler& on_progress)
    : merger(hold_limit_for(rank_count)),
      writer(loop, stream == Stream::kStdout ? STDOUT_FILENO : STDERR_FILENO,
             [stream, on_progress](int error) { on_progress(stream, error); }) {}

Console::Console(EventLoop& loop, const Options& options, const ProgressHandler& on_progress)
    : timestamps_(options.timestamps) {
  const int rank_count = options.process_count;
  sinks_[Stream::kStdout] = std::make_shared<Sink>(loop, Stream::kStdout, rank_count, on_progress);
  // On a terminal or after 2>&1 the streams share one writer, or their lines would interleave.
  sinks_[Stream::kStderr] =
      are_one_file(STDOUT_FILENO, STDERR_FILENO)
          ? sinks_[Stream::kStdout]
          : std::make_shared<Sink>(loop, Stream::kStderr, rank_count, on_progress);
  if (!options.output_directory.empty()) open_files(loop, options, on_progress);
}

void Console::open_files(EventLoop& loop, const Options& options,
                         const ProgressHandler& on_progress) {
  const auto report = [this, on_progress](Stream stream, const std::string& path, int error) {
    if (error != 0 && !std::exchange(has_named_lost_file_, true)) {
      say(Stream::kStderr,
          fmt::format("horovodrun: {}", system_error("write " + path, error).what()));
    }
    on_progress(stream, error);
  };
  files_ =
      std::make_unique<RankFiles>(loop, options.output_directory, options.process_count, report);
}

void Console::relay(Source source, std::string_view bytes) {
  const std::string time = stamp();
  Sink& sink = *sinks_[source.stream];
  sink.writer.write(sink.merger.add(source, bytes, time));
  if (files_) files_->relay(source, bytes, time);
}

void Console::flush(int worker, int rank) {
  for (const Stream stream : kStreams) {
    Sink& sink = *sinks_[stream];
    sink.writer.write(sink.merger.flush({worker, stream, rank}, stamp()));
  }
}

void Console::say(Stream stream, std::string_view text) {
  Sink& sink = *sinks_[stream];
  sink.writer.write(sink.merger.announce(text));
}

bool Console::has_room(Stream stream) const {
  return sinks_[stream]->writer.backlog() < kMaxBacklog &&
         (!files_ || files_->backlog() < kMaxBacklog);
}

bool Console::is_idle() const {
  if (files_ && files_->backlog() > 0) return false;
  return std::ranges::all_of(sinks_.values,
                             [](const auto& sink) { return sink->writer.backlog() == 0; });
}

std::string Console::stamp() const {
  if (!timestamps_) return {};
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  ::localtime_r(&now, &local);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%a %b %e %H:%M:%S %Y", &local)};
}

}  // namespace hvd::launcher
