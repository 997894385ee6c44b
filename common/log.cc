#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

#include "common/environment.h"

namespace hvd {
namespace {

constexpr std::array<std::string_view, 6> kLevelNames{"trace",   "debug", "info",
                                                      "warning", "error", "fatal"};
constexpr std::string_view kLevelLetters = "TDIWEF";

template <typename Sink>
std::shared_ptr<spdlog::logger> make_logger(bool show_time) {
  auto logger = std::make_shared<spdlog::logger>("", std::make_shared<Sink>());
  logger->set_pattern(show_time ? "[%Y-%m-%d %H:%M:%S.%f: %v" : "[%v");
  return logger;
}

}  // namespace

std::optional<LogLevel> parse_log_level(std::string_view text) {
  const std::string lowered = to_lower(text);
  for (std::size_t level = 0; level < kLevelNames.size(); ++level) {
    if (kLevelNames[level] == lowered) return static_cast<LogLevel>(level);
  }
  return std::nullopt;
}

Log::Log(LogLevel threshold, bool show_time)
    : threshold_(threshold),
      out_(make_logger<spdlog::sinks::stdout_sink_mt>(show_time)),
      err_(make_logger<spdlog::sinks::stderr_sink_mt>(show_time)) {}

void Log::write(LogLevel level, std::string_view text, const char* file, int line) const {
  if (level < threshold_) return;
  const std::string_view path = file;
  spdlog::logger& logger = level <= LogLevel::kInfo ? *out_ : *err_;
  logger.info("{} {}:{}] {}", kLevelLetters[static_cast<std::size_t>(level)],
              path.substr(path.rfind('/') + 1), line, text);
}

}  // namespace hvd
