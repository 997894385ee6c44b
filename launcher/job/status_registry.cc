#include "launcher/job/status_registry.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <condition_variable>
#include <ctime>
#include <mutex>
#include <utility>

#include "common/scope_exit.h"
#include "common/thread.h"
#include "common/wire.h"
#include "launcher/system/descriptors.h"
#include "net/handshake.h"
#include "net/secret.h"

namespace hvd::launcher {

static auto fields_of(RegistryEntry& it) {
  return std::tie(it.identity, it.network_namespace, it.addresses, it.port, it.secret);
}

namespace {

constexpr std::string_view kEntrySuffix = ".hvd-job";
constexpr off_t kMaxEntryBytes = 1 << 20;
constexpr std::chrono::seconds kRenewalPeriod{60};
constexpr std::time_t kStaleSeconds = 600;
constexpr std::chrono::seconds kRemovalWait{2};

bool is_private(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == ::geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

std::optional<Registry::File> read_entry(const std::filesystem::path& path) {
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || !is_private(status) ||
      status.st_size > kMaxEntryBytes) {
    return std::nullopt;
  }
  Registry::File found{.path = path,
                       .is_stale = std::time(nullptr) - status.st_mtime > kStaleSeconds};
  const std::string bytes = read_to_end(file);
  if (bytes.starts_with(make_greeting())) {
    try {
      found.entry = decode_record<RegistryEntry>(std::string_view(bytes).substr(kGreetingBytes));
    } catch (const Error&) {
      found.is_stale = true;
    }
  }
  // A host that crashes may leave a file empty.
  found.is_stale |= bytes.size() <= kGreetingBytes;
  return found;
}

// Only this user may enter the last folder, if it is new. Failures show when the file is opened.
void create_folder(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::filesystem::create_directories(folder.parent_path(), ignored);
  ::mkdir(folder.c_str(), S_IRWXU);
}

}  // namespace

std::string own_network_namespace() {
  std::error_code error;
  const std::string name = std::filesystem::read_symlink("/proc/self/ns/net", error);
  const std::string boot = read_file_or_nothing("/proc/sys/kernel/random/boot_id");
  return error || boot.empty() ? "" : boot + name;
}

std::optional<Registry> Registry::find(const Environment& environment) {
  if (const auto folder = environment.text(kRegistryVariable)) {
    if (*folder == "none") return std::nullopt;
    return Registry((std::filesystem::path(*folder) / "").parent_path());  // Without a last slash.
  }
  const auto home = environment.text("HOME");
  if (!home) return std::nullopt;
  return Registry(std::filesystem::path(*home) / ".horovod/jobs");
}

std::filesystem::path Registry::path_of(const RegistryEntry& entry) const {
  return folder_ / fmt::format("{}{}", entry.identity.token, kEntrySuffix);
}

std::vector<Registry::File> Registry::list() const {
  std::vector<File> files;
  std::error_code error;
  for (std::filesystem::directory_iterator each(folder_, error), end; !error && each != end;
       each.increment(error)) {
    if (each->path().extension() != kEntrySuffix) continue;
    if (auto file = read_entry(each->path())) files.push_back(std::move(*file));
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) {
    throw system_error("look for jobs in " + folder_.string(), error.value());
  }
  return files;
}

void Registry::write(const RegistryEntry& entry) const {
  create_folder(folder_);
  const std::string path = path_of(entry);
  const std::string action = "write " + path;
  const std::string draft = fmt::format("{}.{}", path, random_text(8));
  Descriptor file = Descriptor::checked(
      ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR), action);
  const ScopeExit tidy([&] { ::unlink(draft.c_str()); });
  if (struct stat status{}; ::fstat(file.get(), &status) != 0 || !is_private(status)) {
    throw Error(ErrorKind::kSystem,
                fmt::format("the file system of {} cannot keep a file private", folder_.string()));
  }
  if (const int code = write_all(file.get(), make_greeting() + encode_record(entry))) {
    throw system_error(action, code);
  }
  // Check close() too, since that is when the bytes are sent to a file server.
  if (::close(file.release()) != 0 || ::rename(draft.c_str(), path.c_str()) != 0) {
    throw system_error(action);
  }
}

void Registry::remove(const RegistryEntry& entry) const { ::unlink(path_of(entry).c_str()); }

void Registry::File::remove() const { ::unlink(path.c_str()); }

struct RegistryPublisher::State {
  void run(const Registry& registry, const RegistryEntry& entry,
           const std::function<void(const Error&)>& on_error) {
    std::unique_lock lock(mutex, std::defer_lock);
    bool has_failed = false;
    for (bool is_first = true;; is_first = false) {
      try {
        registry.write(entry);
        // Killed jobs leave their files, which must not pile up if nobody ever asks for a status.
        for (const Registry::File& file :
             is_first ? registry.list() : std::vector<Registry::File>()) {
          if (file.is_stale && file.path.stem() != entry.identity.token) file.remove();
        }
      } catch (const Error& error) {
        if (!std::exchange(has_failed, true)) on_error(error);
      }
      lock.lock();
      const bool is_over = changed.wait_for(lock, kRenewalPeriod, [this] { return is_stopping; });
      lock.unlock();
      if (is_over) break;
    }
    registry.remove(entry);
    lock.lock();
    has_ended = true;
    changed.notify_all();
  }

  std::mutex mutex;
  std::condition_variable changed;
  bool is_stopping = false;
  bool has_ended = false;
};

RegistryPublisher::RegistryPublisher(Registry registry, RegistryEntry entry,
                                     std::function<void(const Error&)> on_error)
    : state_(std::make_shared<State>()),
      thread_(start_thread(
          "hvd-registry",
          [state = state_, registry = std::move(registry), entry = std::move(entry),
           on_error = std::move(on_error)] { state->run(registry, entry, on_error); })) {}

RegistryPublisher::~RegistryPublisher() {
  std::unique_lock lock(state_->mutex);
  state_->is_stopping = true;
  state_->changed.notify_all();
  const bool has_ended =
      state_->changed.wait_for(lock, kRemovalWait, [this] { return state_->has_ended; });
  lock.unlock();
  has_ended ? thread_.join() : thread_.detach();
}

}  // namespace hvd::launcher
