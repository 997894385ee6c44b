// The folder in the user's home through which `horovodrun --status` finds jobs on other hosts. Each
// launcher keeps a private file there, with its address and the secret that a caller needs.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "common/environment.h"
#include "common/error.h"
#include "launcher/job/status_protocol.h"

namespace hvd::launcher {

inline constexpr std::string_view kRegistryVariable = "HOROVOD_STATUS_DIR";

struct RegistryEntry {
  JobIdentity identity;
  std::string network_namespace;
  std::vector<std::string> addresses;
  std::uint16_t port = 0;
  std::string secret;
};

// The same for exactly those processes that see each other's abstract sockets. Empty if unknown.
std::string own_network_namespace();

class Registry {
 public:
  struct File {
    std::filesystem::path path;
    std::optional<RegistryEntry> entry;  // Absent if another version of Roundel wrote it.
    // Its launcher has not renewed it for ten minutes, so it is gone, or suspended.
    bool is_stale = false;

    // This is harmless if the job lives, since its launcher writes the file again.
    void remove() const;
  };

  // Nothing if there is no home, or if the user has turned the registry off.
  static std::optional<Registry> find(const Environment& environment);

  const std::filesystem::path& folder() const { return folder_; }
  // Leaves out files that another user could have read or written. Throws if the folder exists,
  // but cannot be read.
  std::vector<File> list() const;
  // Throws if it cannot write the file, or cannot keep it private.
  void write(const RegistryEntry& entry) const;
  void remove(const RegistryEntry& entry) const;

 private:
  explicit Registry(std::filesystem::path folder) : folder_(std::move(folder)) {}
  std::filesystem::path path_of(const RegistryEntry& entry) const;

  std::filesystem::path folder_;
};

// Keeps an entry in the registry for as long as it lives. It has a thread of its own, since a home
// on a file server may hang.
class RegistryPublisher {
 public:
  // `on_error` runs on that thread, for the first failure.
  RegistryPublisher(Registry registry, RegistryEntry entry,
                    std::function<void(const Error&)> on_error);
  RegistryPublisher(const RegistryPublisher&) = delete;
  RegistryPublisher& operator=(const RegistryPublisher&) = delete;
  ~RegistryPublisher();

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace hvd::launcher
