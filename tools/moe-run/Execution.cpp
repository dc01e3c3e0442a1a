// Sizes, allocates and fills a call's tensors, and runs it.

#include "Execution.h"

using namespace llvm;
using namespace moe;

void Execution::updateCall() {
  argumentViews = getViews(arguments);
  resultViews = getViews(results);
  call.arguments = argumentViews.data();
  call.numArguments = argumentViews.size();
  call.results = resultViews.data();
  call.numResults = resultViews.size();
  call.workspace = workspace ? workspace->getData() : nullptr;
}

void Execution::planArguments() {
  DLDevice device = layer->getDevice();
  for (auto [info, binding] : zip_equal(layer->getArguments(), bindings)) {
    if (info.packedShape[1] && !options.inPlace)
      arguments.emplace_back(device, DType::U8, info.packedShape);
    else
      arguments.emplace_back(device, binding.dtype, binding.shape);
  }
}

Error Execution::prepareCall(MutableArrayRef<Tensor> others) {
  DLDevice device = layer->getDevice();
  const MoeFunction *function = layer->getFunction();
  results.clear();
  updateCall();
  for (auto [index, info] : enumerate(layer->getResults())) {
    Shape shape(info.ndim);
    if (Error error = toError(
            moeFunctionGetResultShape(function, &call, index, shape.data())))
      return error;
    results.emplace_back(device, toDType(info.dtype), shape);
  }
  if (Error error = toError(
          moeFunctionGetWorkspaceSize(function, &call, &call.workspaceBytes)))
    return error;
  workspace.emplace(device, DType::U8, Shape{int64_t(call.workspaceBytes)});

  SmallVector<Tensor *> all = {&*workspace};
  append_range(all, make_pointer_range(results));
  append_range(all, make_pointer_range(others));
  if (Error error = allocateAll(all))
    return error;
  updateCall();
  if (options.poison)
    if (Error error = workspace->poison())
      return error;
  if (options.graph) {
    MoeGraph *captured;
    if (Error error = toError(moeGraphCreate(function, &call, &captured)))
      return error;
    graph.reset(captured);
  }
  return rewind();
}

Error Execution::loadArgument(size_t index) {
  // A probe leaves most of the weights unused.
  if (layer->getSourceFunction().getArgument(index).use_empty())
    return Error::success();
  const Binding &binding = bindings[index];
  const Tensor &tensor = arguments[index];
  if (tensor.getDType() == binding.dtype)
    return loader.load(binding, tensor);
  return loader.pack(binding, layer->getFunction(), index, tensor);
}

Expected<std::unique_ptr<Execution>>
Execution::prepare(const Layer &layer, const Bindings &bindings,
                   const ExecutionOptions &options) {
  std::unique_ptr<Execution> execution(new Execution(layer, bindings, options));
  execution->planArguments();
  if (Error error = execution->prepareCall(execution->arguments))
    return error;
  for (size_t i = 0; i < bindings.arguments.size(); ++i)
    if (Error error = execution->loadArgument(i))
      return error;
  return execution;
}

Error Execution::switchTo(const Layer &sibling) {
  layer = &sibling;
  return prepareCall({});
}

Error Execution::rewind() {
  for (size_t index : redrawn.takeVector()) {
    bindings[index] = firstBindings[index];
    if (Error error = loader.load(bindings[index], arguments[index]))
      return error;
  }
  if (options.poison)
    for (Tensor &result : results)
      if (Error error = result.poison())
        return error;
  return Error::success();
}

MoeStatus Execution::launch() const {
  return graph ? moeGraphLaunch(graph.get(), call.stream)
               : moeFunctionRun(layer->getFunction(), &call);
}

Error Execution::checkFaults() const {
  return toError(moeModuleCheckFaults(layer->getModule(), layer->getDevice(),
                                      call.stream));
}

Error Execution::enqueue() { return toError(launch()); }

Expected<double> Execution::run() {
  auto start = [](void *self) {
    return static_cast<Execution *>(self)->launch();
  };
  double milliseconds;
  if (Error error = toError(moeDeviceTime(layer->getDevice(), call.stream,
                                          start, this, &milliseconds)))
    return error;
  if (Error error = checkFaults())
    return error;
  return milliseconds;
}

Expected<std::vector<KernelTime>> Execution::profile() {
  std::vector<KernelTime> times;
  auto note = [](void *list, const char *name, double milliseconds) {
    static_cast<decltype(times) *>(list)->push_back({name, milliseconds});
  };
  if (Error error = toError(
          moeFunctionProfile(layer->getFunction(), &call, note, &times)))
    return error;
  if (Error error = checkFaults())
    return error;
  return times;
}

Error Execution::redrawActivations() {
  constexpr uint64_t mostUploadedBytes = 4 << 20;
  for (auto [index, binding, tensor] : enumerate(bindings, arguments)) {
    if (!binding.random || !binding.isActivation ||
        (!tensor.isOnHost() && tensor.getNumBytes() > mostUploadedBytes))
      continue;
    binding.random->advance();
    redrawn.insert(index);
    if (Error error = loadArgument(index))
      return error;
  }
  return Error::success();
}

Expected<Tensors> Execution::runForResults() {
  if (Error error = run().takeError())
    return error;
  if (workspace->isOnHost())
    return std::move(results);
  Tensors copies;
  for (const Tensor &result : results) {
    Expected<Tensor> copy = result.download();
    if (!copy)
      return copy.takeError();
    copies.push_back(std::move(*copy));
  }
  return copies;
}

Expected<Tensors> moe::runOnce(const Layer &layer, const Bindings &bindings,
                               const ExecutionOptions &options) {
  auto execution = Execution::prepare(layer, bindings, options);
  if (!execution)
    return execution.takeError();
  return (*execution)->runForResults();
}
