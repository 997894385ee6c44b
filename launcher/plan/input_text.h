// Small text files as people save them, and their words as error messages show them.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"

namespace hvd::launcher {

// Returns a file's bytes, or throws if there are more than `max_bytes`. Planning reads through one
// of these, so that it stays a function of its arguments.
using FileReader = std::function<std::string(const std::string& path, std::size_t max_bytes)>;

// The real one. It also reads pipes, as from <(command).
std::string read_file(const std::string& path, std::size_t max_bytes);

// UTF-8 with no byte order mark, \n for any line ending, and a blank for a no-break space.
std::string plain_text(std::string_view bytes, std::string_view path);

// Keeps empty pieces, so that lines can be counted.
std::vector<std::string_view> split_at(std::string_view text, char separator);
std::vector<std::string_view> split_words(std::string_view text);
std::string_view trim_blanks(std::string_view text);

// In quotes, cut short, and with no byte that a terminal would act on or hide.
std::string excerpt(std::string_view text);

inline Error input_error(const std::string& message) {
  return {ErrorKind::kInvalidArgument, message};
}

}  // namespace hvd::launcher
