// The extension moe_mlir._runtime, and its descriptions of modules.

#include "Module.h"
#include "Communicator.h"

#include <nanobind/stl/string.h>

using namespace moe::python;

Module::Module(const nb::bytes &code) {
  MoeModule *module = nullptr;
  check(moeModuleLoadFromMemory(code.c_str(), code.size(), &module));
  handle.reset(module);
}

StreamWorkspace &Module::getWorkspace(DLDevice device, void *stream,
                                      size_t bytes) {
  // CU_STREAM_PER_THREAD is another stream on each thread.
  bool isPerThread = uintptr_t(stream) == 2;
  StreamWorkspace &workspace = workspaces[{
      device.device_id, stream,
      isPerThread ? std::this_thread::get_id() : std::thread::id()}];
  if (bytes > workspace.bytes) {
    // Growing by half keeps all blocks within three times the last.
    bytes = std::max(bytes, workspace.bytes + workspace.bytes / 2);
    workspace.blocks.push_back(allocateBytes(device, bytes));
    workspace.bytes = bytes;
  }
  return workspace;
}

static nb::list describe(const MoeTensorInfo *tensors, size_t count) {
  nb::list list;
  for (const MoeTensorInfo &tensor : std::span(tensors, count)) {
    const MoePlacement &place = tensor.placement;
    list.append(nb::make_tuple(tensor.name, getTypeName(tensor.dtype),
                               makeTuple({tensor.shape, size_t(tensor.ndim)}),
                               makeTuple(tensor.packedShape),
                               nb::make_tuple(int(place.kind), place.expertAxis,
                                              place.tensorAxis, place.blocks)));
  }
  return list;
}

static nb::list listFunctions(nb::pointer_and_handle<Module> self) {
  const MoeModuleInfo &info = self.p->getInfo();
  nb::list list;
  for (const MoeFunction *function :
       std::span(info.functions, info.numFunctions))
    list.append(Function{nb::borrow(self.h), self.p, function});
  return list;
}

static void bindModule(nb::module_ &m) {
  nb::class_<Module>(m, "Module")
      .def(nb::init<const nb::bytes &>())
      .def_prop_ro("target",
                   [](const Module &self) { return self.getInfo().target; })
      .def_prop_ro("source",
                   [](const Module &self) { return self.getInfo().source; })
      .def_prop_ro("grid",
                   [](const Module &self) {
                     MoeGrid grid = self.getInfo().grid;
                     return nb::make_tuple(grid.expert, grid.tensor,
                                           bool(grid.sequence));
                   })
      .def("list_functions", listFunctions)
      .def("prepare",
           [](const Module &self, int gpu) {
             DLDevice device{self.getInfo().deviceType, gpu};
             check(withoutGil(
                 [&] { return moeModulePrepare(self.get(), device); }));
           })
      .def("check_faults", [](const Module &self, int gpu, uintptr_t stream) {
        DLDevice device{self.getInfo().deviceType, gpu};
        check(withoutGil([&] {
          return moeModuleCheckFaults(self.get(), device,
                                      reinterpret_cast<void *>(stream));
        }));
      });
}

static void bindFunction(nb::module_ &m) {
  nb::class_<Function> function(m, "Function");
  function
      .def_prop_ro("name",
                   [](const Function &self) { return self.getInfo().name; })
      .def_prop_ro("follows",
                   [](const Function &self) {
                     const MoeFunction *earlier = self.getInfo().follows;
                     return earlier
                                ? nb::cast(moeFunctionGetInfo(earlier)->name)
                                : nb::none();
                   })
      .def("describe",
           [](const Function &self) {
             const MoeFunctionInfo &info = self.getInfo();
             return nb::make_tuple(describe(info.arguments, info.numArguments),
                                   describe(info.results, info.numResults));
           })
      .def("can_overwrite",
           [](const Function &self, size_t result, size_t argument) -> bool {
             return moeFunctionCanOverwrite(self.handle, result, argument);
           });
  bindCalls(function);
}

NB_MODULE(_runtime, m) {
  // Other libraries may rightly hold our tensors when the interpreter ends.
  nb::set_leak_warnings(false);
  bindTensor(m);
  bindModule(m);
  bindCommunicator(m);
  bindFunction(m);
  m.def("get_default_threads", moeGetDefaultThreads);
  m.def("get_compute_capability", [](int gpu) {
    int capability = 0;
    check(moeGetComputeCapability(gpu, &capability));
    return capability;
  });
}
