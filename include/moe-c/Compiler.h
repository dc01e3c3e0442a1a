// The C API of the compiler. Link with -lmoe-compiler -lmoe-runtime.
//
// Any function may be called from several threads at once; calls on one MoeIR
// take turns. None leaves a thread or handles a signal. Input that the
// compiler refuses gives MoeInvalidArgument, with the diagnostics as the
// status's message.

#ifndef MOE_C_COMPILER_H
#define MOE_C_COMPILER_H

#include "moe-c/Runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/// A verified MLIR module.
typedef struct MoeIR MoeIR;

/// Is called once, with all of an output, which is valid only meanwhile.
typedef void MoeBytesCallback(void *context, const char *bytes, size_t size);

/// Parses text or bytecode. On failure `*out` is NULL.
MOE_FALLIBLE MoeStatus moeIRParse(const void *bytes, size_t size, MoeIR **out);
MOE_API void moeIRDestroy(MoeIR *ir);

/// A tensor of a checkpoint, whose `dtype` is named as in safetensors.
typedef struct MoeWeight {
  const char *name, *dtype;
  int ndim;
  const int64_t *shape;
} MoeWeight;

/// A block of a Hugging Face model. Fields that are 0 take their defaults.
typedef struct MoeImport {
  /// The text of config.json.
  const char *config;
  /// Without any, the weights get their family's usual names.
  const MoeWeight *weights;
  size_t numWeights;
  /// As moe-import's options. An empty prefix is not the same as NULL.
  int64_t layer;
  const char *stack, *prefix, *dtype;
  /// Adds the router's logits as a last result.
  int routerLogits;
  /// Computes just what the block's module does in transformers.
  int asModule;
  /// Refuses a block that has jitter or dropout in training.
  int training;
} MoeImport;

/// Gives a function from `x` and the block's weights to `y`. On failure `*out`
/// is NULL.
MOE_FALLIBLE MoeStatus moeIRImport(const MoeImport *block, MoeIR **out);

/// Tools that do not know the dialect can read the `generic` form.
MOE_FALLIBLE MoeStatus moeIRPrint(MoeIR *ir, int generic,
                                  MoeBytesCallback *receive, void *context);

/// Runs passes as moe-opt names them, as in "moe-differentiate{wrt=x},cse". A
/// failure leaves the module as it was. LLVM itself prints why it cannot read
/// an option's value.
MOE_FALLIBLE MoeStatus moeIRRunPasses(MoeIR *ir, const char *pipeline);

typedef enum MoeOutput {
  MoeOutputModule, ///< For moeModuleLoadFromMemory.
  MoeOutputLLVM,
  MoeOutputPTX,
  MoeOutputPlan
} MoeOutput;

/// Fields that are 0 take their defaults.
typedef struct MoeCompileOptions {
  /// As moe-compile's --target; by default "cpu".
  const char *target;
  /// The GPU that the target "cuda" stands for.
  int gpu;
  /// A file that moe-run --tune has written.
  const char *tuningPath;
  MoeOutput output;
} MoeCompileOptions;

/// Compiles the public functions, and leaves `ir` as it is.
MOE_FALLIBLE MoeStatus moeIRCompile(MoeIR *ir, const MoeCompileOptions *options,
                                    MoeBytesCallback *receive, void *context);

#ifdef __cplusplus
} // extern "C"
#endif

#endif // MOE_C_COMPILER_H
