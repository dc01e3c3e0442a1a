// The accesses to global memory that expose races: within a kernel, and between
// kernels that overlap.

#ifndef MOE_EMULATE_MACHINE_GLOBALHISTORY_H
#define MOE_EMULATE_MACHINE_GLOBALHISTORY_H

#include "Machine/LineTable.h"
#include "Machine/Warp.h"

namespace moe::emulator {

/// Keeps the last write of each byte, and the last few reads and atomics of
/// each line.
class GlobalHistory {
public:
  /// Checks and records an access by the warp's current lane. A plain store
  /// that leaves memory as it was comes as a RepeatedWrite.
  void add(const Warp &warp, Access access, uint64_t address, uint64_t size);

private:
  struct Record {
    ByteMask bytes;
    Access access;
    uint64_t block;
  };
  using Records = std::vector<Record>;

  static bool sees(const Warp &warp, const Record &record, Visibility level);
  static void check(const Warp &warp, const Records &records, const Record &now,
                    uint64_t line);
  static void insert(Records &records, const Record &now);

  LineTable<Records> lines;
};

/// All that a kernel has read and written.
class Footprint {
public:
  explicit Footprint(std::string kernel) : kernel(std::move(kernel)) {}

  void add(const Access &access, uint64_t address, uint64_t size);
  /// Checks an access by a later kernel, made while this one may be running.
  void check(const Warp &warp, const Access &access, uint64_t address,
             uint64_t size) const;

private:
  struct Touched {
    ByteMask read = 0, written = 0;
  };

  std::string kernel;
  LineTable<Touched> lines;
};

} // namespace moe::emulator

#endif
