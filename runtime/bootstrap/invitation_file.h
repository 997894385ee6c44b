// Passes an invitation through a file that only its owner can read.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace hvd {

class InvitationFile {
 public:
  InvitationFile(const std::filesystem::path& directory, std::string_view identity);

  const std::filesystem::path& path() const { return path_; }

  // The first two throw an Error. A reader sees all of a file or none of it.
  void write(std::string_view invitation) const;
  std::string read() const;
  void remove() const noexcept;

 private:
  std::filesystem::path path_;
};

}  // namespace hvd
