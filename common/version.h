// The version that users see.
#pragma once

namespace hvd {

// The Horovod release whose interface we keep, then our own: "0.28.1+roundel.X.Y.Z".
const char* version();

}  // namespace hvd
