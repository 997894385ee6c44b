#include "launcher/output/last_lines.h"

#include "launcher/system/text.h"

namespace hvd::launcher {
namespace {

constexpr std::size_t kKeptBytes = 8192;
constexpr std::size_t kMaxLines = 10;
constexpr std::size_t kMaxLineBytes = 200;

std::string shorten(std::string_view line) {
  if (line.size() <= kMaxLineBytes) return std::string(line);
  std::size_t end = kMaxLineBytes - 3;
  // Do not split a UTF-8 character.
  while (end > 0 && (static_cast<unsigned char>(line[end]) & 0xc0U) == 0x80) --end;
  return std::string(line.substr(0, end)) + "...";
}

}  // namespace

void LastLines::add(std::string_view bytes) {
  bytes_ += bytes;
  if (bytes_.size() <= kKeptBytes) return;
  bytes_ = bytes_.substr(bytes_.size() - kKeptBytes);
  is_cut_ = true;
}

std::vector<std::string> LastLines::lines() const {
  std::vector<std::string> lines;
  for (std::string_view line : split_at(bytes_, '\n')) {
    while (line.ends_with('\r')) line.remove_suffix(1);
    line.remove_prefix(line.rfind('\r') + 1);
    if (trim_blanks(line).empty()) continue;
    lines.push_back(shorten(std::string(is_cut_ && lines.empty() ? "..." : "").append(line)));
  }
  if (lines.size() > kMaxLines) lines.erase(lines.begin(), lines.end() - kMaxLines);
  return lines;
}

}  // namespace hvd::launcher
