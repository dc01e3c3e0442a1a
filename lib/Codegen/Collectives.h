// Turns exchanges and sums across ranks into groups of sends and receives.

#ifndef MOE_LIB_CODEGEN_COLLECTIVES_H
#define MOE_LIB_CODEGEN_COLLECTIVES_H

#include "Host.h"
#include "moe/Codegen/Target.h"

#include <map>

namespace moe {

/// The collectives of one function, in the order in which it enters them.
class Collectives {
public:
  Collectives(Host &host, Backend &backend, mlir::func::FuncOp function,
              const Target &target);

  void shareCounts(ShareCountsOp op);
  /// Errors and timelines call the messages `name`.
  void start(StartOp op, llvm::StringRef name);
  void wait(WaitOp op);
  void allReduce(AllReduceOp op, llvm::StringRef name);

  /// Emits `body` for each run of the tokens that a part has on this rank.
  void forEachRun(AllToAllOp exchange, int64_t chunk, int64_t group,
                  llvm::function_ref<void(Val first, Val end)> body);

  /// The rows that an exchange gives on this rank, of which the rest are dead.
  Val countLiveRows(AllToAllOp op);

private:
  /// What the wrappers of the runtime's steps are called: as the calls that
  /// they become.
  struct Names {
    llvm::StringRef groupStart, send, receive, groupEnd, wait;
  };

  int64_t getLayout(AllToAllOp exchange) const;
  void transfer(Val call, bool sends, Val data, Val bytes, Val peer) const;
  void zeroDeadRows(AllToAllOp op);
  void waitFor(int64_t group);
  void returnIfFailed();

  Host &host;
  Backend &backend;
  Names names;
  llvm::SmallVector<AllToAllOp> layouts;
  int64_t groupsStarted = 0;
  /// The group of each exchange, chunk and group of experts.
  std::map<std::tuple<mlir::Operation *, int64_t, int64_t>, int64_t> started;
};

Val getAllReduceScratchBytes(Host &host, AllReduceOp op);

} // namespace moe

#endif // MOE_LIB_CODEGEN_COLLECTIVES_H
