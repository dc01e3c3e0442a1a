// Checks shared-memory accesses against bounds and against happens-before.

#include "Machine/SharedMemory.h"

#include "Machine/Block.h"

#include <algorithm>
#include <cstring>

namespace moe::emulator {

SharedMemory::SharedMemory(const Kernel &kernel, uint32_t dynamicBytes)
    : variables(kernel.sharedVariables) {
  variables.push_back({kernel.dynamicSharedOffset, dynamicBytes});
  chunks.resize(variables.back().end() / chunkBytes + 1);
  data.resize(chunks.size() * chunkBytes);
}

void SharedMemory::reset() {
  for (Extent variable : variables)
    fillWithPoison(&data[variable.offset], variable.size);
  cells.assign(chunks.size(), {});
  for (uint32_t chunk = 0; chunk < chunks.size(); ++chunk)
    chunks[chunk] = {chunk, std::countr_zero(chunkBytes)};
}

void SharedMemory::reportBounds(uint64_t address, unsigned size) const {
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

size_t SharedMemory::getOffset(uint64_t address) const {
  auto holder = std::ranges::find_if(
      variables, [&](Extent variable) { return address < variable.end(); });
  return address - holder->offset;
}

Access &SharedMemory::getUse(uint32_t cell, unsigned kind, unsigned warp) {
  auto &pages = uses[kind][warp];
  unsigned page = cell / pageCells;
  if (page >= pages.size())
    pages.resize(page + 1);
  if (!pages[page])
    pages[page] = std::make_unique<UsePage>();
  return (*pages[page])[cell % pageCells];
}

void SharedMemory::split(Chunk &chunk, unsigned cellShift) {
  Chunk whole = chunk;
  chunk = {uint32_t(cells.size()), uint8_t(cellShift)};
  for (unsigned byte = 0; byte < chunkBytes; byte += 1 << cellShift) {
    uint32_t from = whole.firstCell + (byte >> whole.cellShift);
    uint32_t to = cells.size();
    cells.push_back(cells[from]);
    for (unsigned kind = 0; kind < useKinds; ++kind)
      forEachLane(cells[to].users[kind], [&](unsigned warp) {
        getUse(to, kind, warp) = getUse(from, kind, warp);
      });
  }
}

/// Accesses are aligned powers of two, so each lies within one chunk.
template <typename Visit>
void SharedMemory::forEachCell(uint64_t address, unsigned size,
                               const Visit &visit) {
  if (std::ranges::none_of(variables, [&](Extent variable) {
        return size <= variable.size &&
               address - variable.offset <= variable.size - size;
      }))
    reportBounds(address, size);
  Chunk &chunk = chunks[address / chunkBytes];
  if (size < 1u << chunk.cellShift)
    split(chunk, std::countr_zero(size));
  uint32_t cell = chunk.firstCell + (address % chunkBytes >> chunk.cellShift);
  uint32_t cellSize = 1 << chunk.cellShift;
  for (uint32_t at = address; at < address + size; at += cellSize)
    visit(Place{cell++, at, cellSize});
}

// Ways to ask whether an earlier access is visible.
static auto byLane(const Warp &warp) {
  return [&](const Access &access, Visibility level) {
    return warp.order.sees(warp.lane, access, level);
  };
}

static auto byWarps(std::span<const Warp> warps) {
  return [=](const Access &access, Visibility level) {
    return std::ranges::all_of(warps, [&](const Warp &warp) {
      return warp.order.allSee(access, level);
    });
  };
}

void SharedMemory::report(const Warp &warp, Place place, const Access &earlier,
                          const Access &now, bool lacksOnlyFence) const {
  std::string origin =
      std::has_single_bit(earlier.lanes)
          ? concat("thread ",
                   warp.block.threadIds[earlier.warp * warpSize +
                                        std::countr_zero(earlier.lanes)])
          : concat("warp ", int(earlier.warp));
  origin = concat(earlier.getName(), " by ", origin, " at line ", earlier.line);
  std::string action = concat("this ", now.getName(), " of shared offset ",
                              getOffset(place.address));
  if (lacksOnlyFence)
    fail(Status::LaunchFailed,
         "missing proxy fence: no fence.proxy.async orders ", action,
         " after the ", origin);
  if (earlier.clock == Access::inFlight || earlier.agent != earlier.warp)
    fail(Status::LaunchFailed, "missing wait or barrier: ", action,
         " overlaps a ", origin, " that may still be in flight");
  fail(Status::LaunchFailed, "shared-memory race: no barrier orders ", action,
       " after the ", origin);
}

template <typename Sees>
void SharedMemory::check(const Warp &warp, Place place, const Access &earlier,
                         const Access &now, const Sees &sees) const {
  if (!sees(earlier, Seen))
    report(warp, place, earlier, now, /*lacksOnlyFence=*/false);
  if (now.isAsyncProxy() && !earlier.isAsyncProxy() &&
      !sees(earlier, FencedShared))
    report(warp, place, earlier, now, /*lacksOnlyFence=*/true);
}

template <typename Sees>
void SharedMemory::checkUses(const Warp &warp, Place place, unsigned kind,
                             const Access &now, const Sees &sees) {
  for (uint32_t users = cells[place.cell].users[kind]; users;
       users &= users - 1)
    check(warp, place, getUse(place.cell, kind, std::countr_zero(users)), now,
          sees);
}

template <typename Sees>
void SharedMemory::recordWrite(const Warp &warp, Place place, const Access &now,
                               const Sees &sees) {
  check(warp, place, cells[place.cell].write, now, sees);
  for (unsigned kind = 0; kind < useKinds; ++kind)
    checkUses(warp, place, kind, now, sees);
  cells[place.cell].write = now;
  cells[place.cell].users = {};
}

void SharedMemory::recordUse(const Warp &warp, uint32_t cell, Access now) {
  uint32_t &users = cells[cell].users[now.kind];
  Access &mine = getUse(cell, now.kind, now.warp);
  if (users >> now.warp & 1 && !now.isAsyncProxy()) {
    bool isRecent = mine.clock >= warp.order.synchronizedAt;
    now.lanes |= isRecent ? mine.lanes : 0;
    now.hasEarlier = !isRecent || mine.hasEarlier;
  }
  users |= 1u << now.warp;
  mine = now;
}

/// A lane that wrote the same value again is on record as having read it, and
/// whatever follows that in its warp may rely on the value.
bool SharedMemory::seesRepeatedWrite(const Warp &warp, uint32_t cell,
                                     LaneMask reader) {
  if (!(cells[cell].users[Access::Read] >> warp.index & 1))
    return false;
  const Access &mine = getUse(cell, Access::Read, warp.index);
  return mine.hasEarlier || mine.lanes & reader ||
         mine.clock < warp.order.synchronizedAt;
}

const std::byte *SharedMemory::read(const Warp &warp, uint64_t address,
                                    unsigned size) {
  Access now = warp.makeAccess(Access::Read);
  forEachCell(address, size, [&](Place place) {
    const Access &write = cells[place.cell].write;
    if (!warp.order.sees(warp.lane, write) &&
        !seesRepeatedWrite(warp, place.cell, now.lanes))
      report(warp, place, write, now, /*lacksOnlyFence=*/false);
    checkUses(warp, place, Access::Atomic, now, byLane(warp));
    recordUse(warp, place.cell, now);
  });
  return &data[address];
}

bool SharedMemory::write(const Warp &warp, uint64_t address, unsigned size,
                         const std::byte *value) {
  Access now = warp.makeAccess(Access::Write);
  forEachCell(address, size, [&](Place place) {
    // Repeating a concurrent write is harmless. Like a read, it conflicts only
    // with writes of something else.
    const Access &write = cells[place.cell].write;
    if (!warp.order.sees(warp.lane, write) && write.clock != Access::inFlight &&
        write.agent == write.warp &&
        !std::memcmp(&data[place.address], value + (place.address - address),
                     place.size))
      recordUse(warp, place.cell, warp.makeAccess(Access::Read));
    else
      recordWrite(warp, place, now, byLane(warp));
  });
  bool changes = std::memcmp(&data[address], value, size) != 0;
  std::memcpy(&data[address], value, size);
  return changes;
}

std::byte *SharedMemory::accessAtomically(const Warp &warp, uint64_t address,
                                          unsigned size) {
  Access now = warp.makeAccess(Access::Atomic);
  forEachCell(address, size, [&](Place place) {
    check(warp, place, cells[place.cell].write, now, byLane(warp));
    for (unsigned kind : {Access::Read, Access::WgmmaRead, Access::BulkRead})
      checkUses(warp, place, kind, now, byLane(warp));
    recordUse(warp, place.cell, now);
  });
  return &data[address];
}

const std::byte *SharedMemory::readTogether(const Warp &warp,
                                            uint64_t address) {
  Access now = warp.makeAccess(Access::Read);
  now.lanes = 0; // No lane of this warp can overtake the read.
  forEachCell(address, chunkBytes, [&](Place place) {
    const Access &write = cells[place.cell].write;
    if (!warp.order.allSee(write) && !seesRepeatedWrite(warp, place.cell, 0))
      report(warp, place, write, now, /*lacksOnlyFence=*/false);
    checkUses(warp, place, Access::Atomic, now, byLane(warp));
    recordUse(warp, place.cell, now);
  });
  return &data[address];
}

std::byte *SharedMemory::writeTogether(const Warp &warp, uint64_t address) {
  Access now = warp.makeAccess(Access::MatrixWrite);
  now.lanes = allLanes;
  forEachCell(address, chunkBytes, [&](Place place) {
    recordWrite(warp, place, now, byWarps({&warp, 1}));
  });
  return &data[address];
}

const std::byte *SharedMemory::readBulk(const Warp &warp, const Access &access,
                                        uint64_t address) {
  forEachCell(address, chunkBytes, [&](Place place) {
    check(warp, place, cells[place.cell].write, access, byLane(warp));
    checkUses(warp, place, Access::Atomic, access, byLane(warp));
    recordUse(warp, place.cell, access);
  });
  return &data[address];
}

void SharedMemory::readForWgmma(std::span<const Warp> warps,
                                const Access &access,
                                std::span<const uint32_t> addresses,
                                void *values) {
  const Warp &warp = warps.front();
  auto *next = static_cast<std::byte *>(values);
  Access checked; // Neighbours mostly come from one copy.
  for (uint32_t address : addresses) {
    forEachCell(address, chunkBytes, [&](Place place) {
      const Access &write = cells[place.cell].write;
      if (write.clock != checked.clock || write.agent != checked.agent ||
          write.kind != checked.kind ||
          (write.agent == write.warp && write.lanes != checked.lanes)) {
        check(warp, place, write, access, byWarps(warps));
        checked = write;
      }
      checkUses(warp, place, Access::Atomic, access, byWarps(warps));
      recordUse(warp, place.cell, access);
    });
    next = std::copy_n(&data[address], chunkBytes, next);
  }
}

void SharedMemory::beginAsyncWrite(const Warp &warp, Access::Kind kind,
                                   uint64_t address, unsigned size) {
  Access now = warp.makeAccess(kind);
  now.clock = Access::inFlight;
  forEachCell(address, size, [&](Place place) {
    recordWrite(warp, place, now, byLane(warp));
  });
}

std::byte *SharedMemory::endAsyncWrite(Agent agent, Clock time,
                                       uint64_t address, unsigned size) {
  forEachCell(address, size, [&](Place place) {
    cells[place.cell].write.agent = agent;
    cells[place.cell].write.clock = time;
  });
  return &data[address];
}

static constexpr unsigned barrierBytes = 8;

void SharedMemory::markBarrier(const Warp &warp, uint64_t address,
                               bool isValid) {
  checkAlignment(address, barrierBytes);
  Access now = warp.makeAccess(isValid ? Access::BarrierInit : Access::Write);
  forEachCell(address, barrierBytes, [&](Place place) {
    recordWrite(warp, place, now, byLane(warp));
  });
}

void SharedMemory::checkBarrier(const Warp &warp, uint64_t address) {
  checkAlignment(address, barrierBytes);
  forEachCell(address, barrierBytes, [&](Place place) {
    const Access &write = cells[place.cell].write;
    if (write.kind != Access::BarrierInit)
      fail(Status::LaunchFailed, "there is no initialised mbarrier at shared ",
           "offset ", getOffset(address));
    check(warp, place, write, warp.makeAccess(Access::Atomic), byLane(warp));
  });
}

} // namespace moe::emulator
