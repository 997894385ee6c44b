// Gloo's own allreduce as a contender. horovodrun only starts its ranks.
//
// GLOO_FOLDER is an empty folder that all ranks see, and GLOO_ALGORITHM is "ring" or "bcube".
#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "contender.h"

namespace benchmark {
namespace {

const std::shared_ptr<gloo::rendezvous::Context>& context() {
  static const auto only = std::make_shared<gloo::rendezvous::Context>(
      std::stoi(variable("HOROVOD_RANK")), std::stoi(variable("HOROVOD_SIZE")));
  return only;
}

}  // namespace

Place join_job() {
  gloo::transport::tcp::attr attributes;
  attributes.iface = variable("GLOO_SOCKET_IFNAME");
  auto device = gloo::transport::tcp::CreateDevice(attributes);
  gloo::rendezvous::FileStore store(variable("GLOO_FOLDER"));
  context()->connectFullMesh(store, device);
  return {context()->rank, context()->size};
}

void run(Collective collective, std::span<float> input, std::span<float> output) {
  if (collective != Collective::kAllreduce || input.data() != output.data()) {
    throw std::runtime_error("only Gloo's allreduce in place is timed");
  }
  using Options = gloo::AllreduceOptions;
  static const auto algorithm =
      variable("GLOO_ALGORITHM") == "ring" ? Options::Algorithm::RING : Options::Algorithm::BCUBE;
  Options options(context());
  options.setAlgorithm(algorithm);
  options.setOutput(output.data(), output.size());
  options.setReduceFunction([](void* sum, const void* left, const void* right, std::size_t count) {
    gloo::sum<float>(sum, left, right, count);
  });
  gloo::allreduce(options);
}

void leave_job() {
  gloo::BarrierOptions options(context());
  gloo::barrier(options);
}

}  // namespace benchmark
