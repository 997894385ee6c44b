#include "runtime/bootstrap/mpi_broadcast.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <utility>

#include "common/error.h"
#include "common/variables.h"
#include "net/blocking_io.h"
#include "net/key_pair.h"

namespace hvd {
namespace {

// In hexadecimal, a piece is still well within PMI's limit on the length of a value.
constexpr std::size_t kPieceBytes = 256;
constexpr std::chrono::seconds kFinalizeLimit{5};

// 0 unless `fd` is an open socket.
ino_t identify_socket(int fd) {
  struct stat status{};
  return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

class Connection {
 public:
  Connection(int fd, WaitLimit wait_limit)
      : socket_(Descriptor::checked(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "use PMI_FD")),
        wait_limit_(std::move(wait_limit)) {}

  void tell(const std::string& request) const {
    const std::string line = request + '\n';
    if (::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL) != std::ssize(line)) {
      throw system_error("write to PMI_FD");
    }
  }

  // Sends the request, and returns `field` of the answer. Both are lines of name=value words.
  std::string ask(const std::string& request, std::string_view field = "cmd") const {
    tell(request);
    const std::string answer = ' ' + read_line() + ' ';
    const std::size_t name = answer.find(fmt::format(" {}=", field));
    const bool has_failed =
        answer.find(" rc=") != std::string::npos && answer.find(" rc=0 ") == std::string::npos;
    if (name == std::string::npos || has_failed) {
      throw Error(ErrorKind::kSystem, fmt::format("the launcher answered '{}'", answer));
    }
    const std::size_t value = name + field.size() + 2;
    return answer.substr(value, answer.find(' ', value) - value);
  }

 private:
  std::string read_line() const {
    std::string line;
    while (!line.ends_with('\n')) {
      const std::string bytes = receive_some(socket_, 2 * kPieceBytes, wait_limit_);
      if (bytes.empty()) throw Error(ErrorKind::kSystem, "the launcher has closed PMI_FD");
      line += bytes;
    }
    line.pop_back();
    return line;
  }

  Descriptor socket_;
  WaitLimit wait_limit_;
};

// A rank that has used PMI must finalize it, or Hydra kills the other ranks of its host. The
// program's own MPI_Finalize does that too, and closes the socket. A failing exit aborts the job,
// as MPI_Abort would.
void finalize_pmi_at_exit(int fd) {
  static const int pmi_fd = fd;
  static const ino_t own_socket = identify_socket(fd);
  static const pid_t owner = ::getpid();
  const auto finalize = [](int status, void* /*context*/) {
    try {
      if (::getpid() != owner || identify_socket(pmi_fd) != own_socket) return;
      const Connection pmi(pmi_fd, {Deadline::after(kFinalizeLimit)});
      if (status == 0) {
        pmi.ask("cmd=finalize");
      } else {
        static_cast<void>(std::fflush(nullptr));  // The abort kills this process too.
        pmi.tell(fmt::format("cmd=abort exitcode={}", status));
      }
    } catch (const Error&) {
      // mpirun reports the failure.
    }
  };
  [[maybe_unused]] static const int once = ::on_exit(finalize, nullptr);
}

// The values of one broadcast in the launcher's store. Others can get them after the next barrier.
class Store {
 public:
  Store(const Connection& pmi, std::string prefix) : pmi_(&pmi), prefix_(std::move(prefix)) {}

  void put(std::string_view topic, int rank, std::string_view bytes) const {
    for (std::size_t start = 0; start < bytes.size(); start += kPieceBytes) {
      const auto piece = std::as_bytes(std::span(bytes.data(), bytes.size()))
                             .subspan(start, std::min(kPieceBytes, bytes.size() - start));
      pmi_->ask(fmt::format("cmd=put {}-{}-{}-{} value={:02x}", prefix_, topic, rank, start,
                            fmt::join(piece, "")));
    }
  }

  std::string get(std::string_view topic, int rank, std::size_t size) const {
    std::string digits;
    for (std::size_t start = 0; start < size; start += kPieceBytes) {
      digits += pmi_->ask(fmt::format("cmd=get {}-{}-{}-{}", prefix_, topic, rank, start), "value");
    }
    if (digits.size() != 2 * size)
      throw Error(ErrorKind::kSystem, "the launcher cut a value short");
    std::string bytes(size, '\0');
    for (std::size_t index = 0; index < size; ++index) {
      unsigned value = 0;
      std::from_chars(&digits[2 * index], &digits[2 * index] + 2, value, 16);
      bytes[index] = static_cast<char>(value);
    }
    return bytes;
  }

  void barrier() const {
    try {
      pmi_->ask("cmd=barrier_in");
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      throw Error(ErrorKind::kJobFailed,
                  fmt::format("timed out waiting for every rank of the launch to call init; "
                              "PMI does not say which have not. To wait longer, raise {}",
                              variables::kStartTimeout));
    }
  }

 private:
  const Connection* pmi_;
  std::string prefix_;
};

}  // namespace

Broadcast pmi_broadcast(const Environment& environment, int rank, const std::vector<int>& members,
                        const WaitLimit& wait_limit) {
  const auto fd = static_cast<int>(environment.integer("PMI_FD", 0, INT_MAX).value_or(-1));
  if (identify_socket(fd) == 0) throw Error(ErrorKind::kSystem, "PMI_FD names no open socket");
  const auto pmi = std::make_shared<Connection>(fd, wait_limit);
  pmi->ask("cmd=init pmi_version=1 pmi_subversion=1");
  finalize_pmi_at_exit(fd);
  const std::string name = pmi->ask("cmd=get_my_kvsname", "kvsname");

  // Hydra copies every value to every host. So the bytes are there once, and only their short
  // password is encrypted for each rank.
  return [=](std::string& bytes) {
    static int broadcasts = 0;  // A key can be set only once, so all ranks number the broadcasts.
    const Store store(*pmi, fmt::format("kvsname={} key=hvd-{}", name, ++broadcasts));
    const KeyPair keys = KeyPair::generate();
    const std::string public_key = keys.public_key();
    const auto shared_with = [&](int other) {
      return keys.agree_with(store.get("key", other, public_key.size()));
    };
    store.put("key", rank, public_key);
    store.barrier();
    const int root = members.front();
    Secret password = Secret::generate();
    if (rank == root) {
      store.put("bytes", root, password.mask(bytes));
      for (const int member : std::span(members).subspan(1)) {
        store.put("password", member, shared_with(member).mask(password.text()));
      }
    }
    store.barrier();
    if (rank == root) return;
    password = Secret(shared_with(root).mask(store.get("password", rank, password.text().size())));
    bytes = password.mask(store.get("bytes", root, bytes.size()));
  };
}

namespace {

constexpr int kThreadSingle = 0;
constexpr int kThreadMultiple = 3;
// The highest tag that every MPI allows, which the program is unlikely to use.
constexpr int kTag = 32767;

// It is never closed: MPI loads plug-ins that need its symbols, and registers exit handlers.
class Library {
 public:
  Library() {
    // The second is that of Spectrum MPI.
    for (const char* name : {"libmpi.so.40", "libmpi_ibm.so.3"}) {
      handle_ = ::dlopen(name, RTLD_NOW | RTLD_GLOBAL);
      if (handle_ != nullptr) return;
    }
    throw Error(ErrorKind::kSystem, "libmpi.so.40 cannot be loaded");
  }

  void* address_of(const char* name) const {
    void* address = ::dlsym(handle_, name);
    if (address == nullptr)
      throw Error(ErrorKind::kSystem, fmt::format("its library lacks {}", name));
    return address;
  }

  // The arguments' types must be exactly those of the function.
  template <typename... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int code = reinterpret_cast<int (*)(Arguments...)>(address_of(name))(arguments...);
    if (code != 0)
      throw Error(ErrorKind::kSystem, fmt::format("{} failed with code {}", name, code));
  }

  bool says(const char* question) const {
    int answer = 0;
    call(question, &answer);
    return answer != 0;
  }

 private:
  void* handle_ = nullptr;
};

// mpirun fails a job whose ranks do not finalise. But finalising waits for all ranks, so a failed
// rank must skip it, or mpirun would never end the others.
void finalize_at_exit(const Library& library) {
  static const Library mpi = library;
  static const pid_t owner = ::getpid();
  const auto finalize = [](int status, void* /*context*/) {
    try {
      if (status != 0 || ::getpid() != owner || mpi.says("MPI_Finalized")) return;
      mpi.call("MPI_Finalize");
    } catch (const Error&) {
      // mpirun reports the failure.
    }
  };
  ::on_exit(finalize, nullptr);
}

void initialize(const Library& library, bool wants_threads) {
  if (library.says("MPI_Finalized"))
    throw Error(ErrorKind::kSystem, "the program has finalised it");
  if (library.says("MPI_Initialized")) return;
  int provided = 0;
  library.call("MPI_Init_thread", static_cast<int*>(nullptr), static_cast<char***>(nullptr),
               wants_threads ? kThreadMultiple : kThreadSingle, &provided);
  finalize_at_exit(library);
}

}  // namespace

// Sends along a binary tree, since MPI_Bcast would also need the ranks that are not members.
Broadcast open_mpi_broadcast(const ForeignLaunch& launch, const std::vector<int>& members,
                             bool wants_threads) {
  const Library library;
  void* world = library.address_of("ompi_mpi_comm_world");
  void* byte = library.address_of("ompi_mpi_byte");
  initialize(library, wants_threads);
  int size = 0;
  library.call("MPI_Comm_size", world, &size);
  if (size != launch.size) {
    throw Error(ErrorKind::kSystem, "the library that was found does not belong to this mpirun");
  }
  const std::size_t own = std::ranges::find(members, launch.rank) - members.begin();
  return [=](std::string& bytes) {
    const auto send = [&](int to, const std::string& message) {
      library.call("MPI_Send", static_cast<const void*>(message.data()),
                   static_cast<int>(message.size()), byte, to, kTag, world);
    };
    const auto receive = [&](int from, std::size_t count) {
      std::string message(count, '\0');
      void* const no_status = nullptr;
      library.call("MPI_Recv", static_cast<void*>(message.data()), static_cast<int>(count), byte,
                   from, kTag, world, no_status);
      return message;
    };
    const KeyPair keys = KeyPair::generate();
    const std::string public_key = keys.public_key();
    if (own > 0) {
      const int parent = members[(own - 1) / 2];
      send(parent, public_key);
      const Secret shared = keys.agree_with(receive(parent, public_key.size()));
      bytes = shared.mask(receive(parent, bytes.size()));
    }
    for (const std::size_t child : {2 * own + 1, 2 * own + 2}) {
      if (child >= members.size()) break;
      const Secret shared = keys.agree_with(receive(members[child], public_key.size()));
      send(members[child], public_key);
      send(members[child], shared.mask(bytes));
    }
  };
}

}  // namespace hvd
