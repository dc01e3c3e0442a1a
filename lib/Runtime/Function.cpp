// Checks a call against a function's signature, and runs it.

#include "Function.h"
#include "CollectiveCall.h"
#include "HostCall.h"
#include "Module.h"
#include "ParallelLoop.h"
#include "Tensors.h"

#include <algorithm>

using namespace moe::runtime;

static_assert(MOE_BUFFER_ALIGNMENT == MOE_ABI_ALIGNMENT);

static std::array<int64_t, 2> getPackedShape(const TensorSpec &spec) {
  return {spec.packedBytes ? spec.getNumMatrices() : 0, spec.packedBytes};
}

static bool isPacked(const TensorSpec &spec, const DLTensor &tensor) {
  return spec.packedBytes && isSameType(tensor.dtype, packedType);
}

static void checkCount(const FunctionSpec &function, const char *field,
                       const DLTensor *tensors, size_t count, size_t expected) {
  if (count != expected)
    refuse("the number of ", field, " is ", count, ", but function '",
           function.name, "' has ", expected);
  if (count)
    required(tensors, field);
}

namespace {
/// Keeps a call's lists on the stack, up to about 100 tensors and 200 threads.
struct StackMemory : std::pmr::monotonic_buffer_resource {
  StackMemory() : monotonic_buffer_resource(bytes, sizeof(bytes)) {}

  std::byte bytes[32768];
};

/// The sizes of one call, whose arguments have been found to have the right
/// types and shapes.
class CallSizes {
public:
  CallSizes(const FunctionSpec &function, const MoeCall &call,
            std::pmr::memory_resource *memory)
      : CallSizes(function, call, call.receiveRows, memory) {}

  /// Without `receiveRows`, what depends on it goes unchecked.
  CallSizes(const FunctionSpec &function, const MoeCall &call,
            std::optional<int64_t> receiveRows,
            std::pmr::memory_resource *memory)
      : function(function), rows(memory), receiveRows(receiveRows.value_or(0)) {
    if (this->receiveRows < 0 || this->receiveRows > function.maxReceiveRows)
      refuse("'receiveRows' is ", this->receiveRows, ", but must be from 0 to ",
             function.maxReceiveRows);
    checkCount(function, "arguments", call.arguments, call.numArguments,
               function.arguments.size());
    rows.reserve(call.numArguments);
    for (size_t i = 0; i < call.numArguments; ++i)
      addArgument(function.arguments[i], call.arguments[i]);
    if (packedExample && plainExample)
      refuse(packedExample->label, " is packed and ", plainExample->label,
             " is not; pack all that can be packed, or none");
    for (const auto &[left, right] : function.equalRows)
      if ((receiveRows || (!left.isReceived && !right.isReceived)) &&
          evaluate(left) != evaluate(right))
        refuse("sizes disagree: ", describe(left), " must equal ",
               describe(right));
  }

  /// The first size of a result, if that is dynamic.
  std::optional<int64_t> getRows(const TensorSpec &result) const {
    if (!result.isDynamic())
      return std::nullopt;
    return evaluate(result.rows);
  }

  /// A call with the fields that sizes and `threads` decide.
  ActiveCall startCall(int threads) const {
    return {{.rows = rows.data(),
             .threads = resolveThreads(threads),
             .packed = packedExample != nullptr,
             .receiveRows = receiveRows}};
  }

  int64_t evaluate(const RowCount &count) const {
    int64_t product = count.times;
    if (!count.isStatic() &&
        __builtin_mul_overflow(
            count.times, count.argument ? rows[*count.argument] : receiveRows,
            &product))
      refuse(describe(count), " is more than 2^63");
    return product;
  }

  /// Hands the sizes to the part of the call that other ranks see.
  void share(CollectiveCall &collectives, const MoeGrid &grid) const {
    collectives.accept(grid,
                       [&](const RowCount &count) { return evaluate(count); });
  }

private:
  void addArgument(const TensorSpec &spec, const DLTensor &tensor) {
    if (isPacked(spec, tensor)) {
      packedExample = &spec;
      checkType(spec.label, tensor, packedType, getPackedShape(spec));
    } else {
      if (spec.packedBytes)
        plainExample = &spec;
      checkType(spec.label, tensor, spec.dtype, spec.shape);
    }
    if (!spec.isDynamic())
      return rows.push_back(spec.shape.empty() ? 0 : spec.shape[0]);
    if (tensor.shape[0] > spec.maxRows)
      refuse(spec.label, " has ", tensor.shape[0], " rows, but the limit is ",
             spec.maxRows);
    rows.push_back(tensor.shape[0]);
  }

  std::string describe(const RowCount &count) const {
    if (count.isStatic())
      return concat(count.times);
    std::string factor = count.times == 1 ? "" : concat(count.times, " times ");
    if (!count.argument)
      return concat(factor, "the 'receiveRows' of ", receiveRows);
    return concat(factor, "the ", rows[*count.argument], " rows of ",
                  function.arguments[*count.argument].label);
  }

  const FunctionSpec &function;
  std::pmr::vector<int64_t> rows;
  int64_t receiveRows;
  /// Of the arguments that can be packed, one that is and one that is not.
  const TensorSpec *packedExample = nullptr, *plainExample = nullptr;
};

struct PackJob {
  MoeAbiPack *pack;
  const char *source;
  char *packed;
  size_t sourceBytes, packedBytes;
};
} // namespace

MoeFunction::MoeFunction(const MoeModule &module, size_t index)
    : module(module), spec(module.getManifest().functions[index]) {
  const Image &image = module.getImage();
  runEntry = image.find<MoeAbiRun>(concat("moe_run_", index));
  workspaceEntry = image.find<MoeAbiWorkspace>(concat("moe_workspace_", index));
  packEntries.resize(spec.arguments.size());
  for (size_t i = 0; i < spec.arguments.size(); ++i)
    if (spec.arguments[i].packedBytes)
      packEntries[i] =
          image.find<MoeAbiPack>(concat("moe_pack_", index, "_", i));

  for (const auto *list : {&spec.arguments, &spec.results}) {
    for (const TensorSpec &tensor : *list) {
      auto [matrices, bytes] = getPackedShape(tensor);
      tensors.push_back({tensor.name.c_str(),
                         tensor.dtype,
                         int(tensor.shape.size()),
                         tensor.shape.data(),
                         {matrices, bytes},
                         tensor.placement});
    }
  }
  info = {spec.name.c_str(),
          spec.arguments.size(),
          spec.results.size(),
          tensors.data(),
          tensors.data() + spec.arguments.size(),
          spec.follows ? &module.getFunction(*spec.follows) : nullptr};
}

bool MoeFunction::canOverwrite(size_t result, size_t argument) const {
  return result < spec.results.size() &&
         std::ranges::count(spec.results[result].overwrites, argument);
}

void MoeFunction::getResultShape(const MoeCall &call, size_t result,
                                 int64_t *shape) const {
  if (result >= spec.results.size())
    refuse("function '", spec.name, "' has no result number ", result);
  StackMemory memory;
  CallSizes sizes(spec, call, &memory);
  const TensorSpec &tensor = spec.results[result];
  if (tensor.shape.empty())
    return;
  std::ranges::copy(tensor.shape, required(shape, "shape"));
  shape[0] = sizes.getRows(tensor).value_or(shape[0]);
}

size_t MoeFunction::getWorkspaceSize(const MoeCall &call) const {
  StackMemory memory;
  CallSizes sizes(spec, call, &memory);
  ActiveCall abiCall = sizes.startCall(call.threads);
  return workspaceEntry(&abiCall);
}

int64_t MoeFunction::getReceiveRows(const MoeCall &call) const {
  if (!spec.collectives)
    return 0;
  CollectiveCall collectives(spec, call);
  try {
    StackMemory memory;
    CallSizes(spec, call, std::nullopt, &memory)
        .share(collectives, module.getManifest().grid);
  } catch (...) {
    collectives.giveUp(Proposal::ReceiveRows);
  }
  return collectives.findReceiveRows();
}

/// The device that all tensors must be on: the first one of the right type.
static DLDevice chooseDevice(DLDeviceType type, const MoeCall &call) {
  for (std::span tensors : {std::span(call.arguments, call.numArguments),
                            std::span(call.results, call.numResults)})
    for (const DLTensor &tensor : tensors)
      if (getDevice(tensor).device_type == type)
        return getDevice(tensor);
  return {type, 0};
}

/// A call that has passed every check, in the form that generated code takes.
class MoeFunction::CheckedCall {
public:
  CheckedCall(const MoeFunction &function, const MoeCall &call,
              CollectiveCall *collectives);

  /// For work that makes no sense on the CPU.
  const CudaProgram &requireProgram(const char *work) const {
    if (!program)
      refuse("only a call on CUDA can be ", work);
    return *program;
  }

  StackMemory memory;
  ActiveCall abiCall;
  /// Null for the CPU.
  const CudaProgram *program;

private:
  CallSizes sizes;
  std::pmr::vector<void *> data{&memory};
  std::pmr::vector<int64_t> rowStrides{&memory};
};

MoeFunction::CheckedCall::CheckedCall(const MoeFunction &function,
                                      const MoeCall &call,
                                      CollectiveCall *collectives)
    : sizes(function.spec, call, &memory) {
  const FunctionSpec &spec = function.spec;
  checkCount(spec, "results", call.results, call.numResults,
             spec.results.size());
  DLDevice device =
      chooseDevice(function.module.getManifest().deviceType, call);

  size_t numTensors = function.tensors.size();
  std::pmr::vector<Region> regions(&memory);
  regions.reserve(numTensors + 1);
  for (size_t i = 0; i < call.numArguments; ++i) {
    const TensorSpec &argument = spec.arguments[i];
    Placement placement{.device = device,
                        .allowsRowStride = argument.isDynamic()};
    if (isPacked(argument, call.arguments[i]))
      placement.alignment = MOE_ABI_ALIGNMENT;
    regions.push_back(locate(argument.label, call.arguments[i], placement));
  }
  for (size_t i = 0; i < call.numResults; ++i) {
    const TensorSpec &result = spec.results[i];
    checkType(result.label, call.results[i], result.dtype, result.shape,
              sizes.getRows(result));
    regions.push_back(locate(result.label, call.results[i], {device}));
  }

  abiCall = sizes.startCall(call.threads);
  size_t workspaceBytes = function.workspaceEntry(&abiCall);
  if (call.workspaceBytes < workspaceBytes)
    refuse("the workspace has ", call.workspaceBytes,
           " bytes, but this call needs ", workspaceBytes);
  regions.push_back(Region::get("the workspace", call.workspace, 0,
                                workspaceBytes, MOE_ABI_ALIGNMENT));
  for (size_t written = call.numArguments; written < regions.size(); ++written)
    for (size_t other = 0; other < written; ++other)
      if (!regions[written].coincidesWith(regions[other]) ||
          !function.canOverwrite(written - call.numArguments, other))
        regions[written].checkDisjointFrom(regions[other]);

  data.resize(numTensors);
  rowStrides.resize(numTensors);
  for (size_t i = 0; i < numTensors; ++i) {
    data[i] = regions[i].data;
    rowStrides[i] = regions[i].rowStride;
  }
  abiCall.tensors = data.data();
  abiCall.rowStrides = rowStrides.data();
  abiCall.workspace = call.workspace;
  abiCall.collectives = collectives;
  if (collectives) {
    collectives->checkDevice(device);
    sizes.share(*collectives, function.module.getManifest().grid);
  }
  program = function.module.prepare(device);
}

/// Checks the call and gives it to `body`. Other ranks hear of any failure.
template <typename Body>
auto MoeFunction::withChecked(const MoeCall &call, const Body &body) const {
  std::optional<CollectiveCall> collectives;
  if (spec.collectives)
    collectives.emplace(spec, call);
  try {
    CheckedCall checked(*this, call, collectives ? &*collectives : nullptr);
    return body(checked);
  } catch (...) {
    if (collectives)
      collectives->giveUp(Proposal::Call);
    throw;
  }
}

void MoeFunction::run(const MoeCall &call) const {
  withChecked(call, [&](CheckedCall &checked) {
    if (checked.program)
      checked.program->run(runEntry, checked.abiCall, call.stream);
    else
      runOnHost(runEntry, checked.abiCall, &checked.memory);
  });
}

void MoeFunction::profile(const MoeCall &call, MoeKernelCallback *report,
                          void *context) const {
  withChecked(call, [&](CheckedCall &checked) {
    const CudaProgram &program = checked.requireProgram("profiled");
    CudaDevice::Scope scope(program.getDevice());
    std::vector<const char *> names;
    Stopwatch stopwatch(program.getDevice(), call.stream);
    program.run(runEntry, checked.abiCall, call.stream, [&](const char *name) {
      stopwatch.lap();
      names.push_back(name);
    });
    // The stopwatch would wait for a stalled rank without end.
    if (spec.collectives)
      call.communicator->synchronize(&module, call.stream);
    std::vector<double> times = stopwatch.read();
    for (size_t i = 0; i < names.size(); ++i)
      report(context, names[i], times[i]);
  });
}

void MoeFunction::trace(const MoeCall &call, MoeEventCallback *report,
                        void *context) const {
  withChecked(call, [&](CheckedCall &checked) {
    required(report, "report");
    if (checked.program)
      checked.program->trace(runEntry, checked.abiCall, call, report, context);
    else
      traceOnHost(runEntry, checked.abiCall, &checked.memory, report, context);
  });
}

MoeGraph MoeFunction::capture(const MoeCall &call) const {
  return withChecked(call, [&](CheckedCall &checked) {
    const CudaProgram &program = checked.requireProgram("captured");
    if (checked.abiCall.collectives)
      checked.abiCall.collectives->prepareCapture();
    return MoeGraph(
        program.getDevice(), spec.collectives ? call.communicator : nullptr,
        spec.name,
        [&](void *stream) { program.run(runEntry, checked.abiCall, stream); });
  });
}

static void packMatrices(const int64_t *arguments, int64_t thread,
                         MoeAbiWorker *worker,
                         int64_t (*next)(MoeAbiWorker *)) {
  const auto &job = *reinterpret_cast<const PackJob *>(arguments[0]);
  for (int64_t i = next(worker); i >= 0; i = next(worker))
    job.pack(job.source + i * job.sourceBytes,
             job.packed + i * job.packedBytes);
}

void MoeFunction::pack(size_t index, const DLTensor &source, int64_t first,
                       const DLTensor &packed, int threads) const {
  if (index >= spec.arguments.size())
    refuse("function '", spec.name, "' has no argument number ", index);
  const TensorSpec &argument = spec.arguments[index];
  if (!argument.packedBytes)
    refuse(argument.label, " cannot be packed");

  bool hasExperts = argument.shape.size() == 3;
  checkType(argument.label, source, argument.dtype, argument.shape,
            hasExperts ? std::optional(MOE_DYNAMIC) : std::nullopt);
  int64_t count = hasExperts ? source.shape[0] : 1;
  if (first < 0 || count > argument.getNumMatrices() - first)
    refuse("cannot pack ", count, " matrices from number ", first,
           " on: ", argument.label, " has ", argument.getNumMatrices());
  std::string packedLabel = "packed " + argument.label;
  checkType(packedLabel, packed, packedType, getPackedShape(argument));
  DLDevice host{kDLCPU, 0};
  Region from = locate(argument.label, source, {host});
  Region to = locate(packedLabel, packed, {host, MOE_ABI_ALIGNMENT});
  to.checkDisjointFrom(from);
  if (count == 0)
    return;

  PackJob job{packEntries[index], from.data,
              to.data + first * argument.packedBytes, from.bytes / count,
              size_t(argument.packedBytes)};
  auto address = reinterpret_cast<int64_t>(&job);
  StackMemory memory;
  ParallelLoop(resolveThreads(threads), &memory)
      .run(count, packMatrices, &address);
}
