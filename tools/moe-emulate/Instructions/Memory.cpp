// Loads, stores, atomics and cache hints.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

#include <cstring>

namespace moe::emulator {
namespace {

void takeSpaceAndSemantics(Statement &s, Semantics implied) {
  Space space = s.takeSpace();
  if (s.takeSemantics(implied).isStrong && space <= Space::Global)
    s.getKernel().hasStrongGlobalAccess = true;
}

/// Reads what ld and st have in common.
void takeAccess(Statement &s) {
  Modifiers &m = s.modifiers;
  takeSpaceAndSemantics(s, {.isStrong = s.accept("volatile")});
  s.accept("weak");
  std::optional<unsigned> vector = s.choose("v2 v4");
  m.count = vector ? 2 << *vector : 1;
  m.type = s.takeType("b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64");
  if (m.count * m.type.bytes() > 16)
    s.error("a vector has at most 16 bytes");
}

/// Follows one strong instruction through its lanes, and then gives it its
/// effects on ordering and on the scheduler.
class StrongAccess {
public:
  StrongAccess(Warp &warp, const Instruction &instruction, LaneMask lanes)
      : warp(warp), modifiers(instruction.modifiers), lanes(lanes) {}

  std::byte *locate(Access::Kind kind, uint64_t address, unsigned size) {
    std::byte *data = warp.accessStrongly(kind, modifiers.space, address, size);
    address += getWindow(modifiers.space);
    if (!count || targets[count - 1].address != address)
      targets[count++] = {address, 0};
    targets[count - 1].lanes |= 1u << warp.lane;
    uint64_t value = 0;
    std::memcpy(&value, data, std::min<size_t>(size, sizeof(value)));
    digest += (address * 0x9e3779b97f4a7c15) ^ value;
    return data;
  }

  void finishRead() {
    for (Target target : std::span(targets.data(), count))
      warp.order.observe(target.lanes, target.address, modifiers.semantics);
    warp.poll(lanes, digest);
  }

  void finishWrite(bool isUpdate) {
    for (Target target : std::span(targets.data(), count))
      warp.order.publish(lanes, target.address, modifiers.semantics, isUpdate);
  }

private:
  struct Target {
    uint64_t address;
    LaneMask lanes;
  };

  Warp &warp;
  const Modifiers &modifiers;
  LaneMask lanes;
  Lanes<Target> targets;
  unsigned count = 0;
  uint64_t digest = 0;
};

template <typename T>
void executeLoad(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count * sizeof(T);
  StrongAccess strong(warp, instruction, lanes);
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    uint64_t address = getAddress(warp, instruction, m.count);
    const std::byte *data =
        m.semantics.isStrong ? strong.locate(Access::StrongRead, address, size)
                             : warp.load(m.space, address, size);
    for (unsigned i = 0; i < m.count; ++i) {
      T value;
      std::memcpy(&value, data + i * sizeof(T), sizeof(T));
      warp.set(instruction.operands[i], lane, value);
    }
  });
  if (m.semantics.isStrong)
    strong.finishRead();
}

template <typename T>
void executeStore(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count * sizeof(T);
  StrongAccess strong(warp, instruction, lanes);
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    std::array<T, 4> values;
    for (unsigned i = 0; i < m.count; ++i)
      values[i] = warp.get(instruction.operands[1 + i], lane);
    const auto *data = reinterpret_cast<const std::byte *>(values.data());
    uint64_t address = getAddress(warp, instruction, 0);
    if (m.semantics.isStrong)
      std::memcpy(strong.locate(Access::Atomic, address, size), data, size);
    else
      warp.store(m.space, address, size, data);
  });
  if (m.semantics.isStrong) {
    strong.finishWrite(/*isUpdate=*/false);
    warp.block.noteProgress();
  }
}

template <typename Decode>
void withElement(Type type, Decode decode) {
  if (type.bits != 8)
    withInteger(type, decode);
  else if (type.kind == Type::Signed)
    decode(int8_t());
  else
    decode(uint8_t());
}

void load(Statement &s) {
  takeAccess(s);
  s.accept("ca cg cs lu cv");
  s.accept("nc");
  s.outputs(s.modifiers.count, s.modifiers.type, Width::AtLeast);
  s.address();
  if (s.takeCacheHints())
    s.input(b64);
  withElement(s.modifiers.type,
              [&]<typename T>(T) { s.instruction.execute = executeLoad<T>; });
}

void store(Statement &s) {
  takeAccess(s);
  s.accept("wb cg cs wt");
  s.address();
  s.inputs(s.modifiers.count, s.modifiers.type, Width::AtLeast);
  if (s.takeCacheHints())
    s.input(b64);
  withElement(s.modifiers.type,
              [&]<typename T>(T) { s.instruction.execute = executeStore<T>; });
}

enum AtomicOp { And, Or, Xor, Cas, Exch, Add, Inc, Dec, Min, Max };

uint64_t addFloats(uint64_t a, uint64_t b, Type type) {
  if (type.isPair)
    return addFloats(a >> 16, b >> 16, type.element()) << 16 |
           addFloats(a, b, type.element());
  return encodeFloat(decodeFloat(a, type) + decodeFloat(b, type), type,
                     Rounding::Nearest);
}

uint64_t update(Modifiers m, uint64_t old, uint64_t b, uint64_t c) {
  old = extend(old, m.type), b = extend(b, m.type);
  bool isLess =
      m.type.kind == Type::Signed ? int64_t(old) < int64_t(b) : old < b;
  switch (AtomicOp(m.mode)) {
  case And:
    return old & b;
  case Or:
    return old | b;
  case Xor:
    return old ^ b;
  case Cas:
    return old == b ? c : old;
  case Exch:
    return b;
  case Add:
    return m.type.isFloat() ? addFloats(old, b, m.type) : old + b;
  case Inc:
    return isLess ? old + 1 : 0;
  case Dec:
    return old == 0 || old > b ? b : old - 1;
  case Min:
    return isLess ? old : b;
  case Max:
    return isLess ? b : old;
  }
  __builtin_unreachable();
}

template <bool hasResult>
void executeAtomic(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  const Register *inputs = &instruction.operands[hasResult];
  StrongAccess strong(warp, instruction, lanes);
  // The order of lanes is unspecified, so it varies too.
  unsigned first = warp.block.grid.random() % warpSize;
  forEachLane(std::rotr(lanes, first), [&](unsigned turn) {
    unsigned lane = warp.lane = (first + turn) % warpSize;
    std::byte *data =
        strong.locate(Access::Atomic, getAddress(warp, instruction, hasResult),
                      m.type.bytes());
    uint64_t old = 0;
    std::memcpy(&old, data, m.type.bytes());
    uint64_t value = update(m, old, warp.get(inputs[1], lane),
                            m.mode == Cas ? warp.get(inputs[2], lane) : 0);
    if (value != extend(old, m.type))
      warp.block.noteProgress();
    std::memcpy(data, &value, m.type.bytes());
    if (hasResult)
      warp.set(instruction.operands[0], lane, old);
  });
  if (hasResult)
    strong.finishRead();
  strong.finishWrite(/*isUpdate=*/true);
}

template <bool hasResult>
void atomic(Statement &s) {
  Modifiers &m = s.modifiers;
  takeSpaceAndSemantics(s, {.isStrong = true});
  m.mode = s.require("and or xor cas exch add inc dec min max");
  m.type =
      s.takeType(m.mode < Add    ? bitTypes
                 : m.mode == Add ? "u32 s32 u64 f16 f16x2 bf16 bf16x2 f32 f64"
                                 : "u32 s32 u64 s64");
  if (m.type.isFloat())
    s.accept("noftz");
  if (hasResult)
    s.output(m.type);
  s.address();
  s.input(m.type);
  if (m.mode == Cas)
    s.input(m.type);
  if (s.accept("L2::cache_hint"))
    s.input(b64);
  s.instruction.execute = executeAtomic<hasResult>;
}

void executeDiscard(Warp &warp, const Instruction &instruction,
                    LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    uint64_t address = getAddress(warp, instruction, 0);
    checkAlignment(address, lineBytes);
    fillWithPoison(warp.block.grid.access(warp,
                                          warp.makeAccess(Access::Discard),
                                          address, lineBytes),
                   lineBytes);
  });
}

void discard(Statement &s) {
  s.accept("global");
  s.require("L2");
  s.address();
  if (s.immediate(lineBytes) != lineBytes)
    s.error("the size must be ", lineBytes);
  s.instruction.execute = executeDiscard;
}

void prefetch(Statement &s) {
  s.takeSpace();
  if (s.accept("tensormap"))
    s.requireTarget(90);
  else
    s.require("L1 L2 L2::evict_last L2::evict_normal");
  s.address();
  s.instruction.execute = doNothing;
}

void createPolicy(Statement &s) {
  s.require("fractional");
  while (s.accept("L2::evict_last L2::evict_normal L2::evict_first "
                  "L2::evict_unchanged"))
    ;
  s.require("b64");
  s.output(b64);
  if (s.countOperandsLeft())
    s.input(f32);
  s.instruction.execute = doNothing;
}

} // namespace

InstructionTable getMemoryInstructions() {
  return {
      {"atom", atomic<true>}, {"createpolicy", createPolicy},
      {"discard", discard},   {"ld", load},
      {"ldu", load},          {"prefetch", prefetch},
      {"red", atomic<false>}, {"st", store},
  };
}

} // namespace moe::emulator
