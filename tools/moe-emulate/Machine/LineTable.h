// A sparse table with an entry for each 128-byte line of global memory.

#ifndef MOE_EMULATE_MACHINE_LINETABLE_H
#define MOE_EMULATE_MACHINE_LINETABLE_H

#include <algorithm>
#include <array>
#include <cstdint>
#include <unordered_map>

namespace moe::emulator {

inline constexpr unsigned lineBytes = 128;
/// A bit for each byte of a line.
using ByteMask = __uint128_t;

/// Calls `visit(line, bytes)` for each line that a range touches.
template <typename Visit>
void forEachLine(uint64_t address, uint64_t size, Visit visit) {
  for (uint64_t end = address + size; address < end;) {
    uint64_t first = address % lineBytes;
    uint64_t count = std::min(end - address, lineBytes - first);
    visit(address / lineBytes, ~ByteMask(0) >> (lineBytes - count) << first);
    address += count;
  }
}

template <typename Entry>
class LineTable {
public:
  Entry &operator[](uint64_t line) {
    uint64_t number = line / pageLines;
    auto &[cachedNumber, page] = cache[number % cache.size()];
    if (!page || cachedNumber != number)
      cachedNumber = number, page = &pages[number];
    return (*page)[line % pageLines];
  }
  const Entry *find(uint64_t line) const {
    auto found = pages.find(line / pageLines);
    return found == pages.end() ? nullptr : &found->second[line % pageLines];
  }

private:
  static constexpr unsigned pageLines = 128;
  using Page = std::array<Entry, pageLines>;

  std::unordered_map<uint64_t, Page> pages;
  std::array<std::pair<uint64_t, Page *>, 61> cache{};
};

} // namespace moe::emulator

#endif
