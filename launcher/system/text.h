// Reads small text files, splits text, and formats it for messages, shells and tables.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"

namespace hvd::launcher {

// Returns a file's bytes, or throws if there are more than `max_bytes`. The planning code reads
// files only through a FileReader, so that tests can replace it.
using FileReader = std::function<std::string(const std::string& path, std::size_t max_bytes)>;

// The real FileReader. It also reads pipes, such as <(command).
std::string read_file(const std::string& path, std::size_t max_bytes);

// Throws unless `bytes` are UTF-8 text. Removes byte order marks, and turns every line ending into
// \n and every no-break space into a blank.
std::string plain_text(std::string_view bytes, std::string_view path);

// Keeps empty pieces, so that lines can be counted.
std::vector<std::string_view> split_at(std::string_view text, char separator);
std::vector<std::string_view> split_words(std::string_view text);
std::string_view trim_blanks(std::string_view text);

// Quotes the user's text for an error message: truncated, and with unprintable bytes escaped.
std::string excerpt(std::string_view text);

inline Error input_error(const std::string& message) {
  return {ErrorKind::kInvalidArgument, message};
}

// Lines up the columns of a table.
// Every row must have as many cells as the first.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

using Words = std::vector<std::string>;

// Returns the output of a short program, or throws if it fails. The planning code asks schedulers
// only through a CommandRunner, so that tests can replace it.
using CommandRunner = std::function<std::string(const Words& command)>;

// Quotes a word so that sh, csh and fish all read it unchanged.
std::string quote_word(std::string_view word);
std::string quote_words(const Words& words);

}  // namespace hvd::launcher
