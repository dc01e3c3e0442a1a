// Statuses for code that is built without exceptions.

#ifndef MOE_CAPI_STATUS_H
#define MOE_CAPI_STATUS_H

#include "moe-c/Runtime.h"

#include <string>

namespace moe {

/// A MoeInvalidArgument, which the runtime's functions read and destroy.
MoeStatus makeRefusal(std::string message);

} // namespace moe

#endif // MOE_CAPI_STATUS_H
