#include "launcher/output/line_merger.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd::launcher {
namespace {

constexpr bool ends_line(char byte) { return byte == '\n' || byte == '\r'; }

std::string tag_for(Source source, std::string_view stamp) {
  return fmt::format("{}[{}]<{}>:", stamp, source.rank, name_of(source.stream));
}

// The length including the line ending, or 0 if the line is unfinished.
std::size_t first_line_length(std::string_view bytes) {
  const auto* const end = std::ranges::find_if(bytes, ends_line);
  if (end == bytes.end()) return 0;
  const auto text_length = static_cast<std::size_t>(end - bytes.begin());
  return text_length + (bytes.substr(text_length).starts_with("\r\n") ? 2 : 1);
}

}  // namespace

std::string LineMerger::add(Source source, std::string_view bytes, std::string_view stamp) {
  const std::string tag = tag_for(source, stamp);
  std::string& held = held_[source];
  std::string merged;
  while (const std::size_t length = first_line_length(bytes)) {
    if (!held.empty()) emit(source, tag, std::exchange(held, {}), merged);
    emit(source, tag, bytes.substr(0, length), merged);
    bytes.remove_prefix(length);
  }
  held += bytes;
  if (held.size() > hold_limit_) emit(source, tag, std::exchange(held, {}), merged);
  return merged;
}

std::string LineMerger::flush(Source source, std::string_view stamp) {
  std::string merged;
  const auto held = held_.extract(source);
  if (held && !held.mapped().empty()) emit(source, tag_for(source, stamp), held.mapped(), merged);
  return merged;
}

std::string LineMerger::announce(std::string_view text) {
  last_source_.reset();
  return fmt::format("{}{}\n", std::exchange(last_byte_, '\n') == '\n' ? "" : "\n", text);
}

void LineMerger::emit(Source source, std::string_view tag, std::string_view piece,
                      std::string& merged) {
  const bool is_mid_line = !ends_line(last_byte_);
  const bool completes_crlf = last_byte_ == '\r' && piece == "\n";
  if (last_source_ != source || !(is_mid_line || completes_crlf)) {
    if (is_mid_line) merged += '\n';
    merged += tag;
  }
  merged += piece;
  last_source_ = source;
  last_byte_ = piece.back();
}

}  // namespace hvd::launcher
