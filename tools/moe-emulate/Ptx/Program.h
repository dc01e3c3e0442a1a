// The decoded form of a PTX module.

#ifndef MOE_EMULATE_PTX_PROGRAM_H
#define MOE_EMULATE_PTX_PROGRAM_H

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

namespace moe::emulator {

class GlobalMemory;
class Warp;
struct Instruction;

inline constexpr unsigned warpSize = 32;
using LaneMask = uint32_t;
inline constexpr LaneMask allLanes = ~0u;
inline constexpr unsigned registersPerMultiprocessor = 65536;

/// What fresh storage holds: a NaN in every float format, and a wild index.
inline constexpr uint32_t poison = 0x7ff57ff5;

struct Dim3 {
  uint32_t x = 1, y = 1, z = 1;

  uint64_t count() const { return uint64_t(x) * y * z; }
  uint32_t operator[](unsigned axis) const {
    return axis == 0 ? x : axis == 1 ? y : z;
  }
  /// The coordinates of element `index` of a box of this size.
  Dim3 locate(uint64_t index) const {
    return {uint32_t(index % x), uint32_t(index / x % y),
            uint32_t(index / x / y)};
  }
  bool operator==(const Dim3 &) const = default;
  friend std::ostream &operator<<(std::ostream &out, Dim3 dim) {
    return out << '(' << dim.x << ',' << dim.y << ',' << dim.z << ')';
  }
};

struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, BFloat, Predicate };
  Kind kind = Bits;
  uint8_t bits = 32;   // Of the whole value.
  bool isPair = false; // f16x2 and bf16x2

  static std::optional<Type> parse(std::string_view name);
  unsigned bytes() const { return bits / 8; }
  bool isFloat() const { return kind == Float || kind == BFloat; }
  Type element() const { return isPair ? Type{kind, 16} : *this; }
  bool operator==(const Type &) const = default;
};
inline constexpr Type predicate{Type::Predicate, 1}, b32{Type::Bits, 32},
    b64{Type::Bits, 64}, f16{Type::Float, 16}, bf16{Type::BFloat, 16},
    f32{Type::Float, 32}, f64{Type::Float, 64};

enum class Space : uint8_t { Generic, Global, Const, Shared, Local, Param };
enum class Rounding : uint8_t { Nearest, Zero, Down, Up };

/// The memory ordering of an access or a fence. Strong accesses do not race
/// with each other.
struct Semantics {
  bool isStrong : 1 = false, acquires : 1 = false, releases : 1 = false;
  bool isBlockScoped : 1 = false;
};

/// An instruction's modifiers, as far as they matter while it runs.
struct Modifiers {
  Type type, sourceType;
  Space space = Space::Generic;
  Rounding rounding = Rounding::Nearest;
  Semantics semantics;
  uint8_t count = 1; // Vector length.
  uint8_t mode = 0;  // Its meaning depends on the opcode.
  bool flush = false, saturate = false, relu = false;
  bool negate = false; // The predicate operand is written `!p`.
};

/// Every operand is a register: immediates and special registers are preset
/// ones. A slot holds 32 bits a lane; a wide value has its high half in the
/// next slot.
struct Register {
  uint32_t slot = 0;
  bool isWide = false;
};

using Executor = void (*)(Warp &, const Instruction &, LaneMask);

struct Instruction {
  /// The few that the machine treats specially.
  enum Role : uint8_t { Ordinary, Move, Wgmma, RegisterRequest };

  Executor execute = nullptr;
  Executor inner = nullptr;       // For executors that wrap another.
  std::vector<Register> operands; // In the order written.
  std::vector<int64_t> literals;  // Address offsets, branch targets and so on.
  std::optional<Register> guard;
  bool negateGuard = false;
  Role role = Ordinary;
  uint8_t outputs = 0; // How many operands, from the first, are written.
  Modifiers modifiers;
  uint32_t line = 0;
};

/// What a slot holds when a thread starts: `compute(warp, lane, value)`, or
/// without that function `value`.
struct Slot {
  uint32_t value = poison;
  uint32_t (*compute)(const Warp &, unsigned, uint32_t) = nullptr;
};

struct Extent {
  uint32_t offset = 0, size = 0;
  uint32_t end() const { return offset + size; }
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Slot> slots;
  std::vector<Extent> parameters, sharedVariables;
  uint32_t staticSharedBytes = 0, dynamicSharedOffset = 0, localBytes = 0;
  std::optional<Dim3> maxThreads, requiredThreads;
  uint32_t minBlocks = 1, maxRegisters = 256;
  bool hasWgmma = false, setsRegisters = false, hasStrongGlobalAccess = false;

  uint32_t getMaxThreads() const {
    Dim3 limit = maxThreads.value_or(requiredThreads.value_or(Dim3{1024}));
    return std::clamp<uint64_t>(limit.count(), 1, 1024);
  }
  /// What ptxas gives each thread of a kernel that uses setmaxnreg.
  uint32_t getEntryRegisters() const {
    uint32_t threads = maxThreads || requiredThreads ? getMaxThreads() : 1;
    uint32_t share = registersPerMultiprocessor / (threads * minBlocks);
    return std::max(std::min(share, maxRegisters) / 8, 1u) * 8;
  }
  uint32_t parameterBytes() const {
    return parameters.empty() ? 0 : parameters.back().end();
  }
};

struct Module {
  int target = 0;              // 90 for sm_90 and sm_90a.
  bool isArchSpecific = false; // The `a` of sm_90a.
  std::map<std::string, Kernel, std::less<>> kernels;
  std::vector<uint64_t> allocations; // Of its .global and .const variables.
};

/// Decodes `text`, placing its variables in `memory`. Throws a Fault that names
/// the line of anything malformed or unknown.
Module parseModule(std::string_view text, GlobalMemory &memory);

} // namespace moe::emulator

#endif
