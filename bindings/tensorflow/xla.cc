#include "xla.h"

#include <locale>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "call.h"
#include "step.h"

namespace hvd::tf {
namespace {

// XlaCustomCallStatus. Old versions do not export the function that sets it.
struct CallStatus {
  std::optional<std::string> failure;
};

std::istringstream read_configuration(const char* configuration, std::size_t length) {
  std::istringstream text({configuration, length});
  text.imbue(std::locale::classic());
  text.exceptions(std::ios::failbit);
  return text;
}

class Allreduce {
 public:
  Allreduce(const char* configuration, std::size_t length) {
    std::istringstream text = read_configuration(configuration, length);
    std::size_t count = 0;
    text >> options_.process_set >> options_.op >> options_.prescale >> options_.postscale >> count;
    for (std::size_t index = 0; index < count; ++index) {
      DataType type = 0;
      std::int32_t ndim = 0;
      text >> type >> ndim;
      std::vector<std::int64_t>& shape = shapes_.emplace_back(ndim);
      for (std::int64_t& extent : shape) text >> extent;
      tensors_.push_back({.shape = shape.data(), .ndim = ndim, .dtype = library_type_of(type)});
    }
    std::getline(text >> std::ws, name_);
  }

  std::size_t count() const { return tensors_.size(); }

  void move_to_gpu(std::int32_t device, void* stream) {
    for (hvd_tensor& tensor : tensors_) {
      tensor.device_type = HVD_DEVICE_CUDA;
      tensor.device_index = device;
      tensor.stream = stream;
    }
  }

  void run(const void* const* inputs, void* const* outputs) {
    for (std::size_t index = 0; index < count(); ++index) {
      tensors_[index].input = inputs[index];
      tensors_[index].output = outputs[index];
    }
    options_.name = name_.c_str();
    check(hvd_allreduce(tensors_.data(), count(), &options_, nullptr));
  }

 private:
  hvd_options options_ = HVD_OPTIONS_INIT;
  std::string name_;
  std::vector<std::vector<std::int64_t>> shapes_;
  std::vector<hvd_tensor> tensors_;
};

template <typename Action>
void report(CallStatus* status, Action action) {
  if (const auto fault = fault_of(action)) {
    status->failure = std::string("A compiled allreduce failed: ") + fault->what();
  }
}

void run_on_cpu(void** outputs, const void** inputs, const char* configuration, std::size_t length,
                CallStatus* status) {
  report(status, [&] { Allreduce(configuration, length).run(inputs, outputs); });
}

void run_on_gpu(void* stream, void** buffers, const char* configuration, std::size_t length,
                CallStatus* status) {
  report(status, [&] {
    Allreduce allreduce(configuration, length);
    const void* token = buffers[allreduce.count()];
    std::int32_t device = 0;
    check(hvd_gpu_find_device(token, &device));
    allreduce.move_to_gpu(device, stream);
    allreduce.run(buffers, buffers + allreduce.count() + 1);
  });
}

// The header is in host memory, so one function serves both devices.
void run_step(void* /*outputs_or_stream*/, void* /*buffers*/, const char* configuration,
              std::size_t length, CallStatus* status) {
  report(status, [&] {
    std::istringstream text = read_configuration(configuration, length);
    hvd_options options = HVD_OPTIONS_INIT;
    std::int32_t layout = 0;
    std::string name;
    std::getline(text >> options.process_set >> layout >> std::ws, name);
    options.name = name.c_str();
    hvd_report_step(std::hash<std::string>()(name));
    StepHeader header(layout, false);
    options.op = HVD_SUM;
    const hvd_status outcome = header.reduce({}, options, nullptr);
    check_step(outcome, std::string(configuration, length).substr(text.tellg()));
    check(outcome);
  });
}

}  // namespace

// These two functions of its C++ registry are the only way that every version of TensorFlow has.
bool register_custom_calls() {
  using Global = void* (*)();
  using Register = void (*)(void*, const std::string&, void*, const std::string&);
  const auto global =
      reinterpret_cast<Global>(find_symbol("_ZN3xla24CustomCallTargetRegistry6GlobalEv"));
  const auto add = reinterpret_cast<Register>(find_symbol(
      "_ZN3xla24CustomCallTargetRegistry8RegisterERKNSt7__cxx1112basic_stringIcSt11char_"
      "traitsIcESaIcEEEPvS8_"));
  if (global == nullptr || add == nullptr) return false;
  add(global(), "horovod_allreduce", reinterpret_cast<void*>(run_on_cpu), "Host");
  add(global(), "horovod_allreduce", reinterpret_cast<void*>(run_on_gpu), "CUDA");
  for (const char* platform : {"Host", "CUDA"}) {
    add(global(), "horovod_step", reinterpret_cast<void*>(run_step), platform);
  }
  return true;
}

}  // namespace hvd::tf
