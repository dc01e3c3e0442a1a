// Trains the MoE of train.mlir, on the CPU or on CUDA, with only the runtime.
// `make train` does this:
//
//   moe-compile examples/train.mlir '--grad=weight.*' --function model -o m.so
//   train m.so [STEPS [BALANCE_COEFFICIENT]]
//
// Tokens come in clusters, and each cluster's targets follow another rule. The
// router starts by sending every token to the same two experts.

#include "support.h"

#include <string.h>

enum { Tokens = 256, Hidden = 16, Experts = 8, Clusters = 8 };
enum { MaxTensors = 64, Reports = 10 };
static const float learningRate = 0.1F;

/// Every tensor of the program. Those with one name are one tensor: that hands
/// saved tensors and gradients on, and updates the weights in place.
typedef struct {
  DLDevice device;
  size_t count;
  const char *names[MaxTensors];
  DLTensor tensors[MaxTensors];
  int64_t shapes[MaxTensors][MaxRank];
} Table;

typedef struct {
  const MoeFunction *function;
  DLTensor arguments[MaxTensors], results[MaxTensors];
  MoeCall call;
} Pass;

static DLTensor *find(Table *table, const char *name) {
  for (size_t i = 0; i < table->count; ++i)
    if (strcmp(table->names[i], name) == 0)
      return &table->tensors[i];
  return NULL;
}

static DLTensor *add(Table *table, const MoeTensorInfo *info) {
  require(table->count < MaxTensors, "the module has too many tensors");
  size_t at = table->count++;
  table->names[at] = info->name;
  table->tensors[at] = describe(info, table->device, Tokens, table->shapes[at]);
  return &table->tensors[at];
}

/// Makes the call of a function, and those of its tensors that are new.
static void prepare(Pass *pass, const MoeModule *module, const char *name,
                    Table *table) {
  check(moeModuleFindFunction(module, name, &pass->function));
  const MoeFunctionInfo *info = moeFunctionGetInfo(pass->function);
  pass->call = (MoeCall){.arguments = pass->arguments,
                         .numArguments = info->numArguments,
                         .results = pass->results,
                         .numResults = info->numResults};
  for (size_t i = 0; i < info->numArguments; ++i) {
    DLTensor *tensor = find(table, info->arguments[i].name);
    if (!tensor)
      allocate(tensor = add(table, &info->arguments[i]));
    pass->arguments[i] = *tensor;
  }
  for (size_t i = 0; i < info->numResults; ++i) {
    DLTensor *tensor = find(table, info->results[i].name);
    if (!tensor) {
      tensor = add(table, &info->results[i]);
      check(moeFunctionGetResultShape(pass->function, &pass->call, i,
                                      tensor->shape));
      allocate(tensor);
    }
    pass->results[i] = *tensor;
  }
  check(moeFunctionGetWorkspaceSize(pass->function, &pass->call,
                                    &pass->call.workspaceBytes));
}

static const DLTensor *get(Table *table, const char *name, size_t bytes) {
  const DLTensor *tensor = find(table, name);
  require(tensor && countBytes(tensor) == bytes,
          "the module was not compiled from train.mlir");
  return tensor;
}

static void upload(Table *table, const char *name, const void *from,
                   size_t bytes) {
  check(moeDeviceUpload(table->device, get(table, name, bytes)->data, from,
                        bytes));
}

static void download(Table *table, const char *name, void *to, size_t bytes) {
  check(moeDeviceDownload(table->device, to, get(table, name, bytes)->data,
                          bytes));
}

/// Uniform in [-1, 1), and the same on every machine.
static float draw(void) {
  static uint64_t state = 1;
  state = state * 6364136223846793005U + 1442695040888963407U;
  return (float)(state >> 40) * 0x1p-23F - 1;
}

static void fill(float *values, size_t count, float bound) {
  for (size_t i = 0; i < count; ++i)
    values[i] = bound * draw();
}

static void initializeWeights(Table *table) {
  enum { Width = 32, Size = Experts * Width * Hidden };
  static float router[Hidden * Experts], experts[Size];
  fill(router, sizeof(router) / sizeof(float), 0.1F);
  router[0] = router[1] = 2; // Every token's first element is 1.
  upload(table, "weight.router", router, sizeof(router));
  fill(experts, Size, 0.3F);
  upload(table, "weight.up", experts, sizeof(experts));
  fill(experts, Size, 0.2F);
  upload(table, "weight.down", experts, sizeof(experts));
}

/// A token marks its cluster with one element. Its target is the token, rotated
/// by the cluster's number.
static void drawBatch(Table *table) {
  static float x[Tokens][Hidden], target[Tokens][Hidden];
  for (int t = 0; t < Tokens; ++t) {
    int cluster = t % Clusters;
    fill(x[t], Hidden, 1);
    x[t][0] = 1;
    x[t][1 + cluster] += 3;
    for (int h = 0; h < Hidden; ++h)
      target[t][h] = x[t][(h + cluster) % Hidden];
  }
  upload(table, "x", x, sizeof(x));
  upload(table, "target", target, sizeof(target));
}

static void report(Table *table, int step) {
  float error, balance;
  int32_t counts[Experts];
  download(table, "squared_error", &error, sizeof(error));
  download(table, "balance_loss", &balance, sizeof(balance));
  download(table, "counts", counts, sizeof(counts));
  printf("%5d %9.5f %9.5f ", step, error / (Tokens * Hidden), balance);
  for (int e = 0; e < Experts; ++e)
    printf("%4d", counts[e]);
  putchar('\n');
}

static double parse(const char *text) {
  char *end;
  double value = strtod(text, &end);
  require(end != text && !*end && value >= 0 && value <= 1e9,
          "STEPS and BALANCE_COEFFICIENT must be numbers from 0 to 1e9");
  return value;
}

int main(int argc, char **argv) {
  require(argc >= 2 && argc <= 4,
          "usage: train train.so [STEPS [BALANCE_COEFFICIENT]]");
  int steps = argc > 2 ? (int)parse(argv[2]) : 2000;
  float balanceCoefficient = argc > 3 ? (float)parse(argv[3]) : 1;
  MoeModule *module;
  check(moeModuleLoad(argv[1], &module));
  static Table table;
  table.device = (DLDevice){moeModuleGetInfo(module)->deviceType, 0};

  enum { Passes = 3 };
  const char *names[Passes] = {"model_forward", "model_backward", "update"};
  static Pass passes[Passes];
  size_t workspaceBytes = 0;
  for (int i = 0; i < Passes; ++i) {
    prepare(&passes[i], module, names[i], &table);
    if (passes[i].call.workspaceBytes > workspaceBytes)
      workspaceBytes = passes[i].call.workspaceBytes;
  }
  void *workspace;
  check(moeDeviceAllocate(table.device, workspaceBytes, &workspace));
  for (int i = 0; i < Passes; ++i)
    passes[i].call.workspace = workspace;

  // The gradients of the losses are their weights in the sum that is minimised.
  float errorScale = learningRate / Tokens;
  float balanceScale = learningRate * balanceCoefficient;
  upload(&table, "grad.squared_error", &errorScale, sizeof(float));
  upload(&table, "grad.balance_loss", &balanceScale, sizeof(float));
  initializeWeights(&table);

  printf("%5s %9s %9s  %s\n", "step", "loss", "balance", "rows of each expert");
  for (int step = 0; step <= steps; ++step) {
    drawBatch(&table);
    for (int i = 0; i < Passes; ++i)
      check(moeFunctionRun(passes[i].function, &passes[i].call));
    check(moeModuleCheckFaults(module, table.device, NULL)); // Waits for a GPU.
    if (step % (steps / Reports + (steps < Reports)) == 0 || step == steps)
      report(&table, step);
  }

  for (size_t i = 0; i < table.count; ++i)
    check(moeDeviceFree(table.device, table.tensors[i].data));
  check(moeDeviceFree(table.device, workspace));
  moeModuleDestroy(module);
  return 0;
}
