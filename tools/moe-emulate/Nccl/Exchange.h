// The messages of one group, and the work that moves them.

#ifndef MOE_EMULATE_NCCL_EXCHANGE_H
#define MOE_EMULATE_NCCL_EXCHANGE_H

#include "Nccl/Communicator.h"

namespace moe::emulator::nccl {

/// Checks both arguments.
uint64_t countBytes(uint64_t count, int type);

/// One end of a message. A collective is one each way with every rank.
struct Transfer {
  uint64_t getBytes() const {
    return countBytes(envelope.count, envelope.type);
  }
  uint64_t &selectFrom(Totals &totals) const {
    return (isSend ? totals.sends : totals.receives)[envelope.channel];
  }

  bool isSend;
  int peer;
  uint64_t address;
  Envelope envelope;
};

/// Checks a group's transfers against each other, and returns its work.
Work makeExchange(const Communicator::Pointer &communicator,
                  const std::vector<Transfer> &transfers);

} // namespace moe::emulator::nccl

#endif
