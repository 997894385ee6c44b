#include "node.h"

#include <string_view>

#include "fault.h"

namespace hvd::tf {
namespace {

template <typename Value>
Value read(Construction* construction, const char* name, Value value,
           void (*reader)(Construction*, const char*, Value*, TF_Status*)) {
  const Status status;
  if (api().has_attribute(construction, name, status.get())) {
    reader(construction, name, &value, status.get());
  }
  status.check();
  return value;
}

void read_string(Construction* construction, const char* name, std::string* value,
                 TF_Status* status) {
  std::int32_t items = 0;
  std::int32_t bytes = 0;
  api().measure_attribute(construction, name, &items, &bytes, status);
  if (api().code_of(status) != kOk) return;
  value->resize(bytes);
  api().read_string(construction, name, value->data(), value->size(), status);
}

// Removes scopes such as "_17", which inlining a loop or a branch adds from a counter of the whole
// graph. They differ between ranks as soon as one graph has an extra node, such as a summary.
std::string without_counters(std::string_view name) {
  std::string result;
  for (std::size_t end = name.find('/'); end != std::string_view::npos; end = name.find('/')) {
    const bool is_counter =
        end > 1 && name[0] == '_' && name.find_first_not_of("0123456789", 1) == end;
    if (!is_counter) result += name.substr(0, end + 1);
    name.remove_prefix(end + 1);
  }
  return result += name;
}

}  // namespace

Node::Node(Construction* construction, const char* op_type, bool is_on_gpu)
    : op_type_(op_type), is_on_gpu_(is_on_gpu) {
  options_.process_set = read(construction, "process_set_id", 0, api().read_int);
  options_.op = read<std::int32_t>(construction, "reduce_op", HVD_SUM, api().read_int);
  options_.prescale = read(construction, "prescale_factor", 1.0F, api().read_float);
  options_.postscale = read(construction, "postscale_factor", 1.0F, api().read_float);
  root_ = read(construction, "root_rank", 0, api().read_int);
  step_.layout = read(construction, "layout", 0, api().read_int);
  step_.complaint = read<std::string>(construction, "complaint", "", read_string);
  step_.key = read<std::int64_t>(construction, "replica_check", 0, api().read_long);

  const auto [text, length] = api().name_of(construction);
  const std::string_view name(text, length);
  // In graphs that Horovod saved, the broadcasts of variables have their op type as their name.
  if (name == op_type && !name.starts_with("HorovodBroadcastInplace")) return;
  const bool ignores_scope =
      read<unsigned char>(construction, "ignore_name_scope", 0, api().read_bool) != 0;
  name_ = ignores_scope ? std::string(name.substr(name.rfind('/') + 1)) : without_counters(name);
  has_stable_frames_ = name_ == name;  // A frame's id is a hash of such names.
}

void* Node::create(Construction* construction, const char* op_type, bool is_on_gpu) {
  Node* node = nullptr;
  if (const auto fault = fault_of([&] { node = new Node(construction, op_type, is_on_gpu); })) {
    api().fail_construction(construction, fault->to_status(op_type).get());
  }
  return node;
}

void Node::destroy(void* node) { delete static_cast<Node*>(node); }

std::string Node::name_for(Context* context) const {
  const std::uint64_t frame = api().frame_of(context);
  const std::int64_t iteration = api().iteration_of(context);
  if (is_eager() || frame == 0 || iteration < 0) return name_;
  const std::string loop = has_stable_frames_ ? " of loop " + std::to_string(frame) : "";
  return name_ + " in iteration " + std::to_string(iteration) + loop;
}

// Allocates a temporary to find the device, since the node's own tensors may be empty and have no
// address.
std::int32_t Node::find_gpu(Context* context) {
  std::int32_t gpu = gpu_.load(std::memory_order_relaxed);
  if (gpu >= 0) return gpu;
  const Status status;
  AllocatorAttributes attributes;
  const Owned<TF_Tensor> probe(
      api().allocate_temporary(context, kInt32, nullptr, 0, &attributes, status.get()));
  status.check();
  if (hvd_gpu_find_device(api().data_of(probe.get()), &gpu) != HVD_OK) {
    throw Fault(kFailedPrecondition,
                std::string(hvd_last_error()) +
                    ". Set HOROVOD_TF_GPU_STAGING=1 to have TensorFlow copy tensors to the host");
  }
  gpu_.store(gpu, std::memory_order_relaxed);
  return gpu;
}

}  // namespace hvd::tf
