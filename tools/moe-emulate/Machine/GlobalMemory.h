// Device memory, with exact bounds for every allocation.

#ifndef MOE_EMULATE_MACHINE_GLOBALMEMORY_H
#define MOE_EMULATE_MACHINE_GLOBALMEMORY_H

#include "Error.h"

#include <cstddef>
#include <vector>

namespace moe::emulator {

/// Fills memory with the poison pattern.
void fillWithPoison(std::byte *data, size_t size);

/// Each allocation has a 256 GiB slot of address space to itself, never reused
/// and beyond what the host can map. So an address names its allocation, even
/// when it is far out of bounds or stale, and the host cannot dereference it.
class GlobalMemory {
public:
  struct Allocation {
    uint64_t address = 0, size = 0;
    std::byte *data = nullptr; // Null once freed.

    bool contains(uint64_t first, uint64_t bytes) const {
      return data && bytes <= size && first - address <= size - bytes;
    }
  };

  /// The addresses of different GPUs are distinct.
  GlobalMemory(uint64_t capacity, unsigned gpu)
      : firstSlot(uint64_t(gpu + firstSpace) << (spaceBits - slotBits)),
        capacity(capacity) {}

  static bool isDeviceAddress(uint64_t address) {
    return address >> spaceBits >= firstSpace;
  }
  /// Says where a valid address is, in device or pinned memory.
  std::string describe(uint64_t address) const;

  /// Returns the address of poisoned memory, or throws std::bad_alloc.
  uint64_t allocate(uint64_t size);
  void free(uint64_t address);
  void freeAll();
  uint64_t getCapacity() const { return capacity; }
  uint64_t getFreeBytes() const { return capacity - used; }

  /// The allocation, live or freed, in whose slot `address` lies.
  const Allocation *find(uint64_t address) const {
    uint64_t index = (address >> slotBits) - firstSlot;
    return index < allocations.size() ? &allocations[index] : nullptr;
  }

  std::byte *access(uint64_t address, uint64_t size) const {
    const Allocation *allocation = find(address);
    if (!allocation || !allocation->contains(address, size))
      reportBadAccess(address, size);
    return allocation->data + (address - allocation->address);
  }

private:
  static constexpr unsigned slotBits = 38, spaceBits = 57, firstSpace = 8;

  [[noreturn]] void reportBadAccess(uint64_t address, uint64_t size) const;

  std::vector<Allocation> allocations;
  uint64_t firstSlot, capacity, used = 0;
};

} // namespace moe::emulator

#endif
