// Runs a partitioned f32 or bf16 layer on made-up data, in which rank r has
// r + 1 tokens. Each rank prints the start of its first result:
//
//   moe-compile layer.mlir --expert-parallel 2 -o layer.so
//   mpirun -n 2 run_ranks layer.so

#include "made_up.h"
#include "moe-c/Communicator.h"

int main(int argc, char **argv) {
  require(argc == 2, "usage: mpirun -n RANKS run_ranks layer.so");
  MoeModule *module;
  const MoeFunction *function;
  MoeCommunicator *communicator;
  check(moeModuleLoad(argv[1], &module));
  check(moeModuleFindFunction(module, NULL, &function));
  check(moeCommunicatorCreate(moeModuleGetInfo(module)->deviceType,
                              /*timeoutSeconds=*/60, &communicator));
  const MoeCommunicatorInfo *world = moeCommunicatorGetInfo(communicator);

  // The tensors are this rank's share, as each one's `placement` says.
  Tensors tensors;
  MoeCall call =
      describeArguments(function, world->device, world->rank + 1, &tensors);
  call.communicator = communicator;
  check(moeFunctionGetReceiveRows(function, &call, &call.receiveRows));
  allocateCall(function, world->device, &tensors, &call);
  for (size_t i = 0; i < call.numArguments; ++i)
    fill(&tensors.all[i], i + world->rank);

  check(moeFunctionRun(function, &call));
  check(moeCommunicatorSynchronize(communicator, module, call.stream));
  char prefix[32];
  snprintf(prefix, sizeof(prefix), "rank %d: ", world->rank);
  if (call.numResults)
    print(prefix, &call.results[0]);

  freeCall(world->device, &tensors, &call);
  moeCommunicatorDestroy(communicator);
  moeModuleDestroy(module);
  return 0;
}
