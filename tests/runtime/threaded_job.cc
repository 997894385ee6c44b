#include "threaded_job.h"

#include <catch2/catch.hpp>
#include <utility>

#include "runtime/engine/executor.h"

namespace hvd::testing {

Settings settings_for(const LocalJob& job, int rank, int size, const Setup& setup) {
  return {.rank = rank,
          .size = size,
          .host = setup.spans_hosts && rank == 0 ? "other" : "localhost",
          .rendezvous = job.address(),
          .tuning = setup.tuning};
}

Setup any_backend() {
  return GENERATE(Setup{}, Setup{.tuning = {false}}, Setup{.spans_hosts = true});
}

void run_job(int size, const Setup& setup, const std::function<void(Runtime&, int rank)>& body) {
  const LocalJob job(size);
  run_ranks(size, [&](int rank) {
    Runtime runtime(settings_for(job, rank, size, setup));
    body(runtime, rank);
  });
}

Exchange::Exchange(Runtime& runtime, Collective kind, const std::string& name, Values input)
    : queue_(&runtime.engine()), input_(std::move(input)), output_(input_.size()) {
  operation_.description = {.name = name, .kind = kind};
  if (kind == Collective::kBarrier || kind == Collective::kJoin) return;
  if (kind == Collective::kReducescatter) {
    output_.resize(share_of_rows(input_.size(), runtime.layout().rank, runtime.layout().size).size);
  }
  operation_.description.tensors = {{DataType::kInt32, {std::ssize(input_)}}};
  operation_.buffers = {{.input = reinterpret_cast<const std::byte*>(input_.data()),
                         .output = reinterpret_cast<std::byte*>(output_.data()),
                         .bytes = input_.size() * sizeof(std::int32_t),
                         .row_bytes = sizeof(std::int32_t)}};
  operation_.allocate = [this](std::size_t /*tensor*/, std::span<const std::int64_t> shape,
                               std::size_t /*bytes*/) {
    output_.resize(shape.front());
    return output_.data();
  };
}

Exchange::~Exchange() {
  if (is_started_) wait(Deadline::never());
}

Exchange& Exchange::start() {
  queue_->submit(operation_);
  is_started_ = true;
  return *this;
}

const Values& Exchange::result() {
  if (!is_started_) {
    operation_.is_blocking = true;
    start();
  }
  wait(Deadline::never());
  if (operation_.error) throw Error(*operation_.error);
  return output_;
}

std::int32_t sum(Runtime& runtime, std::int32_t value, const std::string& name) {
  return Exchange(runtime, Collective::kAllreduce, name, {value}).result().front();
}

void expect_error(const std::function<void()>& action, ErrorKind kind, std::string_view words) {
  const Error error = error_of(action);
  const std::string message = error.what();
  expect(error.kind() == kind && message.find(words) != std::string::npos,
         "expected an error with '" + std::string(words) + "', but got: " + message);
}

}  // namespace hvd::testing
