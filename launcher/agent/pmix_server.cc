#include "launcher/agent/pmix_server.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <fmt/format.h>
#include <pmix.h>
#include <pmix_common.h>
#include <pmix_server.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <deque>
#include <future>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "common/error.h"
#include "launcher/agent/mpi_variables.h"
#include "launcher/agent/protocol.h"
#include "launcher/plan/layout.h"
#include "launcher/system/event_loop.h"
#include "net/channel.h"

namespace hvd::launcher {
namespace {

// ---- Describes an MPI world, and one host's part of it, in PMIx's data structures.

// An array of pmix_info_t that owns the data that they point to. PMIx's own macros for this would
// require linking the library.
class PmixInfos {
 public:
  PmixInfos() = default;
  PmixInfos(PmixInfos&&) = default;
  PmixInfos(const PmixInfos&) = delete;

  void add_flag(const char* key, bool value);
  void add_short(const char* key, int value);
  void add_number(const char* key, int value);
  void add_rank(const char* key, int value);
  void add_text(const char* key, std::string value);
  void add_array(const char* key, PmixInfos items);

  pmix_info_t* data() { return infos_.data(); }
  std::size_t size() const { return infos_.size(); }

 private:
  pmix_value_t& add(const char* key, pmix_data_type_t type);

  std::vector<pmix_info_t> infos_;
  std::list<std::string> texts_;
  std::list<PmixInfos> items_;
  std::list<pmix_data_array_t> arrays_;
};

pmix_value_t& PmixInfos::add(const char* key, pmix_data_type_t type) {
  pmix_info_t& info = infos_.emplace_back();
  std::string_view(key).copy(info.key, PMIX_MAX_KEYLEN);
  info.value.type = type;
  return info.value;
}

void PmixInfos::add_flag(const char* key, bool value) { add(key, PMIX_BOOL).data.flag = value; }

void PmixInfos::add_short(const char* key, int value) {
  add(key, PMIX_UINT16).data.uint16 = static_cast<std::uint16_t>(value);
}

void PmixInfos::add_number(const char* key, int value) {
  add(key, PMIX_UINT32).data.uint32 = static_cast<std::uint32_t>(value);
}

void PmixInfos::add_rank(const char* key, int value) {
  add(key, PMIX_PROC_RANK).data.rank = static_cast<pmix_rank_t>(value);
}

void PmixInfos::add_text(const char* key, std::string value) {
  add(key, PMIX_STRING).data.string = texts_.emplace_back(std::move(value)).data();
}

void PmixInfos::add_array(const char* key, PmixInfos items) {
  PmixInfos& kept = items_.emplace_back(std::move(items));
  arrays_.push_back({.type = PMIX_INFO, .size = kept.size(), .array = kept.data()});
  add(key, PMIX_DATA_ARRAY).data.darray = &arrays_.back();
}

// `directory` is for the files of Open MPI's session.
PmixInfos describe_to_pmix(const MpiWorld& world, const HostLayout& host,
                           const std::string& directory) {
  PmixInfos job;
  for (const char* key : {PMIX_UNIV_SIZE, PMIX_JOB_SIZE, PMIX_MAX_PROCS}) {
    job.add_number(key, world.size());
  }
  job.add_number(PMIX_NUM_NODES, static_cast<int>(world.hosts.size()));
  job.add_number(PMIX_JOB_NUM_APPS, 1);
  job.add_number(PMIX_APPNUM, 0);
  job.add_text(PMIX_TMPDIR, directory);
  job.add_text(PMIX_NSDIR, directory + "/session");
  job.add_flag(PMIX_TDIR_RMCLEAN, true);

  std::vector<int> neighbours;
  neighbours.reserve(host.ranks.size());
  for (const Placement& place : host.ranks) neighbours.push_back(place.rank);
  job.add_text(PMIX_LOCAL_PEERS, fmt::format("{}", fmt::join(neighbours, ",")));
  job.add_number(PMIX_LOCAL_SIZE, static_cast<int>(neighbours.size()));
  job.add_rank(PMIX_LOCALLDR, neighbours.front());

  int rank = 0;
  for (int node = 0; const MpiWorld::Host& each : world.hosts) {
    for (int local_rank = 0; local_rank < each.size; ++local_rank, ++rank) {
      PmixInfos process;
      process.add_rank(PMIX_RANK, rank);
      process.add_rank(PMIX_GLOBAL_RANK, rank);
      process.add_rank(PMIX_APP_RANK, rank);
      process.add_number(PMIX_APPNUM, 0);
      process.add_short(PMIX_LOCAL_RANK, local_rank);
      process.add_short(PMIX_NODE_RANK, local_rank);
      process.add_number(PMIX_NODEID, node);
      process.add_text(PMIX_HOSTNAME, each.name);
      job.add_array(PMIX_PROC_DATA, std::move(process));
    }
    ++node;
  }
  return job;
}

class Library {
 public:
  explicit Library(const std::string& name)
      // Loaded globally, since its plug-ins need its symbols.
      : name_(name), handle_(::dlopen(name.c_str(), RTLD_NOW | RTLD_GLOBAL)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps it per thread.
    if (handle_ == nullptr) throw Error(ErrorKind::kSystem, ::dlerror());
  }

  template <typename Function, typename... Arguments>
  void call(const char* function, Arguments... arguments) const {
    check(function, find<Function>(function)(arguments...));
  }

  // For a function whose last arguments are a callback, which old versions of PMIx require.
  template <typename Function, typename... Arguments>
  void call_and_wait(const char* function, Arguments... arguments) const {
    using Promise = std::promise<pmix_status_t>;
    auto promise = std::make_unique<Promise>();
    std::future<pmix_status_t> result = promise->get_future();
    const pmix_op_cbfunc_t keep = [](pmix_status_t status, void* context) {
      std::unique_ptr<Promise>(static_cast<Promise*>(context))->set_value(status);
    };
    const pmix_status_t status = find<Function>(function)(arguments..., keep, promise.get());
    if (status != PMIX_SUCCESS) return check(function, status);
    static_cast<void>(promise.release());  // NOLINT(bugprone-unused-return-value): `keep` owns it.
    check(function, result.get());
  }

 private:
  template <typename Function>
  Function* find(const char* function) const {
    if (void* address = ::dlsym(handle_, function)) return reinterpret_cast<Function*>(address);
    throw Error(ErrorKind::kSystem, fmt::format("{} has no {}", name_, function));
  }

  void check(const char* function, pmix_status_t status) const {
    if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED) return;
    throw Error(ErrorKind::kSystem,
                fmt::format("{} of {} failed: {}", function, name_,
                            find<decltype(PMIx_Error_string)>("PMIx_Error_string")(status)));
  }

  std::string name_;
  void* handle_;
};

pmix_proc_t name_process(const std::string& world, int rank) {
  pmix_proc_t process{.rank = static_cast<pmix_rank_t>(rank)};
  world.copy(process.nspace, PMIX_MAX_NSLEN);
  return process;
}

// libpmix calls the static functions on its own thread and passes no context, so they use
// `instance`.
class Server {
 public:
  Server(std::string library, std::string directory)
      : library_name_(std::move(library)),
        directory_(std::move(directory)),
        agent_(loop_.context(), input_.duplicate(), kMaxAgentFrame,
               {.on_frame = [this](std::string_view frame) { obey(decode_order(frame)); },
                .on_close = [this](const std::string& /*reason*/) { loop_.stop(); }}) {
    instance = this;
  }

  // Finalizing removes the files that ranks have registered, such as their shared memory.
  void run() {
    loop_.run();
    if (is_serving_) library_->call<decltype(PMIx_server_finalize)>("PMIx_server_finalize");
  }

 private:
  struct Fence {
    pmix_modex_cbfunc_t finish;
    void* context;
  };

  void obey(const Order& order) {
    if (const auto* release = std::get_if<order::MpiRelease>(&order)) return finish_fence(*release);
    try {
      const auto& start = std::get<order::Start>(order);
      serve(start.mpi_world, start.host);
      const pmix_proc_t first = name_process(start.mpi_world.name, start.host.ranks.front().rank);
      agent_.send(encode(report::Ready{find_port(first)}));
    } catch (const Error& error) {
      agent_.send(encode(report::Ready{.error = error.what()}));
    }
  }

  void serve(const MpiWorld& world, const HostLayout& host) {
    size_ = world.size();
    local_size_ = static_cast<int>(host.ranks.size());
    library_.emplace(library_name_);
    PmixInfos settings;
    settings.add_text(PMIX_SERVER_NSPACE, kPmixServerName);
    settings.add_rank(PMIX_SERVER_RANK, 0);
    settings.add_text(PMIX_HOSTNAME, host.name);
    settings.add_text(PMIX_SERVER_TMPDIR, directory_);
    settings.add_text(PMIX_SYSTEM_TMPDIR, directory_);
    settings.add_flag(PMIX_TCP_DISABLE_IPV6, true);
    library_->call<decltype(PMIx_server_init)>("PMIx_server_init", &module_.known, settings.data(),
                                               settings.size());
    is_serving_ = true;
    PmixInfos job = describe_to_pmix(world, host, directory_);
    const pmix_proc_t any = name_process(world.name, 0);
    library_->call_and_wait<decltype(PMIx_server_register_nspace)>(
        "PMIx_server_register_nspace", &any.nspace[0], local_size_, job.data(), job.size());
    for (const Placement& place : host.ranks) {
      const pmix_proc_t client = name_process(world.name, place.rank);
      library_->call_and_wait<decltype(PMIx_server_register_client)>(
          "PMIx_server_register_client", &client, ::geteuid(), ::getegid(), nullptr);
    }
  }

  // libpmix reveals its port only in the environment that it prepares for a client.
  std::string find_port(const pmix_proc_t& client) const {
    char** variables = nullptr;
    library_->call<decltype(PMIx_server_setup_fork)>("PMIx_server_setup_fork", &client, &variables);
    constexpr std::string_view kLoopback = "tcp4://127.0.0.1:";
    for (; variables != nullptr && *variables != nullptr; ++variables) {
      const std::string_view variable(*variables);
      const std::size_t address = variable.find(kLoopback);
      if (variable.starts_with("PMIX_SERVER_URI") && address != std::string_view::npos) {
        return std::string(variable.substr(address + kLoopback.size()));
      }
    }
    throw Error(ErrorKind::kSystem, library_name_ + " does not listen on 127.0.0.1");
  }

  void finish_fence(const order::MpiRelease& release) {
    if (fences_.empty()) return;
    const Fence fence = fences_.front();
    fences_.pop_front();
    auto* data = new std::string(release.data);
    fence.finish(
        PMIX_SUCCESS, data->data(), data->size(), fence.context,
        [](void* owner) { delete static_cast<std::string*>(owner); }, data);
  }

  // The rank may continue only after the report has been sent.
  static pmix_status_t on_finalize(const pmix_proc_t* process, void* /*object*/,
                                   pmix_op_cbfunc_t go_on, void* context) {
    instance->post_([rank = static_cast<int>(process->rank), go_on, context] {
      instance->agent_.send(encode(report::MpiFinalized{rank}));
      if (go_on != nullptr) go_on(PMIX_SUCCESS, context);
    });
    return PMIX_SUCCESS;
  }

  // The rank gets no answer: the agent kills it.
  static pmix_status_t on_abort(const pmix_proc_t* process, void* /*object*/, int status,
                                const char* /*message*/, pmix_proc_t* /*victims*/,
                                std::size_t /*victim_count*/, pmix_op_cbfunc_t /*go_on*/,
                                void* /*context*/) {
    instance->post_([aborted = report::MpiAborted{static_cast<int>(process->rank), status & 0xff}] {
      instance->agent_.send(encode(aborted));
    });
    return PMIX_SUCCESS;
  }

  // Called when all of this host's ranks have entered the fence.
  static pmix_status_t on_fence(const pmix_proc_t* members, std::size_t member_count,
                                const pmix_info_t* /*options*/, std::size_t /*option_count*/,
                                char* data, std::size_t size, pmix_modex_cbfunc_t finish,
                                void* context) {
    if (members->rank != PMIX_RANK_WILDCARD && std::cmp_not_equal(member_count, instance->size_)) {
      return PMIX_ERR_NOT_SUPPORTED;
    }
    instance->post_([bytes = std::string(data, size), finish, context] {
      instance->fences_.push_back({finish, context});
      instance->agent_.send(encode(report::MpiFence{instance->local_size_, bytes}));
    });
    return PMIX_SUCCESS;
  }

  // Without this function, libpmix also refuses the clean-up requests that it handles itself.
  static pmix_status_t on_job_control(const pmix_proc_t* /*process*/,
                                      const pmix_proc_t* /*targets*/, std::size_t /*target_count*/,
                                      const pmix_info_t* /*orders*/, std::size_t /*order_count*/,
                                      pmix_info_cbfunc_t /*go_on*/, void* /*context*/) {
    return PMIX_ERR_NOT_SUPPORTED;
  }

  static inline Server* instance = nullptr;

  // Padded with null pointers, since a newer libpmix reads a longer table.
  struct {
    pmix_server_module_t known{.client_finalized = on_finalize,
                               .abort = on_abort,
                               .fence_nb = on_fence,
                               .job_control = on_job_control};
    std::array<void*, 32> unknown{};
  } module_;
  std::string library_name_;
  std::string directory_;
  Descriptor input_{STDIN_FILENO};  // Closed last, which tells the agent that clean-up is done.
  EventLoop loop_;
  EventLoop::Poster post_ = loop_.poster();
  Channel agent_;
  std::optional<Library> library_;
  std::deque<Fence> fences_;
  int size_ = 0;
  int local_size_ = 0;
  bool is_serving_ = false;
};

}  // namespace

int pmix_main(const std::vector<std::string>& arguments) {
  ::prctl(PR_SET_NAME, kPmixProcessName);
  Server(arguments.at(0), arguments.at(1)).run();
  return 0;
}

}  // namespace hvd::launcher
