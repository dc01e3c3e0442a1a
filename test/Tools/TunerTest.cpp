// The tuner's verdicts, on plans that are made by editing a layer or its PTX.

#include "moe-run/Tuner.h"
#include "moe-run/Binder.h"

#include <gmock/gmock.h>

using namespace llvm;
using namespace moe;
using testing::ElementsAre;
using testing::HasSubstr;
using enum Trial::Status;

/// Every expert has the same logit, unless a plan changes the tilt.
constexpr StringLiteral layerSource = R"mlir(
func.func @layer(%x: tensor<?x16xf32>, %w: tensor<5x24x16xf32>) -> tensor<?x24xf32> {
  %c0 = arith.constant 0 : index
  %tilt = arith.constant 1.0e-30 : f32
  %one = arith.constant 1.0 : f32
  %tokens = tensor.dim %x, %c0 : tensor<?x16xf32>
  %empty = tensor.empty(%tokens) : tensor<?x5xf32>
  %logits = linalg.generic {indexing_maps = [affine_map<(t, e) -> (t, e)>],
      iterator_types = ["parallel", "parallel"]} outs(%empty : tensor<?x5xf32>) {
  ^bb0(%unused: f32):
    %e = linalg.index 1 : index
    %integer = arith.index_cast %e : index to i32
    %expert = arith.sitofp %integer : i32 to f32
    %logit = math.fma %expert, %tilt, %one : f32
    linalg.yield %logit : f32
  } -> tensor<?x5xf32>
  %ids, %weights = moe.gate %logits top_k 2 scale 2.5 : tensor<?x5xf32>
  %rows, %counts, %slots = moe.dispatch %x by %ids experts 5 : tensor<?x16xf32>, tensor<?x2xi32>
  %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x16xf32>, tensor<5x24x16xf32>
  %y = moe.combine %out at %slots weights %weights
      : tensor<?x24xf32>, tensor<?x2xi32>, tensor<?x2xf32>
  return %y : tensor<?x24xf32>
})mlir";

static void replaceLast(std::string &text, StringRef from, StringRef to) {
  text.replace(text.rfind(from), from.size(), to);
}

static Expected<std::string> compileEdited(StringRef text,
                                           const Tuning &tuning) {
  auto has = [&](StringRef plan) {
    return any_of(tuning.choices, [&](const PlanChoice &choice) {
      return choice.plan == plan;
    });
  };
  std::string source = text.str();
  if (has("rounded"))
    replaceLast(source, "2.500000e+00", "2.500001");
  if (has("scaled"))
    replaceLast(source, "2.500000e+00", "2.501");
  if (has("near_tie"))
    replaceLast(source, "1.000000e-30", "3.0e-7");
  if (has("misrouted"))
    replaceLast(source, "1.000000e-30", "1.0e-2");
  auto bytes = compileApart(source, {has("unknown") ? "abacus" : "cuda"});
  if (bytes && has("lazy")) // The last kernel stores nothing.
    while (bytes->find("st.global", bytes->rfind(".entry")) != bytes->npos)
      replaceLast(*bytes, "st.global", "//.global");
  if (bytes && has("trap"))
    replaceLast(*bytes, "\tret;", "trap;");
  return bytes;
}

namespace {
struct TunerTest : testing::Test {
  static Candidates offer(StringRef stage, ArrayRef<const char *> plans) {
    Candidates candidates{stage.str(), /*rows=*/6};
    for (const char *plan : plans)
      candidates.plans.push_back({plan});
    return candidates;
  }

  /// Returns the error's message.
  std::string tune(ArrayRef<Candidates> candidates,
                   ArrayRef<std::string> excluded = {}) {
    stages = planTrials(candidates, excluded);
    return toString(tuner.runTrials(stages));
  }

  std::vector<Trial::Status> getStatuses(size_t stage = 0) const {
    std::vector<Trial::Status> statuses;
    for (const Trial &trial : stages[stage].trials)
      statuses.push_back(trial.status);
    return statuses;
  }

  Layer layer = cantFail(Layer::open({layerSource, ""}, {.target = "cuda"}));
  Bindings bindings =
      cantFail(bindArguments(layer, {.random = true, .tokens = 3}));
  std::unique_ptr<Execution> execution = cantFail(
      Execution::prepare(layer, bindings, {.threads = 1, .poison = true}));
  moe::Timer timer = cantFail(
      moe::Timer::create(layer.getDevice(), {.repeat = 1, .threads = 1}));
  std::string table;
  raw_string_ostream stream{table};
  Tuner tuner{layer, *execution, timer, compileEdited, /*threads=*/4, stream};
  std::vector<StageTrials> stages;
};
} // namespace

TEST_F(TunerTest, RejectsWrongPlans) {
  ASSERT_EQ(tune(offer("a", {"scaled", "rounded", "lazy", "unknown"})), "");
  EXPECT_THAT(getStatuses(),
              ElementsAre(Rejected, Passed, Rejected, Rejected, Passed));
  ArrayRef<Trial> trials = stages[0].trials;
  EXPECT_THAT(trials[0].reason, HasSubstr("worst error 4.0e-04"));
  EXPECT_THAT(trials[2].reason, HasSubstr("nan"));
  EXPECT_THAT(trials[3].reason, HasSubstr("unknown target 'abacus'"));
  EXPECT_EQ(stages[0].findBest()->timing->median,
            std::min(trials[1].timing->median, trials[4].timing->median));
  EXPECT_THAT(table, HasSubstr("scaled   rejected: result0: "));
  EXPECT_FALSE(cantFail(tuner.timeDefaults(stages)));
}

TEST_F(TunerTest, AcceptsOtherExpertsOnlyAtNearTies) {
  ASSERT_EQ(tune(offer("a", {"near_tie", "misrouted", "general"})), "");
  EXPECT_THAT(getStatuses(), ElementsAre(Passed, Rejected, Passed));
  EXPECT_TRUE(cantFail(tuner.timeDefaults(stages)));
}

TEST_F(TunerTest, TunesEachDescriptionOnceAndTheLastFirst) {
  Candidates a = offer("a", {"trap", "general"}), b = offer("b", {"general"});
  ASSERT_EQ(tune({a, b, a}, {"trap"}), "");
  ASSERT_EQ(stages.size(), 2u);
  EXPECT_THAT(getStatuses(), ElementsAre(Excluded, Passed));
  EXPECT_THAT(table, testing::MatchesRegex("b, on 6 rows.*a, on 6 rows.*"));
}

TEST_F(TunerTest, NoticesResultsThatChange) {
  // The run after the timed ones now gets other inputs than the first.
  bindings.arguments[0].random->advance();
  EXPECT_THAT(tune(offer("a", {"general"})), HasSubstr("gave other results"));
}

TEST_F(TunerTest, NamesAPlanThatFaults) {
  EXPECT_THAT(tune({offer("a", {"general"}), offer("b", {"trap", "rounded"})}),
              HasSubstr("the plan 'trap' for b faulted"));
  EXPECT_THAT(getStatuses(0), ElementsAre(NotRun));
  EXPECT_THAT(getStatuses(1), ElementsAre(Faulted, NotRun, Passed));
}
