#include "launcher/cli/capture.h"

#include <utility>

#include "launcher/system/descriptors.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {

Captured capture(const std::vector<std::string>& command) {
  const Descriptor nothing = open_null_device();
  Pipe pipe = Pipe::open();
  const pid_t child =
      spawn({.program = command.front(),
             .arguments = command,
             .environment = Environment::current(),
             .standard_descriptors = {nothing.get(), pipe.writer.get(), pipe.writer.get()},
             .dies_with_parent = true});
  pipe.writer.close();
  std::string output = read_to_end(pipe.reader);
  return {wait_for(child), std::move(output)};
}

}  // namespace hvd::launcher
