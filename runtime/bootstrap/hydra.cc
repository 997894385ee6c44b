#include "runtime/bootstrap/hydra.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <span>
#include <utility>

#include "common/variables.h"
#include "rendezvous/dial.h"

namespace hvd {
namespace {

// In hexadecimal, a piece is still well within PMI's limit on the length of a value.
constexpr std::size_t kPieceBytes = 256;
constexpr std::chrono::seconds kGoodbyeLimit{5};

// 0 unless `fd` is an open socket.
ino_t identify_socket(int fd) {
  struct stat status{};
  return ::fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

class Connection {
 public:
  Connection(int fd, Patience patience)
      : socket_(Descriptor::checked(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "use PMI_FD")),
        patience_(std::move(patience)) {}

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
      throw Error(ErrorKind::kSystem, fmt::format("mpirun answered '{}'", answer));
    }
    const std::size_t value = name + field.size() + 2;
    return answer.substr(value, answer.find(' ', value) - value);
  }

 private:
  std::string read_line() const {
    std::string line;
    std::string bytes(2 * kPieceBytes, '\0');
    while (!line.ends_with('\n')) {
      await_socket(socket_, POLLIN, patience_);
      const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
      if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
      if (count <= 0) throw Error(ErrorKind::kSystem, "mpirun has closed PMI_FD");
      line.append(bytes, 0, count);
    }
    line.pop_back();
    return line;
  }

  Descriptor socket_;
  Patience patience_;
};

// A rank that has used PMI must finalize it, or Hydra kills the other ranks of its host. The
// program's own MPI_Finalize does that too, and closes the socket. A failing exit aborts the job,
// as MPI_Abort would.
void say_goodbye_at_exit(int fd) {
  static const int hydra_fd = fd;
  static const ino_t own_socket = identify_socket(fd);
  static const pid_t owner = ::getpid();
  const auto say_goodbye = [](int status, void* /*context*/) {
    try {
      if (::getpid() != owner || identify_socket(hydra_fd) != own_socket) return;
      const Connection hydra(hydra_fd, {Deadline::after(kGoodbyeLimit)});
      if (status == 0) {
        hydra.ask("cmd=finalize");
      } else {
        static_cast<void>(std::fflush(nullptr));  // The abort kills this process too.
        hydra.tell(fmt::format("cmd=abort exitcode={}", status));
      }
    } catch (const Error&) {
      // mpirun reports the failure.
    }
  };
  [[maybe_unused]] static const int once = ::on_exit(say_goodbye, nullptr);
}

void decode_hex(std::string_view digits, std::span<char> bytes) {
  if (digits.size() != 2 * bytes.size())
    throw Error(ErrorKind::kSystem, "mpirun cut a value short");
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    unsigned value = 0;
    std::from_chars(&digits[2 * index], &digits[2 * index] + 2, value, 16);
    bytes[index] = static_cast<char>(value);
  }
}

}  // namespace

Broadcast hydra_broadcast(const Environment& environment, int rank, int root,
                          const Patience& patience) {
  const auto fd = static_cast<int>(environment.integer("PMI_FD", 0, INT_MAX).value_or(-1));
  if (identify_socket(fd) == 0) throw Error(ErrorKind::kSystem, "PMI_FD names no open socket");
  const auto hydra = std::make_shared<Connection>(fd, patience);
  hydra->ask("cmd=init pmi_version=1 pmi_subversion=1");
  say_goodbye_at_exit(fd);
  const std::string store = hydra->ask("cmd=get_my_kvsname", "kvsname");

  return [=](std::string& bytes) {
    static int broadcasts = 0;  // A key can be set only once, so all ranks number the broadcasts.
    ++broadcasts;
    const auto for_each_piece = [&](auto use) {
      for (std::size_t start = 0; start < bytes.size(); start += kPieceBytes) {
        use(fmt::format("kvsname={} key=hvd-{}-{}-{}", store, broadcasts, root, start),
            std::span(bytes).subspan(start, std::min(kPieceBytes, bytes.size() - start)));
      }
    };
    if (rank == root) {
      for_each_piece([&](const std::string& place, std::span<char> piece) {
        hydra->ask(
            fmt::format("cmd=put {} value={:02x}", place, fmt::join(std::as_bytes(piece), "")));
      });
    }
    try {
      hydra->ask("cmd=barrier_in");
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      throw Error(ErrorKind::kJobFailed,
                  fmt::format("timed out waiting for every rank that mpirun started to call init; "
                              "it does not say which have not. To wait longer, raise {}",
                              variables::kStartTimeout));
    }
    for_each_piece([&](const std::string& place, std::span<char> piece) {
      decode_hex(hydra->ask("cmd=get " + place, "value"), piece);
    });
  };
}

}  // namespace hvd
