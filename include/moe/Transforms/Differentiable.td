// The interface behind which each op keeps its rule of differentiation.

#ifndef MOE_TRANSFORMS_DIFFERENTIABLE_TD
#define MOE_TRANSFORMS_DIFFERENTIABLE_TD

include "mlir/IR/OpBase.td"

def DifferentiableOpInterface : OpInterface<"DifferentiableOpInterface"> {
  let cppNamespace = "::moe";
  let description = [{
    An op, on tensors or on scalars, that `--moe-differentiate` can go through.
  }];
  let methods = [InterfaceMethod<[{
      Gets the gradients of the op's results from `adjoints`, and adds to it the
      op's terms of its operands' gradients. At least one result has a gradient.
      The builder is placed after the op. A failure comes with a diagnostic.
    }], "::llvm::LogicalResult", "differentiate",
    (ins "::mlir::OpBuilder &":$builder, "::moe::Adjoints &":$adjoints)>];
}

#endif // MOE_TRANSFORMS_DIFFERENTIABLE_TD
