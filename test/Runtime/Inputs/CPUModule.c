// A module written by hand. Its function "project" gives
//
//   y[t, n] = sum over k of x[t, k] * (experts[ids[t], n, k] + shared[n, k])
//
// and "idle" does nothing with two rows for each token.

#include "moe/ModuleABI.h"

// NOLINTBEGIN(readability-identifier-naming): the ABI fixes these names.

#define TEXT(...) #__VA_ARGS__

// clang-format off
const char moe_manifest[2048] = TEXT(
  {"abi": 1, "target": "cpu", "features": [], "functions": [
    {"name": "project",
     "arguments": [
       {"name": "x", "dtype": "f32", "shape": [-1, 4], "max_rows": 1000000},
       {"name": "ids", "dtype": "i32", "shape": [-1], "max_rows": 1000000},
       {"name": "experts", "dtype": "f32", "shape": [3, 2, 4], "packed_bytes": 64},
       {"name": "shared", "dtype": "f32", "shape": [2, 4], "packed_bytes": 64}],
     "results": [
       {"name": "y", "dtype": "f32", "shape": [-1, 2], "rows": {"argument": 0, "times": 1}}],
     "equal": [[{"argument": 0, "times": 1}, {"argument": 1, "times": 1}]]},
    {"name": "idle",
     "arguments": [
       {"name": "x", "dtype": "i8", "shape": [-1], "max_rows": 9223372036854775807}],
     "results": [
       {"name": "rows", "dtype": "i64", "shape": [-1, 0], "rows": {"argument": 0, "times": 2}}],
     "equal": []}]});
// clang-format on

const char moe_source[] = "// The source.";

enum { Depth = 4, Width = 2, Experts = 3, PackedFloats = 16 };

/// A packed matrix is transposed.
static void packMatrix(const float *matrix, float *packed) {
  for (int n = 0; n < Width; ++n)
    for (int k = 0; k < Depth; ++k)
      packed[k * Width + n] = matrix[n * Depth + k];
}

void moe_pack_0_2(const void *matrix, void *packed) {
  packMatrix(matrix, packed);
}

void moe_pack_0_3(const void *matrix, void *packed) {
  packMatrix(matrix, packed);
}

static float getWeight(const MoeAbiCall *call, int argument, int expert, int n,
                       int k) {
  const float *weights = call->tensors[argument];
  return call->packed ? weights[expert * PackedFloats + k * Width + n]
                      : weights[(expert * Width + n) * Depth + k];
}

static void projectRows(const int64_t *arguments, int64_t thread,
                        MoeAbiWorker *worker, int64_t (*next)(MoeAbiWorker *)) {
  const MoeAbiCall *call = (const MoeAbiCall *)arguments[0];
  const float *x = call->tensors[0];
  const int32_t *ids = call->tensors[1];
  float *y = call->tensors[4];
  float *sum = (float *)((char *)call->workspace + thread * MOE_ABI_ALIGNMENT);
  for (int64_t t = next(worker); t >= 0; t = next(worker)) {
    int32_t id = ids[t * call->rowStrides[1]];
    if (id < -1 || id >= Experts) {
      call->faults[MoeAbiFaultExpertId] = (MoeAbiFault){1, id};
      id = -1;
    }
    for (int n = 0; n < Width; ++n) {
      *sum = 0;
      for (int k = 0; k < Depth && id >= 0; ++k)
        *sum += x[t * call->rowStrides[0] + k] *
                (getWeight(call, 2, id, n, k) + getWeight(call, 3, 0, n, k));
      y[t * Width + n] = *sum;
    }
  }
}

void moe_run_0(MoeAbiCall *call) {
  int64_t address = (int64_t)call;
  call->parallelFor(call, call->rows[0], projectRows, &address);
}

int64_t moe_workspace_0(const MoeAbiCall *call) {
  return call->threads * MOE_ABI_ALIGNMENT;
}

void moe_run_1(MoeAbiCall *call) {}

int64_t moe_workspace_1(const MoeAbiCall *call) { return 0; }

// NOLINTEND(readability-identifier-naming)
