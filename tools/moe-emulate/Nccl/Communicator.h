// One rank of a communicator: its state, and what it knows of its peers.

#ifndef MOE_EMULATE_NCCL_COMMUNICATOR_H
#define MOE_EMULATE_NCCL_COMMUNICATOR_H

#include "Nccl/Mesh.h"
#include "Nccl/Serve.h"

namespace moe::emulator::nccl {

/// Messages pair up in order, within a channel.
enum Channel { PointToPoint, Collective, NumChannels };
/// Two ranks meet on the host to connect, and on the device to move data.
enum Stage { Connecting, Moving, NumStages };

/// How many messages one rank has begun with another.
struct Totals {
  /// Whether the other rank has yet to begin the other end of some.
  bool exceed(const Totals &other) const;
  bool operator==(const Totals &) const = default;

  uint64_t sends[NumChannels], receives[NumChannels];
};

/// What must be the same at both ends of a message.
struct Envelope {
  bool operator==(const Envelope &) const = default;

  Channel channel;
  int type;
  uint64_t count;
  /// Its number among the captured ones, from 1, or else 0.
  uint64_t capture;
};

struct Identity {
  uint64_t host;
  unsigned gpu;
  pid_t process;
};

struct SplitChoice {
  int color, key;
};

/// The start of every message between ranks. Its kind says which fields count.
struct Header {
  enum Kind { Hello, Ready, Begun, Data, Split, Finalized, Broken } kind;
  Identity identity;
  Stage stage;
  Totals totals;
  Envelope envelope;
  SplitChoice choice;
};

struct Peer {
  std::optional<Identity> identity;
  bool isReady = false, hasFinalized = false;
  /// What this rank has begun with the peer, and the peer with this rank.
  Totals ours[NumStages]{}, theirs[NumStages]{};
  Totals captured{};
  std::deque<std::pair<Envelope, Bytes>> inboxes[NumChannels];
  std::deque<SplitChoice> choices;
};

/// A thread of its own sleeps on the mesh, and moves jobs and streams on.
class Communicator : public std::enable_shared_from_this<Communicator> {
public:
  using Pointer = std::shared_ptr<Communicator>;

  Communicator(Device &device, uint64_t id, int rank, int ranks,
               bool isBlocking);
  /// Makes one, and starts the job of meeting its peers.
  static Pointer create(Device &device, uint64_t id, int rank, int ranks,
                        bool isBlocking);
  static Pointer find(void *handle);
  /// Moves every communicator's job and device on.
  static void advanceAll();

  /// A job is the host's part of a call, and returns true once it has ended.
  void start(std::function<bool()> job);
  bool hasJob() const { return job != nullptr; }
  void waitForJob();
  /// Ends the call that started a job: waits for it, or gives InProgress.
  Result settle();
  /// ncclCommGetAsyncError.
  Result poll();
  /// Fails unless the last job is known to have succeeded.
  void checkReady() const;
  /// Keeps the program off a stream until it has polled the job.
  void reserve(Stream &stream);

  void send(int peer, const Header &header,
            std::span<const std::byte> body = {});
  void broadcast(const Header &header);
  /// Tells a peer of the totals that this rank has now begun.
  void begin(int peer, Stage stage, const Totals &totals);
  /// Whether the peer has begun the other end of all that this rank has.
  bool hasMet(int peer, Stage stage);
  /// Notes a wait, which fails if the peer was on another host and has gone.
  void waitFor(int peer);
  bool hasGone(int peer) const { return mesh.hasGone(peer); }
  bool isFlushed(int peer) const { return mesh.isFlushed(peer); }

  /// Keeps the first error, which every later call returns.
  void setError(const Failure &failure);
  const Failure &getError() const { return error; }
  /// Stops the devices of all ranks, which on GPUs would hang or get garbage.
  [[noreturn]] void breakContract(const std::string &cause);

  /// Whether its work has finished, and no graph that captured it is left.
  bool isIdle() const {
    return device.hasFinished(*sequence) && heldByGraphs.use_count() == 1;
  }
  /// Ends its work, on the device too, and frees it once it is idle.
  void close();
  bool isClosed() const { return isClosing; }

  Device &device;
  const uint64_t id;
  const int rank, ranks;
  const bool isBlocking;
  void *handle = nullptr;
  std::vector<Peer> peers;
  /// Its groups run in order, whatever their streams.
  const std::shared_ptr<Frontier> sequence = std::make_shared<Frontier>();
  const std::shared_ptr<void> heldByGraphs = std::make_shared<char>();
  unsigned splits = 0, waitingThreads = 0;
  bool isFinalized = false;

private:
  void serveMesh();
  void receive(int peer, Bytes message);
  bool meetPeers();
  /// Returns whether it has ended.
  bool advanceJob();
  void releaseStreams();
  void hangUp();

  Mesh mesh;
  std::function<bool()> job;
  Failure error;
  /// Polls that remain before the program may learn that the job has ended.
  unsigned pollsLeft = 0;
  std::vector<Stream *> reserved;
  bool hasMetPeers = false, isClosing = false;
  bool isServing = true, keepsServing = true;
};

} // namespace moe::emulator::nccl

#endif
