// Every back end shares the gate's decomposition with the reference, so here it
// meets an independent loop in f64, and worked examples of its edge cases.

#include "Fixture.h"

#include "llvm/Support/FormatVariadic.h"

#include <algorithm>
#include <numeric>

using namespace moe;
using namespace moe::test;
using testing::ElementsAre;

static constexpr double inf = INFINITY;

namespace {
struct Options {
  std::string score = "softmax";
  bool bias = false;
  int groups = 0, keep = 0;
  bool top2 = false;
  std::string renormalize = "none";
  double epsilon = 0, p = 0, scale = 1;
  bool expertScale = false;
  int capacity = 0;
};

struct Routes {
  Numbers ids, weights;
};

class Gate : public ReferenceTest {
protected:
  /// `options` may use %bias and %scales.
  Routes gate(int experts, int k, const std::string &options,
              const Numbers &logits, Numbers bias = {}, Numbers scales = {}) {
    constexpr const char *text = R"(
      func.func @f(%z: tensor<?x{0}xf32>, %bias: tensor<{0}xf32>, %scales: tensor<{0}xf32>)
          -> (tensor<?x{1}xi32>, tensor<?x{1}xf32>) {{
        %ids, %weights = moe.gate %z top_k {1} {2} : tensor<?x{0}xf32>
        return %ids, %weights : tensor<?x{1}xi32>, tensor<?x{1}xf32>
      })";
    bias.resize(experts);
    scales.resize(experts);
    Tensors results = run(
        parse(llvm::formatv(text, experts, k, options)),
        {makeTensor(f32, {int64_t(logits.size()) / experts, experts}, logits),
         makeTensor(f32, {experts}, bias), makeTensor(f32, {experts}, scales)});
    return {getNumbers(results[0]), getNumbers(results[1])};
  }
};
} // namespace

static std::string spell(const Options &o, int experts) {
  std::string type = llvm::formatv(" : tensor<{0}xf32>)", experts);
  std::string text = "score " + o.score + " renormalize " + o.renormalize +
                     " scale " + std::to_string(o.scale);
  if (o.bias)
    text += " selection_bias(%bias" + type;
  if (o.groups)
    text += llvm::formatv(" groups {0} keep {1} group_score {2}", o.groups,
                          o.keep, o.top2 ? "top2" : "max");
  if (o.epsilon > 0)
    text += " epsilon " + std::to_string(o.epsilon);
  if (o.p > 0)
    text += " p " + std::to_string(o.p);
  if (o.expertScale)
    text += " expert_scale(%scales" + type;
  if (o.capacity)
    text += " capacity " + std::to_string(o.capacity);
  return text;
}

/// The places of `keys`, largest first.
static std::vector<int> rank(const Numbers &keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int a, int b) {
    return std::pair(-keys[a], a) < std::pair(-keys[b], b);
  });
  return order;
}

static Numbers getScores(const Options &o, llvm::ArrayRef<double> logits) {
  double total = 0;
  for (double z : logits)
    total += std::exp(z);
  Numbers scores;
  for (double z : logits)
    scores.push_back(o.score == "softmax" ? std::exp(z) / total
                     : o.score == "sigmoid"
                         ? 1 / (1 + std::exp(-z))
                         : std::sqrt(std::log1p(std::exp(z))));
  return scores;
}

static void excludeGroups(const Options &o, Numbers &keys) {
  int64_t size = int64_t(keys.size()) / o.groups;
  Numbers ratings;
  for (int group = 0; group < o.groups; ++group) {
    Numbers members = llvm::ArrayRef(keys).slice(group * size, size);
    std::ranges::sort(members, std::greater());
    ratings.push_back(members[0] + (o.top2 ? members[1] : 0));
  }
  std::vector<int> order = rank(ratings);
  for (int group : llvm::drop_begin(order, o.keep))
    std::fill_n(keys.begin() + group * size, size, -inf);
}

static Routes routeInF64(const Options &o, int k, const Numbers &logits,
                         const Numbers &bias, const Numbers &scales) {
  size_t experts = bias.size();
  Routes routes;
  for (size_t start = 0; start < logits.size(); start += experts) {
    Numbers scores = getScores(o, llvm::ArrayRef(logits).slice(start, experts));
    Numbers keys = scores;
    for (size_t e = 0; o.bias && e < experts; ++e)
      keys[e] += bias[e];
    if (o.groups)
      excludeGroups(o, keys);
    std::vector<int> ids = rank(keys);
    ids.resize(k);
    double sum = 0;
    for (int id : ids)
      sum += std::pow(scores[id], o.p > 0 ? o.p : 1);
    double divisor = o.renormalize == "sum"           ? sum + o.epsilon
                     : o.renormalize == "clamped_sum" ? std::max(sum, o.epsilon)
                     : o.renormalize == "p_norm"      ? std::pow(sum, 1 / o.p)
                                                      : 1;
    for (int id : ids) {
      routes.ids.push_back(id);
      routes.weights.push_back(scores[id] / divisor * o.scale *
                               (o.expertScale ? scales[id] : 1));
    }
  }
  std::vector<int> taken(experts);
  for (int choice = 0; o.capacity && choice < k; ++choice)
    for (size_t i = choice; i < routes.ids.size(); i += k)
      if (++taken[size_t(routes.ids[i])] > o.capacity) {
        routes.ids[i] = -1;
        routes.weights[i] = 0;
      }
  return routes;
}

TEST_F(Gate, MatchesALoopInF64) {
  constexpr int tokens = 37, experts = 20, k = 3;
  const std::vector<Options> variants = {
      {},
      {.renormalize = "sum"},
      {.bias = true, .renormalize = "sum", .epsilon = 0.25, .scale = 2.5},
      {.groups = 5, .keep = 2, .renormalize = "p_norm", .p = 2.5},
      {.groups = 4, .keep = 1, .top2 = true, .expertScale = true},
      {.bias = true,
       .groups = 5,
       .keep = 3,
       .top2 = true,
       .renormalize = "sum"},
      {.renormalize = "clamped_sum", .epsilon = 0.75, .capacity = 4}};
  for (const char *score : {"softmax", "sigmoid", "sqrt_softplus"})
    for (Options options : variants) {
      options.score = score;
      std::string text = spell(options, experts);
      SCOPED_TRACE(text);
      Numbers logits = getNumbers(random(f32, {tokens, experts}, 4));
      Numbers bias = getNumbers(random(f32, {experts}, 0.5));
      Numbers scales = getNumbers(random(f32, {experts}));
      Routes expected = routeInF64(options, k, logits, bias, scales);
      Routes actual = gate(experts, k, text, logits, bias, scales);
      EXPECT_EQ(actual.ids, expected.ids);
      EXPECT_THAT(actual.weights, near(expected.weights, 1e-6));
    }
}

TEST_F(Gate, FaultyTokensGetTheLowestIdsAndNaNWeights) {
  for (const char *options :
       {"", "renormalize sum",
        "score sigmoid selection_bias(%bias : tensor<4xf32>) groups 2 keep 1 "
        "group_score top2"}) {
    SCOPED_TRACE(options);
    Numbers bias = {0, 0, 0.5, 0.25};
    Routes clean = gate(4, 2, options, {0, 1, 3, 2}, bias);
    Routes routes = gate(
        4, 2, options,
        {0, NAN, 1, 2, NAN, NAN, NAN, NAN, -inf, inf, 1, 2, 0, 1, 3, 2}, bias);
    EXPECT_THAT(routes.ids, ElementsAre(0, 1, 0, 1, 0, 1, 2, 3));
    EXPECT_THAT(routes.weights, near({NAN, NAN, NAN, NAN, NAN, NAN,
                                      clean.weights[0], clean.weights[1]},
                                     0));
  }
}

TEST_F(Gate, MaskedExpertsLeaveEmptyRoutes) {
  for (const char *options :
       {"", "score sqrt_softplus renormalize p_norm p 2.0",
        "selection_bias(%bias : tensor<4xf32>) groups 2 keep 1 group_score "
        "top2 "
        "capacity 1"}) {
    SCOPED_TRACE(options);
    Routes routes =
        gate(4, 2, options, {-inf, -inf, -inf, -inf, -inf, 3, -inf, -inf},
             {9, 0, 9, 9});
    EXPECT_THAT(routes.ids, ElementsAre(-1, -1, 1, -1));
    EXPECT_THAT(routes.weights, ElementsAre(0, 0, 1, 0));
  }
}

TEST_F(Gate, TheLowerIdWinsATie) {
  EXPECT_THAT(gate(4, 2, "", {1, 5, 5, 5, -0.0, 0, 0, 0}).ids,
              ElementsAre(1, 2, 0, 1));
  EXPECT_THAT(gate(4, 2, "groups 2 keep 1", {1, 5, 5, 2}).ids,
              ElementsAre(1, 0));
}

TEST_F(Gate, AGroupsBestTwoKeysMayBeEqual) {
  EXPECT_THAT(gate(4, 1, "score sigmoid groups 2 keep 1 group_score top2",
                   {2, -1, 1, 1})
                  .ids,
              ElementsAre(2));
}

TEST_F(Gate, ExtremeScoresKeepTheirRatios) {
  for (const auto &[score, logits] :
       {std::pair("softmax", Numbers{1e4, 9999, 0}),
        std::pair("sigmoid", Numbers{-200, -201, -300}),
        std::pair("sqrt_softplus", Numbers{-400, -402, -500})}) {
    Routes routes =
        gate(3, 2, std::string("renormalize sum score ") + score, logits);
    EXPECT_THAT(routes.ids, ElementsAre(0, 1)) << score;
    EXPECT_THAT(routes.weights, near({0.7310586, 0.2689414}, 1e-6)) << score;
  }
}

TEST_F(Gate, SaturatedScoresDoNotTie) {
  EXPECT_THAT(gate(3, 2, "score sigmoid", {30, 40, 50}).ids, ElementsAre(2, 1));
}

TEST_F(Gate, AnExcludedGroupLosesToNegativeKeys) {
  Routes routes = gate(
      4, 2,
      "score sigmoid selection_bias(%bias : tensor<4xf32>) groups 2 keep 1",
      {0, 0, 1, 1}, {-10, -10, -10, -10});
  EXPECT_THAT(routes.ids, ElementsAre(2, 3));
  EXPECT_THAT(routes.weights, near({0.7310586, 0.7310586}, 1e-6));
}

TEST_F(Gate, TakesGivenIdsAfterCheckingThem) {
  mlir::ModuleOp module = parse(R"(
    func.func @f(%z: tensor<?x4xbf16>, %given: tensor<?x2xi64>)
        -> (tensor<?x2xi32>, tensor<?x2xf32>) {
      %ids, %weights = moe.gate %z top_k 2 given_ids(%given : tensor<?x2xi64>)
          renormalize sum : tensor<?x4xbf16>
      return %ids, %weights : tensor<?x2xi32>, tensor<?x2xf32>
    })");
  HostTensor logits = makeTensor(bf16, {2, 4}, {0, 9, 9, 1, 5, 6, 7, 8});
  Tensors results =
      run(module, {logits, makeTensor(i64, {2, 2}, {0, 3, -1, 1})});
  EXPECT_THAT(getNumbers(results[0]), ElementsAre(0, 3, -1, 1));
  EXPECT_THAT(getNumbers(results[1]), near({0.2689414, 0.7310586, 0, 1}, 1e-6));
  EXPECT_THAT(getError(module, {logits, makeTensor(i64, {2, 2}, {0, 4, 0, 1})}),
              testing::HasSubstr("an expert id is outside"));
  EXPECT_THAT(getError(module, {logits, makeTensor(i64, {1, 2}, {0, 1})}),
              testing::HasSubstr("differ in their number of rows"));
}
