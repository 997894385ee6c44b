#include "launcher/plan/input_text.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/descriptor.h"
#include "common/scope_exit.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kBlanks = " \t\r\n\f\v";

Error unreadable(const std::string& path) {
  const int code = errno;
  return input_error(system_error("read " + path, code).what());
}

// What PowerShell's > writes.
std::string from_utf16(std::string bytes, std::string_view path) {
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw input_error(fmt::format("{} is in UTF-16; save it as UTF-8", path));
  }
  const ScopeExit close([&] { ::iconv_close(converter); });
  std::string text(2 * bytes.size(), '\0');
  char* input = bytes.data();
  char* output = text.data();
  std::size_t input_left = bytes.size();
  std::size_t output_left = text.size();
  ::iconv(converter, &input, &input_left, &output, &output_left);
  if (input_left != 0) throw input_error(fmt::format("{} is not valid UTF-16", path));
  text.resize(text.size() - output_left);
  return text;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

}  // namespace

std::string read_file(const std::string& path, std::size_t max_bytes) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw unreadable(path);
  std::string bytes;
  std::array<char, 65536> buffer{};
  while (bytes.size() <= max_bytes) {
    const ssize_t count = ::read(file.get(), buffer.data(), buffer.size());
    if (count == 0) return bytes;
    if (count < 0 && errno != EINTR) throw unreadable(path);
    if (count > 0) bytes.append(buffer.data(), static_cast<std::size_t>(count));
  }
  throw input_error(fmt::format("{} is larger than the limit of {} KiB", path, max_bytes / 1024));
}

std::string plain_text(std::string_view bytes, std::string_view path) {
  std::string text(bytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) text = from_utf16(text, path);
  if (text.find('\0') != std::string::npos) {
    throw input_error(fmt::format("{} holds a zero byte; save it as UTF-8 text", path));
  }
  text = replaced(text, "\xef\xbb\xbf", "");  // Concatenated files have several.
  text = replaced(text, "\xc2\xa0", " ");
  return replaced(replaced(text, "\r\n", "\n"), "\r", "\n");
}

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find(separator, begin), text.size());
    pieces.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  for (text = trim_blanks(text); !text.empty(); text = trim_blanks(text)) {
    words.push_back(text.substr(0, text.find_first_of(kBlanks)));
    text.remove_prefix(words.back().size());
  }
  return words;
}

std::string_view trim_blanks(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 80;
  std::string shown;
  for (const char letter : text.substr(0, kLongest)) {
    const auto byte = static_cast<unsigned char>(letter);
    shown += byte >= ' ' && byte <= '~' ? std::string(1, letter) : fmt::format("\\x{:02x}", byte);
  }
  return fmt::format("'{}{}'", shown, text.size() > kLongest ? "..." : "");
}

}  // namespace hvd::launcher
