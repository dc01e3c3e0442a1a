// The vocabulary of kernel generators. C++ `for` and `if` run in the compiler;
// `kb.forEach` and `kb.when` run in the generated program.

#ifndef MOE_LIB_CODEGEN_KERNELBUILDER_H
#define MOE_LIB_CODEGEN_KERNELBUILDER_H

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Builders.h"

namespace moe {

class KernelBuilder;

/// A scalar or a vector of the generated program, or an integer literal that
/// takes the type of whatever it meets.
class Val {
public:
  Val() = default;
  template <std::integral T>
  Val(T literal) : literal(literal) {}
  Val(KernelBuilder &kb, mlir::Value value) : kb(&kb), value(value) {}

  /// Not for literals; `KernelBuilder::materialize` takes those too.
  operator mlir::Value() const { return value; }
  mlir::Type getType() const { return value.getType(); }
  mlir::Type getElementType() const;
  /// 1 for a scalar.
  int getLanes() const;
  /// The value of an integer that is known when compiling.
  std::optional<int64_t> getConstant() const;
  bool isLiteral() const { return !kb; }
  KernelBuilder &getBuilder() const { return *kb; }

private:
  KernelBuilder *kb = nullptr;
  mlir::Value value;
  int64_t literal = 0;
};

using Vals = llvm::SmallVector<Val>;

// Scalars are broadcast to meet vectors, and integers are sign-extended to meet
// wider ones. `/` and `%` are for values that are not negative. `>>` keeps the
// sign. Comparisons are signed, and false for NaN.
Val operator+(Val a, Val b);
Val operator-(Val a, Val b);
Val operator*(Val a, Val b);
Val operator/(Val a, Val b);
Val operator%(Val a, Val b);
Val operator&(Val a, Val b);
Val operator|(Val a, Val b);
Val operator^(Val a, Val b);
Val operator<<(Val a, Val b);
Val operator>>(Val a, Val b);
Val operator<(Val a, Val b);
Val operator<=(Val a, Val b);
inline Val operator>(Val a, Val b) { return b < a; }
inline Val operator>=(Val a, Val b) { return b <= a; }
Val equal(Val a, Val b);
Val differ(Val a, Val b);
Val min(Val a, Val b);
Val max(Val a, Val b);
inline Val ceilDiv(Val a, Val b) { return (a + (b - 1)) / b; }
inline Val roundUp(Val a, Val b) { return ceilDiv(a, b) * b; }
Val select(Val condition, Val ifTrue, Val ifFalse);
Val fma(Val a, Val b, Val addend);

/// The bytes that an element takes in memory.
int64_t sizeOf(mlir::Type element);

/// A pointer to elements of one type. Adding to it counts elements.
struct Ptr {
  Ptr operator+(Val elements) const;
  Ptr as(mlir::Type other) const { return {address, other}; }
  Ptr plusBytes(Val bytes) const;

  /// Reads `lanes` neighbouring elements; 1 gives a scalar. `alignment` is in
  /// bytes, and is at least the element's size.
  Val load(int lanes = 1, int64_t alignment = 1) const;
  /// Reads `count` elements `stride` apart, and nothing past the last.
  Val loadStrided(int count, int64_t stride) const;
  void store(Val value, int64_t alignment = 1) const;

  Val address;
  mlir::Type element;
};

Ptr select(Val condition, Ptr ifTrue, Ptr ifFalse);

class KernelBuilder : public mlir::ImplicitLocOpBuilder {
public:
  /// Starts an empty function at the end of `module`, which `finish` ends.
  /// Literals that meet no other value are integers of `integerBits`.
  KernelBuilder(mlir::ModuleOp module, mlir::Location loc, llvm::StringRef name,
                llvm::ArrayRef<mlir::Type> parameters, int integerBits = 64);
  KernelBuilder(const KernelBuilder &) = delete;

  mlir::LLVM::LLVMFuncOp getFunction() const { return function; }
  mlir::ModuleOp getModule() const { return module; }
  Val parameter(unsigned number);
  Val addParameter(mlir::Type type);
  void finish(std::optional<Val> result = std::nullopt);
  /// Hides the function from other modules, and keeps it out of its callers.
  void makeInternal();

  mlir::Type getPointerType(unsigned addressSpace = 0);
  static mlir::Type withLanes(mlir::Type element, int lanes);

  Val wrap(mlir::Value value) { return {*this, value}; }
  Vals wrap(mlir::ValueRange values);
  /// Builds `Op`, which has one result, unless it folds.
  template <typename Op, typename... Args>
  Val make(Args &&...args) {
    return wrap(createOrFold<Op>(std::forward<Args>(args)...));
  }
  mlir::Value materialize(Val value);
  llvm::SmallVector<mlir::Value> materialize(llvm::ArrayRef<Val> values);
  Val constant(mlir::TypedAttr value);
  /// `value` in each lane of an integer or float `type`.
  Val constant(mlir::Type type, int64_t value);
  Val i32(Val value) { return convert(value, getI32Type()); }
  Val i64(Val value) { return convert(value, getI64Type()); }
  Val f32(Val value) { return convert(value, getF32Type()); }

  /// Converts each lane between floats, or between signed integers.
  Val convert(Val value, mlir::Type element);
  /// The same bits, as however many lanes of `element` they fill.
  Val bitcast(Val value, mlir::Type element);
  Val splat(Val value, int lanes);
  /// `first`, `first` + 1 and so on.
  Val sequence(Val first, int lanes);
  Val lane(Val vector, int position);
  Val fromLanes(llvm::ArrayRef<Val> scalars);
  /// Lane i is lane `pick(i)` of `a` followed by `b`.
  Val shuffle(Val a, Val b, int lanes, llvm::function_ref<int(int)> pick);
  Val slice(Val vector, int first, int lanes);
  Val padWithZeros(Val value, int lanes);
  /// Combines the lanes of `value` as a tree of fixed shape.
  Val reduceLanes(Val value, llvm::function_ref<Val(Val, Val)> combine);

  /// Memory on the stack, 64-aligned, that lasts as long as the call.
  Ptr allocate(mlir::Type element, int64_t count);
  /// A value that the program may change, and that LLVM keeps in a register.
  Ptr variable(Val initial);
  Val toInteger(Ptr pointer);
  Ptr toPointer(Val integer, mlir::Type element, unsigned addressSpace = 0);

  /// Calls the function `name` on `values`. If the module lacks it, `body`
  /// defines it, while `values` stand for its parameters.
  void outline(llvm::StringRef name, llvm::ArrayRef<Val *> values,
               llvm::function_ref<void(KernelBuilder &)> body);
  Vals call(Val callee, mlir::TypeRange results, llvm::ArrayRef<Val> arguments);
  Vals intrinsic(llvm::StringRef name, mlir::TypeRange results,
                 llvm::ArrayRef<Val> arguments);

  struct Range {
    Range(Val end) : end(end) {}
    template <std::integral T>
    Range(T end) : end(end) {}
    Range(Val begin, Val end, Val step = 1)
        : begin(begin), end(end), step(step) {}
    Val begin = 0, end, step = 1;
  };
  /// Carries values through the iterations, and gives the last ones.
  Vals loop(Range range, llvm::ArrayRef<Val> initial,
            llvm::function_ref<Vals(Val, Vals)> body);
  void forEach(Range range, llvm::function_ref<void(Val)> body);
  Vals loopWhile(llvm::ArrayRef<Val> initial,
                 llvm::function_ref<Val(Vals)> condition,
                 llvm::function_ref<Vals(Vals)> body);
  /// Emits only the live branch if the condition is known when compiling.
  void when(Val condition, llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr);
  Vals choose(Val condition, llvm::function_ref<Vals()> then,
              llvm::function_ref<Vals()> otherwise);
  /// Emits `body` for each value from `first` to `last`, and runs the one that
  /// `value` has.
  void specialize(Val value, int first, int last,
                  llvm::function_ref<void(int)> body);

private:
  mlir::ModuleOp module;
  mlir::LLVM::LLVMFuncOp function;
  mlir::Type integerType;
};

} // namespace moe

#endif // MOE_LIB_CODEGEN_KERNELBUILDER_H
