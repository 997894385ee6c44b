#include "launcher/job/resume_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <string>

#include "common/descriptor.h"
#include "common/error.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/text.h"
#include "net/interfaces.h"
#include "net/secret.h"

namespace hvd::launcher {
namespace {

// The lock covers a byte beyond the text, since SMB keeps others from reading what is locked.
constexpr off_t kLockedByte = 4096;
constexpr std::size_t kTokenDigits = 12;

std::string read_owner(const Descriptor& file) {
  std::string text(kLockedByte, '\0');
  text.resize(std::max<ssize_t>(::pread(file.get(), text.data(), text.size(), 0), 0));
  return text.substr(0, text.find(','));
}

}  // namespace

void claim_resume_folder(Options& options) {
  const std::filesystem::path folder = std::filesystem::absolute(options.resume_directory);
  const auto refusal = [&](int code) {
    return input_error(system_error("use the --resume-dir " + folder.string(), code).what());
  };
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw refusal(error.value());
  Descriptor file(
      ::open((folder / "lock").c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (!file) throw refusal(errno);

  // Where the file system has no locks, the ranks notice that the owner has changed.
  const struct flock range{.l_type = F_WRLCK, .l_start = kLockedByte, .l_len = 1};
  if (::fcntl(file.get(), F_SETLK, &range) != 0 && (errno == EAGAIN || errno == EACCES)) {
    throw input_error(fmt::format("another job is using the --resume-dir {}: {}", folder.string(),
                                  read_owner(file)));
  }
  const std::string owner = fmt::format("process {} on {}, token {}", ::getpid(), own_host_name(),
                                        random_text(kTokenDigits));
  // Overwriting needs no free block, so a job can resume from a full disk.
  if (const int code = write_all(file.get(), owner)) throw refusal(code);
  if (::ftruncate(file.get(), std::ssize(owner)) != 0 || ::fsync(file.get()) != 0)
    throw refusal(errno);
  file.release();
  options.exported["HOROVOD_RESUME_DIR"] = folder;
  options.exported["HOROVOD_RESUME_OWNER"] = owner;
}

bool was_resume_folder_used(const Options& options) {
  std::error_code error;
  return std::filesystem::exists(std::filesystem::path(options.resume_directory) / "run-0", error);
}

}  // namespace hvd::launcher
