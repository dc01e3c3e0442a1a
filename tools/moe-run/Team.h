// The processes that run a layer together, which may be just this one.
//
// A rank that fails returns its error all the way to `finish`, and the others
// learn of it at their next collective call. A call on a GPU that needs no host
// wait learns nothing, so it must follow one of those here.

#ifndef MOE_TOOLS_RUN_TEAM_H
#define MOE_TOOLS_RUN_TEAM_H

#include "Tensor.h"

#include "moe-c/Communicator.h"

namespace moe {

class Team {
public:
  /// This process alone. It needs neither MPI nor NCCL.
  static Team &getAlone();

  /// Whether a launcher has started other processes beside this one.
  static llvm::Expected<bool> isLaunched();
  /// Collective, as is all below that can fail. All but the root then hold
  /// their diagnostics back.
  llvm::Error join(DLDeviceType deviceType, double timeoutSeconds);
  /// Ends the work of all ranks. The first error is printed once, if they can
  /// still talk. Returns the exit status.
  int finish(llvm::Error error);

  /// Null for one rank.
  MoeCommunicator *getCommunicator() const { return communicator.get(); }
  const MoeCommunicatorInfo &getInfo() const;
  int getRank() const { return getInfo().rank; }
  int getSize() const { return getInfo().ranks; }
  int getGpu() const { return getInfo().device.device_id; }
  /// The rank that writes and prints.
  bool isRoot() const { return getRank() == 0; }

  /// A barrier, which fails if another rank has.
  llvm::Error agree() { return agreeOn(nullptr); }

  /// Gives each rank the values of all, in their order.
  template <typename Plain>
  llvm::Expected<std::vector<Plain>> share(Plain own) {
    std::vector<Plain> all(getSize(), own);
    if (llvm::Error error = shareBytes(all.data(), sizeof(Plain)))
      return error;
    return all;
  }

  /// Calls `take` on the root with the bytes of each rank, in their order.
  llvm::Error
  gather(llvm::StringRef own,
         llvm::function_ref<llvm::Error(int, llvm::StringRef)> take);

  /// Gives the root the list of each rank, and the others none.
  template <typename Plain>
  llvm::Expected<std::vector<std::vector<Plain>>>
  gatherLists(const std::vector<Plain> &own) {
    std::vector<std::vector<Plain>> lists;
    auto take = [&](int, llvm::StringRef bytes) {
      auto &list = lists.emplace_back(bytes.size() / sizeof(Plain));
      llvm::copy(bytes, reinterpret_cast<char *>(list.data()));
      return llvm::Error::success();
    };
    if (llvm::Error error = gather({reinterpret_cast<const char *>(own.data()),
                                    own.size() * sizeof(Plain)},
                                   take))
      return error;
    return lists;
  }

  /// Runs `work` on the root alone. However long it takes, no rank times out.
  llvm::Error runOnRoot(llvm::function_ref<llvm::Error()> work);

private:
  llvm::Error agreeOn(const char *error);
  llvm::Error exchange(llvm::ArrayRef<MoeMessage> sends,
                       llvm::ArrayRef<MoeMessage> receives);
  llvm::Error shareBytes(void *table, size_t rowBytes);

  std::unique_ptr<MoeCommunicator, void (*)(MoeCommunicator *)> communicator{
      nullptr, moeCommunicatorDestroy};
  double timeoutSeconds = 0;
  /// Whether the ranks can no longer talk.
  bool isBroken = false;
  std::string heldText;
  llvm::raw_string_ostream heldDiagnostics{heldText};
};

} // namespace moe

#endif // MOE_TOOLS_RUN_TEAM_H
