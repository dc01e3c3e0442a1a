// cp.async.bulk: the copies of Hopper's tensor memory accelerator.

#include "Instructions/Lanewise.h"
#include "Machine/Block.h"
#include "Machine/TensorMap.h"

#include <cstring>

namespace moe::emulator {
namespace {

constexpr unsigned chunkBytes = SharedMemory::chunkBytes;

/// A copy between a dense box in shared memory and rows of global memory.
struct Transfer {
  /// The part of one row that lies within the tensor.
  struct Run {
    uint32_t offset, size; // In the box.
    uint64_t address;
  };

  /// Calls `visit(offset in the box, shared address)`.
  template <typename Visit>
  void forEachChunk(Visit visit) const {
    for (uint32_t offset = 0; offset < size; offset += chunkBytes)
      visit(offset, swizzle(shared + offset, swizzleBytes));
  }

  uint32_t shared, size, swizzleBytes = chunkBytes;
  bool fillsWithNaN = false;
  std::vector<Run> runs;
};

TensorMap readTensorMap(Warp &warp, uint64_t address) {
  checkAlignment(address, TensorMap::alignment);
  Space space = Space::Generic;
  resolveGeneric(space, address);
  if (space != Space::Param && space != Space::Global)
    fail(Status::IllegalAddress,
         "a tensor map must be a grid constant or in global memory");
  TensorMap map;
  std::memcpy(
      &map, warp.accessUnshared(Access::Read, space, address, TensorMap::bytes),
      sizeof(map));
  if (map.tag != TensorMap::validTag)
    fail(Status::IllegalInstruction, "this is not a tensor map");
  return map;
}

void addRuns(Transfer &transfer, const TensorMap &map,
             std::span<const int64_t> corner) {
  int64_t elementBytes = map.strides[0], rowBytes = map.box[0] * elementBytes;
  int64_t first = std::max<int64_t>(corner[0], 0);
  int64_t end = std::min<int64_t>(corner[0] + map.box[0], map.sizes[0]);
  for (uint32_t row = 0; first < end && row < transfer.size / rowBytes; ++row) {
    uint64_t address = map.address + first * elementBytes;
    bool isInside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; ++axis) {
      uint64_t index = corner[axis] + rest % map.box[axis];
      rest /= map.box[axis];
      isInside &= index < map.sizes[axis];
      address += index * map.strides[axis];
    }
    if (isInside)
      transfer.runs.push_back(
          {uint32_t(row * rowBytes + (first - corner[0]) * elementBytes),
           uint32_t((end - first) * elementBytes), address});
  }
}

/// The global operand is a tensor map with Modifiers::count coordinates, or
/// with none a plain address. Then the size follows both addresses.
Transfer describe(Warp &warp, const Instruction &instruction, bool isStore) {
  unsigned rank = instruction.modifiers.count, global = isStore ? 0 : 1;
  uint64_t address = getAddress(warp, instruction, global, global);
  uint64_t shared =
      getAddress(warp, instruction, isStore ? 1 + rank : 0, isStore);
  auto get = [&](unsigned operand) {
    return warp.get(instruction.operands[operand], warp.lane);
  };
  constexpr uint64_t largest = 256 << 10; // More than any shared memory.
  auto makeTransfer = [&](uint64_t size) {
    if (size % chunkBytes || size > largest || shared > largest)
      fail(Status::IllegalAddress, "cannot copy ", size,
           " bytes at shared address ", Hex{shared});
    return Transfer{uint32_t(shared), uint32_t(size)};
  };
  if (!rank) {
    checkAlignment(shared, chunkBytes);
    checkAlignment(address, chunkBytes);
    Transfer transfer = makeTransfer(get(2));
    if (transfer.size)
      transfer.runs = {{0, transfer.size, address}};
    return transfer;
  }

  TensorMap map = readTensorMap(warp, address);
  if (map.rank != rank)
    fail(Status::IllegalInstruction, "the tensor map has ", int(map.rank),
         " axes, not ", rank);
  std::array<int64_t, TensorMap::maxRank> corner;
  uint64_t size = map.strides[0];
  for (unsigned axis = 0; axis < rank; ++axis) {
    corner[axis] = int32_t(get(global + 1 + axis));
    size *= map.box[axis];
    if (isStore && corner[axis] < 0)
      fail(Status::IllegalInstruction, "a store cannot start at coordinate ",
           corner[axis]);
  }
  checkAlignment(shared, 128);
  if (corner[0] * map.strides[0] % chunkBytes)
    fail(Status::IllegalInstruction, "the box starts at inner coordinate ",
         corner[0], ", which is not a multiple of 16 bytes");
  Transfer transfer = makeTransfer(size);
  transfer.swizzleBytes = map.swizzleBytes;
  transfer.fillsWithNaN = map.fillsWithNaN;
  addRuns(transfer, map, corner);
  return transfer;
}

Access makeAccess(Warp &warp, Access::Kind kind, Agent agent) {
  Access access = warp.makeAccess(kind);
  access.agent = agent;
  access.clock = warp.block.tick();
  return access;
}

void finishLoad(Block &block, const Transfer &transfer, MemoryBarrier &barrier,
                Access write) {
  std::vector<std::byte> box(transfer.size);
  if (transfer.fillsWithNaN)
    fillWithPoison(box.data(), box.size());
  for (Transfer::Run run : transfer.runs)
    std::memcpy(&box[run.offset],
                block.grid.memory.access(run.address, run.size), run.size);
  write.clock = block.tick();
  transfer.forEachChunk([&](uint32_t offset, uint32_t address) {
    std::memcpy(block.shared.endAsyncWrite(write.agent, write.clock, address,
                                           chunkBytes),
                &box[offset], chunkBytes);
  });
  barrier.lastBulkLoad = write;
  barrier.coverCopies(write.clock);
  barrier.expectBytes(-int64_t(transfer.size));
}

void executeLoad(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Block &block = warp.block;
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    Transfer transfer = describe(warp, instruction, /*isStore=*/false);
    unsigned operand = 2 + std::max<unsigned>(instruction.modifiers.count, 1);
    MemoryBarrier &barrier =
        block.getMemoryBarrier(warp, getAddress(warp, instruction, operand, 2));
    Access read = makeAccess(warp, Access::BulkRead, barrier.agent);
    for (Transfer::Run run : transfer.runs)
      block.grid.access(warp, read, run.address, run.size);
    transfer.forEachChunk([&](uint32_t, uint32_t address) {
      block.shared.beginAsyncWrite(warp, Access::BulkWrite, address,
                                   chunkBytes);
    });
    Access write = makeAccess(warp, Access::BulkWrite, barrier.agent);
    block.defer(warp, [&, write, transfer = std::move(transfer)] {
      finishLoad(block, transfer, barrier, write);
    });
  });
}

BulkStores &getStores(Warp &warp, unsigned lane) {
  auto [entry, isNew] = warp.bulkStores.try_emplace(lane);
  if (isNew) {
    entry->second.reader = warp.block.addAgent();
    entry->second.writer = warp.block.addAgent();
  }
  return entry->second;
}

/// The source is off limits until a wait, so it may as well be read at once.
void executeStore(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Block &block = warp.block;
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    Transfer transfer = describe(warp, instruction, /*isStore=*/true);
    BulkStores &stores = getStores(warp, lane);
    stores.lastRead = makeAccess(warp, Access::BulkRead, stores.reader);
    std::vector<std::byte> box(transfer.size);
    transfer.forEachChunk([&](uint32_t offset, uint32_t address) {
      std::memcpy(&box[offset],
                  block.shared.readBulk(warp, *stores.lastRead, address),
                  chunkBytes);
    });
    Access write = makeAccess(warp, Access::BulkWrite, stores.writer);
    for (Transfer::Run run : transfer.runs)
      block.grid.access(warp, write, run.address, run.size);
    auto finish = [&, box = std::move(box), runs = std::move(transfer.runs)] {
      for (Transfer::Run run : runs)
        std::memcpy(block.grid.memory.access(run.address, run.size),
                    &box[run.offset], run.size);
    };
    if (block.completesEarly())
      finish();
    else
      stores.heldBack.emplace_back(write.clock, std::move(finish));
  });
  block.noteProgress();
}

void executeCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  // Even an empty group counts, but only once there is an older one.
  for (auto &[lane, stores] : warp.bulkStores)
    if (lanes >> lane & 1)
      stores.groups.commit(warp.block.tick());
}

void executeWait(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  bool waitsOnlyForReads = instruction.modifiers.mode;
  for (auto &[lane, stores] : warp.bulkStores) {
    if (!(lanes >> lane & 1))
      continue;
    Clock completed = stores.groups.getCompleted(instruction.literals[0]);
    warp.order.acquire(1u << lane, stores.reader, completed);
    if (waitsOnlyForReads)
      continue;
    stores.writeBefore(completed);
    warp.order.acquire(1u << lane, stores.writer, completed);
  }
}

void startCopy(Statement &s) {
  unsigned rank = s.modifiers.count =
      s.accept("tensor") ? 1 + s.require("1d 2d 3d 4d 5d") : 0;
  if (rank)
    s.accept("tile");
  auto global = [&] { rank ? s.tensorAddress(rank) : s.address(); };
  auto size = [&] { rank ? void() : s.input(b32); };
  if (s.accept("prefetch")) {
    s.require("L2");
    s.require("global");
    global(), size();
    s.instruction.execute = doNothing;
  } else if (s.require("global shared::cta shared::cluster")) {
    s.require("global");
    s.require("mbarrier::complete_tx::bytes");
    s.address(), global(), size(), s.address();
    s.instruction.execute = executeLoad;
  } else {
    s.require("shared::cta");
    s.require("bulk_group");
    global(), s.address(), size();
    s.instruction.execute = executeStore;
  }
  if (s.accept("L2::cache_hint"))
    s.input(b64);
}

} // namespace

void decodeBulkCopy(Statement &s) {
  s.requireTarget(90);
  if (s.accept("commit_group")) {
    s.instruction.execute = executeCommit;
  } else if (s.accept("wait_group")) {
    s.modifiers.mode = s.accept("read");
    s.instruction.literals = {s.immediate(1 << 16)};
    s.instruction.execute = executeWait;
  } else {
    startCopy(s);
  }
}

} // namespace moe::emulator
