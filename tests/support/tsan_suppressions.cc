// ThreadSanitizer suppressions. They are linked into the tests, so they also apply to manual runs.

// When a transfer is abandoned, Gloo's buffer waits on a reference count until Gloo's thread has
// let go of it. Debian's libgloo is not instrumented, so that order is invisible. These are the
// places where the thread holds such a reference. AddressSanitizer still checks them.
//
// That thread may then spin until its own stack of the access is forgotten, and nothing matches. So
// the place where we free an abandoned transfer's chunks is listed too.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:^gloo::transport::tcp::Pair::read()\n"
         "race:^gloo::transport::tcp::Pair::write(\n"
         "race:^gloo::transport::tcp::UnboundBuffer::handleRecvCompletion(\n"
         "race:^gloo::transport::tcp::UnboundBuffer::handleSendCompletion(\n"
         "race:^gloo::transport::tcp::UnboundBuffer::signalException(\n"
         "race:^hvd::ChunkPipeline::~ChunkPipeline()\n";
}
