#include "runtime/gpu/gpu_context.h"

#include <fmt/core.h>

#include <map>
#include <thread>
#include <utility>

namespace hvd {
namespace {

// The driver has no wait with a deadline, so we poll: first by spinning, and then with sleeps that
// are short compared with a training step.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr std::chrono::microseconds kSleep{50};

}  // namespace

GpuContext::GpuContext(const Settings& settings, int rank, Session* session)
    : settings_(settings),
      gpus_(settings.gpus ? settings.gpus : std::make_shared<Gpus>()),
      rank_(rank),
      session_(session),
      order_(rank),
      communicators_(
          [session](const std::string& cause) {
            if (session != nullptr) session->report_failure(cause);
          },
          session == nullptr ? std::chrono::seconds(0) : Session::kRootCauseWait),
      watchdog_(rank, [this](const Error& fault) { fail(fault); }) {}

std::shared_ptr<GpuUse> GpuContext::use(int device, cuda::Stream stream) {
  Gpu& gpu = gpus_->open(device);
  if (gpu.is_capturing(stream)) {
    throw Error(ErrorKind::kInvalidArgument,
                "its stream is being captured into a CUDA graph, which cannot hold the operation. "
                "Call it outside the graph");
  }
  auto use = std::make_shared<GpuUse>(gpu, stream);
  const std::scoped_lock lock(mutex_);
  used_.insert(last_used_ = &gpu);
  return use;
}

Gpu* GpuContext::last_used() {
  const std::scoped_lock lock(mutex_);
  return last_used_;
}

GpuProfile GpuContext::profile_of(Gpu& gpu) {
  const Gpus::Nccl& nccl = gpus_->nccl();
  if (!nccl.api) return {.rank = rank_, .nccl_finding = nccl.finding};
  return {rank_, gpus_->identity_of(gpu), nccl.api->version, nccl.finding, gpu.load_kernels()};
}

std::string GpuContext::find_nccl_obstacle(std::span<const GpuProfile> profiles) {
  const GpuProfile& first = profiles.front();
  std::map<std::string, int> rank_on;
  std::string objection;
  for (const GpuProfile& profile : profiles) {
    const auto [other, is_new] = rank_on.emplace(profile.identity, profile.rank);
    if (profile.nccl_version == 0) {
      objection =
          fmt::format("{} has no usable NCCL: {}", describe(profile.rank), profile.nccl_finding);
    } else if (profile.nccl_version != first.nccl_version) {
      objection = fmt::format("{} has NCCL {}, but {} has {}", describe(first.rank),
                              first.nccl_finding, describe(profile.rank), profile.nccl_finding);
    } else if (!is_new) {
      objection = fmt::format(
          "{} and {} share a GPU, which NCCL does not allow. If there are enough, give each its "
          "own, as by torch.cuda.set_device(hvd.local_rank())",
          describe(other->second), describe(profile.rank));
    }
    if (!objection.empty()) break;
  }
  if (objection.empty()) {
    settings_.log_verbose(first.rank == rank_, "GPU tensors go through NCCL " + first.nccl_finding);
  } else {
    give_notice(profiles,
                "GPU tensors are staged through host memory, which is slow, because " + objection);
  }
  return objection;
}

bool GpuContext::have_kernels(std::span<const GpuProfile> profiles) {
  for (const GpuProfile& profile : profiles) {
    if (profile.kernel_refusal.empty()) continue;
    give_notice(profiles, fmt::format("GPU tensors are fused by copies, and staged through host "
                                      "memory where they need scaling, because {} lacks our "
                                      "kernels: {}",
                                      describe(profile.rank), profile.kernel_refusal));
    return false;
  }
  return true;
}

std::shared_ptr<Communicator> GpuContext::connect(int owner, const Gpu& gpu,
                                                  const nccl::UniqueId& id, int rank, int size) {
  return communicators_.connect(owner, gpus_->nccl().api.value(), gpu, id, rank, size);
}

nccl::UniqueId GpuContext::make_id(const Gpu& gpu) {
  return Communicator::make_id(gpus_->nccl().api.value(), gpu);
}

void GpuContext::launch(int process_set, Wait wait, GpuStream* stream,
                        std::span<GpuUse* const> uses, const std::function<void()>& work) {
  const auto launch = std::make_shared<GpuLaunch>(stream == nullptr ? nullptr : &stream->gpu());
  watchdog_.watch(process_set, std::move(wait), launch);
  launch->run(stream, uses, work);
}

bool GpuContext::await(const GpuUse& use, Deadline deadline) {
  if (settings_.completes_on_stream || use.launch() == nullptr) return true;
  const Deadline spin = Deadline::after(kSpinTime);
  try {
    while (!communicators_.is_aborted() && !use.launch()->has_finished()) {
      if (deadline.has_passed()) return false;
      spin.has_passed() ? std::this_thread::sleep_for(kSleep) : std::this_thread::yield();
    }
  } catch (const Error& fault) {
    fail(fault);
  }
  return true;
}

void GpuContext::conclude(const GpuUse& use) {
  if (settings_.completes_on_stream) return use.hold_back_caller();
  if (use.launch() == nullptr || use.launch()->is_sound) return;
  // Check for a failure only if the operation is old enough that a peer could have aborted it.
  if (use.age() >= Communicators::kAbortDelay / 2 && session_ != nullptr) session_->catch_up();
  if (communicators_.is_aborted()) {
    use.hold_back_caller();
    communicators_.throw_if_aborted();
  }
  use.launch()->is_sound = true;
}

// Only an abort ends a kernel before its work is done, and the failure is raised before the abort.
void GpuContext::synchronize() {
  const std::set<Gpu*> gpus = used_gpus();
  if (gpus.empty()) return;
  for (Gpu* gpu : gpus) gpu->drain();
  if (session_ != nullptr) session_->catch_up();
  communicators_.throw_if_aborted();
}

// After a clean departure, the work that the rank had agreed to still runs.
void GpuContext::on_generation_end(const GenerationEnd& ending) {
  if (!ending.progress) communicators_.abort(ending.error);
}

void GpuContext::drain() noexcept {
  try {
    for (Gpu* gpu : used_gpus()) gpu->drain();
  } catch (const std::exception& fault) {
    // For example after a device-side assert. Our kernels will never run, and the peers' kernels
    // wait for them.
    fail(Error(ErrorKind::kSystem, fault.what()));
  }
}

void GpuContext::fail(const Error& fault) {
  if (session_ != nullptr) session_->report_failure(fault.what());
  communicators_.abort(Error(ErrorKind::kJobFailed, std::string("this rank ") + fault.what()));
}

std::set<Gpu*> GpuContext::used_gpus() {
  const std::scoped_lock lock(mutex_);
  return used_;
}

void GpuContext::give_notice(std::span<const GpuProfile> profiles, const std::string& text) {
  if (profiles.front().rank == rank_ && gpus_->claim_notice()) {
    settings_.log().write(LogLevel::kWarning, text);
  }
}

std::string GpuContext::describe(int rank) const {
  return session_ == nullptr ? "this process" : session_->describe(rank);
}

}  // namespace hvd
