// Runs a compiled f32 or bf16 layer on made-up data, on the CPU or on CUDA, and
// prints the start of its first result. It links only the runtime:
//
//   cc examples/run_layer.c -Iinclude -Lbuild/lib -lmoe-runtime -o run_layer
//   LD_LIBRARY_PATH=build/lib ./run_layer layer.so 4

#include "support.h"

#include <string.h>

enum { MaxTensors = 32, MaxPrinted = 64 };

/// The bytes of an element.
static size_t getWidth(const DLTensor *tensor) {
  require((tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32) ||
              tensor->dtype.code == kDLBfloat,
          "the arguments and the first result must be f32 or bf16");
  return tensor->dtype.bits / 8;
}

/// Here and below, a bf16 is the last two bytes of an f32.
static void fill(const DLTensor *tensor, size_t seed) {
  size_t count = countElements(tensor), width = getWidth(tensor);
  char *host = malloc(count * width);
  require(host || !count, "out of memory");
  for (size_t i = 0; i < count; ++i) {
    float value = ((float)((i * i + seed) % 31) - 15) / 32;
    memcpy(host + i * width, (char *)(&value + 1) - width, width);
  }
  check(moeDeviceUpload(tensor->device, tensor->data, host, count * width));
  free(host);
}

static void print(const DLTensor *tensor) {
  size_t count = countElements(tensor), width = getWidth(tensor);
  for (size_t i = 0; i < count && i < MaxPrinted; ++i) {
    float value = 0;
    check(moeDeviceDownload(tensor->device, (char *)(&value + 1) - width,
                            (char *)tensor->data + i * width, width));
    printf("%.9g\n", value);
  }
}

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
  size_t numTensors = info->numArguments + info->numResults;
  require(numTensors <= MaxTensors, "the layer has too many tensors");

  // The arguments' shapes decide the results' shapes and the workspace's size.
  DLTensor tensors[MaxTensors];
  int64_t shapes[MaxTensors][MaxRank];
  MoeCall call = {.arguments = tensors,
                  .numArguments = info->numArguments,
                  .results = tensors + info->numArguments,
                  .numResults = info->numResults};
  for (size_t i = 0; i < call.numArguments; ++i)
    tensors[i] = describe(&info->arguments[i], device, tokens, shapes[i]);
  for (size_t i = 0, at = call.numArguments; i < call.numResults; ++i, ++at) {
    tensors[at] = describe(&info->results[i], device, tokens, shapes[at]);
    check(moeFunctionGetResultShape(function, &call, i, shapes[at]));
  }
  check(moeFunctionGetWorkspaceSize(function, &call, &call.workspaceBytes));

  check(moeDeviceAllocate(device, call.workspaceBytes, &call.workspace));
  for (size_t i = 0; i < numTensors; ++i)
    allocate(&tensors[i]);
  for (size_t i = 0; i < call.numArguments; ++i) {
    fill(&tensors[i], i);
    if (info->arguments[i].packedShape[1])
      pack(function, i, &tensors[i]);
  }

  check(moeFunctionRun(function, &call));
  check(moeModuleCheckFaults(module, device, call.stream)); // Waits for a GPU.
  if (call.numResults)
    print(&call.results[0]);

  for (size_t i = 0; i < numTensors; ++i)
    check(moeDeviceFree(device, tensors[i].data));
  check(moeDeviceFree(device, call.workspace));
  moeModuleDestroy(module);
  return 0;
}
