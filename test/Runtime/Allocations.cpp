// Replaces the global `new` with one that counts.

#include "Allocations.h"

#include <cstdlib>

std::atomic<int> moe::test::allocations;

void *operator new(size_t bytes) {
  ++moe::test::allocations;
  return malloc(bytes);
}
void operator delete(void *memory) noexcept { free(memory); }
void operator delete(void *memory, size_t) noexcept { free(memory); }
