// The phases of the barriers that guard a ring, and of those that pass turns.

#include "Ring.h"

using namespace mlir;
using namespace moe;
using namespace moe::nvidia::hopper;

Ring::Ring(KernelBuilder &kb, Ptr buffers, int64_t stageBytes, int stages,
           Barrier barriers)
    : kb(kb), buffers(buffers), stageBytes(stageBytes), stages(stages),
      full(barriers), empty(barriers + stages),
      position(kb.variable(kb.i32(0))) {}

void Ring::initialize(int fillingArrivals, int readingWarps) const {
  for (int stage = 0; stage < stages; ++stage) {
    (full + stage).initialize(fillingArrivals);
    (empty + stage).initialize(readingWarps);
  }
}

void Ring::skip(int64_t steps) const {
  int period = 2 * stages;
  Val next = position.load() + steps % period;
  position.store(select(next >= period, next - period, next));
}

Ring::Place Ring::advance() const {
  Val now = position.load(), isOddLap = now >= stages;
  skip(1);
  return {select(isOddLap, now - stages, now), kb.i32(isOddLap)};
}

void Ring::fill(function_ref<void(Ptr, Barrier)> start) const {
  Place place = advance();
  (empty + place.stage).await(place.lap ^ 1); // The lap before has been read.
  start(getBuffer(place.stage), full + place.stage);
}

Val Ring::take() const {
  Place place = advance();
  (full + place.stage).await(place.lap);
  return place.stage;
}

void Ring::release(Val stage) const {
  onLeader(kb, [&] { (empty + stage).arrive(); });
}

Turns::Turns(KernelBuilder &kb, Barrier barriers)
    : kb(kb), barriers(barriers), parity(kb.variable(kb.i32(1))) {}

void Turns::initialize() const {
  for (int group = 0; group < 2; ++group)
    (barriers + group).initialize(/*arrivals=*/4);
}

void Turns::await(Val group) const {
  Val now = parity.load();
  (barriers + group).await(now ^ group);
  parity.store(now ^ 1);
}

void Turns::pass(Val group) const {
  onLeader(kb, [&] { (barriers + (group ^ 1)).arrive(); });
}
