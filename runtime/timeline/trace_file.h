// A JSON array that grows on disk, and is whole after every write, so that a crash leaves it valid.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "common/descriptor.h"

namespace hvd {

class TraceFile {
 public:
  // Truncates the file. This and flush() throw an Error on failure, and leave the file valid.
  explicit TraceFile(std::string path);

  const std::string& path() const { return path_; }
  bool is_empty() const { return is_empty_; }

  void add(std::string_view element);
  void flush();

 private:
  std::string path_;
  Descriptor file_;
  std::string unwritten_ = "[";
  off_t end_ = 0;  // Where the closing bracket begins.
  bool is_empty_ = true;
};

}  // namespace hvd
