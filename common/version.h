// The version that users see.
#pragma once

namespace hvd {

// The Horovod release whose interface we implement, then our own version: "0.28.1+roundel.X.Y.Z".
const char* version();

}  // namespace hvd
