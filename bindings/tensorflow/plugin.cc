// The entry points that TensorFlow and horovod/tensorflow/library.py call.
#include <array>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "collectives.h"
#include "fault.h"
#include "node.h"
#include "old_versions.h"
#include "step.h"
#include "xla.h"

namespace hvd::tf {
namespace {

// ---- The ops' types, attributes, arguments and shapes.
//
// Saved graphs refer to these names, those of Horovod too. So none may change, and a new attribute
// needs a default.

using Shape = Owned<TF_ShapeHandle>;
using Specifications = std::vector<const char*>;

Shape vector_of_any_length(Inference* inference) {
  return Shape(api().vector_shape(inference, static_cast<std::size_t>(-1)));
}

bool is_ok(const TF_Status* status) { return api().code_of(status) == kOk; }

void copy_shape(Inference* inference, int index, TF_Status* status) {
  const Shape shape(api().new_shape());
  api().input_shape(inference, index, shape.get(), status);
  if (is_ok(status)) api().set_output_shape(inference, index, shape.get(), status);
}

void copy_shape_but_rows(Inference* inference, int index, TF_Status* status) {
  const Shape input(api().new_shape());
  const Shape checked(api().new_shape());
  const Shape row(api().new_shape());
  const Shape output(api().new_shape());
  const Shape rows = vector_of_any_length(inference);
  constexpr std::int64_t kEnd = std::numeric_limits<std::int64_t>::max();
  api().input_shape(inference, index, input.get(), status);
  if (is_ok(status)) api().require_rank(inference, input.get(), 1, checked.get(), status);
  if (is_ok(status)) api().slice_shape(inference, checked.get(), 1, kEnd, row.get(), status);
  if (is_ok(status)) api().join_shapes(inference, rows.get(), row.get(), output.get(), status);
  if (is_ok(status)) api().set_output_shape(inference, index, output.get(), status);
}

template <void (*kInfer)(Inference*, int, TF_Status*)>
void for_each_input(Inference* inference, TF_Status* status) {
  for (int index = 0; index < api().count_shapes(inference) && is_ok(status); ++index) {
    kInfer(inference, index, status);
  }
}

void alltoall_shapes(Inference* inference, TF_Status* status) {
  copy_shape_but_rows(inference, 0, status);
  if (is_ok(status)) {
    api().set_output_shape(inference, 1, vector_of_any_length(inference).get(), status);
  }
}

void scalar_shape(Inference* inference, TF_Status* status) {
  api().set_output_shape(inference, 0, Shape(api().scalar_shape(inference)).get(), status);
}

void step_shapes(Inference* inference, TF_Status* status) {
  for_each_input<copy_shape>(inference, status);
  if (!is_ok(status)) return;
  const auto last = static_cast<int>(api().count_shapes(inference));
  api().set_output_shape(inference, last, Shape(api().scalar_shape(inference)).get(), status);
}

void no_shapes(Inference* /*inference*/, TF_Status* /*status*/) {}

// Every op is stateful. TensorFlow would otherwise fold, merge or drop some on one rank alone.
void define(const char* op_type, std::initializer_list<Specifications> attributes,
            const Specifications& inputs, const Specifications& outputs, InferShapes infer) {
  Definition* definition = api().new_definition(op_type);
  for (const Specifications& some : attributes) {
    for (const char* attribute : some) api().add_attribute(definition, attribute);
  }
  for (const char* input : inputs) api().add_input(definition, input);
  for (const char* output : outputs) api().add_output(definition, output);
  api().set_stateful(definition, true);
  api().set_inference(definition, infer);
  const Status status;
  api().register_definition(definition, status.get());
  status.check();
}

void register_definitions() {
  const Specifications type{
      "T: {bool, int8, uint8, int16, uint16, int32, uint32, int64, uint64, float16, bfloat16, "
      "float32, float64, complex64, complex128}"};
  const Specifications reduction{"reduce_op: int", "prescale_factor: float = 1.0",
                                 "postscale_factor: float = 1.0"};
  const Specifications naming{"ignore_name_scope: bool = false"};
  const Specifications set{"process_set_id: int = 0"};
  const Specifications group{"num_tensors: int"};
  const Specifications root{"root_rank: int"};
  const Specifications variables{"num_variables: int", "variable_names: list(string)"};
  const Specifications one{"tensor: T"};
  const Specifications many{"tensors: num_tensors * T"};
  const Specifications result{"output: T"};
  const Specifications results{"outputs: num_tensors * T"};
  constexpr InferShapes kSame = for_each_input<copy_shape>;
  constexpr InferShapes kOtherRows = for_each_input<copy_shape_but_rows>;

  define("HorovodAllreduce", {type, reduction, naming, set}, one, {"sum: T"}, kSame);
  define("HorovodGroupedAllreduce", {type, reduction, naming, group, set}, many,
         {"sum: num_tensors * T"}, kSame);
  define("HorovodAllgather", {type, naming, set}, one, result, kOtherRows);
  define("HorovodGroupedAllgather", {type, naming, group, set}, many, results, kOtherRows);
  define("HorovodBroadcast", {type, root, naming, set}, one, result, kSame);
  define("HorovodBroadcastInplace", {type, root, set, variables},
         {"tensor_refs: Ref(num_variables * T)"}, {"output_refs: Ref(num_variables * T)"}, kSame);
  define("HorovodBroadcastInplaceResource", {root, set, variables},
         {"resources: num_variables * resource"}, {}, no_shapes);
  define("HorovodAlltoall", {type, naming, set}, {"tensor: T", "splits: int32"},
         {"output: T", "received_splits: int32"}, alltoall_shapes);
  define("HorovodReducescatter", {type, reduction, naming, set}, one, result, kOtherRows);
  define("HorovodGroupedReducescatter", {type, reduction, naming, group, set}, many, results,
         kOtherRows);
  define("HorovodJoin", {}, {}, {"output: int32"}, scalar_shape);
  const Specifications step{"T: list(type) >= 0", "layout: int", "complaint: string = ''",
                            "replica_check: int = 0"};
  define("HorovodStep", {step, reduction, naming, set}, {"tensors: T"},
         {"sums: T", "members: int32"}, step_shapes);
  define("HorovodSize", {set}, {}, {"size: int32"}, scalar_shape);
  define("HorovodProcessSetIncluded", {set}, {}, {"included: int32"}, scalar_shape);
  define("HorovodRank", {}, {}, {"rank: int32"}, scalar_shape);
  define("HorovodLocalRank", {}, {}, {"local_rank: int32"}, scalar_shape);
  define("HorovodLocalSize", {}, {}, {"local_size: int32"}, scalar_shape);
}

// ---- The kernels that return this process's rank and size while a graph runs.

constexpr std::int32_t kNotInitialized = -1;
constexpr std::int32_t kUnknownSet = -2;

template <std::int32_t hvd_layout::* kField>
std::int32_t read_layout(hvd_process_set /*set*/) {
  hvd_layout layout = HVD_LAYOUT_INIT;
  check(hvd_get_layout(&layout));
  return layout.*kField;
}

std::int32_t size_of(hvd_process_set set) {
  std::int32_t position = 0;
  std::int32_t size = 0;
  check(hvd_get_place_in_set(set, &position, &size));
  return size;
}

std::int32_t is_included_in(hvd_process_set set) {
  std::int32_t position = 0;
  std::int32_t size = 0;
  const hvd_status status = hvd_get_place_in_set(set, &position, &size);
  if (status == HVD_OK) return position < 0 ? 0 : 1;
  return status == HVD_ERROR_NOT_INITIALIZED ? kNotInitialized : kUnknownSet;
}

struct Query {
  const char* op_type;
  const char* output;
  std::int32_t (*answer)(hvd_process_set);
};

constexpr std::array kQueries{
    Query{"HorovodSize", "size", size_of},
    Query{"HorovodProcessSetIncluded", "included", is_included_in},
    Query{"HorovodRank", "rank", read_layout<&hvd_layout::rank>},
    Query{"HorovodLocalRank", "local_rank", read_layout<&hvd_layout::local_rank>},
    Query{"HorovodLocalSize", "local_size", read_layout<&hvd_layout::local_size>},
};

void answer(const Query& query, const Node& node, Context* context) {
  const auto fault = fault_of([&] {
    const std::int32_t value = query.answer(node.options().process_set);
    const Status status;
    const Owned<TF_Tensor> output(
        api().allocate_output(context, 0, kInt32, nullptr, 0, sizeof(value), status.get()));
    status.check();
    *static_cast<std::int32_t*>(api().data_of(output.get())) = value;
  });
  if (fault) api().fail(context, fault->to_status(query.op_type).get());
}

template <std::size_t kIndex>
void register_query(const char* device) {
  static constexpr const Query& kQuery = kQueries[kIndex];
  TF_KernelBuilder* builder = api().new_kernel(
      kQuery.op_type, device,
      [](Construction* it) { return Node::create(it, kQuery.op_type, false); },
      [](void* node, Context* context) { answer(kQuery, *static_cast<Node*>(node), context); },
      Node::destroy);
  api().keep_on_host(builder, kQuery.output);
  const Status status;
  api().register_kernel(kQuery.op_type, builder, status.get());
  status.check();
}

// `device` is "CPU" or "GPU". The answers are in host memory on both.
void register_queries(const char* device) {
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (register_query<kIndices>(device), ...);
  }(std::make_index_sequence<kQueries.size()>());
}

}  // namespace
}  // namespace hvd::tf

#define HVD_TF_EXPORT extern "C" __attribute__((visibility("default")))

namespace hvd::tf {
namespace {

// tf.load_op_library makes Python functions of the ops that are registered while it loads us.
const std::optional<Fault> kLoadFault = fault_of(register_definitions);

}  // namespace
}  // namespace hvd::tf

// Returns why this TensorFlow cannot be used, or null. Only the first call registers anything.
HVD_TF_EXPORT const char* hvd_tensorflow_register_kernels(int stages_gpu_tensors,
                                                          int minor_version) {
  using namespace hvd::tf;
  static const std::optional<Fault> fault = kLoadFault ? kLoadFault : fault_of([&] {
    if (api().new_async_kernel == nullptr) load_old_abi(minor_version);
    register_collectives(Placement::kCpu);
    register_collectives(stages_gpu_tensors != 0 ? Placement::kStagedGpu : Placement::kGpu);
    register_queries("CPU");
    register_queries("GPU");
  });
  return fault ? fault->what() : nullptr;
}

// Returns 0 if this TensorFlow's XLA cannot call us.
HVD_TF_EXPORT int hvd_tensorflow_register_custom_calls() {
  return hvd::tf::register_custom_calls() ? 1 : 0;
}

HVD_TF_EXPORT void hvd_tensorflow_set_replica_check(hvd::tf::ReplicaCheck check) {
  hvd::tf::set_replica_check(check);
}

// Returns 0 if the broadcasts in place cannot run in this TensorFlow.
HVD_TF_EXPORT int hvd_tensorflow_reaches_variables() {
  return hvd::tf::api().reaches_variables() ? 1 : 0;
}
