// Binds a layer's arguments by name to stored tensors or to random values.

#include "Bindings.h"
#include "Roles.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/WithColor.h"

#include <cstring>

using namespace llvm;
using namespace moe;

static bool isSignedInteger(DType dtype) {
  return is_contained({DType::I8, DType::I16, DType::I32, DType::I64}, dtype);
}

/// Reads integers of one width as another, unless a value does not fit.
static Error readIntegers(const Binding &binding, int64_t first, int64_t count,
                          char *out) {
  DType from = binding.stored->getDType();
  unsigned fromBytes = getBitWidth(from) / 8;
  unsigned toBytes = getBitWidth(binding.dtype) / 8;
  std::vector<char> stored(count * fromBytes);
  if (Error error = binding.stored->read(first, count, from, stored.data()))
    return error;
  for (int64_t i = 0; i < count; ++i) {
    int64_t value = 0; // Low bytes come first.
    std::memcpy(&value, &stored[i * fromBytes], fromBytes);
    value = SignExtend64(value, 8 * fromBytes);
    if (!isIntN(8 * toBytes, value))
      return makeError("element {0} of tensor '{1}' is {2}, which is out of "
                       "range for {3}",
                       first + i, binding.name, value,
                       getDTypeName(binding.dtype));
    std::memcpy(out + i * toBytes, &value, toBytes);
  }
  return Error::success();
}

Error Binding::read(int64_t first, int64_t count, void *out) const {
  if (random) {
    random->generate(first, count, out);
    return Error::success();
  }
  if (saved) {
    int64_t bytes = getBitWidth(dtype) / 8;
    std::memcpy(out, saved->getData() + first * bytes, count * bytes);
    return Error::success();
  }
  if (canConvert(stored->getDType(), dtype))
    return stored->read(first, count, dtype, out);
  return readIntegers(*this, first, count, static_cast<char *>(out));
}

static Error checkDType(const Binding &binding) {
  DType from = binding.stored->getDType(), to = binding.dtype;
  if (from == to || (isSignedInteger(from) && isSignedInteger(to)))
    return Error::success();
  std::string mismatch =
      formatv("tensor '{0}' is {1}, but the layer takes {2}", binding.name,
              getDTypeName(from), getDTypeName(to));
  if (!canConvert(from, to))
    return makeError("{0}", mismatch);
  if (binding.isActivation && getBitWidth(from) >= getBitWidth(to))
    return makeError("{0}; an activation is never rounded on loading, so save "
                     "it as {1} or change the layer's type",
                     mismatch, getDTypeName(to));
  return Error::success();
}

/// The sizes of `stored` that make up the rows of a dynamic `argument`, which
/// are none if its rank is too low.
static ArrayRef<int64_t> getBatch(const MoeTensorInfo &argument,
                                  ArrayRef<int64_t> stored) {
  return stored.drop_back(std::min<size_t>(argument.ndim - 1, stored.size()));
}

static int64_t countRows(ArrayRef<int64_t> batch) {
  uint64_t rows = 1;
  for (uint64_t size : batch)
    rows = SaturatingMultiply(rows, size);
  return std::min<uint64_t>(rows, INT64_MAX);
}

/// Checks the stored shape, and takes the number of rows from it.
static Error bindShape(Binding &binding, const MoeTensorInfo &argument) {
  ArrayRef<int64_t> stored = binding.stored->getShape();
  std::string expected = formatShape(binding.shape);
  Shape flat(stored);
  if (isDynamic(argument)) {
    expected.replace(1, strlen("-1"), "?");
    if (ArrayRef<int64_t> batch = getBatch(argument, stored); !batch.empty()) {
      flat.erase(flat.begin() + 1, flat.begin() + batch.size());
      binding.shape[0] = flat[0] = countRows(batch);
    }
  }
  // Some writers have no tensors of rank 0.
  if (binding.shape.empty() && flat == Shape{1})
    flat.clear();
  if (flat != binding.shape)
    return makeError("tensor '{0}' has shape {1}, but the layer takes {2}",
                     binding.name, formatShape(stored), expected);
  return Error::success();
}

namespace {
class Binder {
public:
  Binder(const Layer &layer, const BindingOptions &options)
      : layer(layer), step(layer.getStep()), options(options) {}

  Expected<Bindings> bindAll();

private:
  Error openFiles();
  Error bindStored(Binding &binding, const MoeTensorInfo &argument);
  Expected<std::optional<int64_t>> findPrimalRows(StringRef name) const;
  Expected<int64_t> chooseRows(StringRef name) const;
  Error checkGradient(const Binding &binding,
                      const MoeTensorInfo &argument) const;
  Error bindRandom(size_t number);
  Error reportMissing(StringRef name) const;

  const Layer &layer;
  const Step &step;
  const BindingOptions &options;
  /// In the order in which they are searched.
  std::vector<std::pair<std::string, Checkpoint>> files;
  Bindings bindings;
};
} // namespace

Error Binder::openFiles() {
  for (const std::string &path : {options.inputs, options.weights}) {
    if (path.empty())
      continue;
    Expected<Checkpoint> file = Checkpoint::open(path);
    if (!file)
      return file.takeError();
    files.emplace_back(path, std::move(*file));
  }
  return Error::success();
}

Error Binder::reportMissing(StringRef name) const {
  if (files.empty())
    return makeError("nothing gives tensor '{0}'; pass --inputs, --weights or "
                     "--random",
                     name);
  constexpr size_t mostShown = 4;
  SmallVector<std::string> places;
  for (const auto &[path, file] : files) {
    ArrayRef<std::string> names = file.getNames();
    places.push_back(formatv(
        "'{0}' (which holds {1}{2})", path,
        names.empty() ? "nothing" : join(names.take_front(mostShown), ", "),
        names.size() > mostShown ? ", ..." : ""));
  }
  return makeError("tensor '{0}' is not in {1}", name, join(places, " or "));
}

/// Leaves `binding` as it is if no file holds it and it can be random.
Error Binder::bindStored(Binding &binding, const MoeTensorInfo &argument) {
  auto file = find_if(
      files, [&](auto &file) { return file.second.contains(binding.name); });
  if (file == files.end())
    return options.random ? Error::success() : reportMissing(binding.name);
  if (Error error = file->second.find(binding.name).moveInto(binding.stored))
    return error;
  if (Error error = bindShape(binding, argument))
    return error;
  if (isDynamic(argument)) {
    if (!bindings.tokens)
      bindings.tokens = binding.shape[0];
    if (bindings.batch.size() < 2)
      bindings.batch = Shape(getBatch(argument, binding.stored->getShape()));
  }
  return checkDType(binding);
}

/// If `name` is a gradient, the rows of the tensor that it belongs to.
Expected<std::optional<int64_t>> Binder::findPrimalRows(StringRef name) const {
  std::optional<StringRef> primal = getPrimalName(name);
  if (!primal)
    return std::nullopt;
  if (auto result = findByName(step.results, *primal);
      result && step.results[*result].function == 0 &&
      step.hasSeveralFunctions() && isDynamic(step.results[*result])) {
    auto results = step.planResults(bindings.plan(), hostDevice, /*count=*/1);
    if (!results)
      return results.takeError();
    return (*results)[*result].getShape()[0];
  }
  if (auto argument = findByName(step.arguments, *primal);
      argument && isDynamic(step.arguments[*argument]) &&
      bindings.arguments[*argument].shape[0] != MOE_DYNAMIC)
    return bindings.arguments[*argument].shape[0];
  return std::nullopt;
}

/// The rows of a random argument, all earlier ones being bound.
Expected<int64_t> Binder::chooseRows(StringRef name) const {
  std::optional<int64_t> rows;
  if (Error error = findPrimalRows(name).moveInto(rows))
    return error;
  if (!rows && !bindings.tokens)
    return makeError("--random needs --tokens for the rows of '{0}'", name);
  return rows ? *rows : *bindings.tokens;
}

/// The runtime compares sizes only within a function, and after flattening.
Error Binder::checkGradient(const Binding &binding,
                            const MoeTensorInfo &argument) const {
  std::optional<int64_t> rows;
  if (Error error = findPrimalRows(binding.name).moveInto(rows))
    return error;
  if (!rows)
    return Error::success();
  if (*rows != binding.shape[0])
    return makeError("tensor '{0}' has {1} rows, but '{2}' has {3}",
                     binding.name, binding.shape[0],
                     *getPrimalName(binding.name), *rows);
  ArrayRef<int64_t> batch = getBatch(argument, binding.stored->getShape());
  if (batch.size() == bindings.batch.size() &&
      *rows == countRows(bindings.batch) && batch != ArrayRef(bindings.batch))
    return makeError(
        "the rows of tensor '{0}' are {1}, but those of '{2}' are {3}",
        binding.name, formatShape(batch), *getPrimalName(binding.name),
        formatShape(bindings.batch));
  return Error::success();
}

Error Binder::bindRandom(size_t number) {
  Binding &binding = bindings.arguments[number];
  const Step::Argument &argument = step.arguments[number];
  binding.random = chooseRandomValues(argument.values.front(), binding.dtype,
                                      mixBits(options.seed) + number);
  if (!binding.random)
    return makeError("cannot tell which integers are valid in '{0}', so "
                     "--random cannot make it; give it with --inputs",
                     binding.name);
  if (isDynamic(argument))
    if (Error error = chooseRows(binding.name).moveInto(binding.shape[0]))
      return error;
  // A misspelt name in a checkpoint should not pass unseen.
  if (!files.empty() && !binding.isActivation)
    WithColor::note(errs(), "moe-run")
        << "no file holds '" << binding.name << "', so it is random\n";
  return Error::success();
}

Expected<Bindings> Binder::bindAll() {
  if (Error error = openFiles())
    return error;
  for (const Step::Argument &argument : step.arguments) {
    bindings.arguments.push_back(
        {argument.name, toDType(argument.dtype),
         Shape(argument.shape, argument.shape + argument.ndim),
         isActivation(argument.values.front())});
    if (Error error = bindStored(bindings.arguments.back(), argument))
      return error;
  }

  if (!bindings.tokens)
    bindings.tokens = options.tokens;
  if (options.tokens && options.tokens != bindings.tokens)
    return makeError("--tokens is {0}, but the files hold {1} tokens",
                     *options.tokens, *bindings.tokens);
  if (options.tokens && none_of(step.arguments, isDynamic))
    return makeError("--tokens does not apply, as all sizes of '{0}' are fixed",
                     layer.getName());
  for (auto [number, binding] : enumerate(bindings.arguments))
    if (!binding.stored)
      if (Error error = bindRandom(number))
        return error;
  for (auto [binding, argument] : zip_equal(bindings.arguments, step.arguments))
    if (binding.stored && isDynamic(argument))
      if (Error error = checkGradient(binding, argument))
        return error;
  return std::move(bindings);
}

Expected<Bindings> moe::bindArguments(const Layer &layer,
                                      const BindingOptions &options) {
  return Binder(layer, options).bindAll();
}

Tensors Bindings::plan() const {
  Tensors tensors;
  for (const Binding &binding : arguments)
    tensors.emplace_back(hostDevice, binding.dtype, binding.shape);
  return tensors;
}

Shape Bindings::restoreBatch(const MoeTensorInfo &result,
                             ArrayRef<int64_t> shape) const {
  if (!isDynamic(result) || batch.empty() || shape[0] != countRows(batch))
    return Shape(shape);
  Shape restored = batch;
  append_range(restored, shape.drop_front());
  return restored;
}
