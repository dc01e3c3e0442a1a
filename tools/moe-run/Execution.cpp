// Sizes, allocates and fills a step's tensors, and runs it.

#include "Execution.h"
#include "Host.h"

#include "moe/Checkpoint/Files.h"

using namespace llvm;
using namespace moe;

Tensor &Execution::getResult(size_t index) {
  std::optional<size_t> accumulator = getStep().results[index].accumulator;
  return accumulator ? arguments[*accumulator] : results[index];
}

uint64_t Execution::getSavedBytes(size_t function) const {
  uint64_t bytes = 0;
  for (auto [info, result] : zip_equal(getStep().results, results))
    if (info.isSaved && info.function == function)
      bytes += result.getNumBytes();
  return bytes;
}

void Execution::updateCalls() {
  std::vector<DLTensor> resultViews;
  for (size_t i = 0; i < results.size(); ++i)
    resultViews.push_back(getResult(i).view());
  calls.clear();
  for (const Step::Function &function : getStep().functions) {
    Call next{function.code,
              function.pickInputs(getViews(arguments), resultViews),
              function.pickResults<DLTensor>(resultViews)};
    next.call = {.arguments = next.arguments.data(),
                 .numArguments = next.arguments.size(),
                 .results = next.results.data(),
                 .numResults = next.results.size(),
                 .workspace = workspace ? workspace->getData() : nullptr,
                 .workspaceBytes = workspace ? workspace->getNumBytes() : 0,
                 .threads = options.threads,
                 .communicator = getTeam().getCommunicator(),
                 .receiveRows = receiveRows};
    calls.push_back(std::move(next));
  }
}

void Execution::planArguments() {
  DLDevice device = layer->getDevice();
  // Each function has a packed layout of its own.
  bool packs = !options.inPlace && !getStep().hasSeveralFunctions();
  for (auto [info, binding] : zip_equal(getStep().arguments, bindings)) {
    if (info.packedShape[1] && packs)
      arguments.emplace_back(device, DType::U8, info.packedShape);
    else
      arguments.emplace_back(device, binding.dtype, binding.shape);
  }
}

Expected<int64_t> Execution::findWorstReceiveRows() {
  if (getTeam().getSize() == 1)
    return 0;
  if (Error error = plan(/*receiveRows=*/0).takeError())
    return error;
  // The later functions of a step have the first one's exchanges.
  int64_t rows;
  if (Error error = toError(moeFunctionGetReceiveRows(
          calls.front().function, &calls.front().call, &rows)))
    return error;
  return rows;
}

Expected<SmallVector<Tensor *>> Execution::plan(int64_t rows) {
  receiveRows = rows;
  DLDevice device = layer->getDevice();
  if (Error error = getStep()
                        .planResults(arguments, device, SIZE_MAX, rows)
                        .moveInto(results))
    return error;
  updateCalls();
  size_t mostBytes = 0;
  for (const Call &each : calls) {
    size_t bytes;
    if (Error error = toError(
            moeFunctionGetWorkspaceSize(each.function, &each.call, &bytes)))
      return error;
    mostBytes = std::max(mostBytes, bytes);
  }
  workspace.emplace(device, DType::U8, Shape{int64_t(mostBytes)});

  SmallVector<Tensor *> all = {&*workspace};
  for (auto [info, result] : zip_equal(getStep().results, results))
    if (!info.accumulator)
      all.push_back(&result);
  return all;
}

/// For a lack of memory, to which room for `rows` has added.
static std::string suggestLowerBound(int64_t rows) {
  if (rows == 0)
    return "";
  return formatv("; it makes room for {0} received rows, which --receive-rows "
                 "can lower",
                 rows);
}

Error Execution::prepareCalls(MutableArrayRef<Tensor> others) {
  int64_t worst;
  if (Error error = findWorstReceiveRows().moveInto(worst))
    return error;
  int64_t bound = options.receiveRows.value_or(worst), paidRows = bound;
  // A host gives memory only where it is touched, and the rows that could all
  // go to any one rank are shared among them.
  if (layer->getDevice().device_type == kDLCPU && !options.poison)
    paidRows = std::min(
        bound, divideCeilSigned(worst, layer->getGrid().countShards()));
  SmallVector<Tensor *> own, given(make_pointer_range(others));
  if (Error error = plan(paidRows).moveInto(own))
    return error;
  if (Error error =
          checkSharedMemory(getTeam(), layer->getDevice(),
                            SaturatingAdd(countBytes(own), countBytes(given)),
                            suggestLowerBound(paidRows == bound ? bound : 0)))
    return error;

  if (Error error = plan(bound).moveInto(own))
    return error;
  for (Tensor *tensor : concat<Tensor *>(own, given))
    if (Error error = tensor->allocate())
      return makeError("{0}{1}", toString(std::move(error)),
                       suggestLowerBound(bound));
  updateCalls();
  if (options.poison)
    if (Error error = workspace->poison())
      return error;
  return rewind();
}

Error Execution::captureGraphs() {
  if (!options.graph)
    return Error::success();
  // NCCL connects to a peer at the first message, which a capture cannot do.
  if (getTeam().getSize() > 1) {
    if (Error error = runAndWait())
      return error;
    if (Error error = rewind())
      return error;
  }
  for (Call &each : calls) {
    if (Error error = getTeam().agree())
      return error;
    MoeGraph *captured;
    if (Error error =
            toError(moeGraphCreate(each.function, &each.call, &captured)))
      return error;
    each.graph.reset(captured);
  }
  return Error::success();
}

Error Execution::loadArgument(size_t index) {
  // A probe leaves most of the weights unused.
  if (all_of(getStep().arguments[index].values,
             [](mlir::Value value) { return value.use_empty(); }))
    return Error::success();
  const Binding &binding = bindings[index];
  const Tensor &tensor = arguments[index];
  if (tensor.getDType() == binding.dtype)
    return loader.load(binding, tensor);
  return loader.pack(binding, calls.front().function, index, tensor);
}

Expected<std::unique_ptr<Execution>>
Execution::prepare(const Layer &layer, const Bindings &bindings,
                   const ExecutionOptions &options) {
  std::unique_ptr<Execution> execution(new Execution(layer, bindings, options));
  execution->planArguments();
  if (Error error = execution->prepareCalls(execution->arguments))
    return error;
  for (size_t i = 0; i < bindings.arguments.size(); ++i)
    if (Error error = execution->loadArgument(i))
      return error;
  if (Error error = execution->captureGraphs())
    return error;
  return execution;
}

Error Execution::switchTo(const Layer &sibling) {
  layer = &sibling;
  if (Error error = prepareCalls({}))
    return error;
  return captureGraphs();
}

Error Execution::rewind() {
  bindings = cutBindings();
  for (size_t index : changed.takeVector())
    if (Error error = loader.load(bindings[index], arguments[index]))
      return error;
  if (options.poison)
    for (auto [info, result] : zip_equal(getStep().results, results))
      if (!info.accumulator)
        if (Error error = result.poison())
          return error;
  return Error::success();
}

MoeStatus Execution::launch(ArrayRef<Call> some, bool usesGraphs) {
  for (const Step::Result &result : getStep().results)
    if (result.accumulator)
      changed.insert(*result.accumulator);
  for (const Call &each : some)
    if (MoeStatus status =
            usesGraphs && each.graph
                ? moeGraphLaunch(each.graph.get(), /*stream=*/nullptr)
                : moeFunctionRun(each.function, &each.call))
      return status;
  return nullptr;
}

Error Execution::checkFaults() const {
  if (MoeCommunicator *communicator = getTeam().getCommunicator())
    return toError(moeCommunicatorSynchronize(communicator, layer->getModule(),
                                              /*stream=*/nullptr));
  return toError(moeModuleCheckFaults(layer->getModule(), layer->getDevice(),
                                      /*stream=*/nullptr));
}

Error Execution::enqueue() { return toError(launch(calls)); }

Error Execution::runAndWait(bool usesGraphs) {
  if (Error error = getTeam().agree())
    return error;
  if (Error error = toError(launch(calls, usesGraphs)))
    return error;
  return checkFaults();
}

Expected<double> Execution::time(ArrayRef<Call> some) {
  auto work = [&] { return launch(some); };
  auto start = [](void *context) {
    return (*static_cast<decltype(work) *>(context))();
  };
  double milliseconds;
  MoeCommunicator *communicator = getTeam().getCommunicator();
  if (Error error = toError(
          communicator ? moeCommunicatorTime(communicator, /*stream=*/nullptr,
                                             start, &work, &milliseconds)
                       : moeDeviceTime(layer->getDevice(), /*stream=*/nullptr,
                                       start, &work, &milliseconds)))
    return error;
  if (Error error = checkFaults())
    return error;
  return milliseconds;
}

Expected<double> Execution::run() { return time(calls); }

Expected<double> Execution::runFunction(size_t function) {
  return time(calls[function]);
}

Expected<std::vector<KernelTime>> Execution::profile(size_t function) {
  std::vector<KernelTime> times;
  auto note = [](void *list, const char *name, double milliseconds) {
    static_cast<decltype(times) *>(list)->push_back({name, milliseconds});
  };
  const Call &one = calls[function];
  if (Error error =
          toError(moeFunctionProfile(one.function, &one.call, note, &times)))
    return error;
  if (Error error = checkFaults())
    return error;
  return times;
}

Expected<std::vector<Event>> Execution::trace(size_t function) {
  std::vector<Event> events;
  auto note = [](void *list, const MoeEvent *event) {
    static_cast<decltype(events) *>(list)->push_back(
        {event->name, event->track, event->start, event->end, event->bytes,
         ArrayRef(event->counts, event->numCounts)});
  };
  const Call &one = calls[function];
  if (Error error =
          toError(moeFunctionTrace(one.function, &one.call, note, &events)))
    return error;
  return events;
}

Expected<Traffic> Execution::countTraffic() {
  const MoeCommunicatorInfo &now = getTeam().getInfo();
  MoeCommunicatorInfo before = now;
  // The first run may have the ranks agree on what never changes.
  for (int run = 0; run < 2 && now.ranks > 1; ++run) {
    before = now;
    if (Error error = runAndWait(/*usesGraphs=*/false))
      return error;
  }
  auto subtract = [](MoeTraffic a, MoeTraffic b) {
    return MoeTraffic{a.bytes - b.bytes, a.messages - b.messages};
  };
  return Traffic{subtract(now.payload, before.payload),
                 subtract(now.control, before.control),
                 now.hostWaits - before.hostWaits};
}

Error Execution::redrawActivations() {
  constexpr uint64_t mostUploadedBytes = 4 << 20;
  for (auto [index, binding, tensor] : enumerate(bindings, arguments)) {
    if (!binding.random || !binding.isActivation ||
        (!tensor.isOnHost() && tensor.getNumBytes() > mostUploadedBytes))
      continue;
    binding.random->advance();
    changed.insert(index);
    if (Error error = loadArgument(index))
      return error;
  }
  return Error::success();
}

Expected<Tensors> Execution::runForResults() {
  if (Error error = runAndWait())
    return error;
  Tensors copies;
  for (size_t i = 0; i < results.size(); ++i) {
    Tensor &result = getResult(i);
    if (getStep().results[i].isSaved && getTeam().getSize() > 1) {
      copies.emplace_back(hostDevice, result.getDType(), result.getShape());
      continue;
    }
    Expected<Tensor> copy =
        result.isOnHost() ? std::move(result) : result.download();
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
