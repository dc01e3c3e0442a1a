// Finds missing wgmma fences and waits.

#include "Machine/WgmmaRegisters.h"

#include "Error.h"

namespace moe::emulator {

[[noreturn]] static void reportInFlight(bool isAccumulator, uint32_t line) {
  fail(Status::LaunchFailed, "missing wgmma.wait_group: this touches ",
       isAccumulator ? "an accumulator" : "an A register",
       " of the wgmma at line ", line, ", which is still in flight");
}

void WgmmaRegisters::use(const Instruction &instruction) {
  const std::vector<Register> &operands = instruction.operands;
  if (instruction.role == Instruction::Move) {
    State &to = states[operands[0].slot], from = states[operands[1].slot];
    if (isLent(to) && to.isAccumulator && !isLent(from))
      reportInFlight(true, to.line);
    to = from;
    to.readAt = 0;
    return;
  }
  for (unsigned i = 0; i < operands.size(); ++i) {
    State &state = states[operands[i].slot];
    bool isWritten = i < instruction.outputs;
    if (!isLent(state))
      state.line = instruction.line;
    else if (isWritten || state.isAccumulator)
      reportInFlight(state.isAccumulator, state.line);
    (isWritten ? state.writtenAt : state.readAt) = fences;
  }
}

void WgmmaRegisters::lend(Register r, bool isAccumulator, Clock now,
                          uint32_t line) {
  State &state = states[r.slot];
  if (!fences)
    fail(Status::LaunchFailed, "missing wgmma.fence before the first wgmma");
  if (state.writtenAt == fences || (isAccumulator && state.readAt == fences))
    fail(Status::LaunchFailed, "missing wgmma.fence: line ", state.line,
         " has touched a register of this wgmma since the last one");
  if (isLent(state) && state.isAccumulator != isAccumulator)
    reportInFlight(state.isAccumulator, state.line);
  state = {.lentAt = now, .line = line, .isAccumulator = isAccumulator};
}

Clock WgmmaRegisters::wait(unsigned keptGroups) {
  return completed = std::max(completed, groups.getCompleted(keptGroups));
}

} // namespace moe::emulator
