// Pipes, blocking reads and writes, and this process's table of file descriptors.
#pragma once

#include <sys/resource.h>

#include <string>
#include <string_view>

#include "common/descriptor.h"

namespace hvd::launcher {

// Both ends are close-on-exec.
struct Pipe {
  Descriptor reader;
  Descriptor writer;

  static Pipe open();
};

Descriptor open_null_device();

// Blocks until the end of the input, or an error.
std::string read_to_end(const Descriptor& input);
// Empty if it cannot be read.
std::string read_file_or_nothing(const std::string& path);
// Blocks until all is written. Returns 0, or else the errno.
int write_all(int fd, std::string_view bytes);

// Opens /dev/null on any of 0, 1 and 2 that is closed, so that no socket gets that number.
void fill_standard_descriptors();

// Closes everything above 2. Call it before opening anything.
void close_inherited_descriptors();

// Raises the soft limit as far as it goes, since every rank costs descriptors. Returns the former
// limit, which children should get back: programs that use select() break above it.
rlimit raise_descriptor_limit();

}  // namespace hvd::launcher
