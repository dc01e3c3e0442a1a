// The C API: checks pointers, and turns exceptions into statuses.

#include "Guarded.h"
#include "Module.h"
#include "ParallelLoop.h"
#include "Tensors.h"

using namespace moe::runtime;

static const Device &findDevice(DLDevice device) {
  if (device.device_type == kDLCPU)
    return getHostDevice();
  if (device.device_type != kDLCUDA)
    refuse("the runtime cannot use ", describe(device));
  return CudaDevice::get(device.device_id);
}

int moeGetRuntimeVersion() { return MOE_RUNTIME_VERSION; }

int moeGetDefaultThreads() { return resolveThreads(0); }

MoeStatusCode moeStatusGetCode(MoeStatus status) {
  return status ? status->code : MoeOk;
}

const char *moeStatusGetMessage(MoeStatus status) {
  return status ? status->message.c_str() : "";
}

void moeStatusDestroy(MoeStatus status) {
  if (status != &outOfMemory)
    delete status;
}

MoeStatus moeModuleLoad(const char *path, MoeModule **out) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    required(path, "path");
    try {
      *out = new MoeModule(readModuleFile(path));
    } catch (const MoeError &error) {
      fail(error.code, path, ": ", error.message);
    }
  });
}

MoeStatus moeModuleLoadFromMemory(const void *bytes, size_t size,
                                  MoeModule **out) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    *out = new MoeModule(
        {static_cast<const char *>(required(bytes, "bytes")), size});
  });
}

void moeModuleDestroy(MoeModule *module) { delete module; }

const MoeModuleInfo *moeModuleGetInfo(const MoeModule *module) {
  return module ? &module->getInfo() : nullptr;
}

const MoeFunctionInfo *moeFunctionGetInfo(const MoeFunction *function) {
  return function ? &function->getInfo() : nullptr;
}

int moeFunctionCanOverwrite(const MoeFunction *function, size_t result,
                            size_t argument) {
  return function && function->canOverwrite(result, argument);
}

MoeStatus moeModuleFindFunction(const MoeModule *module, const char *name,
                                const MoeFunction **out) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    *out = &required(module, "module")->findFunction(name);
  });
}

MoeStatus moeModulePrepare(const MoeModule *module, DLDevice device) {
  return guarded([&] { required(module, "module")->prepare(device); });
}

MoeStatus moeModuleCheckFaults(const MoeModule *module, DLDevice device,
                               void *stream) {
  return guarded([&] {
    if (const auto *program = required(module, "module")->prepare(device))
      program->checkFaults(stream);
  });
}

MoeStatus moeFunctionGetResultShape(const MoeFunction *function,
                                    const MoeCall *call, size_t result,
                                    int64_t *shape) {
  return guarded([&] {
    required(function, "function")
        ->getResultShape(*required(call, "call"), result, shape);
  });
}

MoeStatus moeFunctionGetWorkspaceSize(const MoeFunction *function,
                                      const MoeCall *call, size_t *bytes) {
  return guarded([&] {
    *required(bytes, "bytes") = required(function, "function")
                                    ->getWorkspaceSize(*required(call, "call"));
  });
}

MoeStatus moeFunctionRun(const MoeFunction *function, const MoeCall *call) {
  return guarded(
      [&] { required(function, "function")->run(*required(call, "call")); });
}

MoeStatus moeFunctionProfile(const MoeFunction *function, const MoeCall *call,
                             MoeKernelCallback *report, void *context) {
  return guarded([&] {
    required(function, "function")
        ->profile(*required(call, "call"), required(report, "report"), context);
  });
}

MoeStatus moeFunctionTrace(const MoeFunction *function, const MoeCall *call,
                           MoeEventCallback *report, void *context) {
  return guarded([&] {
    required(function, "function")
        ->trace(*required(call, "call"), report, context);
  });
}

MoeStatus moeFunctionPack(const MoeFunction *function, size_t argument,
                          const DLTensor *source, int64_t first,
                          const DLTensor *packed, int threads) {
  return guarded([&] {
    required(function, "function")
        ->pack(argument, *required(source, "source"), first,
               *required(packed, "packed"), threads);
  });
}

MoeStatus moeGraphCreate(const MoeFunction *function, const MoeCall *call,
                         MoeGraph **out) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    *out = new MoeGraph(
        required(function, "function")->capture(*required(call, "call")));
  });
}

MoeStatus moeGraphLaunch(const MoeGraph *graph, void *stream) {
  return guarded([&] { required(graph, "graph")->launch(stream); });
}

void moeGraphDestroy(MoeGraph *graph) { delete graph; }

MoeStatus moeGetComputeCapability(int gpu, int *out) {
  return guarded(
      [&] { *required(out, "out") = CudaDevice::findComputeCapability(gpu); });
}

MoeStatus moeDeviceGetInfo(DLDevice device, MoeDeviceInfo *info) {
  return guarded(
      [&] { *required(info, "info") = findDevice(device).getInfo(); });
}

MoeStatus moeDeviceAllocate(DLDevice device, size_t bytes, void **out) {
  return guarded([&] {
    *required(out, "out") = nullptr;
    if (bytes)
      *out = findDevice(device).allocate(bytes);
  });
}

MoeStatus moeDeviceFree(DLDevice device, void *memory) {
  return guarded([&] {
    if (memory)
      findDevice(device).free(memory);
  });
}

MoeStatus moeDeviceUpload(DLDevice device, void *memory, const void *host,
                          size_t bytes) {
  return guarded([&] {
    if (bytes)
      findDevice(device).upload(required(memory, "memory"),
                                required(host, "host"), bytes);
  });
}

MoeStatus moeDeviceDownload(DLDevice device, void *host, const void *memory,
                            size_t bytes) {
  return guarded([&] {
    if (bytes)
      findDevice(device).download(required(host, "host"),
                                  required(memory, "memory"), bytes);
  });
}

MoeStatus moeDeviceFill(DLDevice device, void *memory, uint8_t value,
                        size_t bytes) {
  return guarded([&] {
    if (bytes)
      findDevice(device).fill(required(memory, "memory"), value, bytes);
  });
}

MoeStatus moeDeviceSynchronize(DLDevice device, void *stream) {
  return guarded([&] { findDevice(device).synchronize(stream); });
}

MoeStatus moeDeviceTime(DLDevice device, void *stream,
                        MoeStatus (*work)(void *context), void *context,
                        double *milliseconds) {
  return guarded([&] {
    required(work, "work");
    required(milliseconds, "milliseconds");
    *milliseconds =
        findDevice(device).time(stream, [&] { check(work(context)); });
  });
}
