// Runs a compiled f32 or bf16 layer on made-up data, on the CPU or on CUDA, and
// prints the start of its first result. It links only the runtime:
//
//   cc examples/run_layer.c -Iinclude -Lbuild/lib -lmoe-runtime -o run_layer
//   LD_LIBRARY_PATH=build/lib ./run_layer layer.so 4

#include "made_up.h"

/// Swaps a plain argument for a packed one, which runs faster.
static void pack(const MoeFunction *function, size_t index, DLTensor *tensor) {
  const MoeTensorInfo *info = &moeFunctionGetInfo(function)->arguments[index];
  DLTensor packed = {.device = tensor->device,
                     .ndim = 2,
                     .dtype = {kDLUInt, 8, 1},
                     .shape = (int64_t *)info->packedShape};
  allocate(&packed);
  check(moeFunctionPack(function, index, tensor, /*first=*/0, &packed,
                        /*threads=*/0));
  check(moeDeviceFree(tensor->device, tensor->data));
  *tensor = packed;
}

int main(int argc, char **argv) {
  require(argc == 3, "usage: run_layer layer.so TOKENS");
  int64_t tokens = atoll(argv[2]);
  MoeModule *module;
  const MoeFunction *function;
  check(moeModuleLoad(argv[1], &module));
  check(moeModuleFindFunction(module, NULL, &function));
  const MoeFunctionInfo *info = moeFunctionGetInfo(function);
  DLDevice device = {moeModuleGetInfo(module)->deviceType, 0};

  Tensors tensors;
  MoeCall call = describeArguments(function, device, tokens, &tensors);
  allocateCall(function, device, &tensors, &call);
  for (size_t i = 0; i < call.numArguments; ++i) {
    fill(&tensors.all[i], i);
    if (info->arguments[i].packedShape[1])
      pack(function, i, &tensors.all[i]);
  }

  check(moeFunctionRun(function, &call));
  check(moeModuleCheckFaults(module, device, call.stream)); // Waits for a GPU.
  if (call.numResults)
    print("", &call.results[0]);

  freeCall(device, &tensors, &call);
  moeModuleDestroy(module);
  return 0;
}
