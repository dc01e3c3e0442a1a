// Finds a block among a checkpoint's names, and its tensors within it. Each
// tensor is sought under its family's name, and then under any other family's:
// no two families give one name different meanings.

#include "Weights.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;
using namespace moe;
using namespace moe::importer;

using Shape = SmallVector<int64_t, 4>;

static std::string usualBlock(const Family &family, int64_t layer) {
  auto [before, after] = family.names.block.split("{}");
  return (before + Twine(layer) + after).str();
}

/// If `name` is a router's, gives the name of its block.
static std::optional<StringRef> blockOfRouter(StringRef name) {
  std::optional<StringRef> shortest; // "router.gate.weight" ends two ways.
  for (const Naming &naming : getNamings()) {
    StringRef block = name;
    if (block.consume_back(naming.router) &&
        (block.empty() || block.ends_with(".")) &&
        (!shortest || block.size() < shortest->size()))
      shortest = block;
  }
  return shortest;
}

/// Whether a block's name allows it to be the one in this layer and stack. The
/// first number in it is its layer; a block that was saved alone has none.
static bool mayBeBlock(StringRef block, const Family &family, int64_t layer) {
  std::optional<int64_t> number;
  for (StringRef part : split(block, '.')) {
    auto isOtherStack = [&](const Family &other) {
      return !part.empty() && other.stack == part && part != family.stack;
    };
    // Multi-token prediction heads number their layers from 0 again.
    if (part.starts_with("mtp") ||
        (!family.stack.empty() && any_of(getFamilies(), isOtherStack)))
      return false;
    if (int64_t value; !number && to_integer(part, value, 10))
      number = value;
  }
  return number.value_or(layer) == layer;
}

static Expected<std::string> findBlock(const Checkpoint &checkpoint,
                                       const Family &family, int64_t layer) {
  std::string usual = usualBlock(family, layer);
  SmallVector<StringRef> blocks;
  for (StringRef name : checkpoint.getNames())
    if (std::optional<StringRef> block = blockOfRouter(name))
      if (mayBeBlock(*block, family, layer))
        blocks.push_back(*block);
  if (blocks.empty())
    return makeError("the checkpoint has no tensor '{0}{1}', nor another "
                     "router for layer {2}",
                     usual, family.names.router, layer);

  // Attention can have a router too.
  StringRef ending = family.names.block.split("{}").second;
  auto endsOtherwise = [&](StringRef block) {
    return !block.ends_with(ending);
  };
  if (!all_of(blocks, endsOtherwise))
    erase_if(blocks, endsOtherwise);
  if (blocks.size() > 1)
    return makeError("both '{0}' and '{1}' could be layer {2}; choose one "
                     "with --prefix",
                     blocks[0], blocks[1], layer);
  return blocks.front().str();
}

namespace {

/// Collects a layer's weights from a checkpoint, or without one assumes them.
/// The first complaint is kept in `complaint`, so that callers check once.
class WeightFinder {
public:
  WeightFinder(const Checkpoint *checkpoint, const Family &family,
               const Layer &layer, std::string block)
      : checkpoint(checkpoint), family(family), layer(layer),
        block(std::move(block)) {}

  /// The model's type is that of the stored experts, or else `assumed`.
  Weights findAll(DType assumed, std::optional<DType> requested);

  std::string complaint;

private:
  std::string fullName(StringRef name) const;
  bool has(const Twine &name) const;
  std::optional<StoredTensor> lookUp(StringRef name);
  void complain(const Twine &message);

  StringRef spell(StringRef Naming::*role) const;
  ExpertNames spell(ExpertNames Naming::*role, StringRef module) const;
  StringRef findSharedModule() const;

  Weight find(StringRef name, Shape shape);
  Linear findLinear(StringRef name, Shape stack, int64_t out, int64_t in,
                    bool bias, Layout layout = Layout::OutIn);
  ExpertWeights findExpert(const Expert &expert, const ExpertNames &names,
                           StringRef module, const Shape &stack, int64_t hidden,
                           Layout layout);
  ExpertWeights findRouted(const ExpertNames &names);
  Layout findLayout(const ExpertNames &names);
  Weight findSelectionBias();

  const Checkpoint *checkpoint;
  const Family &family;
  const Layer &layer;
  std::string block;
  DType storedType = DType::F32, importedType = DType::F32;
};

} // namespace

std::string WeightFinder::fullName(StringRef name) const {
  StringRef base = block;
  if (name.consume_front("../"))
    base = base.take_front(base.rtrim('.').rfind('.') + 1);
  return (base + name).str();
}

bool WeightFinder::has(const Twine &name) const {
  return checkpoint && checkpoint->contains(fullName(name.str()));
}

std::optional<StoredTensor> WeightFinder::lookUp(StringRef name) {
  if (!checkpoint)
    return std::nullopt;
  Expected<StoredTensor> tensor = checkpoint->find(fullName(name));
  if (tensor)
    return std::move(*tensor);
  complain(toString(tensor.takeError()));
  return std::nullopt;
}

void WeightFinder::complain(const Twine &message) {
  if (complaint.empty())
    complaint = message.str();
}

/// Gives the naming that `score` rates highest, the family's own in a tie.
static const Naming &bestNaming(const Family &family,
                                function_ref<int(const Naming &)> score) {
  const Naming *best = &family.names;
  for (const Naming &naming : getNamings())
    if (score(naming) > score(*best))
      best = &naming;
  return *best;
}

StringRef WeightFinder::spell(StringRef Naming::*role) const {
  return bestNaming(family, [&](const Naming &it) { return has(it.*role); }).*
         role;
}

ExpertNames WeightFinder::spell(ExpertNames Naming::*role,
                                StringRef module) const {
  auto countPresent = [&](const Naming &naming) {
    const ExpertNames &names = naming.*role;
    bool usable = layer.routed.gated
                      ? !names.gate.empty() || !names.gateUp.empty()
                      : !names.up.empty();
    return usable * (has(module + names.gate) + has(module + names.up) +
                     has(module + names.down) + has(module + names.gateUp));
  };
  return bestNaming(family, countPresent).*role;
}

StringRef WeightFinder::findSharedModule() const {
  auto holdsExpert = [&](const Naming &naming) {
    return any_of(getNamings(), [&](const Naming &inner) {
      return has(naming.sharedModule + inner.shared.down);
    });
  };
  return bestNaming(family, holdsExpert).sharedModule;
}

Weight WeightFinder::find(StringRef name, Shape shape) {
  Weight weight{fullName(name), importedType, std::move(shape)};
  std::optional<StoredTensor> tensor = lookUp(name);
  if (!tensor)
    return weight;
  // A router that is stored wider than the model stays so.
  if (tensor->getDType() != storedType)
    weight.dtype = tensor->getDType();

  StringRef dtype = getDTypeName(tensor->getDType());
  if (!canConvert(tensor->getDType(), DType::F32))
    complain(formatv("tensor '{0}' is {1}; quantised checkpoints are not "
                     "supported yet",
                     weight.name, dtype));
  if (weight.dtype == DType::F64)
    complain(formatv("tensor '{0}' is F64; choose a narrower type with --dtype",
                     weight.name));
  if (tensor->getShape() != ArrayRef(weight.shape))
    complain(formatv("tensor '{0}' has shape {1}, but config.json implies {2}",
                     weight.name, formatShape(tensor->getShape()),
                     formatShape(weight.shape)));
  return weight;
}

Linear WeightFinder::findLinear(StringRef name, Shape stack, int64_t out,
                                int64_t in, bool bias, Layout layout) {
  Shape matrix = stack;
  matrix.append(layout == Layout::OutIn ? Shape{out, in} : Shape{in, out});
  Linear linear{find(name, matrix), std::nullopt, layout};
  if (bias) {
    StringRef ending = name.consume_back(".weight") ? ".bias" : "_bias";
    stack.push_back(out);
    linear.bias = find((name + ending).str(), stack);
  }
  return linear;
}

ExpertWeights WeightFinder::findExpert(const Expert &expert,
                                       const ExpertNames &names,
                                       StringRef module, const Shape &stack,
                                       int64_t hidden, Layout layout) {
  auto projection = [&](StringRef name, int64_t out, int64_t in) {
    return findLinear((module + name).str(), stack, out, in, expert.bias,
                      layout);
  };
  ExpertWeights weights;
  if (expert.gated && !names.gateUp.empty()) {
    weights.up = projection(names.gateUp, 2 * expert.width, hidden);
  } else {
    if (expert.gated)
      weights.gate = projection(names.gate, expert.width, hidden);
    weights.up = projection(names.up, expert.width, hidden);
  }
  weights.down = projection(names.down, hidden, expert.width);
  return weights;
}

Layout WeightFinder::findLayout(const ExpertNames &names) {
  if (names.down.contains("{}")) // Each is a torch.nn.Linear.
    return Layout::OutIn;
  if (!family.experts.eitherLayout)
    return family.experts.layout;
  // One of the two matrices may be square, but not both.
  bool downIsSquare = layer.hidden == layer.routed.width;
  std::optional<StoredTensor> tensor =
      lookUp(downIsSquare ? names.gateUp : names.down);
  int64_t inputs = layer.routed.width;
  return tensor && tensor->getShape().size() == 3 &&
                 tensor->getShape()[1] == inputs
             ? Layout::InOut
             : Layout::OutIn;
}

ExpertWeights WeightFinder::findRouted(const ExpertNames &names) {
  if (names.flattened) {
    Shape shape = {layer.experts * layer.routed.width, layer.hidden};
    return {Linear{find(names.gate, shape), std::nullopt, Layout::OutIn},
            Linear{find(names.up, shape), std::nullopt, Layout::OutIn},
            Linear{find(names.down, shape), std::nullopt, Layout::InOut}};
  }
  ExpertWeights weights =
      findExpert(layer.routed, names, "", {layer.experts},
                 layer.latentWidth.value_or(layer.hidden), findLayout(names));
  weights.interleaved = family.experts.interleaved;
  return weights;
}

Weight WeightFinder::findSelectionBias() {
  StringRef name = spell(&Naming::selectionBias);
  // ERNIE keeps a row for each modality, and its text models have one.
  bool isMatrix = name.contains("moe_statics");
  Weight bias =
      find(name, isMatrix ? Shape{1, layer.experts} : Shape{layer.experts});
  bias.dtype = DType::F32;
  return bias;
}

Weights WeightFinder::findAll(DType assumed, std::optional<DType> requested) {
  ExpertNames routedNames = spell(&Naming::experts, "");
  std::optional<StoredTensor> down = lookUp(routedNames.down);
  storedType = down ? down->getDType() : assumed;
  importedType = requested.value_or(storedType);

  int64_t hidden = layer.hidden;
  Weights weights{.dtype = importedType,
                  .router =
                      findLinear(spell(&Naming::router), {}, layer.experts,
                                 hidden, layer.router.logitBias),
                  .routed = findRouted(routedNames)};
  if (layer.router.selectionBias)
    weights.selectionBias = findSelectionBias();
  if (std::optional<int64_t> latent = layer.latentWidth) {
    weights.toLatent = findLinear("fc1_latent_proj.weight", {}, *latent, hidden,
                                  layer.latentBias);
    weights.fromLatent = findLinear("fc2_latent_proj.weight", {}, hidden,
                                    *latent, layer.latentBias);
  }
  if (layer.shared) {
    StringRef module = findSharedModule();
    weights.shared = findExpert(*layer.shared, spell(&Naming::shared, module),
                                module, {}, hidden, Layout::OutIn);
    if (layer.sharedHasSigmoidGate)
      weights.sharedGate = findLinear("shared_expert_gate.weight", {}, 1,
                                      hidden, /*bias=*/false);
  }
  if (layer.outputBias)
    weights.outputBias = find("bias", {hidden});
  return weights;
}

/// A prefix may be given with or without its last dot.
static std::string blockOfPrefix(StringRef prefix) {
  return (prefix + (prefix.empty() || prefix.ends_with(".") ? "" : ".")).str();
}

Expected<Weights> importer::findWeights(const Checkpoint &checkpoint,
                                        const Family &family,
                                        const Layer &layer,
                                        const ImportOptions &options) {
  Expected<std::string> block =
      options.prefix ? blockOfPrefix(*options.prefix)
                     : findBlock(checkpoint, family, options.layer);
  if (!block)
    return block.takeError();
  WeightFinder finder(&checkpoint, family, layer, *block);
  Weights weights = finder.findAll(DType::F32, options.dtype);
  if (!finder.complaint.empty())
    return createStringError(finder.complaint);
  return weights;
}

Weights importer::assumeWeights(DType dtype, const Family &family,
                                const Layer &layer,
                                const ImportOptions &options) {
  std::string block = options.prefix ? blockOfPrefix(*options.prefix)
                                     : usualBlock(family, options.layer);
  return WeightFinder(nullptr, family, layer, block)
      .findAll(dtype, options.dtype);
}
