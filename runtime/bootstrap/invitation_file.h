// Passes an encoded address through a file that only its owner can read.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace hvd {

class InvitationFile {
 public:
  InvitationFile(const std::filesystem::path& directory, std::string_view identity);

  const std::filesystem::path& path() const { return path_; }

  // write() and read() throw an Error on failure. A reader sees either the whole file or no file.
  void write(std::string_view invitation) const;
  std::string read() const;
  void remove() const noexcept;

 private:
  std::filesystem::path path_;
};

}  // namespace hvd
