// A wire over MPI's non-blocking sends and receives.

#include "Launcher.h"
#include "MpiLibrary.h"
#include "Patience.h"
#include "Wire.h"

#include <array>
#include <vector>

using namespace moe::runtime;

/// Messages go in pieces that Open MPI sends over TCP at once. A longer one
/// needs a go-ahead, which would queue behind the data of the other direction.
constexpr size_t pieceBytes = size_t(60) << 10;

/// Past this, a send over shared memory ends only with the receiver's answer,
/// which waits for that rank's next call of MPI if the queue was full. So the
/// sender confirms the end, and the receiver polls until then.
constexpr size_t eagerBytes = 3 << 10;

namespace {
/// A channel is a tag, and its confirmations have another.
class MpiWire final : public Wire {
public:
  MpiWire(mpi::Handle comm, int rank, int ranks, Progress progress)
      : Wire(rank, ranks, progress), comm(comm) {}
  ~MpiWire() override;

  void begin(int channel, const Messages &messages) override;
  Outcome poll(int channel, double seconds) override;
  std::set<int> listOutstanding(int channel) const override;
  void cancel() noexcept override;

private:
  /// A message, whose pieces are all posted but are tested one at a time.
  struct Flow {
    int peer;
    bool isReceived;
    size_t bytesLeft;
    /// Its pieces in `queued`, which follow the one being tested.
    size_t next, end;
    bool needsConfirming;
  };
  struct Requests {
    std::vector<Flow> flows;
    /// For each flow: the piece being tested, or none once all have ended.
    std::vector<mpi::Handle> tested;
    std::vector<mpi::Handle> queued;
    size_t numOpen = 0;
  };

  void post(int channel, const MoeMessage &message, bool isReceived);
  void confirm(int channel, Flow &flow, mpi::Handle *handle);
  bool collect(int channel);

  const mpi::Library &library = mpi::getLibrary();
  mpi::Handle comm;
  bool isCancelled = false;
  char sentConfirmation = 0, receivedConfirmation = 0;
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
  requests.tested.push_back(library.noRequest);
  size_t first = requests.queued.size();
  Flow &flow = requests.flows.emplace_back(Flow{message.peer, isReceived,
                                                message.bytes, first, first,
                                                message.bytes > eagerBytes});
  ++requests.numOpen;
  for (size_t done = 0; done < message.bytes; done += pieceBytes) {
    char *data = static_cast<char *>(message.data) + done;
    int bytes = int(std::min(message.bytes - done, pieceBytes));
    mpi::Handle *handle = done
                              ? &requests.queued.emplace_back(library.noRequest)
                              : &requests.tested.back();
    flow.end = requests.queued.size();
    if (isReceived)
      library.receive(data, bytes, library.byte, message.peer, channel, comm,
                      handle);
    else
      library.send(data, bytes, library.byte, message.peer, channel, comm,
                   handle);
  }
}

void MpiWire::begin(int channel, const Messages &messages) {
  Requests &requests = channels[channel];
  requests.flows.clear();
  requests.tested.clear();
  requests.queued.clear();
  requireMayCall(progress);
  // What arrives before its receive is posted costs a copy.
  for (const MoeMessage &message : messages.receives)
    post(channel, message, /*isReceived=*/true);
  for (const MoeMessage &message : messages.sends)
    post(channel, message, /*isReceived=*/false);
  if (indices.size() < requests.numOpen) {
    indices.resize(requests.numOpen);
    statuses.resize(requests.numOpen);
  }
}

void MpiWire::confirm(int channel, Flow &flow, mpi::Handle *handle) {
  int tag = numChannels + channel;
  flow.needsConfirming = false;
  flow.bytesLeft = 1;
  if (flow.isReceived)
    library.receive(&receivedConfirmation, 1, library.byte, flow.peer, tag,
                    comm, handle);
  else
    library.send(&sentConfirmation, 1, library.byte, flow.peer, tag, comm,
                 handle);
}

/// Says whether any piece has ended.
bool MpiWire::collect(int channel) {
  Requests &requests = channels[channel];
  int numEnded = 0;
  int result = library.testSome.unchecked(int(requests.tested.size()),
                                          requests.tested.data(), &numEnded,
                                          indices.data(), statuses.data());
  for (int i = 0; i < numEnded; ++i) {
    Flow &flow = requests.flows[indices[i]];
    if (result && statuses[i].error)
      mpi::failWith(statuses[i].error,
                    concat("a message ", flow.isReceived ? "from" : "to",
                           " rank ", flow.peer)
                        .c_str());
    int expected = int(std::min(flow.bytesLeft, pieceBytes)), bytes = expected;
    if (flow.isReceived)
      library.getCount(&statuses[i], library.byte, &bytes);
    if (bytes != expected)
      fail(MoeCommunicationError, "a message from rank ", flow.peer, " is ",
           flow.bytesLeft - bytes, " bytes shorter than expected");
    flow.bytesLeft -= bytes;
    if (flow.bytesLeft)
      std::swap(requests.tested[indices[i]], requests.queued[flow.next++]);
    else if (flow.needsConfirming)
      confirm(channel, flow, &requests.tested[indices[i]]);
    else
      --requests.numOpen;
  }
  if (result)
    mpi::failWith(result, library.testSome.symbol);
  return numEnded > 0;
}

Wire::Outcome MpiWire::poll(int channel, double) {
  Requests &requests = channels[channel];
  // Open MPI makes progress only in a test that finds nothing, and after it has
  // looked. So it takes a second test to see that progress.
  bool hasMoved = collect(channel);
  if (requests.numOpen)
    hasMoved |= collect(channel);
  if (!requests.numOpen)
    return Ended;
  return hasMoved ? Moved : Idle;
}

std::set<int> MpiWire::listOutstanding(int channel) const {
  std::set<int> peers;
  for (const Flow &flow : channels[channel].flows)
    if (flow.bytesLeft)
      peers.insert(flow.peer);
  return peers;
}

/// MPI cannot take back a send, or a piece that has begun to arrive.
void MpiWire::cancel() noexcept {
  isCancelled = true;
  mpi::noteFailure();
  if (!mayCall(progress))
    return;
  auto cancelPiece = [&](mpi::Handle &piece) {
    if (piece != library.noRequest)
      library.cancel.unchecked(&piece);
  };
  for (Requests &requests : channels) {
    for (size_t i = 0; i < requests.flows.size(); ++i) {
      const Flow &flow = requests.flows[i];
      if (!flow.isReceived)
        continue;
      cancelPiece(requests.tested[i]);
      for (size_t piece = flow.next; piece < flow.end; ++piece)
        cancelPiece(requests.queued[piece]);
    }
  }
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
