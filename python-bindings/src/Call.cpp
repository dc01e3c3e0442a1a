// Calls a function on Python's tensors, and allocates what they leave out.

#include "Communicator.h"
#include "Module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

using namespace moe::python;
using namespace nb::literals;

namespace {
struct HostWorkspace {
  std::shared_ptr<void> memory;
  size_t bytes = 0;
};

/// Fresh pages would cost a large call more than its arithmetic.
thread_local HostWorkspace keptWorkspace;

class Call {
public:
  Call(const Function &function, std::optional<uintptr_t> stream, int threads,
       Communicator *communicator)
      : function(function), info(function.getInfo()),
        importer(function.module->getInfo().deviceType, stream),
        communicator(communicator), call{.threads = threads} {
    held.reserve(info.numArguments + info.numResults + 1);
  }
  Call(const Call &) = delete;
  ~Call() {
    if (hostWorkspace.bytes > keptWorkspace.bytes)
      keptWorkspace = std::move(hostWorkspace);
  }

  void setArguments(nb::handle objects);
  /// Enough for the sizes of a call, but not to run it.
  void setShapes(std::vector<Shape> &shapes);
  /// Without `rows`, the ranks agree on a number that is always enough.
  int64_t setReceiveRows(std::optional<int64_t> rows);
  nb::list setResults(nb::handle objects);
  void setWorkspace(nb::handle object);
  void run();

  Shape getResultShape(size_t result) const;
  size_t getWorkspaceSize() const;

  /// Runs a step that other ranks do not see. They hear of its failure.
  template <typename Step>
  void runAlone(const Step &step) {
    try {
      step();
    } catch (const nb::python_error &error) {
      if (communicator) {
        nb::str text(error.value());
        const char *cause = text.c_str();
        communicator->use([&](MoeCommunicator *handle) {
          moeStatusDestroy(moeCommunicatorAgree(handle, cause));
          return MoeStatus();
        });
      }
      throw;
    }
  }

private:
  void checkCount(const char *what, size_t count, size_t expected) const;
  const Tensor &borrowWritable(nb::handle object, const char *kind,
                               const char *name);

  const Function &function;
  const MoeFunctionInfo &info;
  Importer importer;
  Communicator *communicator;
  MoeCall call;
  std::vector<Tensor> held;
  std::vector<DLTensor> arguments, results;
  HostWorkspace hostWorkspace;
  nb::object frameworkWorkspace;
  std::mutex *streamMutex = nullptr;
};
} // namespace

void Call::checkCount(const char *what, size_t count, size_t expected) const {
  if (count != expected)
    refuse("function '" + std::string(info.name) + "' has " +
           std::to_string(expected) + " " + what + ", but " +
           std::to_string(count) + " were given");
}

void Call::setArguments(nb::handle objects) {
  checkCount("arguments", nb::len(objects), info.numArguments);
  arguments.reserve(info.numArguments);
  for (size_t i = 0; i < info.numArguments; ++i) {
    held.push_back(
        importer.borrow(objects[i], "argument", info.arguments[i].name));
    arguments.push_back(held.back().view);
  }
  call.arguments = arguments.data();
  call.numArguments = arguments.size();
}

void Call::setShapes(std::vector<Shape> &shapes) {
  checkCount("arguments", shapes.size(), info.numArguments);
  for (size_t i = 0; i < shapes.size(); ++i) {
    const MoeTensorInfo &argument = info.arguments[i];
    bool isPacked =
        argument.packedShape[0] &&
        shapes[i] == Shape{argument.packedShape[0], argument.packedShape[1]};
    arguments.push_back({.ndim = int(shapes[i].size()),
                         .dtype = isPacked ? byteType : argument.dtype,
                         .shape = shapes[i].data()});
  }
  call.arguments = arguments.data();
  call.numArguments = arguments.size();
}

int64_t Call::setReceiveRows(std::optional<int64_t> rows) {
  if (rows || !communicator)
    return call.receiveRows = rows.value_or(0);
  communicator->use([&](MoeCommunicator *handle) {
    call.communicator = handle;
    return moeFunctionGetReceiveRows(function.handle, &call, &call.receiveRows);
  });
  return call.receiveRows;
}

Shape Call::getResultShape(size_t result) const {
  Shape shape(info.results[result].ndim);
  check(
      moeFunctionGetResultShape(function.handle, &call, result, shape.data()));
  return shape;
}

size_t Call::getWorkspaceSize() const {
  size_t bytes = 0;
  check(moeFunctionGetWorkspaceSize(function.handle, &call, &bytes));
  return bytes;
}

static void requireWritable(const Tensor &tensor, const char *kind,
                            const char *name) {
  if (tensor.isReadOnly)
    refuse(std::string(kind) + " '" + name + "' is read-only");
}

const Tensor &Call::borrowWritable(nb::handle object, const char *kind,
                                   const char *name) {
  held.push_back(importer.borrow(object, kind, name));
  requireWritable(held.back(), kind, name);
  return held.back();
}

nb::list Call::setResults(nb::handle objects) {
  if (!objects.is_none())
    checkCount("results", nb::len(objects), info.numResults);
  nb::list list;
  results.reserve(info.numResults);
  for (size_t i = 0; i < info.numResults; ++i) {
    const MoeTensorInfo &result = info.results[i];
    nb::object object = objects.is_none() ? nb::none() : nb::object(objects[i]);
    if (object.is_none())
      held.push_back(
          importer.allocate(result.dtype, getResultShape(i), object));
    else
      borrowWritable(object, "result", result.name);
    results.push_back(held.back().view);
    list.append(object);
  }
  call.results = results.data();
  call.numResults = results.size();
  return list;
}

void Call::setWorkspace(nb::handle object) {
  DLDevice device = importer.getDevice();
  if (!object.is_none()) {
    const Tensor &given = borrowWritable(object, "argument", "workspace");
    DLDevice place = given.view.device;
    if (!given.isDense() || place.device_type != device.device_type ||
        place.device_id != device.device_id)
      refuse("the workspace must be contiguous, and on the tensors' device");
    call.workspace = given.getData();
    call.workspaceBytes = given.countBytes();
    return;
  }
  size_t bytes = call.workspaceBytes = getWorkspaceSize();
  if (bytes == 0)
    return;
  if (device.device_type == kDLCPU) {
    // It is taken away meanwhile, since a transport may make calls of its own.
    hostWorkspace = std::exchange(keptWorkspace, {});
    if (hostWorkspace.bytes < bytes) {
      hostWorkspace = {};
      hostWorkspace = {allocateBytes(device, bytes), bytes};
    }
    call.workspace = hostWorkspace.memory.get();
  } else if (importer.hasFramework()) {
    // Its allocator knows the stream, and any graph that is being captured.
    call.workspace =
        importer.allocate(byteType, {int64_t(bytes)}, frameworkWorkspace)
            .getData();
  } else {
    StreamWorkspace &kept =
        function.module->getWorkspace(device, importer.getStream(), bytes);
    call.workspace = kept.blocks.back().get();
    streamMutex = &kept.mutex;
  }
}

void Call::run() {
  call.stream = importer.getStream();
  auto work = [&](MoeCommunicator *handle) {
    std::unique_lock<std::mutex> lock;
    if (streamMutex)
      lock = std::unique_lock(*streamMutex);
    call.communicator = handle;
    return moeFunctionRun(function.handle, &call);
  };
  if (communicator)
    communicator->use(work);
  else
    check(withoutGil([&] { return work(nullptr); }));
}

static nb::list run(const Function &function, nb::handle arguments,
                    nb::handle out, nb::handle workspace,
                    std::optional<uintptr_t> stream, int threads,
                    Communicator *communicator,
                    std::optional<int64_t> receiveRows) {
  Call call(function, stream, threads, communicator);
  nb::list results;
  call.runAlone([&] { call.setArguments(arguments); });
  call.setReceiveRows(receiveRows);
  call.runAlone([&] {
    results = call.setResults(out);
    call.setWorkspace(workspace);
  });
  call.run();
  return results;
}

static nb::list getResultShapes(const Function &function,
                                std::vector<Shape> shapes, int64_t rows) {
  Call call(function, std::nullopt, 0, nullptr);
  call.setShapes(shapes);
  call.setReceiveRows(rows);
  nb::list list;
  for (size_t i = 0; i < function.getInfo().numResults; ++i)
    list.append(makeTuple(call.getResultShape(i)));
  return list;
}

static size_t getWorkspaceSize(const Function &function,
                               std::vector<Shape> shapes, int threads,
                               int64_t rows) {
  Call call(function, std::nullopt, threads, nullptr);
  call.setShapes(shapes);
  call.setReceiveRows(rows);
  return call.getWorkspaceSize();
}

static int64_t getReceiveRows(const Function &function,
                              std::vector<Shape> shapes,
                              Communicator &communicator) {
  Call call(function, std::nullopt, 0, &communicator);
  call.runAlone([&] { call.setShapes(shapes); });
  return call.setReceiveRows(std::nullopt);
}

static nb::object pack(const Function &function, size_t index,
                       nb::handle weights, int64_t first, nb::object out,
                       int threads) {
  const MoeFunctionInfo &info = function.getInfo();
  if (index >= info.numArguments)
    throw nb::index_error();
  const MoeTensorInfo &argument = info.arguments[index];
  Importer importer(kDLCPU, std::nullopt);
  Tensor source = importer.borrow(weights, "argument", argument.name);
  Tensor packed = out.is_none() ? importer.allocate(byteType,
                                                    {argument.packedShape[0],
                                                     argument.packedShape[1]},
                                                    out)
                                : importer.borrow(out, "argument", "out");
  requireWritable(packed, "argument", "out");
  check(withoutGil([&] {
    return moeFunctionPack(function.handle, index, &source.view, first,
                           &packed.view, threads);
  }));
  return out;
}

void moe::python::bindCalls(nb::class_<Function> &function) {
  function
      .def("run", run, "arguments"_a, "out"_a.none(), "workspace"_a.none(),
           "stream"_a.none(), "threads"_a, "communicator"_a.none(),
           "receive_rows"_a.none())
      .def("get_result_shapes", getResultShapes)
      .def("get_workspace_size", getWorkspaceSize)
      .def("get_receive_rows", getReceiveRows)
      .def("pack", pack, "index"_a, "weights"_a, "first"_a, "out"_a.none(),
           "threads"_a)
      .def_static("release_workspace", [] { keptWorkspace = {}; });
}
