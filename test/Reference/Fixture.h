// Builds tensors from numbers, and runs IR text by the reference.

#ifndef MOE_TEST_REFERENCE_FIXTURE_H
#define MOE_TEST_REFERENCE_FIXTURE_H

#include "moe/Reference/Reference.h"
#include "moe/Transforms/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Parser/Parser.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

namespace moe::test {

using Numbers = std::vector<double>;
using Tensors = std::vector<HostTensor>;

inline constexpr DLDataType f32{kDLFloat, 32, 1}, f16{kDLFloat, 16, 1},
    bf16{kDLBfloat, 16, 1}, i32{kDLInt, 32, 1}, i64{kDLInt, 64, 1};

inline const llvm::fltSemantics &getFormat(DLDataType dtype) {
  return dtype.code == kDLBfloat ? llvm::APFloat::BFloat()
         : dtype.bits == 16      ? llvm::APFloat::IEEEhalf()
                                 : llvm::APFloat::IEEEsingle();
}

inline HostTensor makeTensor(DLDataType dtype, std::vector<int64_t> shape,
                             const Numbers &numbers) {
  HostTensor tensor{dtype, std::move(shape), {}};
  for (double number : numbers) {
    uint64_t bits = 0;
    if (dtype.code == kDLInt) {
      bits = int64_t(number);
    } else {
      llvm::APFloat value(number);
      bool inexact = false;
      value.convert(getFormat(dtype), llvm::APFloat::rmNearestTiesToEven,
                    &inexact);
      bits = value.bitcastToAPInt().getZExtValue();
    }
    for (int shift = 0; shift < dtype.bits; shift += 8)
      tensor.bytes.push_back(std::byte(bits >> shift));
  }
  return tensor;
}

inline Numbers getNumbers(const HostTensor &tensor) {
  Numbers numbers;
  size_t size = tensor.dtype.bits / 8;
  for (size_t at = 0; at < tensor.bytes.size(); at += size) {
    uint64_t word = 0;
    std::memcpy(&word, &tensor.bytes[at], size);
    llvm::APInt bits(tensor.dtype.bits, word);
    numbers.push_back(
        tensor.dtype.code == kDLInt
            ? double(bits.getSExtValue())
            : llvm::APFloat(getFormat(tensor.dtype), bits).convertToDouble());
  }
  return numbers;
}

inline std::vector<DLTensor> getViews(const Tensors &tensors) {
  std::vector<DLTensor> views;
  for (const HostTensor &tensor : tensors)
    views.push_back(tensor.view());
  return views;
}

inline auto near(const Numbers &expected, double tolerance) {
  return testing::Pointwise(testing::NanSensitiveDoubleNear(tolerance),
                            expected);
}

template <typename T>
T unwrap(llvm::Expected<T> result) {
  return llvm::ExitOnError()(std::move(result));
}

/// Each test's IR has a function `@f`.
class ReferenceTest : public testing::Test {
protected:
  ReferenceTest() {
    context.loadDialect<MoEDialect, mlir::func::FuncDialect,
                        mlir::linalg::LinalgDialect, mlir::math::MathDialect>();
  }

  mlir::ModuleOp parse(const std::string &text) {
    modules.push_back(
        mlir::parseSourceString<mlir::ModuleOp>(text, &context, "f.mlir"));
    if (!modules.back())
      llvm::reportFatalUsageError("the test's IR is invalid");
    return *modules.back();
  }

  Tensors run(mlir::ModuleOp module, const Tensors &arguments) {
    return unwrap(runReference(module, "f", getViews(arguments)));
  }

  std::string getError(mlir::ModuleOp module, const Tensors &arguments) {
    return llvm::toString(
        runReference(module, "f", getViews(arguments)).takeError());
  }

  HostTensor random(DLDataType dtype, const std::vector<int64_t> &shape,
                    double spread = 1) {
    Numbers numbers(mlir::ShapedType::getNumElements(shape));
    for (double &number : numbers)
      number = std::uniform_real_distribution(-spread, spread)(generator);
    return makeTensor(dtype, shape, numbers);
  }

private:
  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  std::vector<mlir::OwningOpRef<mlir::ModuleOp>> modules;
  std::mt19937 generator{1};
};

} // namespace moe::test

#endif // MOE_TEST_REFERENCE_FIXTURE_H
