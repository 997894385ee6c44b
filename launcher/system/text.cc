#include "launcher/system/text.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <locale>

#include "common/descriptor.h"

namespace hvd::launcher {
namespace {

constexpr std::string_view kPlainCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+./:,@";
constexpr std::string_view kBlanks = " \t\r\n\f\v";

Error unreadable(const std::string& path) {
  const int code = errno;
  return input_error(system_error("read " + path, code).what());
}

// The length of the longest prefix that is valid UTF-8.
std::size_t count_utf8_bytes(std::string_view bytes) {
  using Utf8 = std::codecvt<char32_t, char8_t, std::mbstate_t>;
  const auto* begin = reinterpret_cast<const char8_t*>(bytes.data());
  std::mbstate_t state{};
  return std::use_facet<Utf8>(std::locale::classic())
      .length(state, begin, begin + bytes.size(), bytes.size());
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
  // UTF-16 without a byte order mark is valid UTF-8, but has zero bytes.
  const std::size_t valid = std::min(count_utf8_bytes(bytes), bytes.find('\0'));
  if (valid < bytes.size()) {
    throw input_error(fmt::format("{} is not UTF-8 text (line {}); save it as UTF-8", path,
                                  std::ranges::count(bytes.substr(0, valid), '\n') + 1));
  }
  std::string text = replaced(bytes, "\xef\xbb\xbf", "");  // Concatenated files have several.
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

std::string format_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column + 1 < widths.size(); ++column) {
      text.append(row[column]).append(widths[column] + 2 - row[column].size(), ' ');
    }
    text.append(row.back()).push_back('\n');
  }
  return text;
}

std::string quote_word(std::string_view word) {
  if (!word.empty() && word.find_first_not_of(kPlainCharacters) == std::string_view::npos) {
    return std::string(word);
  }
  std::string quoted = "'";
  for (const char letter : word) {
    // Even within single quotes, csh interprets ! and fish interprets a backslash.
    if (letter == '\'' || letter == '!' || letter == '\\') {
      quoted += {'\'', '\\', letter, '\''};
    } else {
      quoted += letter;
    }
  }
  return quoted + "'";
}

std::string quote_words(const Words& words) {
  Words quoted(words.size());
  std::ranges::transform(words, quoted.begin(), quote_word);
  return fmt::format("{}", fmt::join(quoted, " "));
}

}  // namespace hvd::launcher
