// Guards the registers that a warp's wgmmas use.

#ifndef MOE_EMULATE_MACHINE_WGMMAREGISTERS_H
#define MOE_EMULATE_MACHINE_WGMMAREGISTERS_H

#include "Machine/Ordering.h"

namespace moe::emulator {

/// A wgmma owns its registers until it is waited for, and needs a wgmma.fence
/// after any other use of them.
///
/// LLVM copies registers freely around inline assembly, and ptxas merges them
/// again. So a `mov` is not a use: its result is the same register by another
/// name.
class WgmmaRegisters {
public:
  explicit WgmmaRegisters(size_t slots) : states(new State[slots]) {}

  /// Precedes any use of a slot.
  void initialize(uint32_t slot) { states[slot] = {}; }
  /// Checks any instruction but wgmma.
  void use(const Instruction &instruction);
  void fence() { ++fences; }
  /// Hands a register to the wgmma that is issued at `now`.
  void lend(Register r, bool isAccumulator, Clock now, uint32_t line);
  void commit(Clock now) { groups.commit(now); }
  /// Returns the time before which all wgmmas are now complete.
  Clock wait(unsigned keptGroups);

private:
  struct State {
    Clock lentAt;
    uint32_t readAt, writtenAt; // In fences so far.
    uint32_t line;              // Of the last of these.
    bool isAccumulator;
  };

  bool isLent(const State &state) const { return state.lentAt >= completed; }

  std::unique_ptr<State[]> states;
  CommitGroups groups;
  Clock completed = 1;
  uint32_t fences = 0;
};

} // namespace moe::emulator

#endif
