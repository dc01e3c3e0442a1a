// A wire over MPI's non-blocking sends and receives.

#include "Launcher.h"
#include "MpiLibrary.h"
#include "Patience.h"
#include "Wire.h"

#include <array>
#include <vector>

using namespace moe::runtime;

/// MPI counts in ints, so longer messages go in pieces.
constexpr size_t maxPieceBytes = size_t(1) << 30;

namespace {
/// A channel is a tag.
class MpiWire final : public Wire {
public:
  MpiWire(mpi::Handle comm, int rank, int ranks, Progress progress)
      : Wire(rank, ranks, progress), comm(comm) {}
  ~MpiWire() override;

  void begin(int channel, const Messages &messages) override;
  bool poll(int channel, double seconds) override;
  std::set<int> listOutstanding(int channel) const override;
  void cancel() noexcept override;

private:
  struct Piece {
    int peer, bytes;
    bool isReceived;
  };
  struct Requests {
    std::vector<Piece> pieces;
    /// For each piece. MPI nulls those that have ended.
    std::vector<mpi::Handle> handles;
    size_t numOpen = 0;
  };

  void post(int channel, const MoeMessage &message, bool isReceived);
  void collect(Requests &requests);

  const mpi::Library &library = mpi::getLibrary();
  mpi::Handle comm;
  bool isCancelled = false;
  std::array<Requests, numChannels> channels;
  /// Of the pieces that have just ended.
  std::vector<int> indices;
  std::vector<mpi::Status> statuses;
};
} // namespace

/// Whether MPI may be called here and now.
static bool mayCall(Wire::Progress progress) {
  const mpi::Library &library = mpi::getLibrary();
  if (!library.isActive())
    return false;
  int isMain = 1;
  if (progress == Wire::OnCallersThread)
    library.isMainThread.unchecked(&isMain);
  return isMain;
}

static void requireMayCall(Wire::Progress progress) {
  if (!mpi::getLibrary().isActive())
    refuse("MPI has already been finalised");
  if (!mayCall(progress))
    refuse("MPI's thread level is below MPI_THREAD_SERIALIZED, so only the "
           "thread that initialised it may communicate");
}

MpiWire::~MpiWire() {
  if (!isCancelled && mayCall(progress))
    library.free.unchecked(&comm);
}

void MpiWire::post(int channel, const MoeMessage &message, bool isReceived) {
  Requests &requests = channels[channel];
  for (size_t done = 0; done < message.bytes; done += maxPieceBytes) {
    char *data = static_cast<char *>(message.data) + done;
    int bytes = int(std::min(message.bytes - done, maxPieceBytes));
    requests.pieces.push_back({message.peer, bytes, isReceived});
    mpi::Handle *handle = &requests.handles.emplace_back(library.noRequest);
    if (isReceived)
      library.receive(data, bytes, library.byte, message.peer, channel, comm,
                      handle);
    else
      library.send(data, bytes, library.byte, message.peer, channel, comm,
                   handle);
    ++requests.numOpen;
  }
}

void MpiWire::begin(int channel, const Messages &messages) {
  requireMayCall(progress);
  channels[channel].pieces.clear();
  channels[channel].handles.clear();
  // What arrives before its receive is posted costs a copy.
  for (const MoeMessage &message : messages.receives)
    post(channel, message, /*isReceived=*/true);
  for (const MoeMessage &message : messages.sends)
    post(channel, message, /*isReceived=*/false);
  if (indices.size() < channels[channel].numOpen) {
    indices.resize(channels[channel].numOpen);
    statuses.resize(indices.size());
  }
}

void MpiWire::collect(Requests &requests) {
  int numEnded = 0;
  int result = library.testSome.unchecked(int(requests.handles.size()),
                                          requests.handles.data(), &numEnded,
                                          indices.data(), statuses.data());
  for (int i = 0; i < numEnded; ++i) {
    const Piece &piece = requests.pieces[indices[i]];
    --requests.numOpen;
    if (result && statuses[i].error)
      mpi::failWith(statuses[i].error,
                    concat("a message ", piece.isReceived ? "from" : "to",
                           " rank ", piece.peer)
                        .c_str());
    int bytes = piece.bytes;
    if (piece.isReceived)
      library.getCount(&statuses[i], library.byte, &bytes);
    if (bytes != piece.bytes)
      fail(MoeCommunicationError, "rank ", piece.peer, " sent ", bytes,
           " bytes where ", piece.bytes, " were expected");
  }
  if (result)
    mpi::failWith(result, library.testSome.symbol);
}

bool MpiWire::poll(int channel, double) {
  Requests &requests = channels[channel];
  // Open MPI makes progress only in a test that finds nothing, and after it has
  // looked. So it takes three to be sure of making some and of seeing it.
  for (int test = 0; test < 3 && requests.numOpen; ++test)
    collect(requests);
  return !requests.numOpen;
}

std::set<int> MpiWire::listOutstanding(int channel) const {
  const Requests &requests = channels[channel];
  std::set<int> peers;
  for (size_t i = 0; i < requests.handles.size(); ++i)
    if (requests.handles[i] != library.noRequest)
      peers.insert(requests.pieces[i].peer);
  return peers;
}

/// MPI cannot take back a send, or a receive whose message has begun to arrive.
void MpiWire::cancel() noexcept {
  isCancelled = true;
  mpi::noteFailure();
  if (!mayCall(progress))
    return;
  for (Requests &requests : channels)
    for (size_t i = 0; i < requests.handles.size(); ++i)
      if (requests.handles[i] != library.noRequest &&
          requests.pieces[i].isReceived)
        library.cancel.unchecked(&requests.handles[i]);
}

static mpi::Handle duplicate(mpi::Handle comm, double timeout) {
  const mpi::Library &library = mpi::getLibrary();
  // MPI may write the result at any later time, so a failure leaks it.
  auto *copy = new mpi::Handle;
  try {
    mpi::Handle request;
    library.duplicate(comm, copy, &request);
    for (Patience patience(timeout);; patience.pause()) {
      int hasEnded = 0;
      mpi::Status status;
      library.test(&request, &hasEnded, &status);
      if (hasEnded)
        return *std::unique_ptr<mpi::Handle>(copy);
      if (patience.isExhausted())
        fail(MoeCommunicationError,
             "MPI_Comm_idup failed: not all ranks came "
             "within the timeout of ",
             timeout, " s");
    }
  } catch (...) {
    mpi::noteFailure();
    throw;
  }
}

std::unique_ptr<Wire> moe::runtime::createMpiWire(const void *address,
                                                  double timeout) {
  if (!mpi::isRunning())
    fail(MoeUnsupported,
         "the program has not initialised Open MPI, or has finalised it; for "
         "another MPI, use moeCommunicatorCreateFromTransport");
  const mpi::Library &library = mpi::getLibrary();
  int level = 0, isInter = 0, rank = 0, ranks = 0;
  library.getThreadLevel(&level);
  // The helper calls MPI only while the caller's thread is in the runtime.
  Wire::Progress progress = level >= mpi::ThreadSerialized
                                ? Wire::OnAnyThread
                                : Wire::OnCallersThread;
  requireMayCall(progress);

  mpi::Handle comm = *static_cast<const mpi::Handle *>(address);
  if (!comm || comm == library.noCommunicator)
    refuse("'comm' is MPI_COMM_NULL");
  library.isInter(comm, &isInter);
  if (isInter)
    refuse("'comm' is an intercommunicator");
  library.getRank(comm, &rank);
  library.getSize(comm, &ranks);
  comm = duplicate(comm, timeout);
  library.setErrorHandler(comm, library.errorsReturn);
  return std::make_unique<MpiWire>(comm, rank, ranks, progress);
}

std::unique_ptr<Wire> moe::runtime::createLaunchedWire(double timeout) {
  std::optional<Launcher> launcher = Launcher::find();
  if (!mpi::isRunning() && (!launcher || launcher->ranks == 1))
    return createCallerWire({.ranks = 1});
  if (launcher && launcher->kind == Launcher::Torchrun && launcher->ranks > 1)
    fail(MoeUnsupported, "torchrun has started ", launcher->ranks,
         " ranks, but on the CPU they meet over MPI; start them with mpirun");
  mpi::start(timeout);
  std::unique_ptr<Wire> wire = createMpiWire(&mpi::getLibrary().world, timeout);
  if (launcher && launcher->ranks > wire->ranks)
    fail(MoeUnsupported, "the launcher has started ", launcher->ranks,
         " ranks, but Open MPI finds ", wire->ranks,
         "; use Open MPI's mpirun, or srun --mpi=pmix");
  return wire;
}
