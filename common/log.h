// Log lines in Horovod's format: "[date time: L file:line] text".
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace spdlog {
class logger;
}

namespace hvd {

enum class LogLevel : std::uint8_t { kTrace, kDebug, kInfo, kWarning, kError, kFatal };

// Accepts the level's name in any case.
std::optional<LogLevel> parse_log_level(std::string_view text);

// A cheap handle that any thread may use. INFO and below go to stdout, the rest to stderr.
class Log {
 public:
  explicit Log(LogLevel threshold = LogLevel::kWarning, bool show_time = true);

  void write(LogLevel level, std::string_view text, const char* file = __builtin_FILE(),
             int line = __builtin_LINE()) const;

 private:
  LogLevel threshold_;
  std::shared_ptr<spdlog::logger> out_;
  std::shared_ptr<spdlog::logger> err_;
};

}  // namespace hvd
