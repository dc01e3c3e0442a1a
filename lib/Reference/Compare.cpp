// Decides whether a target's tensors are close enough to the reference's.

#include "Compare.h"

#include "Run.h"

#include "moe/Dialect/MoEOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/SetVector.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>
#include <cstring>

using namespace mlir;
using namespace moe;

/// The tolerance for f32 sums of up to `shortSum` terms. Rounding errors add up
/// as a random walk, so beyond that it grows with the root of the length.
static constexpr double f32Tolerance = 1e-5;
static constexpr double shortSum = 1024;
/// Fusion may drop each of the few roundings between two products.
static constexpr double narrowUlps = 4;

static bool mayRound(Operation *op) {
  return (isa<arith::ArithDialect, math::MathDialect, MoEDialect>(
              op->getDialect()) ||
          isa<linalg::SoftmaxOp>(op)) &&
         !isa<arith::ConstantOp, arith::SelectOp>(op);
}

/// Whether `op` makes a static tensor by summing over a dynamic number of rows.
static bool sumsTokens(Operation *op) {
  auto isDynamic = [](Type type) {
    auto shaped = dyn_cast<ShapedType>(type);
    return shaped && !shaped.hasStaticShape();
  };
  return isa_and_nonnull<linalg::LinalgOp, OuterProductOp>(op) &&
         llvm::any_of(op->getOperandTypes(), isDynamic) &&
         llvm::none_of(op->getResultTypes(), isDynamic);
}

static double getOwnTolerance(Value value, int64_t tokens) {
  double longestSum = shortSum;
  if (sumsTokens(value.getDefiningOp()))
    longestSum = std::max(longestSum, double(tokens));
  if (auto type = dyn_cast<RankedTensorType>(value.getType()))
    for (int64_t size : type.getShape().drop_front(type.getRank() > 1))
      longestSum = std::max(longestSum, double(size));
  double tolerance = f32Tolerance * std::sqrt(longestSum / shortSum);
  auto element = dyn_cast<FloatType>(getElementTypeOrSelf(value));
  if (Operation *op = value.getDefiningOp(); element && op && mayRound(op)) {
    int fractionBits = int(element.getFPMantissaWidth()) - 1;
    tolerance = std::max(tolerance, std::ldexp(narrowUlps, -fractionBits));
  }
  return tolerance;
}

double moe::getTolerance(Value value, int64_t tokens) {
  llvm::SetVector<Value> earlier;
  earlier.insert(value);
  double tolerance = 0;
  for (size_t i = 0; i < earlier.size(); ++i) {
    tolerance = std::max(tolerance, getOwnTolerance(earlier[i], tokens));
    // Selections are replayed, so no error comes through them.
    if (Operation *op = earlier[i].getDefiningOp();
        op && !isa<KeepBestOp, TopKOp>(op))
      op->walk([&](Operation *nested) {
        earlier.insert_range(nested->getOperands());
      });
  }
  return tolerance;
}

static int64_t countElements(const DLTensor &tensor) {
  return ShapedType::getNumElements(getShape(tensor));
}

ArrayRef<int32_t> moe::getIds(const DLTensor &tensor) {
  return {reinterpret_cast<const int32_t *>(getData(tensor)),
          size_t(countElements(tensor))};
}

static APInt readBits(const DLTensor &tensor, int64_t i) {
  unsigned bytes = tensor.dtype.bits / 8;
  APInt bits(tensor.dtype.bits, 0);
  llvm::LoadIntFromMemory(
      bits, reinterpret_cast<const uint8_t *>(getData(tensor) + i * bytes),
      bytes);
  return bits;
}

static const llvm::fltSemantics &getSemantics(DLDataType dtype) {
  if (dtype.code == kDLBfloat)
    return APFloat::BFloat();
  if (dtype.bits == 16)
    return APFloat::IEEEhalf();
  return dtype.bits == 32 ? APFloat::IEEEsingle() : APFloat::IEEEdouble();
}

template <typename T>
static T readAs(const DLTensor &tensor, int64_t i) {
  return llvm::support::endian::read<T>(getData(tensor) + i * sizeof(T),
                                        llvm::endianness::native);
}

static double readFloat(const DLTensor &tensor, int64_t i) {
  // APFloat would take seconds over the results of a large batch.
  if (tensor.dtype.code == kDLBfloat)
    return llvm::bit_cast<float>(uint32_t(readAs<uint16_t>(tensor, i)) << 16);
  if (tensor.dtype.bits == 32)
    return llvm::bit_cast<float>(readAs<uint32_t>(tensor, i));
  return APFloat(getSemantics(tensor.dtype), readBits(tensor, i))
      .convertToDouble();
}

static std::string describePlace(const DLTensor &tensor, int64_t i) {
  SmallVector<int64_t> place = delinearize(i, computeStrides(getShape(tensor)));
  return llvm::formatv("[{0}]", llvm::iterator_range(place));
}

static double getDistance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b)))
    return 0;
  return std::isfinite(a) && std::isfinite(b) ? std::abs(a - b) : INFINITY;
}

/// The largest finite magnitude at some `places` of `tensor`. Subnormals are
/// evenly spaced, so it is at least the smallest normal number.
template <typename Range>
static double getScale(const DLTensor &tensor, const Range &places) {
  double scale = APFloat::getSmallestNormalized(getSemantics(tensor.dtype))
                     .convertToDouble();
  for (int64_t i : places)
    if (double value = readFloat(tensor, i); std::isfinite(value))
      scale = std::max(scale, std::abs(value));
  return scale;
}

static Verdict compareIntegers(const DLTensor &actual,
                               const DLTensor &expected) {
  for (int64_t i : llvm::seq(countElements(expected)))
    if (APInt got = readBits(actual, i), want = readBits(expected, i);
        got != want)
      return {false, llvm::formatv("differs first at {0}: {1}, expected {2}",
                                   describePlace(expected, i),
                                   got.getSExtValue(), want.getSExtValue())};
  return {true, "equal"};
}

Verdict moe::compareResult(const DLTensor &actual, const DLTensor &expected,
                           double tolerance) {
  if (getShape(actual) != getShape(expected))
    return {false, llvm::formatv("has shape [{0}], expected [{1}]",
                                 llvm::iterator_range(getShape(actual)),
                                 llvm::iterator_range(getShape(expected)))};
  if (expected.dtype.code == kDLInt)
    return compareIntegers(actual, expected);

  auto places = llvm::seq(countElements(expected));
  double scale = getScale(expected, places), worst = 0;
  int64_t worstPlace = 0, wrong = 0;
  for (int64_t i : places) {
    double error =
        getDistance(readFloat(actual, i), readFloat(expected, i)) / scale;
    wrong += error > tolerance;
    if (error > worst)
      std::tie(worst, worstPlace) = std::pair(error, i);
  }
  if (worst == 0)
    return {true, "equal"};
  std::string summary;
  llvm::raw_string_ostream out(summary);
  if (wrong)
    out << wrong << " of " << places.size() << " elements differ; ";
  out << llvm::format("worst error %.1e of the largest value (limit %.1e) at ",
                      worst, tolerance)
      << describePlace(expected, worstPlace)
      << llvm::format(": %.7g, expected %.7g", readFloat(actual, worstPlace),
                      readFloat(expected, worstPlace));
  return {wrong == 0, summary};
}

Verdict moe::compareSelection(const DLTensor &actual, const DLTensor &expected,
                              const DLTensor &keys, double tolerance) {
  ArrayRef<int32_t> got = getIds(actual), want = getIds(expected);
  int64_t k = expected.shape[1], width = keys.shape[1];
  auto findKey = [&](int64_t route, int32_t id) {
    return route / k * width + id;
  };
  // Only chosen keys set the scale, since others may be a mask such as -1e30.
  SmallVector<int64_t> chosen;
  for (auto [route, id] : llvm::enumerate(want))
    if (id >= 0)
      chosen.push_back(findKey(route, id));
  double limit = tolerance * getScale(keys, chosen);

  int64_t nearTies = 0;
  for (int64_t route : llvm::seq<int64_t>(want.size())) {
    if (got[route] == want[route])
      continue;
    auto reject = [&](const Twine &reason) -> Verdict {
      return {false, llvm::formatv("id {0} at {1}, expected {2}{3}", got[route],
                                   describePlace(expected, route), want[route],
                                   reason.str())};
    };
    if (got[route] < 0 || want[route] < 0)
      return reject("");
    if (llvm::count(got.slice(route - route % k, k), got[route]) > 1)
      return reject("; it is chosen twice");
    double gap = getDistance(readFloat(keys, findKey(route, got[route])),
                             readFloat(keys, findKey(route, want[route])));
    if (gap > limit)
      return reject(llvm::formatv(
          "; their keys are {0:e1} apart (limit {1:e1})", gap, limit));
    ++nearTies;
  }
  if (nearTies == 0)
    return {true, "equal"};
  return {true, llvm::formatv("{0} of {1} ids differ, all at near-ties",
                              nearTies, want.size())};
}

Verdict moe::compareKept(const DLTensor &actual, const DLTensor &expected,
                         const DLTensor &keys, const DLTensor &counts,
                         double tolerance) {
  ArrayRef<int32_t> got = getIds(actual), want = getIds(expected);
  SmallVector<int64_t> sizes = llvm::to_vector_of<int64_t>(getIds(counts));
  sizes.push_back(int64_t(want.size()) - llvm::sum_of(sizes)); // Dead rows.
  int64_t start = 0, nearTies = 0;
  for (auto [expert, size] : llvm::enumerate(sizes)) {
    auto rows = llvm::seq(start, start + size);
    start += size;
    SmallVector<int64_t> gained, lost;
    for (int64_t row : rows)
      if (got[row] != want[row])
        (got[row] ? gained : lost).push_back(row);
    if (gained.size() != lost.size())
      return {false,
              llvm::formatv("group {0} keeps {1} other rows in place of {2}",
                            expert, gained.size(), lost.size())};
    if (gained.empty())
      continue;
    auto isWorse = [&](int64_t a, int64_t b) {
      return !(readFloat(keys, a) >= readFloat(keys, b));
    };
    int64_t worst = *llvm::min_element(gained, isWorse);
    int64_t best = *llvm::max_element(lost, isWorse);
    // A log-score near 0 has the absolute error of its logits.
    double limit = tolerance * std::max(getScale(keys, rows), 1.0);
    double gap = getDistance(readFloat(keys, worst), readFloat(keys, best));
    if (gap > limit)
      return {false, llvm::formatv("keeps row {0} in place of {1}; their keys "
                                   "are {2:e1} apart (limit {3:e1})",
                                   worst, best, gap, limit)};
    nearTies += int64_t(gained.size());
  }
  if (nearTies == 0)
    return {true, "equal"};
  return {true,
          llvm::formatv("keeps {0} other rows, all at near-ties", nearTies)};
}

Verdict moe::comparePasses(const SinkhornState &actual,
                           const SinkhornState &expected, double stop,
                           double tolerance) {
  if (actual.passes == expected.passes)
    return {true, "equal"};
  int64_t experts = countElements(expected.shifts);
  double change = 0, mean = 0;
  for (int64_t expert : llvm::seq(experts)) {
    double v = std::exp(readFloat(expected.shifts, expert));
    change += std::abs(std::exp(readFloat(actual.shifts, expert)) - v);
    mean += v;
  }
  change /= double(experts);
  mean /= double(experts);
  // The pass after a near-tie may change v somewhat more than the one before.
  double limit =
      (2 * stop + tolerance * mean) * std::abs(actual.passes - expected.passes);
  return {change <= limit,
          llvm::formatv("stops after {0} passes, expected {1}; v differs by "
                        "{2:e1} (limit {3:e1})",
                        actual.passes, expected.passes, change, limit)};
}
