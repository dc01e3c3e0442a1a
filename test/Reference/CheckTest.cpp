// What a check accepts from a target, and what it rejects.

#include "Fixture.h"

using namespace moe;
using namespace moe::test;
using testing::ElementsAre;
using testing::HasSubstr;

/// Returns the weight and the id of each of a token's two choices.
static constexpr const char *router = R"(
  func.func @f(%z: tensor<?x4xf32> {moe.name = "z"})
      -> (tensor<?x2xf32> {moe.name = "weights"}, tensor<?x2xi32>) {
    %ids, %weights = moe.gate %z top_k 2 renormalize sum : tensor<?x4xf32>
    return %weights, %ids : tensor<?x2xf32>, tensor<?x2xi32>
  })";

namespace {
class Check : public ReferenceTest {
protected:
  Verdict check(const std::string &text, const Tensors &arguments,
                const Tensors &results, const Tensors &selections = {}) {
    return unwrap(checkAgainstReference(parse(text), "f", getViews(arguments),
                                        getViews(results),
                                        getViews(selections)));
  }

  /// A target that chose `ids` and weighed them equally.
  Verdict checkRouter(const Numbers &logits, const Numbers &ids) {
    HostTensor chosen = makeTensor(i32, {1, 2}, ids);
    return check(router, {makeTensor(f32, {1, 4}, logits)},
                 {makeTensor(f32, {1, 2}, {0.5, 0.5}), chosen}, {chosen});
  }

  /// A target that gave `result` for -x, computed in `type`.
  Verdict checkNegation(const std::string &type, const Numbers &x,
                        const Numbers &result) {
    std::string text = "!t = tensor<?xf32>\n!n = tensor<?x" + type + R"(>
      func.func @f(%x: !t) -> !t {
        %narrow = arith.truncf %x : !t to !n
        %minus = arith.negf %narrow : !n
        %y = arith.extf %minus : !n to !t
        return %y : !t
      })";
    return check(text, {makeTensor(f32, {int64_t(x.size())}, x)},
                 {makeTensor(f32, {int64_t(result.size())}, result)});
  }
};
} // namespace

static void expectRejected(const Verdict &verdict, const std::string &reason) {
  EXPECT_FALSE(verdict.passed);
  EXPECT_THAT(verdict.summary, HasSubstr(reason));
}

TEST_F(Check, ProbeReturnsEverySelection) {
  auto probe = unwrap(buildProbe(parse(R"(
    func.func @f(%z: tensor<?x4xf32>) -> (tensor<?x2xf32> {moe.name = "weights"}) {
      %ids, %weights = moe.gate %z top_k 2 groups 2 keep 1 : tensor<?x4xf32>
      return %weights : tensor<?x2xf32>
    })"),
                                 "f"));
  Tensors ids = run(*probe, {makeTensor(f32, {1, 4}, {2, 2, 1, 3})});
  ASSERT_EQ(ids.size(), 2U);
  EXPECT_THAT(getNumbers(ids[0]), ElementsAre(1));
  EXPECT_THAT(getNumbers(ids[1]), ElementsAre(3, 2));
}

TEST_F(Check, NoSelectionNeedsNoProbe) {
  EXPECT_FALSE(unwrap(buildProbe(parse("func.func @f() { return }"), "f")));
}

TEST_F(Check, AcceptsTheReferencesOwnChoice) {
  Verdict verdict = checkRouter({0, 2, 2, 1}, {1, 2});
  EXPECT_TRUE(verdict.passed);
  EXPECT_EQ(verdict.summary,
            "selection 0: equal\nweights: equal\nresult1: equal\n");
}

TEST_F(Check, ReplaysANearTie) {
  Verdict verdict = checkRouter({0, 2, 2, 1.999999}, {1, 3});
  EXPECT_TRUE(verdict.passed) << verdict.summary;
  EXPECT_THAT(verdict.summary,
              HasSubstr("1 of 2 ids differ, all at near-ties"));
}

TEST_F(Check, RejectsOtherChoices) {
  expectRejected(
      checkRouter({-1e30, 2, 2, 1.999}, {1, 3}),
      "selection 0: id 3 at [0, 1], expected 2; their keys are 1.0e-03 apart");
  expectRejected(checkRouter({0, 2, 2, 1}, {1, 1}), "chosen twice");
  expectRejected(checkRouter({0, 2, 2, 1}, {1, -1}),
                 "id -1 at [0, 1], expected 2");
  expectRejected(checkRouter({0, 2, 2, 1}, {1, 4}), "id 4 is outside [-1, 4)");
}

TEST_F(Check, ReplaysADropAtANearTie) {
  auto checkKept = [&](const Numbers &kept) {
    HostTensor marks = makeTensor(i32, {5}, kept);
    return check(R"(
      func.func @f(%keys: tensor<?xf32>, %counts: tensor<2xi32>) -> tensor<?xi32> {
        %one = arith.constant dense<1> : tensor<i32>
        %kept = moe.keep_best %keys groups %counts capacity %one
            : tensor<?xf32>, tensor<2xi32>
        return %kept : tensor<?xi32>
      })",
                 {makeTensor(f32, {5}, {9, 1.999999, 2, 1.999, 9}),
                  makeTensor(i32, {2}, {1, 3})},
                 {marks}, {marks});
  };
  EXPECT_EQ(checkKept({1, 0, 1, 0, 0}).summary,
            "selection 0: equal\nresult0: equal\n");
  EXPECT_TRUE(checkKept({1, 1, 0, 0, 0}).passed);
  expectRejected(checkKept({1, 0, 0, 1, 0}),
                 "keeps row 3 in place of 2; their keys are 1.0e-03 apart");
  expectRejected(checkKept({1, 0, 1, 0, 1}), "1 other rows in place of 0");
  expectRejected(checkKept({1, 0, 2, 0, 0}), "mark 2 is outside [0, 2)");
}

TEST_F(Check, ReplaysSinkhornsLastPass) {
  std::string text = R"(
    func.func @f(%z: tensor<?x2xf32>) -> tensor<i32> {
      %shifts, %passes = moe.sinkhorn %z : tensor<?x2xf32>
      return %passes : tensor<i32>
    })";
  Tensors logits{makeTensor(f32, {3, 2}, {0, 4, 1, 2, 3, 1})};
  double own = getNumbers(run(parse(text), logits)[0])[0];
  auto checkPasses = [&](double count) {
    HostTensor passes = makeTensor(i32, {}, {count});
    return check(text, logits, {passes}, {passes});
  };
  EXPECT_TRUE(checkPasses(own - 1).passed);
  EXPECT_TRUE(checkPasses(own + 1).passed);
  expectRejected(checkPasses(2), "stops after 2 passes");
  expectRejected(checkPasses(0), "pass 0 is outside [1, 101)");
}

TEST_F(Check, F32AndIntegersAreHeldTightly) {
  HostTensor ids = makeTensor(i32, {1, 2}, {1, 2});
  Verdict verdict = check(router, {makeTensor(f32, {1, 4}, {0, 2, 2, 1})},
                          {makeTensor(f32, {1, 2}, {0.5, 0.50001}),
                           makeTensor(i32, {1, 2}, {1, 3})},
                          {ids});
  expectRejected(
      verdict,
      "weights: 1 of 2 elements differ; worst error 2.0e-05 of the largest "
      "value (limit 1.0e-05) at [0, 1]: 0.50001, expected 0.5\n");
  expectRejected(verdict, "result1: differs first at [0, 1]: 3, expected 2");
}

TEST_F(Check, ToleranceFollowsTheNarrowestStep) {
  EXPECT_TRUE(checkNegation("bf16", {100, 0}, {-100, 1}).passed);
  expectRejected(checkNegation("bf16", {100, 0}, {-100, 4}), "at [1]");
  expectRejected(checkNegation("f16", {100, 0}, {-100, 1}), "at [1]");
}

TEST_F(Check, ToleranceGrowsWithTheTokensThatAreSummed) {
  auto checkSum = [&](int64_t tokens) {
    return check(R"(
      func.func @f(%x: tensor<?xf32>) -> tensor<f32> {
        %zero = arith.constant dense<0.0> : tensor<f32>
        %sum = linalg.reduce { arith.addf } ins(%x : tensor<?xf32>)
            outs(%zero : tensor<f32>) dimensions = [0]
        return %sum : tensor<f32>
      })",
                 {makeTensor(f32, {tokens}, Numbers(tokens, 1))},
                 {makeTensor(f32, {}, {double(tokens) * (1 + 3e-5)})});
  };
  expectRejected(checkSum(1024), "(limit 1.0e-05)");
  EXPECT_TRUE(checkSum(16384).passed);
}

TEST_F(Check, NaNsAndInfinitiesMustMatch) {
  EXPECT_TRUE(
      checkNegation("f16", {NAN, INFINITY, 1}, {NAN, -INFINITY, -1}).passed);
  expectRejected(checkNegation("f16", {INFINITY, 1}, {-INFINITY, -2}),
                 "at [1]");
  expectRejected(checkNegation("f16", {1, NAN}, {NAN, 1}), "2 of 2 elements");
}

TEST_F(Check, RejectsAnotherShape) {
  expectRejected(checkNegation("f16", {1, 2}, {-1}),
                 "has shape [1], expected [2]");
}
