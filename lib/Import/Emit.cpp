// Writes a layer's router, experts and final sum as ops.

#include "Emit.h"

#include "LayerBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

#include <numbers>

using namespace mlir;
using namespace moe;
using namespace moe::importer;

namespace {

/// A product, and a bias that whatever reads the product must add.
struct Sum {
  Value product;
  Value bias = {};
};

/// Multiplies rows by one of an expert's matrices, under a name for the result.
using Multiply = function_ref<Sum(const Twine &, Value, const Linear &)>;

class LayerEmitter : LayerBuilder {
public:
  LayerEmitter(ModuleOp module, const Layer &layer, const Weights &weights)
      : LayerBuilder(module), layer(layer), weights(weights),
        element(getElementType(weights.dtype)) {}

  void emit();

private:
  Value add(Value a, Value b) { return apply<arith::AddFOp>(a, b); }
  Value mul(Value a, Value b) { return apply<arith::MulFOp>(a, b); }
  Value add(Value a, double b) { return b == 0 ? a : add(a, constant(b)); }
  Value mul(Value a, double b) { return b == 1 ? a : mul(a, constant(b)); }
  Value atMost(Value a, double b) {
    return apply<arith::MinimumFOp>(a, constant(b));
  }
  Value atLeast(Value a, double b) {
    return apply<arith::MaximumFOp>(a, constant(b));
  }
  Value timesSigmoid(Value factor, Value x);
  Value applyFunction(const Expert &expert, Value x);
  Value activate(const Expert &expert, Value gate, Value up);

  Value map(const Twine &name, ArrayRef<Sum> sums, Type result,
            Formula formula);
  Sum dense(const Twine &name, Value rows, const Linear &linear);
  Value grouped(const Twine &name, Value rows, const Linear &linear,
                Value counts);

  GateOp emitGate(Value x);
  Sum emitExpert(StringRef prefix, Value rows, const Expert &expert,
                 const ExpertWeights &tensors, Multiply multiply);
  Sum emitRouted(Value x, GateOp gate);
  Value emitTotal(Value x, Sum routed);
  Value emitRouting(StringRef name, GateOp gate, Routing routing, Type result);

  const Layer &layer;
  const Weights &weights;
  Type element;
};

} // namespace

Value LayerEmitter::timesSigmoid(Value factor, Value x) {
  Value exp = apply<math::ExpOp>(apply<arith::NegFOp>(x));
  return apply<arith::DivFOp>(factor, add(exp, 1));
}

Value LayerEmitter::applyFunction(const Expert &expert, Value x) {
  using std::numbers::inv_sqrtpi, std::numbers::sqrt2;
  switch (expert.function) {
  case Function::Silu:
    return timesSigmoid(x, mul(x, expert.slope));
  case Function::Gelu: {
    Value erf = apply<math::ErfOp>(mul(x, 1 / sqrt2));
    return mul(x, mul(add(erf, 1), 0.5));
  }
  case Function::GeluTanh: {
    Value cubic = mul(x, add(mul(mul(x, x), 0.044715), 1));
    Value tanh = apply<math::TanhOp>(mul(cubic, sqrt2 * inv_sqrtpi));
    return mul(x, mul(add(tanh, 1), 0.5));
  }
  case Function::Relu:
    return atLeast(x, 0);
  case Function::SquaredRelu: {
    Value positive = atLeast(x, 0);
    return mul(positive, positive);
  }
  }
  llvm_unreachable("every function is handled");
}

Value LayerEmitter::activate(const Expert &expert, Value gate, Value up) {
  if (expert.limit && !expert.limitsAfterFunction)
    gate = atMost(gate, *expert.limit);
  gate = applyFunction(expert, gate);
  if (expert.limit && expert.limitsAfterFunction)
    gate = atMost(gate, *expert.limit);
  if (expert.limit)
    up = atMost(atLeast(up, -*expert.limit), *expert.limit);
  return mul(gate, add(up, expert.upOffset));
}

/// `elementwise`, where `formula` gets each sum with its bias added.
Value LayerEmitter::map(const Twine &name, ArrayRef<Sum> sums, Type result,
                        Formula formula) {
  SmallVector<Value> operands;
  for (Sum sum : sums) {
    operands.push_back(sum.product);
    if (sum.bias)
      operands.push_back(sum.bias);
  }
  return elementwise(name, operands, result, [&](ArrayRef<Value> elements) {
    SmallVector<Value> totals;
    for (Sum sum : sums) {
      Value product = elements.consume_front();
      totals.push_back(sum.bias ? add(product, elements.consume_front())
                                : product);
    }
    return formula(totals);
  });
}

Sum LayerEmitter::dense(const Twine &name, Value rows, const Linear &linear) {
  Sum sum{project(name, rows, addArgument("w_" + name, linear.matrix))};
  if (linear.bias)
    sum.bias = addArgument("b_" + name, *linear.bias);
  return sum;
}

Value LayerEmitter::grouped(const Twine &name, Value rows, const Linear &linear,
                            Value counts) {
  Value matrix = addArgument("w_" + name, linear.matrix);
  if (auto type = cast<RankedTensorType>(matrix.getType()); type.getRank() == 2)
    matrix = tensor::ExpandShapeOp::create(
        *this, named("stacked_" + name),
        type.clone({layer.experts, layer.routed.width, layer.hidden}), matrix,
        ArrayRef<ReassociationIndices>{{0, 1}, {2}});
  Value bias = linear.bias ? addArgument("b_" + name, *linear.bias) : Value();
  return ExpertMatmulOp::create(*this, named(name), rows, matrix, counts, bias,
                                linear.layout);
}

GateOp LayerEmitter::emitGate(Value x) {
  const Router &router = layer.router;
  Sum projection = dense("router", x, weights.router);
  Value logits = projection.product;
  if (projection.bias || router.softCap)
    logits = map("logits", projection, getF32Type(), [&](ArrayRef<Value> z) {
      if (!router.softCap)
        return z[0];
      Value cap = constant(*router.softCap);
      return mul(apply<math::TanhOp>(apply<arith::DivFOp>(z[0], cap)), cap);
    });
  logits.setLoc(named("logits"));

  Value bias;
  if (weights.selectionBias) {
    bias = addArgument("selection_bias", *weights.selectionBias);
    if (weights.selectionBias->shape.size() == 2)
      bias = tensor::CollapseShapeOp::create(
          *this, named("bias"), bias, ArrayRef<ReassociationIndices>{{0, 1}});
  }

  auto count = [&](std::optional<int64_t> value) {
    return value ? getI64IntegerAttr(*value) : IntegerAttr();
  };
  auto number = [&](std::optional<double> value) {
    return value ? getF32FloatAttr(*value) : FloatAttr();
  };
  auto gate = GateOp::create(*this, getUnknownLoc(), logits, router.topK);
  if (bias)
    gate.getSelectionBiasMutable().assign(bias);
  gate.setScore(router.score);
  gate.setGroupsAttr(count(router.groups));
  gate.setKeepAttr(count(router.keep));
  gate.setGroupScore(router.groupScore);
  gate.setRenormalize(router.renormalize);
  gate.setEpsilonAttr(number(router.epsilon));
  gate.setPAttr(number(router.p));
  gate.setScaleAttr(number(router.scale));
  return gate;
}

Sum LayerEmitter::emitExpert(StringRef prefix, Value rows, const Expert &expert,
                             const ExpertWeights &tensors, Multiply multiply) {
  SmallVector<Sum> inputs;
  if (expert.gated && !tensors.gate) {
    // No family with a dense fused projection gives it a bias.
    Value both = multiply(prefix + "gate_up", rows, tensors.up).product;
    int64_t stride = tensors.interleaved ? 2 : 1;
    int64_t firstUp = tensors.interleaved ? 1 : expert.width;
    inputs = {
        {sliceColumns(prefix + "gate", both, 0, expert.width, stride)},
        {sliceColumns(prefix + "up", both, firstUp, expert.width, stride)}};
  } else {
    if (tensors.gate)
      inputs.push_back(multiply(prefix + "gate", rows, *tensors.gate));
    inputs.push_back(multiply(prefix + "up", rows, tensors.up));
  }
  Value hidden =
      map(prefix + "hidden", inputs, element, [&](ArrayRef<Value> in) {
        return expert.gated ? activate(expert, in[0], in[1])
                            : applyFunction(expert, in[0]);
      });
  return multiply(prefix + "down", hidden, tensors.down);
}

Sum LayerEmitter::emitRouted(Value x, GateOp gate) {
  if (weights.toLatent)
    x = map("latent", dense("to_latent", x, *weights.toLatent), element,
            [](ArrayRef<Value> in) { return in[0]; });

  Value onInput, onOutput;
  (layer.router.weighsInput ? onInput : onOutput) = gate.getWeights();
  auto dispatch = DispatchOp::create(*this, getUnknownLoc(), x, gate.getIds(),
                                     onInput, layer.experts);
  Sum down = emitExpert(
      "", dispatch.getRows(), layer.routed, weights.routed,
      [&](const Twine &name, Value rows, const Linear &linear) {
        return Sum{grouped(name, rows, linear, dispatch.getCounts())};
      });
  Value routed = CombineOp::create(*this, named("routed"), down.product,
                                   dispatch.getSlots(), onOutput);
  return weights.fromLatent ? dense("from_latent", routed, *weights.fromLatent)
                            : Sum{routed};
}

Value LayerEmitter::emitTotal(Value x, Sum routed) {
  if (weights.outputBias)
    routed.bias = addArgument("b_output", *weights.outputBias);
  SmallVector<Sum> terms = {routed};
  if (weights.shared)
    terms.push_back(
        emitExpert("shared_", x, *layer.shared, *weights.shared,
                   [&](const Twine &name, Value rows, const Linear &linear) {
                     return dense(name, rows, linear);
                   }));
  if (weights.sharedGate)
    terms.push_back(dense("shared_logit", x, *weights.sharedGate));
  if (terms.size() == 1 && !routed.bias && !weights.fromLatent)
    return routed.product;

  return map("y", terms, element, [&](ArrayRef<Value> in) {
    if (!weights.shared)
      return in[0];
    Value shared = weights.sharedGate ? timesSigmoid(in[1], in[2]) : in[1];
    return mul(add(in[0], shared), layer.sharedIsAveraged ? 0.5 : 1);
  });
}

Value LayerEmitter::emitRouting(StringRef name, GateOp gate, Routing routing,
                                Type result) {
  Value value =
      routing == Routing::Logits ? Value(gate.getLogits()) : gate.getWeights();
  double factor =
      routing == Routing::WeightsOverTopK ? 1.0 / double(layer.router.topK) : 1;
  if (factor == 1 && result.isF32())
    return value;
  return elementwise(name, value, result,
                     [&](ArrayRef<Value> in) { return mul(in[0], factor); });
}

void LayerEmitter::emit() {
  Value x = addArgument(
      "x", {"x", weights.dtype, {ShapedType::kDynamic, layer.hidden}});
  GateOp gate = emitGate(x);
  const Outputs &outputs = layer.outputs;
  addResult(outputs.keepsRows ? "rows" : "y",
            emitTotal(x, emitRouted(x, gate)));
  if (outputs.second)
    addResult("second", emitRouting("second", gate, *outputs.second, element));
  if (layer.returnsLogits)
    addResult("logits",
              emitRouting("reported", gate, outputs.logits, getF32Type()));
  finish();
}

OwningOpRef<ModuleOp> importer::emitLayer(MLIRContext &context,
                                          const Layer &layer,
                                          const Weights &weights) {
  context.loadDialect<MoEDialect, arith::ArithDialect, func::FuncDialect,
                      linalg::LinalgDialect, math::MathDialect,
                      tensor::TensorDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  LayerEmitter(*module, layer, weights).emit();
  return module;
}
