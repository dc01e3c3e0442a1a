// Loads, stores, atomics, fences and asynchronous copies.

#include "Instructions/FloatFormats.h"
#include "Instructions/Lanewise.h"
#include "Machine/Block.h"

#include <cstring>

namespace moe::emulator {
namespace {

constexpr std::string_view orderings = "relaxed acquire release acq_rel";
constexpr std::string_view scopes = "cta cluster gpu sys";

/// Reads the cache hints, and returns whether a policy operand follows.
bool takeCacheHints(Statement &s) {
  s.accept("L1::evict_normal L1::evict_unchanged L1::evict_first "
           "L1::evict_last L1::no_allocate");
  s.accept("L2::64B L2::128B L2::256B");
  return s.accept("L2::cache_hint");
}

/// Reads what ld and st have in common. Modifiers::mode says whether the access
/// is strong, in which case it cannot race with another strong one.
void takeAccess(Statement &s) {
  Modifiers &m = s.modifiers;
  m.mode = s.accept("volatile") || (s.accept(orderings) && s.accept(scopes));
  s.accept("weak");
  s.takeSpace();
  std::optional<unsigned> vector = s.choose("v2 v4");
  m.count = vector ? 2 << *vector : 1;
  m.type = s.takeType("b8 b16 b32 b64 u8 u16 u32 u64 s8 s16 s32 s64 f32 f64");
  if (m.count * m.type.bytes() > 16)
    s.error("a vector has at most 16 bytes");
}

template <typename T>
void executeLoad(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count * sizeof(T);
  bool isStrong = m.mode && m.space != Space::Const && m.space != Space::Param;
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    uint64_t address = getAddress(warp, instruction, m.count);
    const std::byte *data = isStrong
                                ? warp.accessAtomically(m.space, address, size)
                                : warp.load(m.space, address, size);
    for (unsigned i = 0; i < m.count; ++i) {
      T value;
      std::memcpy(&value, data + i * sizeof(T), sizeof(T));
      warp.set(instruction.operands[i], lane, value);
    }
  });
}

template <typename T>
void executeStore(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count * sizeof(T);
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    std::array<T, 4> values;
    for (unsigned i = 0; i < m.count; ++i)
      values[i] = warp.get(instruction.operands[1 + i], lane);
    const auto *data = reinterpret_cast<const std::byte *>(values.data());
    uint64_t address = getAddress(warp, instruction, 0);
    if (m.mode)
      std::memcpy(warp.accessAtomically(m.space, address, size), data, size);
    else
      warp.store(m.space, address, size, data);
  });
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
  if (takeCacheHints(s))
    s.input(b64);
  withElement(s.modifiers.type,
              [&]<typename T>(T) { s.instruction.execute = executeLoad<T>; });
}

void store(Statement &s) {
  takeAccess(s);
  s.accept("wb cg cs wt");
  s.address();
  s.inputs(s.modifiers.count, s.modifiers.type, Width::AtLeast);
  if (takeCacheHints(s))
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
  // The order of lanes is unspecified, so it varies too.
  unsigned first = warp.block.random() % warpSize;
  forEachLane(std::rotr(lanes, first), [&](unsigned turn) {
    unsigned lane = warp.lane = (first + turn) % warpSize;
    std::byte *data = warp.accessAtomically(
        m.space, getAddress(warp, instruction, hasResult), m.type.bytes());
    uint64_t old = 0;
    std::memcpy(&old, data, m.type.bytes());
    uint64_t value = update(m, old, warp.get(inputs[1], lane),
                            m.mode == Cas ? warp.get(inputs[2], lane) : 0);
    std::memcpy(data, &value, m.type.bytes());
    if (hasResult)
      warp.set(instruction.operands[0], lane, old);
  });
}

template <bool hasResult>
void atomic(Statement &s) {
  Modifiers &m = s.modifiers;
  s.accept(orderings);
  s.accept(scopes);
  s.takeSpace();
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

void doNothing(Warp &, const Instruction &, LaneMask) {}

/// Emulated memory is sequentially consistent, so fences have no work to do.
void fence(Statement &s) {
  s.accept("sc acq_rel acquire release");
  s.require("cta cluster gpu gl sys");
  s.instruction.execute = doNothing;
}

void prefetch(Statement &s) {
  s.takeSpace();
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

/// The destination is off limits until the wait, so all that can be observed is
/// when the source is read: at once, or as late as the wait.
void executeCopy(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  Modifiers m = instruction.modifiers;
  unsigned size = m.count;
  bool isEarly = warp.block.random() & 1;
  forEachLane(lanes, [&](unsigned lane) {
    warp.lane = lane;
    uint64_t to = getAddress(warp, instruction, 0, 0);
    uint64_t from = getAddress(warp, instruction, 1, 1);
    uint32_t sourceSize = warp.get(instruction.operands[2], lane);
    if (m.sourceType == predicate)
      sourceSize = (sourceSize & 1) != m.negate ? 0 : size;
    if (sourceSize > size)
      fail(Status::IllegalInstruction, "cp.async reads ", sourceSize,
           " bytes but writes only ", size);
    checkAlignment(to, size);
    AsyncCopy copy{.destination = uint32_t(to),
                   .group = warp.committedGroups[lane],
                   .lane = uint8_t(lane),
                   .size = uint8_t(size),
                   .sourceSize = uint8_t(sourceSize)};
    if (sourceSize) {
      checkAlignment(from, size);
      const std::byte *source = warp.block.global.access(from, sourceSize);
      if (isEarly)
        std::memcpy(copy.value.data(), source, sourceSize);
      else
        copy.source = source;
    }
    warp.block.shared.beginAsyncWrite(warp, to, size);
    warp.copies.push_back(copy);
  });
}

void executeCommit(Warp &warp, const Instruction &, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) { ++warp.committedGroups[lane]; });
}

void executeWait(Warp &warp, const Instruction &instruction, LaneMask lanes) {
  warp.completeCopies(lanes, instruction.literals[0]);
}

void startCopy(Statement &s) {
  bool skipsL1 = s.require("ca cg");
  s.require("shared shared::cta");
  s.require("global");
  bool hasPolicy = takeCacheHints(s);
  s.address();
  s.address();
  unsigned size = s.modifiers.count = s.immediate(16);
  if (size != 16 && (skipsL1 || (size != 4 && size != 8)))
    s.error("cannot copy ", size, " bytes");
  if (s.countOperandsLeft() == hasPolicy) {
    s.implicit(size);
  } else if (s.atPredicate()) {
    s.modifiers.sourceType = predicate;
    s.condition();
  } else {
    s.input(b32);
  }
  if (hasPolicy)
    s.input(b64);
  s.instruction.execute = executeCopy;
}

void copy(Statement &s) {
  s.require("async");
  if (s.accept("commit_group")) {
    s.instruction.execute = executeCommit;
  } else if (std::optional<unsigned> all = s.choose("wait_group wait_all")) {
    s.instruction.literals = {*all ? -1 : int64_t(s.immediate(1 << 16))};
    s.instruction.execute = executeWait;
  } else {
    startCopy(s);
  }
}

} // namespace

InstructionTable getMemoryInstructions() {
  return {
      {"atom", atomic<true>},
      {"cp", copy},
      {"createpolicy", createPolicy},
      {"fence", fence},
      {"ld", load},
      {"ldu", load},
      {"membar", fence},
      {"prefetch", prefetch},
      {"red", atomic<false>},
      {"st", store},
  };
}

} // namespace moe::emulator
