#include "runtime/bootstrap/open_mpi.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "common/error.h"

namespace hvd {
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
    const auto count = static_cast<int>(bytes.size());
    void* const no_status = nullptr;
    if (own > 0) {
      library.call("MPI_Recv", static_cast<void*>(bytes.data()), count, byte,
                   members[(own - 1) / 2], kTag, world, no_status);
    }
    for (const std::size_t child : {2 * own + 1, 2 * own + 2}) {
      if (child >= members.size()) break;
      library.call("MPI_Send", static_cast<const void*>(bytes.data()), count, byte, members[child],
                   kTag, world);
    }
  };
}

}  // namespace hvd
