// Checks global-memory accesses against happens-before.

#include "Machine/GlobalHistory.h"

#include "Machine/Block.h"

namespace moe::emulator {

static std::string describeByte(const Warp &warp, uint64_t line,
                                ByteMask bytes) {
  uint64_t address = line * lineBytes;
  for (; !(bytes & 1); bytes >>= 1)
    ++address;
  return warp.block.grid.memory.describe(address);
}

static bool conflicts(const Access &earlier, const Access &later) {
  auto changesNothing = [](const Access &access) {
    return access.isRead() || access.kind == Access::RepeatedWrite;
  };
  if (changesNothing(earlier) && changesNothing(later))
    return false;
  if (earlier.isStrong() && later.isStrong())
    return false;
  // Blocks may all raise one flag, if any of their values will do.
  auto isStore = [](const Access &access) {
    return access.kind == Access::Write || access.kind == Access::RepeatedWrite;
  };
  return !(isStore(later) &&
           (isStore(earlier) || earlier.kind == Access::Atomic));
}

bool GlobalHistory::sees(const Warp &warp, const Record &record,
                         Visibility level) {
  const Knowledge &known = warp.order.getView(warp.lane)[level];
  if (record.block != warp.block.serial)
    return known.coversRemote(record.block, record.access);
  // A record does not say which lane touched which byte.
  return (level == Seen && record.access.agent == warp.index) ||
         known.covers(record.access);
}

void GlobalHistory::check(const Warp &warp, const Records &records,
                          const Record &now, uint64_t line) {
  for (const Record &old : records) {
    ByteMask bytes = old.bytes & now.bytes;
    if (!bytes || !conflicts(old.access, now.access))
      continue;
    auto report = [&](const char *problem) {
      fail(Status::LaunchFailed, problem, " this ", now.access.getName(),
           " of ", describeByte(warp, line, bytes), " after the ",
           old.access.getName(), " by warp ", int(old.access.warp),
           " of block ", warp.block.grid.getBlockId(old.block), " at line ",
           old.access.line);
    };
    if (sees(warp, old, Seen)) {
      if (now.access.isAsyncProxy() && !old.access.isAsyncProxy() &&
          !old.access.isRead() && !sees(warp, old, FencedGlobal))
        report("missing proxy fence: no fence.proxy.async orders");
      continue;
    }
    for (const Record &repeat : records)
      if (repeat.access.kind == Access::RepeatedWrite && now.access.isRead() &&
          sees(warp, repeat, Seen))
        bytes &= ~repeat.bytes;
    if (bytes)
      report(old.access.kind == Access::BulkWrite
                 ? "global-memory race: no cp.async.bulk.wait_group without "
                   ".read, then release and acquire, orders"
                 : "global-memory race: no barrier, or release and acquire, "
                   "orders");
  }
}

void GlobalHistory::insert(Records &records, const Record &now) {
  auto isUse = [](const Record &record) {
    return record.access.isRead() || record.access.isStrong();
  };
  if (!isUse(now) && now.access.kind != Access::RepeatedWrite) {
    for (Record &old : records)
      old.bytes &= ~now.bytes;
    std::erase_if(records, [](const Record &old) { return !old.bytes; });
  }
  for (Record &old : records) {
    const Access &a = old.access, &b = now.access;
    if (old.block == now.block && a.agent == b.agent && a.clock == b.clock &&
        a.kind == b.kind && a.line == b.line) {
      old.bytes |= now.bytes;
      old.access.lanes |= b.lanes;
      return;
    }
  }
  constexpr int keptUses = 8;
  if (isUse(now) && std::ranges::count_if(records, isUse) == keptUses)
    records.erase(std::ranges::find_if(records, isUse));
  records.push_back(now);
}

void GlobalHistory::add(const Warp &warp, Access access, uint64_t address,
                        uint64_t size) {
  forEachLine(address, size, [&](uint64_t line, ByteMask bytes) {
    Records &records = lines[line];
    Record now{bytes, access, warp.block.serial};
    if (access.kind == Access::RepeatedWrite) {
      for (const Record &old : records)
        if (old.access.kind == Access::Write && !sees(warp, old, Seen))
          bytes &= ~old.bytes;
      if (bytes)
        now.access.kind = Access::Write;
    }
    check(warp, records, now, line);
    insert(records, now);
  });
}

void Footprint::add(const Access &access, uint64_t address, uint64_t size) {
  forEachLine(address, size, [&](uint64_t line, ByteMask bytes) {
    (access.isRead() ? lines[line].read : lines[line].written) |= bytes;
  });
}

void Footprint::check(const Warp &warp, const Access &access, uint64_t address,
                      uint64_t size) const {
  forEachLine(address, size, [&](uint64_t line, ByteMask bytes) {
    const Touched *touched = lines.find(line);
    if (!touched)
      return;
    bytes &= touched->written | (access.isRead() ? 0 : touched->read);
    if (bytes)
      fail(Status::LaunchFailed, "missing griddepcontrol.wait: kernel '",
           kernel, "' may still be running, and ",
           bytes & touched->written ? "writes" : "reads", " what this ",
           access.getName(), " touches, at ", describeByte(warp, line, bytes));
  });
}

} // namespace moe::emulator
