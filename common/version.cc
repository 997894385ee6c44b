#include "common/version.h"

namespace hvd {

const char* version() { return "0.28.1+roundel." ROUNDEL_VERSION; }

}  // namespace hvd
