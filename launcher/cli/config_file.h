// Reads the YAML file of --config-file, and turns its keys into settings of options.
#pragma once

#include <string>
#include <vector>

#include "launcher/cli/setting.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

struct ConfigFile {
  std::vector<Setting> settings;
  std::vector<std::string> warnings;  // About unknown keys.
};

ConfigFile read_config_file(const std::string& path, const FileReader& read);

}  // namespace hvd::launcher
