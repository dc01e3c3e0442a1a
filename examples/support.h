// What the example programs share.

#ifndef MOE_EXAMPLES_SUPPORT_H
#define MOE_EXAMPLES_SUPPORT_H

#include "moe-c/Runtime.h"

#include <stdio.h>
#include <stdlib.h>

enum { MaxRank = 4 };

static inline void require(int condition, const char *message) {
  if (!condition) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
  }
}

static inline void check(MoeStatus status) {
  require(!status, moeStatusGetMessage(status));
}

static inline size_t countElements(const DLTensor *tensor) {
  size_t count = 1;
  for (int i = 0; i < tensor->ndim; ++i)
    count *= tensor->shape[i];
  return count;
}

static inline size_t countBytes(const DLTensor *tensor) {
  return countElements(tensor) * tensor->dtype.bits / 8;
}

/// A tensor with no data yet, whose sizes are kept in `shape`.
static inline DLTensor describe(const MoeTensorInfo *info, DLDevice device,
                                int64_t tokens, int64_t *shape) {
  require(info->ndim <= MaxRank, "a tensor's rank is too high");
  for (int i = 0; i < info->ndim; ++i)
    shape[i] = info->shape[i] == MOE_DYNAMIC ? tokens : info->shape[i];
  return (DLTensor){.device = device,
                    .ndim = info->ndim,
                    .dtype = info->dtype,
                    .shape = shape};
}

static inline void allocate(DLTensor *tensor) {
  check(moeDeviceAllocate(tensor->device, countBytes(tensor), &tensor->data));
}

#endif // MOE_EXAMPLES_SUPPORT_H
