// The table of targets, and their LLVM back ends.

#include "moe/Codegen/Target.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"

using namespace llvm;
using namespace moe;

#define AVX2_FEATURES "avx,avx2,fma,f16c,bmi2"
#define AVX512_FEATURES AVX2_FEATURES ",avx512f,avx512vl,avx512bw,avx512dq"

static constexpr StringLiteral x86 = "x86_64-unknown-linux-gnu";

/// Best first. A NEON "vector" is two registers, which halves the broadcasts.
static constexpr Isa isas[] = {
    {"amx", x86, AVX512_FEATURES ",avx512bf16,amx-tile,amx-bf16", 16, 32,
     /*hasBf16Dot=*/true, /*hasTiles=*/true},
    {"avx512bf16", x86, AVX512_FEATURES ",avx512bf16", 16, 32,
     /*hasBf16Dot=*/true},
    {"avx512", x86, AVX512_FEATURES, 16, 32},
    {"avx2", x86, AVX2_FEATURES, 8, 16},
    {"neon", "aarch64-unknown-linux-gnu", "neon", 8, 16}};

static constexpr int capabilities[] = {80,  86,  87,  89,  90,
                                       100, 103, 110, 120, 121};

SmallVector<StringRef> Isa::getFeatures() const {
  return to_vector(split(features, ','));
}

static const Isa *findHostIsa() {
  StringMap<bool> present = sys::getHostCPUFeatures();
  Triple::ArchType host = Triple(sys::getProcessTriple()).getArch();
  for (const Isa &isa : isas)
    if (Triple(isa.triple.str()).getArch() == host &&
        all_of(isa.getFeatures(),
               [&](StringRef feature) { return present.lookup(feature); }))
      return &isa;
  return nullptr;
}

Expected<moe::Target> moe::Target::parse(StringRef text) {
  if (text == "cpu") {
    if (const Isa *isa = findHostIsa())
      return Target{.isa = isa};
    return createStringError("this CPU has neither AVX2 with FMA nor NEON");
  }
  if (text == "cuda")
    return Target{.sm = capabilities[0]};
  std::string known = "cpu";
  for (const Isa &isa : isas) {
    std::string name = ("cpu:" + isa.name).str();
    if (text == name)
      return Target{.isa = &isa};
    known += ", " + name;
  }
  known += ", cuda";
  for (int sm : capabilities) {
    std::string name = "cuda:sm_" + std::to_string(sm);
    if (text == name || (sm >= 90 && text == name + "a"))
      return Target{.sm = sm, .isHopper = text == "cuda:sm_90a"};
    known += ", " + name + (sm == 90 ? ", " + name + "a" : "");
  }
  return createStringError("unknown target '" + text + "'; the targets are " +
                           known);
}

#define INITIALIZE_BACK_END(Name)                                              \
  (LLVMInitialize##Name##TargetInfo(), LLVMInitialize##Name##Target(),         \
   LLVMInitialize##Name##TargetMC(), LLVMInitialize##Name##AsmPrinter())

static std::unique_ptr<TargetMachine>
createMachine(StringRef tripleName, StringRef cpu, StringRef features) {
  [[maybe_unused]] static const bool initialized = [] {
    INITIALIZE_BACK_END(X86);
    INITIALIZE_BACK_END(AArch64);
    INITIALIZE_BACK_END(NVPTX);
    return true;
  }();
  Triple triple{Twine(tripleName)};
  std::string error;
  TargetOptions options;
  // A product and a sum are rounded apart unless the IR fuses them.
  options.AllowFPOpFusion = FPOpFusion::Strict;
  return std::unique_ptr<TargetMachine>(
      TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, cpu, features, options, Reloc::PIC_));
}

std::unique_ptr<TargetMachine> moe::Target::createHostMachine() const {
  if (!isa)
    return createMachine(sys::getProcessTriple(), "", "");
  return createMachine(isa->triple, "", "+" + join(isa->getFeatures(), ",+"));
}

std::unique_ptr<TargetMachine> moe::Target::createDeviceMachine() const {
  // The oldest architecture and PTX that have what the kernels use. The driver
  // compiles them for the GPU that is present.
  constexpr StringLiteral triple = "nvptx64-nvidia-cuda";
  if (sm < 90)
    return createMachine(triple, "sm_80", "+ptx70");
  return createMachine(triple, isHopper ? "sm_90a" : "sm_90", "+ptx80");
}
