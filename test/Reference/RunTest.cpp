// The reference's dispatch, product and combine, and how it reports faults.

#include "Fixture.h"

#include "llvm/Support/FormatVariadic.h"

using namespace moe;
using namespace moe::test;
using testing::ElementsAre;
using testing::HasSubstr;

using Reference = ReferenceTest;

static constexpr int64_t experts = 4, depth = 5, width = 7;

static std::string getLayer(const char *type, bool inOut) {
  constexpr const char *text = R"(
    !w = tensor<4x{1}x{0}>
    func.func @f(%x: tensor<?x5x{0}>, %ids: tensor<?x2xi64>, %p: tensor<?x2xf32>,
                 %w: !w, %b: tensor<4x7x{0}>) -> (tensor<?x7x{0}>, tensor<4xi32>) {{
      %rows, %counts, %slots = moe.dispatch %x by %ids experts 4
          : tensor<?x5x{0}>, tensor<?x2xi64>
      %out = moe.expert_matmul %rows, %w groups %counts bias %b layout {2}
          : tensor<?x5x{0}>, !w, tensor<4x7x{0}>
      %y = moe.combine %out at %slots weights %p
          : tensor<?x7x{0}>, tensor<?x2xi32>, tensor<?x2xf32>
      return %y, %counts : tensor<?x7x{0}>, tensor<4xi32>
    })";
  return llvm::formatv(text, type, inOut ? "5x7" : "7x5",
                       inOut ? "in_out" : "out_in");
}

static Numbers runLayerInF64(const Tensors &arguments, bool inOut) {
  Numbers x = getNumbers(arguments[0]), ids = getNumbers(arguments[1]),
          p = getNumbers(arguments[2]), w = getNumbers(arguments[3]),
          b = getNumbers(arguments[4]);
  Numbers y(arguments[0].shape[0] * width);
  for (size_t route = 0; route < ids.size(); ++route) {
    auto token = int64_t(route / 2), e = int64_t(ids[route]);
    for (int64_t n = 0; e >= 0 && n < width; ++n) {
      double sum = b[e * width + n];
      for (int64_t i = 0; i < depth; ++i)
        sum += x[token * depth + i] *
               w[e * width * depth + (inOut ? i * width + n : n * depth + i)];
      y[token * width + n] += p[route] * sum;
    }
  }
  return y;
}

TEST_F(Reference, LayerMatchesALoopInF64) {
  for (auto [name, dtype, tolerance] :
       {std::tuple("f32", f32, 1e-6), std::tuple("bf16", bf16, 0x1p-6),
        std::tuple("f16", f16, 0x1p-9)})
    for (bool inOut : {false, true}) {
      SCOPED_TRACE(getLayer(name, inOut));
      // A repeated id, an unused expert, and empty routes with NaN weights.
      Tensors arguments = {
          random(dtype, {4, depth}),
          makeTensor(i64, {4, 2}, {3, 3, 0, -1, -1, -1, 2, 0}),
          makeTensor(f32, {4, 2}, {0.25, 0.5, 1, NAN, NAN, NAN, -0.5, 0.75}),
          random(dtype,
                 {experts, inOut ? depth : width, inOut ? width : depth}),
          random(dtype, {experts, width})};
      Tensors results = run(parse(getLayer(name, inOut)), arguments);
      EXPECT_THAT(getNumbers(results[0]),
                  near(runLayerInF64(arguments, inOut), tolerance));
      EXPECT_THAT(getNumbers(results[1]), ElementsAre(2, 0, 1, 2));
    }
}

TEST_F(Reference, TakesAnEmptyBatch) {
  Tensors results = run(
      parse(getLayer("f32", false)),
      {random(f32, {0, depth}), random(i64, {0, 2}), random(f32, {0, 2}),
       random(f32, {experts, width, depth}), random(f32, {experts, width})});
  EXPECT_THAT(results[0].shape, ElementsAre(0, width));
  EXPECT_THAT(getNumbers(results[1]), ElementsAre(0, 0, 0, 0));
}

TEST_F(Reference, ReportsBadIdsAndSizesThatDisagree) {
  mlir::ModuleOp module = parse(getLayer("f32", false));
  auto fail = [&](int64_t tokens, double id, int64_t weights) {
    return getError(module, {random(f32, {tokens, depth}),
                             makeTensor(i64, {1, 2}, {0, id}),
                             random(f32, {weights, 2}),
                             random(f32, {experts, width, depth}),
                             random(f32, {experts, width})});
  };
  for (double id : {4.0, -2.0, 0x1p32 + 1})
    EXPECT_THAT(
        fail(1, id, 1),
        testing::MatchesRegex("f.mlir:5:[0-9]+: an expert id is outside .*"));
  EXPECT_THAT(fail(2, 0, 1), HasSubstr("'x' and its routes differ"));
  EXPECT_THAT(fail(1, 0, 0), HasSubstr("the routes and their weights differ"));
}

TEST_F(Reference, DispatchIsStableAndZeroesDeadRows) {
  Tensors results = run(parse(R"(
    func.func @f(%x: tensor<3x1xf16>, %ids: tensor<3x2xi32>, %p: tensor<3x2xf32>)
        -> (tensor<6x1xf16>, tensor<3x2xi32>) {
      %rows, %counts, %slots = moe.dispatch %x by %ids weights %p experts 3
          : tensor<3x1xf16>, tensor<3x2xi32>, tensor<3x2xf32>
      return %rows, %slots : tensor<6x1xf16>, tensor<3x2xi32>
    })"),
                        {makeTensor(f16, {3, 1}, {1, 10, 100}),
                         makeTensor(i32, {3, 2}, {2, 0, -1, 2, 0, 0}),
                         makeTensor(f32, {3, 2}, {1, 2, NAN, 4, 5, 6})});
  EXPECT_THAT(getNumbers(results[0]), ElementsAre(2, 500, 600, 1, 40, 0));
  EXPECT_THAT(getNumbers(results[1]), ElementsAre(3, 0, -1, 4, 1, 2));
}

TEST_F(Reference, ChecksCountsAndSlots) {
  mlir::ModuleOp module = parse(R"(
    func.func @f(%rows: tensor<?x1xf32>, %counts: tensor<2xi32>, %slots: tensor<?x1xi32>)
        -> tensor<?x1xf32> {
      %w = arith.constant dense<[[[2.0]], [[3.0]]]> : tensor<2x1x1xf32>
      %out = moe.expert_matmul %rows, %w groups %counts : tensor<?x1xf32>, tensor<2x1x1xf32>
      %y = moe.combine %out at %slots : tensor<?x1xf32>, tensor<?x1xi32>
      return %y : tensor<?x1xf32>
    })");
  auto with = [](const Numbers &counts, const Numbers &slots) -> Tensors {
    return {makeTensor(f32, {3, 1}, {1, 10, NAN}), makeTensor(i32, {2}, counts),
            makeTensor(i32, {2, 1}, slots)};
  };
  EXPECT_THAT(getNumbers(run(module, with({1, 1}, {2, 1}))[0]),
              ElementsAre(0, 30));
  EXPECT_THAT(getError(module, with({-1, 2}, {0, 1})), HasSubstr("a count is"));
  EXPECT_THAT(getError(module, with({2, 2}, {0, 1})), HasSubstr("a count is"));
  EXPECT_THAT(getError(module, with({1, 1}, {0, 3})),
              HasSubstr("a slot is outside"));
}

TEST_F(Reference, ClampsBetweenItsBounds) {
  Tensors results = run(parse(R"(
    func.func @f(%x: tensor<3xf32>) -> tensor<3xf32> {
      %least = arith.constant dense<-1.0> : tensor<3xf32>
      %most = arith.constant dense<2.0> : tensor<3xf32>
      %y = math.clampf %x to [%least, %most] : tensor<3xf32>
      return %y : tensor<3xf32>
    })"),
                        {makeTensor(f32, {3}, {-5, 0.5, 5})});
  EXPECT_EQ(getNumbers(results[0]), (Numbers{-1, 0.5, 2}));
}

TEST_F(Reference, SumsNarrowValuesInF32) {
  Tensors results = run(parse(R"(
    func.func @f() -> (tensor<1x1xbf16>, tensor<1x1xbf16>) {
      %row = arith.constant dense<1.0> : tensor<1x600xbf16>
      %w = arith.constant dense<1.0> : tensor<1x1x600xbf16>
      %counts = arith.constant dense<1> : tensor<1xi32>
      %y = moe.expert_matmul %row, %w groups %counts : tensor<1x600xbf16>, tensor<1x1x600xbf16>
      %column = arith.constant dense<1.0> : tensor<600x1xbf16>
      %zero = arith.constant dense<0.0> : tensor<1x1xbf16>
      %z = linalg.matmul ins(%row, %column : tensor<1x600xbf16>, tensor<600x1xbf16>)
          outs(%zero : tensor<1x1xbf16>) -> tensor<1x1xbf16>
      return %y, %z : tensor<1x1xbf16>, tensor<1x1xbf16>
    })"),
                        {});
  EXPECT_THAT(getNumbers(results[0]), ElementsAre(600));
  EXPECT_THAT(getNumbers(results[1]), ElementsAre(600));
}

TEST_F(Reference, RoundsEachBf16StepAndKeepsSubnormals) {
  Tensors results = run(parse(R"(
    !t = tensor<?xbf16>
    func.func @f(%a: !t, %b: !t) -> (!t, !t, !t) {
      %sum = arith.addf %a, %b : !t
      %back = arith.subf %sum, %a : !t
      %root = math.rsqrt %a : !t
      %signed = math.copysign %b, %a : !t
      return %back, %root, %signed : !t, !t, !t
    })"),
                        {makeTensor(bf16, {3}, {256, 0, -1}),
                         makeTensor(bf16, {3}, {1, 0x1p-130, 3})});
  EXPECT_THAT(getNumbers(results[0]), ElementsAre(0, 0x1p-130, 3));
  EXPECT_THAT(getNumbers(results[1]), near({0.0625, INFINITY, NAN}, 0));
  EXPECT_THAT(getNumbers(results[2]), ElementsAre(1, 0x1p-130, -3));
}

TEST_F(Reference, ReturnsViewsAndNeverWritesArguments) {
  Tensors arguments = {makeTensor(f32, {2, 2}, {1, 2, 3, 4})};
  Tensors results = run(parse(R"(
    !t = tensor<?x2xf32>
    func.func @expf(%x: !t) -> !t {
      %y = linalg.add ins(%x, %x : !t, !t) outs(%x : !t) -> !t
      return %y : !t
    }
    func.func @f(%x: !t) -> (!t, tensor<2xf32>, tensor<2xf32>, !t) {
      %column = tensor.extract_slice %x[0, 1] [2, 1] [1, 1] : !t to tensor<2xf32>
      %row = tensor.extract_slice %x[1, 0] [1, 2] [1, 1] : !t to tensor<2xf32>
      %y = call @expf(%x) : (!t) -> !t
      return %x, %column, %row, %y : !t, tensor<2xf32>, tensor<2xf32>, !t
    })"),
                        arguments);
  EXPECT_THAT(getNumbers(arguments[0]), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(getNumbers(results[0]), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(getNumbers(results[1]), ElementsAre(2, 4));
  EXPECT_THAT(getNumbers(results[2]), ElementsAre(3, 4));
  EXPECT_THAT(getNumbers(results[3]), ElementsAre(2, 4, 6, 8));
}

TEST_F(Reference, RefusesWhatItCannotRun) {
  mlir::ModuleOp row = parse(R"(
    func.func @f(%x: tensor<?x2xf32>) -> tensor<2xf32> {
      %row = tensor.extract_slice %x[1, 0] [1, 2] [1, 1] : tensor<?x2xf32> to tensor<2xf32>
      return %row : tensor<2xf32>
    })");
  EXPECT_THAT(getError(row, {random(f32, {1, 2})}), HasSubstr("out-of-bounds"));
  EXPECT_EQ(getError(row, {}), "expected 1 arguments, but got 0");
  EXPECT_THAT(
      getError(row, {random(f32, {2, 3})}),
      HasSubstr("argument 0 must be tensor<?x2xf32>, but has shape [2, 3]"));
  EXPECT_THAT(getError(row, {random(f16, {2, 2})}),
              HasSubstr("16-bit elements"));
  EXPECT_THAT(getError(parse("func.func private @f()"), {}),
              HasSubstr("no function 'f'"));
  EXPECT_THAT(getError(parse("func.func @f(%x: f32) { return }"), {}),
              HasSubstr("cannot take or return f32"));
  EXPECT_THAT(getError(parse(R"(
    func.func private @g()
    func.func @f() {
      call @g() : () -> ()
      return
    })"),
                       {}),
              HasSubstr("f.mlir:4:7: 'func.call' op cannot be inlined"));
}
