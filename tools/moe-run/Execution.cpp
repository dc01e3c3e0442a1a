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

Error Execution::planTensors(bool inPlace) {
  DLDevice device = layer.getDevice();
  for (auto [info, binding] : zip_equal(layer.getArguments(), bindings)) {
    if (info.packedShape[1] && !inPlace)
      arguments.emplace_back(device, DType::U8, info.packedShape);
    else
      arguments.emplace_back(device, binding.dtype, binding.shape);
  }
  updateCall();

  for (auto [index, info] : enumerate(layer.getResults())) {
    Shape shape(info.ndim);
    if (Error error = toError(moeFunctionGetResultShape(
            layer.getFunction(), &call, index, shape.data())))
      return error;
    results.emplace_back(device, toDType(info.dtype), shape);
  }
  if (Error error = toError(moeFunctionGetWorkspaceSize(
          layer.getFunction(), &call, &call.workspaceBytes)))
    return error;
  workspace.emplace(device, DType::U8, Shape{int64_t(call.workspaceBytes)});
  return Error::success();
}

Error Execution::allocate(bool poison) {
  SmallVector<Tensor *> written = {&*workspace};
  append_range(written, make_pointer_range(results));
  SmallVector<Tensor *> all = written;
  append_range(all, make_pointer_range(arguments));
  if (Error error = allocateAll(all))
    return error;
  updateCall();
  if (poison)
    for (Tensor *tensor : written)
      if (Error error = tensor->poison())
        return error;
  return Error::success();
}

Error Execution::loadArgument(size_t index) {
  // A probe leaves most of the weights unused.
  if (layer.getSourceFunction().getArgument(index).use_empty())
    return Error::success();
  const Binding &binding = bindings[index];
  const Tensor &tensor = arguments[index];
  if (tensor.getDType() == binding.dtype)
    return loader.load(binding, tensor);
  return loader.pack(binding, layer.getFunction(), index, tensor);
}

Expected<std::unique_ptr<Execution>>
Execution::prepare(const Layer &layer, const Bindings &bindings,
                   const ExecutionOptions &options) {
  std::unique_ptr<Execution> execution(
      new Execution(layer, bindings, options.threads));
  if (Error error = execution->planTensors(options.inPlace))
    return error;
  if (Error error = execution->allocate(options.poison))
    return error;
  for (size_t i = 0; i < bindings.arguments.size(); ++i)
    if (Error error = execution->loadArgument(i))
      return error;
  return execution;
}

Expected<double> Execution::run() {
  auto start = [](void *context) {
    auto *self = static_cast<Execution *>(context);
    return moeFunctionRun(self->layer.getFunction(), &self->call);
  };
  double milliseconds;
  if (Error error = toError(moeDeviceTime(layer.getDevice(), call.stream, start,
                                          this, &milliseconds)))
    return error;
  if (Error error = toError(moeModuleCheckFaults(
          layer.getModule(), layer.getDevice(), call.stream)))
    return error;
  return milliseconds;
}

Error Execution::redrawActivations() {
  for (auto [index, binding] : enumerate(bindings)) {
    if (!binding.random || !binding.isActivation)
      continue;
    binding.random->advance();
    if (Error error = loadArgument(index))
      return error;
  }
  return Error::success();
}

Expected<Tensors> Execution::takeResults() {
  for (Tensor &result : results)
    if (Error error = result.moveToHost())
      return error;
  return std::move(results);
}

Expected<Tensors> moe::runOnce(const Layer &layer, const Bindings &bindings,
                               const ExecutionOptions &options) {
  auto execution = Execution::prepare(layer, bindings, options);
  if (!execution)
    return execution.takeError();
  if (Error error = (*execution)->run().takeError())
    return error;
  return (*execution)->takeResults();
}
