// The format of log lines, and where they go.
#include "common/log.h"

#include <sys/mman.h>
#include <unistd.h>

#include <catch2/catch.hpp>
#include <cstdio>

#include "common/descriptor.h"

namespace hvd {
namespace {

std::string capture(FILE* stream, const std::function<void()>& action) {
  const int fd = ::fileno(stream);
  const Descriptor file = Descriptor::checked(::memfd_create("log", MFD_CLOEXEC), "open a memfd");
  const Descriptor original = Descriptor::checked(::dup(fd), "keep a stream");
  REQUIRE(std::fflush(stream) == 0);
  ::dup2(file.get(), fd);
  action();
  // Do not flush: a line must be written by the time write() returns, or a crash would lose it.
  ::dup2(original.get(), fd);
  std::string text(4096, '\0');
  text.resize(::pread(file.get(), text.data(), text.size(), 0));
  return text;
}

TEST_CASE("a level is known by its name in any case") {
  CHECK(parse_log_level("trace") == LogLevel::kTrace);
  CHECK(parse_log_level("Warning") == LogLevel::kWarning);
  CHECK(parse_log_level("FATAL") == LogLevel::kFatal);
  CHECK_FALSE(parse_log_level("warn"));
  CHECK_FALSE(parse_log_level(""));
}

TEST_CASE("lines below the threshold vanish, and warnings and worse go to stderr") {
  const Log log(LogLevel::kDebug, /*show_time=*/false);
  std::string errors;
  const std::string output = capture(stdout, [&] {
    errors = capture(stderr, [&] {
      for (int level = 0; level <= static_cast<int>(LogLevel::kFatal); ++level) {
        log.write(static_cast<LogLevel>(level), "{} %v", "folder/file.cc", level);
      }
    });
  });
  CHECK(output == "[D file.cc:1] {} %v\n[I file.cc:2] {} %v\n");
  CHECK(errors == "[W file.cc:3] {} %v\n[E file.cc:4] {} %v\n[F file.cc:5] {} %v\n");
}

TEST_CASE("by default a line shows the time and its caller's source location") {
  const std::string line = capture(stderr, [] { Log().write(LogLevel::kWarning, "text"); });
  CHECK_THAT(line, Catch::Matchers::Matches(
                       R"(\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}: W log_test\.cc:\d+\] text\n)"));
}

}  // namespace
}  // namespace hvd
