// Checks shared-memory accesses against bounds and against happens-before.

#include "Machine/SharedMemory.h"

#include "Machine/Block.h"

#include <algorithm>
#include <cstring>

namespace moe::emulator {

/// Zeroed memory that costs only the pages in use.
template <typename T>
static T *allocateZeroed(size_t count) {
  if (void *memory = std::calloc(count, sizeof(T)))
    return static_cast<T *>(memory);
  throw std::bad_alloc();
}

SharedMemory::SharedMemory(const Kernel &kernel, uint32_t dynamicBytes,
                           unsigned warps)
    : variables(kernel.sharedVariables), warps(warps) {
  variables.push_back({kernel.dynamicSharedOffset, dynamicBytes});
  chunks = variables.back().end() / chunkBytes + 1;
  cells = chunks * chunkBytes;
  data.resize(cells);
  writes.reset(allocateZeroed<Write>(cells));
  uses.reset(allocateZeroed<Uses>(2 * cells * warps));
}

void SharedMemory::reset() {
  for (Extent variable : variables)
    fillWithPoison(&data[variable.offset], variable.size);
  cellSizes.assign(chunks, chunkBytes);
}

void SharedMemory::checkBounds(uint64_t address, unsigned size) const {
  for (Extent variable : variables)
    if (size <= variable.size &&
        address - variable.offset <= variable.size - size)
      return;
  Extent nearest = std::ranges::min(variables, {}, [&](Extent variable) {
    auto distance = [&](uint64_t to) {
      return std::min(address - to, to - address);
    };
    return std::min(distance(variable.offset), distance(variable.end()));
  });
  fail(Status::IllegalAddress, "out-of-bounds access of ", size,
       " bytes at offset ", int64_t(address - nearest.offset),
       " of a shared array of ", nearest.size, " bytes");
}

// The cell at byte b of chunk c has index b * chunks + c, which keeps the
// history of unsplit chunks dense.
size_t SharedMemory::getOffset(size_t cell) const {
  size_t address = cell % chunks * chunkBytes + cell / chunks;
  auto holder = std::ranges::find_if(
      variables, [&](Extent variable) { return address < variable.end(); });
  return address - holder->offset;
}

void SharedMemory::split(size_t chunk, unsigned cellSize) {
  for (unsigned byte = 0; byte < chunkBytes; byte += cellSize) {
    size_t from = (byte & -cellSizes[chunk]) * chunks + chunk;
    size_t to = byte * chunks + chunk;
    if (from == to)
      continue;
    for (UseKind kind : {Read, Atomic})
      if (kind == Read || writes[from].hasAtomics || writes[to].hasAtomics)
        std::copy_n(getUses(from, kind), warps, getUses(to, kind));
    writes[to] = writes[from];
  }
  cellSizes[chunk] = cellSize;
}

/// Accesses are aligned powers of two, so each lies within one chunk.
template <typename Visit>
void SharedMemory::forEachCell(uint64_t address, unsigned size, Visit visit) {
  checkBounds(address, size);
  size_t chunk = address / chunkBytes;
  if (size < cellSizes[chunk])
    split(chunk, size);
  unsigned cellSize = cellSizes[chunk];
  for (unsigned done = 0; done < size; done += cellSize)
    visit((address % chunkBytes + done) * chunks + chunk, done, cellSize);
}

bool SharedMemory::seesWrite(const Warp &warp, size_t cell) const {
  const Write &write = writes[cell];
  return write.clock < warp.seen[write.warp] ||
         (write.clock != inFlight &&
          warp.isAfter(write.clock, write.warp, 1u << write.lane));
}

/// A lane that wrote the same value again is on record as having read it, and
/// whatever follows that in its warp may rely on the value.
bool SharedMemory::seesRepeatedWrite(const Warp &warp, size_t cell,
                                     LaneMask reader) const {
  const Uses &mine = getUses(cell, Read)[warp.index];
  return mine.clock && (mine.hasEarlier || mine.lanes & reader ||
                        mine.clock < warp.seen[warp.index]);
}

void SharedMemory::reportWrite(const Warp &warp, size_t cell,
                               const char *action) const {
  const Write &write = writes[cell];
  std::string origin = concat(
      " by thread ", warp.block.threadIds[write.warp * warpSize + write.lane],
      " at line ", write.line);
  if (write.clock == inFlight)
    fail(Status::LaunchFailed, "missing wait or barrier: this ", action,
         " of shared offset ", getOffset(cell), " overlaps a cp.async", origin,
         " that is still in flight");
  fail(Status::LaunchFailed, "shared-memory race: no barrier orders this ",
       action, " of offset ", getOffset(cell), " after the ",
       write.isAsync ? "cp.async" : "write", origin);
}

void SharedMemory::checkUses(const Warp &warp, size_t cell, UseKind kind,
                             const char *action) const {
  if (!(kind == Read ? writes[cell].hasReads : writes[cell].hasAtomics))
    return;
  const Uses *all = getUses(cell, kind);
  for (unsigned other = 0; other < warps; ++other)
    if (!warp.isAfter(all[other].clock, other, all[other].lanes))
      fail(Status::LaunchFailed, "shared-memory race: no barrier orders this ",
           action, " of offset ", getOffset(cell), " after the ",
           kind == Read ? "read" : "atomic", " by warp ", other, " at line ",
           all[other].line);
}

void SharedMemory::recordUse(const Warp &warp, size_t cell, UseKind kind,
                             LaneMask lanes) {
  (kind == Read ? writes[cell].hasReads : writes[cell].hasAtomics) = true;
  Uses &mine = getUses(cell, kind)[warp.index];
  bool isRecent = mine.clock >= warp.seen[warp.index];
  mine = {warp.clock, isRecent ? lanes | mine.lanes : lanes, warp.getLine(),
          isRecent ? mine.hasEarlier != 0 : mine.clock != 0};
}

void SharedMemory::recordWrite(const Warp &warp, size_t cell, Clock clock) {
  if (!seesWrite(warp, cell))
    reportWrite(warp, cell, "write");
  checkUses(warp, cell, Read, "write");
  checkUses(warp, cell, Atomic, "write");
  if (writes[cell].hasReads)
    std::fill_n(getUses(cell, Read), warps, Uses{});
  if (writes[cell].hasAtomics)
    std::fill_n(getUses(cell, Atomic), warps, Uses{});
  writes[cell] = {clock, warp.getLine(), uint8_t(warp.index),
                  uint8_t(warp.lane), clock == inFlight};
}

const std::byte *SharedMemory::read(const Warp &warp, uint64_t address,
                                    unsigned size) {
  LaneMask self = 1u << warp.lane;
  forEachCell(address, size, [&](size_t cell, unsigned, unsigned) {
    if (!seesWrite(warp, cell) && !seesRepeatedWrite(warp, cell, self))
      reportWrite(warp, cell, "read");
    checkUses(warp, cell, Atomic, "read");
    recordUse(warp, cell, Read, self);
  });
  return &data[address];
}

const std::byte *SharedMemory::readTogether(const Warp &warp, uint64_t address,
                                            unsigned size) {
  forEachCell(address, size, [&](size_t cell, unsigned, unsigned) {
    if (writes[cell].clock >= warp.seen[writes[cell].warp] &&
        !seesRepeatedWrite(warp, cell, 0))
      reportWrite(warp, cell, "read");
    checkUses(warp, cell, Atomic, "read");
    // No lane of this warp can overtake the read, so none is recorded.
    recordUse(warp, cell, Read, 0);
  });
  return &data[address];
}

void SharedMemory::write(const Warp &warp, uint64_t address, unsigned size,
                         const std::byte *value) {
  forEachCell(address, size, [&](size_t cell, unsigned done, unsigned bytes) {
    // Repeating a concurrent write is harmless. Like a read, it conflicts only
    // with writes of something else.
    if (!seesWrite(warp, cell) && writes[cell].clock != inFlight &&
        !std::memcmp(&data[address + done], value + done, bytes))
      recordUse(warp, cell, Read, 1u << warp.lane);
    else
      recordWrite(warp, cell, warp.clock);
  });
  std::memcpy(&data[address], value, size);
}

std::byte *SharedMemory::accessAtomically(const Warp &warp, uint64_t address,
                                          unsigned size) {
  forEachCell(address, size, [&](size_t cell, unsigned, unsigned) {
    if (!seesWrite(warp, cell))
      reportWrite(warp, cell, "atomic update");
    checkUses(warp, cell, Read, "atomic update");
    recordUse(warp, cell, Atomic, 1u << warp.lane);
  });
  return &data[address];
}

void SharedMemory::beginAsyncWrite(const Warp &warp, uint64_t address,
                                   unsigned size) {
  forEachCell(address, size, [&](size_t cell, unsigned, unsigned) {
    recordWrite(warp, cell, inFlight);
  });
}

std::byte *SharedMemory::endAsyncWrite(const Warp &warp, uint64_t address,
                                       unsigned size) {
  forEachCell(address, size, [&](size_t cell, unsigned, unsigned) {
    writes[cell].clock = warp.clock;
  });
  return &data[address];
}

} // namespace moe::emulator
