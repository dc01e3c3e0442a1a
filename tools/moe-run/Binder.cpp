// Binds a layer's arguments by name to stored tensors or to random values.

#include "Binder.h"
#include "Assembly.h"
#include "Roles.h"
#include "moe/Driver/Diagnostics.h"

#include "moe/Checkpoint/Files.h"
#include "moe/Dialect/Names.h"
#include "moe/Dialect/Steps.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/WithColor.h"

using namespace llvm;
using namespace moe;

static bool isSignedInteger(DType dtype) {
  return is_contained({DType::I8, DType::I16, DType::I32, DType::I64}, dtype);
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
      : layer(layer), step(layer.getStep()), grid(layer.getGrid()),
        options(options) {}

  Expected<Bindings> bindAll();

private:
  Error openFiles();
  std::pair<mlir::BlockArgument, size_t> findOriginal(size_t number) const;
  bool mayBeCut(const Step::Argument &argument) const;
  void place(Binding &binding, const Step::Argument &argument) const;
  Error bindStored(Binding &binding, const Step::Argument &argument);
  Error bindTokens();
  Error bindShards();
  Error compareShards() const;
  Expected<int64_t> countResultRows(size_t result) const;
  Expected<std::optional<int64_t>> findPrimalRows(StringRef name) const;
  Expected<int64_t> chooseRows(StringRef name) const;
  Error checkGradient(const Binding &binding,
                      const MoeTensorInfo &argument) const;
  Error bindRandom(size_t number);
  Error reportMissing(StringRef name) const;

  const Layer &layer;
  const Step &step;
  Grid grid;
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

/// What an argument is in the program for one rank, and its number in that
/// step, so that its random values do not depend on the grid.
std::pair<mlir::BlockArgument, size_t>
Binder::findOriginal(size_t number) const {
  const Step::Argument &argument = step.arguments[number];
  mlir::func::FuncOp function;
  if (mlir::ModuleOp original = layer.getOriginal())
    function = original.lookupSymbol<mlir::func::FuncOp>(layer.getName());
  SmallVector<std::string> names;
  for (; function; function = findFollower(function))
    for (mlir::BlockArgument value : function.getArguments()) {
      std::string name = getArgumentName(function, value.getArgNumber());
      if (name == argument.name)
        return {value, names.size()};
      if (!isSavedName(name) && !is_contained(names, name))
        names.push_back(name);
    }
  return {argument.values.front(), number};
}

/// Whether the IR leaves it open that the ranks have different experts in
/// `argument`, as it may with exchanges that were written by hand.
bool Binder::mayBeCut(const Step::Argument &argument) const {
  mlir::BlockArgument value = argument.values.front();
  return grid.expert > 1 && argument.ndim > 0 && !isDynamic(argument) &&
         !getFunction(value).getArgAttr(value.getArgNumber(),
                                        MoEDialect::placementAttrName) &&
         none_of(step.arguments, [](const Step::Argument &other) {
           return other.placement.expertAxis >= 0;
         });
}

/// Sets the placement and the whole shape.
void Binder::place(Binding &binding, const Step::Argument &argument) const {
  if (!grid.hasSeveralRanks())
    return;
  ArrayRef own(argument.shape, argument.ndim);
  auto fits = [&](const MoePlacement &placement) {
    return binding.stored && binding.stored->getShape() ==
                                 ArrayRef(getWholeShape(own, placement, grid));
  };
  MoePlacement placement = bindings.place(argument);
  constexpr MoePlacement cut{MoeHoldsWhole, 0, -1, 1};
  if (mayBeCut(argument) &&
      (binding.stored ? fits(cut) : holdsExperts(argument.values.front())))
    placement = cut;
  // One value may serve all shards.
  if (placement.kind == MoeHoldsLocal && !fits(placement))
    placement = wholePlacement;
  binding.placement = placement;
  binding.shape = getWholeShape(own, placement, grid);
}

/// Leaves `binding` without values if no file holds it and it can be random.
Error Binder::bindStored(Binding &binding, const Step::Argument &argument) {
  if (grid.hasSeveralRanks() && isSavedName(binding.name))
    return makeError("each rank has a '{0}' of its own, which no file can "
                     "give; run the whole step",
                     binding.name);
  auto file = find_if(
      files, [&](auto &file) { return file.second.contains(binding.name); });
  if (file != files.end())
    if (Error error = file->second.find(binding.name).moveInto(binding.stored))
      return error;
  place(binding, argument);
  if (!binding.stored)
    return options.random ? Error::success() : reportMissing(binding.name);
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

/// The rows that the first function gives for the whole batch.
Expected<int64_t> Binder::countResultRows(size_t result) const {
  int64_t rows = 0;
  for (int rank = 0; rank < grid.countRanks(); ++rank) {
    if (!Assembly::needs(rank, bindings.place(step.results[result]), grid))
      continue;
    Tensors arguments = bindings.cut(grid, rank).plan();
    std::array<int64_t, 2> own;
    for (int64_t receiveRows : {0, 1}) {
      auto results =
          step.planResults(arguments, hostDevice, /*count=*/1, receiveRows);
      if (!results)
        return results.takeError();
      own[receiveRows] = (*results)[result].getShape()[0];
    }
    if (own[0] != own[1])
      return makeError("'{0}' holds the rows that a rank has received, so its "
                       "gradient cannot be split among the ranks; leave it out "
                       "with --grad-of",
                       step.results[result].name);
    rows += own[0];
  }
  return rows;
}

/// If `name` is a gradient, the rows of the tensor that it belongs to.
Expected<std::optional<int64_t>> Binder::findPrimalRows(StringRef name) const {
  std::optional<StringRef> primal = getPrimalName(name);
  if (!primal)
    return std::nullopt;
  if (auto result = findByName(step.results, *primal);
      result && step.results[*result].function == 0 &&
      step.hasSeveralFunctions() && isDynamic(step.results[*result]))
    return countResultRows(*result);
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
  auto [original, originalNumber] = findOriginal(number);
  binding.random = chooseRandomValues(original, binding.dtype,
                                      mixBits(options.seed) + originalNumber);
  if (!binding.random)
    return makeError("cannot tell which integers are valid in '{0}', so "
                     "--random cannot make it; give it with --inputs",
                     binding.name);
  if (isDynamic(argument))
    if (Error error = chooseRows(binding.name).moveInto(binding.shape[0]))
      return error;
  // A misspelt name in a checkpoint should not pass unseen.
  if (!files.empty() && !binding.isActivation)
    WithColor::note(getDiagnostics(), "moe-run")
        << "no file holds '" << binding.name << "', so it is random\n";
  return Error::success();
}

Error Binder::bindTokens() {
  if (!bindings.tokens)
    bindings.tokens = options.tokens;
  if (options.tokens && options.tokens != bindings.tokens)
    return makeError("--tokens is {0}, but the files hold {1} tokens",
                     *options.tokens, *bindings.tokens);
  if ((options.tokens || !options.shardTokens.empty()) &&
      none_of(step.arguments, isDynamic))
    return makeError("--{0} does not apply, as all sizes of '{1}' are fixed",
                     options.tokens ? "tokens" : "shard-tokens",
                     layer.getName());
  return Error::success();
}

Error Binder::bindShards() {
  int shards = grid.countShards();
  std::vector<int64_t> &starts = bindings.shardStarts;
  if (options.shardTokens.empty()) {
    std::optional<int64_t> tokens = bindings.tokens;
    for (const Binding &binding : bindings.arguments)
      if (!tokens && binding.placement.kind == MoeHoldsTokens)
        tokens = binding.shape[0];
    for (int shard = 0; shard <= shards; ++shard)
      starts.push_back(findShardStart(tokens.value_or(0), shard, shards));
    return Error::success();
  }
  if (options.shardTokens.size() != size_t(shards))
    return makeError("--shard-tokens lists {0} shards, but there are {1}",
                     options.shardTokens.size(), shards);
  starts = {0};
  for (int64_t tokens : options.shardTokens)
    starts.push_back(starts.back() + tokens);
  if (bindings.tokens && bindings.tokens != starts.back())
    return makeError("--shard-tokens adds up to {0}, but there are {1} tokens",
                     starts.back(), *bindings.tokens);
  bindings.tokens = starts.back();
  return Error::success();
}

/// The runtime lets each rank have any tokens, so it would not notice that one
/// host has another input file.
Error Binder::compareShards() const {
  auto findShard = [&](int rank) {
    const std::vector<int64_t> &starts = bindings.shardStarts;
    int shard = grid.getShard(rank);
    return std::array{starts[shard], starts[shard + 1], starts.back()};
  };
  auto describe = [](std::array<int64_t, 3> shard) {
    return formatv("tokens [{0}, {1}) of {2}", shard[0], shard[1], shard[2])
        .str();
  };
  Team &team = layer.getTeam();
  auto taken = team.share(findShard(team.getRank()));
  if (!taken)
    return taken.takeError();
  for (auto [rank, shard] : enumerate(*taken))
    if (shard != findShard(rank))
      return makeError("the ranks have different batches: rank {0} takes {1}, "
                       "but rank {2} expects it to take {3}",
                       rank, describe(shard), team.getRank(),
                       describe(findShard(rank)));
  return Error::success();
}

Expected<Bindings> Binder::bindAll() {
  if (Error error = openFiles())
    return error;
  for (auto [number, argument] : enumerate(step.arguments)) {
    bindings.arguments.push_back(
        {argument.name, toDType(argument.dtype),
         Shape(argument.shape, argument.shape + argument.ndim),
         isActivation(findOriginal(number).first)});
    if (Error error = bindStored(bindings.arguments.back(), argument))
      return error;
  }
  if (Error error = bindTokens())
    return error;
  if (Error error = bindShards())
    return error;
  if (Error error = compareShards())
    return error;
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
