// The machines that code is generated for.

#ifndef MOE_CODEGEN_TARGET_H
#define MOE_CODEGEN_TARGET_H

#include "llvm/ADT/SmallVector.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <memory>

namespace llvm {
class TargetMachine;
} // namespace llvm

namespace moe {

/// An instruction set of the CPU.
struct Isa {
  llvm::StringLiteral name, triple;
  /// LLVM's names of all that the code may use, separated by commas.
  llvm::StringLiteral features;
  /// The f32 values in a vector, and how many such vectors the registers hold.
  int lanes, registers;
  bool hasBf16Dot = false, hasTiles = false;

  llvm::SmallVector<llvm::StringRef> getFeatures() const;
};

struct Target {
  /// Accepts `cpu`, `cpu:ISA`, `cuda` and `cuda:sm_NN`.
  static llvm::Expected<Target> parse(llvm::StringRef text);

  bool isCuda() const { return sm != 0; }

  /// For the code that the runtime calls, which on the CPU is all of it.
  std::unique_ptr<llvm::TargetMachine> createHostMachine() const;
  std::unique_ptr<llvm::TargetMachine> createDeviceMachine() const;

  const Isa *isa = nullptr; ///< Null for CUDA.
  int sm = 0;               ///< The compute capability, as in 80.
  bool isHopper = false;    ///< sm_90a, whose code runs on no later GPU.
};

} // namespace moe

#endif // MOE_CODEGEN_TARGET_H
