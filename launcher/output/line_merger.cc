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
  Line& line = unfinished_[source];
  std::string merged;
  while (const std::size_t length = first_line_length(bytes)) {
    const std::string_view piece = bytes.substr(0, length);
    bytes.remove_prefix(length);
    // An interrupted bar that is about to be redrawn need not start again.
    const bool is_stale =
        piece == "\r" && line.shown > 0 && line.shown == line.text.size() && !is_showing(source);
    if (line.text.empty()) {
      emit(source, tag, piece, piece.back() == '\r', merged);
    } else if (!is_stale) {
      line.text += piece;
      line.is_bar = piece.back() == '\r';
      show(source, tag, line, merged);
    }
    line = {.is_bar = piece.back() == '\r'};
  }
  line.text += bytes;
  const bool is_too_long = line.text.size() > hold_limit_;
  if (line.is_bar || is_too_long) show(source, tag, line, merged);
  if (is_too_long) line = {};
  return merged;
}

std::string LineMerger::show(Source source, std::string_view stamp) {
  std::string merged;
  if (holds_text_of(source)) show(source, tag_for(source, stamp), unfinished_.at(source), merged);
  return merged;
}

bool LineMerger::holds_text_of(Source source) const {
  const auto found = unfinished_.find(source);
  return found != unfinished_.end() && found->second.shown < found->second.text.size();
}

void LineMerger::note_echo() {
  const std::optional<Source> source = std::exchange(last_source_, std::nullopt);
  last_byte_ = '\n';
  const auto found = source ? unfinished_.find(*source) : unfinished_.end();
  if (found != unfinished_.end())
    found->second.text.erase(0, std::exchange(found->second.shown, 0));
}

std::string LineMerger::flush(Source source, std::string_view stamp) {
  std::string merged = show(source, stamp);
  unfinished_.erase(source);
  is_showing_bar_ &= last_source_ != source;  // Its last state stays on the screen.
  return merged;
}

std::string LineMerger::announce(std::string_view text) {
  last_source_.reset();
  return fmt::format("{}{}\n", std::exchange(last_byte_, '\n') == '\n' ? "" : "\n", text);
}

bool LineMerger::is_showing(Source source) const {
  return last_source_ == source && !ends_line(last_byte_);
}

void LineMerger::show(Source source, std::string_view tag, Line& line, std::string& merged) {
  if (line.shown == line.text.size()) return;
  const std::size_t start = is_showing(source) ? line.shown : 0;
  emit(source, tag, std::string_view(line.text).substr(start), line.is_bar, merged);
  line.shown = line.text.size();
}

void LineMerger::emit(Source source, std::string_view tag, std::string_view piece, bool is_bar,
                      std::string& merged) {
  const bool is_mid_line = !ends_line(last_byte_);
  const bool completes_crlf = last_byte_ == '\r' && piece == "\n";
  if (last_source_ != source || !(is_mid_line || completes_crlf)) {
    // The bars of several ranks overwrite each other, or every update would scroll the screen.
    if (is_mid_line) merged += is_showing_bar_ && is_bar ? '\r' : '\n';
    merged += tag;
  }
  merged += piece;
  last_source_ = source;
  last_byte_ = piece.back();
  is_showing_bar_ = is_bar;
}

}  // namespace hvd::launcher
