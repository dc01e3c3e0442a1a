// Counts what the process allocates with `new`, the runtime included.

#ifndef MOE_TEST_RUNTIME_ALLOCATIONS_H
#define MOE_TEST_RUNTIME_ALLOCATIONS_H

#include <atomic>

namespace moe::test {
extern std::atomic<int> allocations;
} // namespace moe::test

#endif // MOE_TEST_RUNTIME_ALLOCATIONS_H
