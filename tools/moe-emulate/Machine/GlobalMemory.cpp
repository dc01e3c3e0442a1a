// Allocates poisoned device memory and explains bad accesses.

#include "Machine/GlobalMemory.h"

#include "Ptx/Program.h"

#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

namespace moe::emulator {

/// Allocations of this size or more cost only the pages that are written.
static constexpr size_t lazyChunk = 8 << 20;

void fillWithPoison(std::byte *data, size_t size) {
  size_t whole = size / 4 * 4;
  for (size_t i = 0; i < whole; i += 4)
    std::memcpy(data + i, &poison, 4);
  for (size_t i = whole; i < size; ++i)
    data[i] = std::byte(poison >> (i % 4 * 8));
}

static std::byte *map(void *at, size_t size, int flags, int file) {
  void *data =
      mmap(at, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, file, 0);
  if (data == MAP_FAILED)
    throw std::bad_alloc();
  return static_cast<std::byte *>(data);
}

/// Maps one chunk of poison over and over, copy-on-write.
static std::byte *mapLazily(size_t size) {
  static const int poisonFile = [] {
    int file = memfd_create("poison", MFD_CLOEXEC);
    if (ftruncate(file, lazyChunk))
      throw std::bad_alloc();
    fillWithPoison(map(nullptr, lazyChunk, MAP_SHARED, file), lazyChunk);
    return file;
  }();
  std::byte *data = map(nullptr, size, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  for (size_t done = 0; done < size; done += lazyChunk)
    map(data + done, std::min(lazyChunk, size - done), MAP_PRIVATE | MAP_FIXED,
        poisonFile);
  return data;
}

uint64_t GlobalMemory::allocate(uint64_t size) {
  if (size > getFreeBytes() || allocations.size() >> (spaceBits - slotBits))
    throw std::bad_alloc();
  std::byte *data = size >= lazyChunk ? mapLazily(size) : new std::byte[size];
  if (size < lazyChunk)
    fillWithPoison(data, size);
  // Aligned no better than CUDA promises, and just below a multiple of 2^32 so
  // that address arithmetic which drops a carry goes wrong.
  constexpr uint64_t offsetInSlot = (uint64_t(1) << 36) - 256;
  uint64_t slot = firstSlot + allocations.size();
  allocations.push_back({(slot << slotBits) + offsetInSlot, size, data});
  used += size;
  return allocations.back().address;
}

void GlobalMemory::free(uint64_t address) {
  const Allocation *found = find(address);
  if (!found || found->address != address)
    fail(Status::InvalidValue, Hex{address}, " is not an allocation");
  Allocation &allocation = allocations[found - allocations.data()];
  if (!allocation.data)
    fail(Status::InvalidValue, "double free of ", Hex{address});
  if (allocation.size >= lazyChunk)
    munmap(allocation.data, allocation.size);
  else
    delete[] allocation.data;
  allocation.data = nullptr;
  used -= allocation.size;
}

void GlobalMemory::freeAll() {
  for (const Allocation &allocation : allocations)
    if (allocation.data)
      free(allocation.address);
}

std::string GlobalMemory::describe(uint64_t address) const {
  const Allocation *allocation = find(address);
  if (!allocation)
    return concat("pinned memory at ", Hex{address});
  return concat("offset ", address - allocation->address,
                " of a global allocation of ", allocation->size, " bytes");
}

void GlobalMemory::reportBadAccess(uint64_t address, uint64_t size) const {
  const Allocation *allocation = find(address);
  if (!allocation)
    fail(Status::IllegalAddress, "out-of-bounds access of ", size, " bytes at ",
         Hex{address},
         isDeviceAddress(address) ? ", which is not memory of this device"
                                  : ", which is not device memory");
  fail(Status::IllegalAddress,
       allocation->data ? "out-of-bounds access" : "use after free", " of ",
       size, " bytes at offset ", int64_t(address - allocation->address),
       " of a global allocation of ", allocation->size, " bytes");
}

} // namespace moe::emulator
