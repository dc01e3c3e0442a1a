// The calling thread's group.

#ifndef MOE_EMULATE_NCCL_GROUPS_H
#define MOE_EMULATE_NCCL_GROUPS_H

#include "Nccl/Communicator.h"

namespace moe::emulator::nccl {

/// Settles a communicator's job now, or at the end of the thread's group.
Result settleWithGroup(const Communicator::Pointer &communicator);

} // namespace moe::emulator::nccl

#endif
