// The code that the runtime calls, and what it asks of a back end.

#ifndef MOE_LIB_CODEGEN_HOST_H
#define MOE_LIB_CODEGEN_HOST_H

#include "KernelBuilder.h"
#include "moe/Dialect/MoEOps.h"
#include "moe/ModuleABI.h"
#include "moe/Transforms/Extent.h"

#include "llvm/Support/JSON.h"

namespace moe {

class Host;
class Kernel;
struct Team;

/// What a target supplies: a kernel for each kind of stage.
class Backend {
public:
  virtual ~Backend() = default;

  /// Called before each function's stages. Returns, for each argument, the
  /// size of one packed matrix, or 0 if it is only read in place.
  virtual mlir::FailureOr<llvm::SmallVector<int64_t>>
  beginFunction(mlir::func::FuncOp function, unsigned number) = 0;
  /// The bytes of `Host::getScratch` that the stage uses while it runs.
  virtual Val getScratchBytes(Host &host, mlir::Operation *stage) { return 0; }

  virtual void run(Host &host, MatmulStageOp op) = 0;
  virtual void run(Host &host, OuterProductOp op) = 0;
  virtual void run(Host &host, RowStageOp op) = 0;
  virtual void run(Host &host, RouteOp op) = 0;

  /// Emits one item of a stage that is written once for all targets.
  using TeamBody = llvm::function_ref<void(Kernel &, const Team &, Val item)>;
  /// Runs a kernel in which a team takes each of `items`.
  virtual void runTeams(Host &host, mlir::Operation *stage,
                        llvm::StringRef role, Val items, TeamBody body) = 0;

  /// Adds the target's fields, once every function has been generated.
  virtual void describe(llvm::json::Object &manifest) = 0;
};

/// The share of a stage that one `moe.run` asks for, as values of the host. A
/// matmul stage takes the routes from these tokens to these experts, and a row
/// stage these tokens. The ends are exclusive.
struct Part {
  Val firstToken, endToken, firstExpert, endExpert;
};

/// Calls the function in a member of `call`, through a wrapper `name` that
/// makes the IR readable.
void callRuntime(Val call, llvm::StringRef name, size_t offset,
                 llvm::ArrayRef<Val> arguments);

/// An entry point that takes a `MoeAbiCall`, and its view of that call.
class Host {
public:
  Host(mlir::ModuleOp module, llvm::StringRef name, mlir::func::FuncOp source,
       Backend &backend);

  /// Loads a member of the call, given its `offsetof`.
  Val getInteger(size_t offset);
  Val getPointer(size_t offset);
  Val getCall() { return kb.parameter(0); }
  void callRuntime(llvm::StringRef name, size_t offset,
                   llvm::ArrayRef<Val> arguments) {
    moe::callRuntime(getCall(), name, offset, arguments);
  }
  /// A constant that ends in a zero byte.
  Val getText(llvm::StringRef text);

  Val getRows(Extent extent);
  Val getRows(mlir::Value tensor) { return getRows(*moe::getRows(tensor)); }
  Val getRowStride(mlir::BlockArgument argument);
  /// Where an argument or a stage's result lies.
  Ptr getData(mlir::Value root);
  Ptr getScratch() { return getWorkspace(scratchOffset); }
  Val getWorkspaceBytes() const { return workspaceBytes; }

  KernelBuilder kb;
  /// Set while a deferred stage is generated.
  std::optional<Part> part;

private:
  Ptr getWorkspace(Val offset);
  Val getElement(size_t arrayOffset, int64_t index);

  mlir::func::FuncOp source;
  llvm::DenseMap<int64_t, Val> bufferOffsets;
  Val scratchOffset, workspaceBytes;
};

} // namespace moe

#endif // MOE_LIB_CODEGEN_HOST_H
