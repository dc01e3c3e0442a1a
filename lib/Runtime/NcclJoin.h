// The ways in which ranks on GPUs find each other.

#ifndef MOE_RUNTIME_NCCLJOIN_H
#define MOE_RUNTIME_NCCLJOIN_H

#include "Transport.h"

#include <memory>

namespace moe::runtime {

/// Joins the processes that a launcher has started, or else this one alone.
std::unique_ptr<Transport> joinOverNccl(double timeout);

/// Joins the ranks of a caller's ncclComm_t.
std::unique_ptr<Transport> joinRanksOfNccl(void *comm, double timeout);

} // namespace moe::runtime

#endif // MOE_RUNTIME_NCCLJOIN_H
