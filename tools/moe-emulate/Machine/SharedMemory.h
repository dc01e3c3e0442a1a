// A block's shared memory, with the history that exposes races on it.

#ifndef MOE_EMULATE_MACHINE_SHAREDMEMORY_H
#define MOE_EMULATE_MACHINE_SHAREDMEMORY_H

#include "Machine/Warp.h"

#include <memory>

namespace moe::emulator {

/// Every access is by the warp's current lane, and must be ordered after each
/// earlier one that conflicts with it, whichever way the scheduler ran them.
///
/// History is kept for cells. A 16-byte chunk starts as one cell and is split
/// as finely as its narrowest access. Clocks never restart within a launch, so
/// what earlier blocks left behind is simply in the past.
class SharedMemory {
public:
  SharedMemory(const Kernel &kernel, uint32_t dynamicBytes, unsigned warps);

  /// Prepares for a new block.
  void reset();

  const std::byte *read(const Warp &warp, uint64_t address, unsigned size);
  /// A read whose result goes to the whole warp, as ldmatrix's does.
  const std::byte *readTogether(const Warp &warp, uint64_t address,
                                unsigned size);
  void write(const Warp &warp, uint64_t address, unsigned size,
             const std::byte *value);
  std::byte *accessAtomically(const Warp &warp, uint64_t address,
                              unsigned size);

  /// Between these two calls, any access to the bytes is a fault.
  void beginAsyncWrite(const Warp &warp, uint64_t address, unsigned size);
  std::byte *endAsyncWrite(const Warp &warp, uint64_t address, unsigned size);

private:
  static constexpr unsigned chunkBytes = 16;
  static constexpr Clock inFlight = ~Clock(0);

  struct Write {
    Clock clock;
    uint32_t line;
    uint8_t warp, lane;
    bool isAsync;
    bool hasReads, hasAtomics; // Since this write.
  };
  /// The reads, or the atomics, that one warp has made since the last write.
  struct Uses {
    Clock clock; // Zero if none.
    LaneMask lanes;
    uint32_t line : 31;
    uint32_t hasEarlier
        : 1; // There was a use before the warp last synchronised.
  };
  enum UseKind { Read, Atomic };
  struct Free {
    void operator()(void *pointer) const { std::free(pointer); }
  };

  template <typename Visit>
  void forEachCell(uint64_t address, unsigned size, Visit visit);
  void split(size_t chunk, unsigned cellSize);
  Uses *getUses(size_t cell, UseKind kind) const {
    return &uses[(kind * cells + cell) * warps];
  }
  void checkBounds(uint64_t address, unsigned size) const;
  void checkUses(const Warp &warp, size_t cell, UseKind kind,
                 const char *action) const;
  void recordUse(const Warp &warp, size_t cell, UseKind kind, LaneMask lanes);
  void recordWrite(const Warp &warp, size_t cell, Clock clock);
  bool seesWrite(const Warp &warp, size_t cell) const;
  bool seesRepeatedWrite(const Warp &warp, size_t cell, LaneMask reader) const;
  [[noreturn]] void reportWrite(const Warp &warp, size_t cell,
                                const char *action) const;
  size_t getOffset(size_t cell) const;

  std::vector<Extent> variables;
  unsigned warps;
  size_t chunks, cells;
  std::vector<std::byte> data;
  std::vector<uint8_t> cellSizes; // By chunk.
  std::unique_ptr<Write[], Free> writes;
  std::unique_ptr<Uses[], Free> uses;
};

} // namespace moe::emulator

#endif
