#include "launcher/output/console.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>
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

namespace {

constexpr std::size_t kMaxBacklog = std::size_t{1} << 20;
// An unfinished line counts as a prompt after this pause. Python's print() takes several writes.
constexpr std::chrono::milliseconds kPromptPause{50};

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
             [stream, on_progress](int error) { on_progress(stream, error); }),
      is_terminal(::isatty(stream == Stream::kStdout ? STDOUT_FILENO : STDERR_FILENO) == 1) {}

Console::Console(EventLoop& loop, const Options& options, const ProgressHandler& on_progress)
    : timestamps_(options.timestamps), input_worker_(options.stdin_rank), prompt_timer_(loop) {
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
  if (!may_prompt(source) || !sink.merger.holds_text_of(source)) return;
  if (prompts_.empty()) prompt_timer_.set(Clock::now() + kPromptPause, [this] { show_prompts(); });
  prompts_[source] = Clock::now();
}

// A log should have only whole lines, so there only a rank that can get an answer may prompt.
bool Console::may_prompt(Source source) const {
  return sinks_[source.stream]->is_terminal || source.worker == input_worker_;
}

void Console::show_prompts() {
  const Clock::time_point now = Clock::now();
  std::erase_if(prompts_, [&](const auto& prompt) {
    const auto& [source, last_write] = prompt;
    // Without room, the rest of the line is probably waiting for credit.
    if (now < last_write + kPromptPause || !has_room(source.stream)) return false;
    Sink& sink = *sinks_[source.stream];
    if (may_prompt(source)) sink.writer.write(sink.merger.show(source, stamp()));
    return true;
  });
  if (!prompts_.empty()) prompt_timer_.set(now + kPromptPause, [this] { show_prompts(); });
}

void Console::note_input(std::string_view bytes) {
  if (bytes.empty()) input_worker_.reset();
  termios terminal{};
  const bool was_echoed = bytes.ends_with('\n') && ::tcgetattr(STDIN_FILENO, &terminal) == 0 &&
                          (terminal.c_lflag & ECHO) != 0;
  for (const auto& sink : sinks_.values) {
    if (was_echoed && sink->is_terminal) sink->merger.note_echo();
  }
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
