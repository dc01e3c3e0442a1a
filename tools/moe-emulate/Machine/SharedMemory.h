// A block's shared memory, with the history that exposes races on it.

#ifndef MOE_EMULATE_MACHINE_SHAREDMEMORY_H
#define MOE_EMULATE_MACHINE_SHAREDMEMORY_H

#include "Machine/Warp.h"

#include <span>

namespace moe::emulator {

/// Every access is by the warp's current lane, and must be ordered after each
/// earlier one that conflicts with it, whichever way the scheduler ran them.
///
/// History is kept for cells. A 16-byte chunk starts as one cell and is split
/// as finely as its narrowest access.
class SharedMemory {
public:
  static constexpr unsigned chunkBytes = 16;

  SharedMemory(const Kernel &kernel, uint32_t dynamicBytes);

  /// Prepares for a new block.
  void reset();
  /// The offset of an address within its array.
  size_t getOffset(uint64_t address) const;

  const std::byte *read(const Warp &warp, uint64_t address, unsigned size);
  /// Returns whether the bytes changed.
  bool write(const Warp &warp, uint64_t address, unsigned size,
             const std::byte *value);
  std::byte *accessAtomically(const Warp &warp, uint64_t address,
                              unsigned size);

  /// Accesses to a chunk by the whole warp, as ldmatrix and stmatrix make.
  const std::byte *readTogether(const Warp &warp, uint64_t address);
  std::byte *writeTogether(const Warp &warp, uint64_t address);

  /// Reads through the async proxy, which last until `access` is waited for. A
  /// wgmma reads chunks into `values`, on behalf of all its `warps`.
  const std::byte *readBulk(const Warp &warp, const Access &access,
                            uint64_t address);
  void readForWgmma(std::span<const Warp> warps, const Access &access,
                    std::span<const uint32_t> addresses, void *values);

  /// Between these two calls, any access to the bytes is a fault. Afterwards
  /// the write counts as made by `agent` at `time`.
  void beginAsyncWrite(const Warp &warp, Access::Kind kind, uint64_t address,
                       unsigned size);
  std::byte *endAsyncWrite(Agent agent, Clock time, uint64_t address,
                           unsigned size);

  /// An mbarrier lasts from its initialisation until anything overwrites it.
  void markBarrier(const Warp &warp, uint64_t address, bool isValid);
  void checkBarrier(const Warp &warp, uint64_t address);

private:
  /// The first kinds of Access, which do not replace a cell's write.
  static constexpr unsigned useKinds = Access::BulkRead + 1;

  struct Cell {
    Access write;
    /// For each kind, the warps that have made such a use since the write.
    std::array<uint32_t, useKinds> users{};
  };
  struct Chunk {
    uint32_t firstCell;
    uint8_t cellShift; // Its cells have 2^cellShift bytes.
  };
  /// A warp uses little of a large array, and many blocks may be resident.
  static constexpr unsigned pageCells = 256;
  using UsePage = std::array<Access, pageCells>;
  struct Place {
    uint32_t cell, address, size;
  };

  void split(Chunk &chunk, unsigned cellShift);
  Access &getUse(uint32_t cell, unsigned kind, unsigned warp);
  [[noreturn]] void reportBounds(uint64_t address, unsigned size) const;
  // These run for every chunk that a kernel moves.
  template <typename Visit>
  [[gnu::always_inline]] inline void
  forEachCell(uint64_t address, unsigned size, const Visit &visit);
  template <typename Sees>
  [[gnu::always_inline]] inline void
  check(const Warp &warp, Place place, const Access &earlier, const Access &now,
        const Sees &sees) const;
  template <typename Sees>
  [[gnu::always_inline]] inline void checkUses(const Warp &warp, Place place,
                                               unsigned kind, const Access &now,
                                               const Sees &sees);
  template <typename Sees>
  [[gnu::always_inline]] inline void recordWrite(const Warp &warp, Place place,
                                                 const Access &now,
                                                 const Sees &sees);
  [[gnu::always_inline]] inline void recordUse(const Warp &warp, uint32_t cell,
                                               Access now);
  bool seesRepeatedWrite(const Warp &warp, uint32_t cell, LaneMask reader);
  [[noreturn]] void report(const Warp &warp, Place place, const Access &earlier,
                           const Access &now, bool lacksOnlyFence) const;

  std::vector<Extent> variables;
  std::vector<std::byte> data;
  std::vector<Chunk> chunks;
  std::vector<Cell> cells;
  /// By kind, warp and cell: the latest use, with the lanes of all those since
  /// the warp last synchronised.
  std::array<std::array<std::vector<std::unique_ptr<UsePage>>, maxWarps>,
             useKinds>
      uses;
};

} // namespace moe::emulator

#endif
