// Calls of any f32 or bf16 layer, on made-up data.

#ifndef MOE_EXAMPLES_MADE_UP_H
#define MOE_EXAMPLES_MADE_UP_H

#include "support.h"

#include <string.h>

enum { MaxTensors = 32, MaxPrinted = 64 };

/// A call's arguments, and then its results.
typedef struct Tensors {
  DLTensor all[MaxTensors];
  int64_t shapes[MaxTensors][MaxRank];
} Tensors;

/// Starts a call, whose arguments have shapes but no data yet.
static inline MoeCall describeArguments(const MoeFunction *function,
                                        DLDevice device, int64_t tokens,
                                        Tensors *tensors) {
  const MoeFunctionInfo *info = moeFunctionGetInfo(function);
  require(info->numArguments + info->numResults <= MaxTensors,
          "the layer has too many tensors");
  for (size_t i = 0; i < info->numArguments; ++i)
    tensors->all[i] =
        describe(&info->arguments[i], device, tokens, tensors->shapes[i]);
  return (MoeCall){.arguments = tensors->all,
                   .numArguments = info->numArguments,
                   .results = tensors->all + info->numArguments,
                   .numResults = info->numResults};
}

/// The arguments' shapes decide the results' shapes and the workspace's size.
static inline void allocateCall(const MoeFunction *function, DLDevice device,
                                Tensors *tensors, MoeCall *call) {
  const MoeTensorInfo *results = moeFunctionGetInfo(function)->results;
  for (size_t i = 0, at = call->numArguments; i < call->numResults; ++i, ++at) {
    tensors->all[at] = describe(&results[i], device, 0, tensors->shapes[at]);
    check(moeFunctionGetResultShape(function, call, i, tensors->shapes[at]));
  }
  check(moeFunctionGetWorkspaceSize(function, call, &call->workspaceBytes));
  check(moeDeviceAllocate(device, call->workspaceBytes, &call->workspace));
  for (size_t i = 0; i < call->numArguments + call->numResults; ++i)
    allocate(&tensors->all[i]);
}

static inline void freeCall(DLDevice device, Tensors *tensors, MoeCall *call) {
  for (size_t i = 0; i < call->numArguments + call->numResults; ++i)
    check(moeDeviceFree(device, tensors->all[i].data));
  check(moeDeviceFree(device, call->workspace));
}

/// The bytes of an element.
static inline size_t getWidth(const DLTensor *tensor) {
  require((tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32) ||
              tensor->dtype.code == kDLBfloat,
          "the arguments and the first result must be f32 or bf16");
  return tensor->dtype.bits / 8;
}

/// Here and below, a bf16 is the last two bytes of an f32.
static inline void fill(const DLTensor *tensor, size_t seed) {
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

static inline void print(const char *prefix, const DLTensor *tensor) {
  size_t count = countElements(tensor), width = getWidth(tensor);
  for (size_t i = 0; i < count && i < MaxPrinted; ++i) {
    float value = 0;
    check(moeDeviceDownload(tensor->device, (char *)(&value + 1) - width,
                            (char *)tensor->data + i * width, width));
    printf("%s%.9g\n", prefix, value);
  }
}

#endif // MOE_EXAMPLES_MADE_UP_H
