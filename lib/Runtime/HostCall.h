// Runs generated code on the CPU.

#ifndef MOE_RUNTIME_HOSTCALL_H
#define MOE_RUNTIME_HOSTCALL_H

#include "ActiveCall.h"
#include "moe-c/Runtime.h"

#include <memory_resource>

namespace moe::runtime {

/// Completes `call`, runs `entry`, and fails if a kernel met a fault.
void runOnHost(MoeAbiRun *entry, const ActiveCall &call,
               std::pmr::memory_resource *memory);

/// The same, and then reports the stages and the groups of messages.
void traceOnHost(MoeAbiRun *entry, const ActiveCall &call,
                 std::pmr::memory_resource *memory, MoeEventCallback *report,
                 void *context);

} // namespace moe::runtime

#endif // MOE_RUNTIME_HOSTCALL_H
