// Applies a family's rules to a config.

#include "Layer.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/StringExtras.h"

#include <cmath>

using namespace llvm;
using namespace moe;
using namespace moe::importer;

static std::optional<Config::Field> findGiven(Config &config, StringRef keys) {
  std::optional<Config::Field> field = config.find(keys);
  return field && !field->value->getAsNull() ? field : std::nullopt;
}

static BitVector readKinds(Config &config, Config::Field field) {
  BitVector isMoE;
  if (const json::Array *list = field.value->getAsArray())
    for (const json::Value &kind : *list)
      isMoE.push_back(kind == "sparse" || kind == "moe" || kind == 1);
  else if (std::optional<StringRef> letters = field.value->getAsString())
    for (char letter : *letters)
      isMoE.push_back(letter == 'E');
  if (isMoE.empty())
    config.reject(field, "a list with the kind of each layer");
  return isMoE;
}

/// Reads layer numbers from a list, or from a string such as "3,4,5".
static BitVector readNumbers(Config &config, Config::Field field,
                             int64_t layers) {
  std::vector<int64_t> numbers;
  json::Path::Root root;
  bool valid = true;
  if (std::optional<StringRef> text = field.value->getAsString()) {
    for (StringRef item : split(*text, ','))
      if (!item.trim().empty())
        valid &= to_integer(item.trim(), numbers.emplace_back(), 10);
  } else {
    valid = json::fromJSON(*field.value, numbers, root);
  }
  if (!valid)
    config.reject(field, "a list of layer numbers");
  BitVector listed(layers);
  for (int64_t number : numbers)
    if (number >= 0 && number < layers)
      listed.set(number);
  return listed;
}

static BitVector findPeriodicLayers(Config &config, const LayerRule &rule,
                                    int64_t layers) {
  int64_t first = config.get(rule.first).value_or(0);
  int64_t last = config.get(rule.last, /*least=*/-1).value_or(-1);
  int64_t phase = config.get(rule.phase).value_or(0);
  std::optional<int64_t> step = config.get(rule.step);
  if (std::optional<int64_t> spread = config.get(rule.spread); spread && !step)
    step = layers / std::max<int64_t>(*spread, 1);

  BitVector isMoE(layers);
  for (int64_t i = first; i < layers && (last < 0 || i <= last); ++i)
    isMoE[i] = step != 0 && (i - phase) % step.value_or(1) == 0;
  if (std::optional<Config::Field> dense = findGiven(config, rule.except))
    isMoE.reset(readNumbers(config, *dense, layers));
  return isMoE;
}

/// Gives a bit for each layer of the model.
static BitVector findMoELayers(Config &config, const Family &family) {
  const LayerRule &rule = family.layers;
  int64_t layers = config.getSize({family.keys.layers, family.defaults.layers});
  if (std::optional<Config::Field> kinds = findGiven(config, rule.kinds)) {
    BitVector isMoE = readKinds(config, *kinds);
    if (family.keys.layers.empty())
      return isMoE;
    if (isMoE.size() < layers)
      config.reject(*kinds, formatv("a list of {0} layers", layers));
    isMoE.resize(layers);
    return isMoE;
  }
  if (std::optional<Config::Field> only = findGiven(config, rule.only))
    return readNumbers(config, *only, layers);
  return findPeriodicLayers(config, rule, layers);
}

static std::string listMoELayers(const BitVector &isMoE) {
  constexpr size_t maxRuns = 64;
  SmallVector<std::string> runs;
  for (int begin = isMoE.find_first(); begin >= 0;) {
    int end = isMoE.find_next_unset(begin);
    int last = end < 0 ? isMoE.size() - 1 : end - 1;
    if (runs.size() == maxRuns) {
      runs.push_back("...");
      break;
    }
    runs.push_back(last == begin ? itostr(begin)
                                 : formatv("{0}-{1}", begin, last).str());
    begin = isMoE.find_next(last);
  }
  return runs.empty() ? "the model has no MoE layers"
                      : "the MoE layers are " + join(runs, ", ");
}

static void checkIsMoE(Config &config, const Family &family, int64_t index) {
  BitVector isMoE = findMoELayers(config, family);
  std::optional<int64_t> experts =
      config.get(Count{family.keys.experts, family.defaults.experts});
  if (experts && experts < family.layers.leastExperts)
    isMoE.reset();
  if (index < 0 || index >= isMoE.size())
    config.complain(formatv("there is no layer {0} among the {1}, which count "
                            "from 0; {2}",
                            index, isMoE.size(), listMoELayers(isMoE)));
  else if (!isMoE[index])
    config.complain(formatv("layer {0} {1}; {2}", index, family.layers.others,
                            listMoELayers(isMoE)));
}

static bool isOn(Config &config, const Switch &choice) {
  return config.choose(choice.word, {choice.off, choice.on}) == 1;
}

/// Reads a clamp or a cap, which configs turn off with 0 or with infinity.
static std::optional<double> readBound(Config &config, const Number &setting) {
  std::optional<double> bound = config.get(setting);
  return bound && *bound > 0 && std::isfinite(float(*bound)) ? bound
                                                             : std::nullopt;
}

static Router readRouter(Config &config, const Family &family) {
  const RouterRule &rule = family.router;
  constexpr Score scores[] = {Score::Softmax, Score::Sigmoid,
                              Score::SqrtSoftplus};
  Router router{
      .logitBias = config.get(rule.logitBias),
      .softCap = readBound(config, rule.softCap),
      .topK = config.getSize({family.keys.topK, family.defaults.topK}),
      .score = scores[config.choose(rule.score,
                                    {"softmax", "sigmoid", "sqrtsoftplus"})],
      .selectionBias = config.get(rule.selectionBias),
      .weighsInput = rule.weighsInput};

  if (isOn(config, rule.grouped) && config.get(rule.groups) > 1) {
    int64_t groups = config.getSize(rule.groups);
    if (int64_t keep = config.getSize(rule.keep); keep != groups) {
      router.groups = groups;
      router.keep = keep;
      router.groupScore = rule.groupScore;
    }
  }

  router.p = config.get(rule.p);
  bool normalizes =
      config.get(rule.normalize) ||
      (rule.alwaysNormalizesSoftmax && router.score == Score::Softmax);
  if (normalizes && (router.p || rule.normalizer != Renormalize::PNorm)) {
    router.renormalize = rule.normalizer;
    router.epsilon = config.get(rule.epsilon);
  }
  if (std::optional<double> scale = config.get(rule.scale); scale != 1)
    router.scale = scale;
  return router;
}

static Expert readExpert(Config &config, const ActivationRule &rule,
                         int64_t width, bool bias) {
  struct Known {
    StringRef name;
    Function function;
    double slope = 1;
  };
  static constexpr Known functions[] = {
      {"silu", Function::Silu},
      {"swish", Function::Silu},
      {"quick_gelu", Function::Silu, 1.702},
      {"gelu", Function::Gelu},
      {"gelu_python", Function::Gelu},
      {"gelu_pytorch_tanh", Function::GeluTanh},
      {"gelu_python_tanh", Function::GeluTanh},
      {"gelu_new", Function::GeluTanh},
      {"gelu_fast", Function::GeluTanh},
      {"gelu_accurate", Function::GeluTanh},
      {"relu", Function::Relu},
      {"relu2", Function::SquaredRelu}};
  const Known &known = functions[config.choose(
      rule.function, to_vector(map_range(
                         functions, [](const Known &it) { return it.name; })))];
  return {.width = width,
          .gated = rule.gated,
          .bias = bias,
          .function = known.function,
          .slope = config.get(rule.slope).value_or(known.slope),
          .limit = readBound(config, rule.limit),
          .limitsAfterFunction = rule.limitsAfterFunction,
          .upOffset = rule.upOffset};
}

static std::optional<Expert> readShared(Config &config, const Family &family,
                                        int64_t routedWidth) {
  const SharedRule &rule = family.shared;
  int64_t width = config.get(rule.count).value_or(0);
  if (rule.width.keys.empty())
    width *= routedWidth;
  else // A width of 0 leaves the expert out.
    width *= config.get(rule.width) == 0 ? 0 : config.getSize(rule.width);
  if (width == 0)
    return std::nullopt;
  if (width > Config::maxCount)
    config.complain(formatv("the shared expert is {0} wide, over the limit of "
                            "{1}",
                            width, Config::maxCount));

  ActivationRule activation = family.experts.activation;
  if (rule.function.value)
    activation.function = rule.function;
  if (rule.limit.value)
    activation.limit = rule.limit;
  return readExpert(config, activation, width, config.get(rule.bias));
}

static void checkIsNoiseless(Config &config, const Family &family) {
  for (const Number &rate : family.noise)
    if (config.get(rate) > 0)
      config.complain("'" + rate.keys + "' adds noise in training");
}

Expected<Layer> importer::describeLayer(const Family &family,
                                        const json::Object &fields,
                                        const ImportOptions &options) {
  Config config(fields, options.layer);
  // A module exists, whichever stack it is in; only its kind can rule it out.
  if (!options.asModule || !family.layers.kinds.empty())
    checkIsMoE(config, family, options.layer);
  if (options.training)
    checkIsNoiseless(config, family);
  if (std::optional<Config::Field> field =
          findGiven(config, family.unsupported);
      field && *field->value != false)
    config.complain("'" + field->key + "' is not supported for this model");

  int64_t width = config.getSize({family.keys.width, family.defaults.width});
  Layer layer{
      .hidden = config.getSize({family.keys.hidden, family.defaults.hidden}),
      .experts = config.getSize({family.keys.experts, family.defaults.experts}),
      .router = readRouter(config, family),
      .routed = readExpert(config, family.experts.activation, width,
                           family.experts.bias),
      .latentWidth = config.get(family.experts.latentWidth, /*least=*/1),
      .latentBias = config.get(family.shared.bias),
      .shared = readShared(config, family, width),
      .sharedHasSigmoidGate = family.shared.hasSigmoidGate,
      .sharedIsAveraged = isOn(config, family.shared.averaged),
      .outputBias = family.experts.outputBias,
      .outputs = options.asModule ? family.outputs : Outputs(),
      .returnsLogits = options.routerLogits};
  if (options.asModule && family.shared.isBesideModule)
    layer.shared.reset();
  if (layer.experts > MoEDialect::maxExperts)
    config.complain(formatv("{0} experts are over the limit of {1}",
                            layer.experts, MoEDialect::maxExperts));
  if (layer.router.topK > layer.experts)
    config.complain(formatv("each token chooses {0} experts, but there are {1}",
                            layer.router.topK, layer.experts));
  if (Error error = config.takeError())
    return error;
  return layer;
}
