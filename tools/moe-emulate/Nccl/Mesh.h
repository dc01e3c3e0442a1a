// Unix sockets between every two ranks of a communicator.

#ifndef MOE_EMULATE_NCCL_MESH_H
#define MOE_EMULATE_NCCL_MESH_H

#include <deque>
#include <functional>
#include <list>
#include <poll.h>
#include <span>
#include <string>
#include <unistd.h>
#include <vector>

namespace moe::emulator::nccl {

using Bytes = std::vector<std::byte>;

/// Owns a file descriptor.
class Descriptor {
public:
  explicit Descriptor(int number = -1) : number(number) {}
  Descriptor(const Descriptor &) = delete;
  ~Descriptor() { reset(); }

  void reset(int next = -1) {
    if (number >= 0)
      ::close(number);
    number = next;
  }
  int get() const { return number; }

private:
  int number;
};

/// The sockets have abstract names, so they leave no file behind, and they
/// admit only this user's processes. Nothing here blocks.
class Mesh {
public:
  Mesh(uint64_t id, int rank, int ranks);

  /// Queues a message, which a peer gets in order unless it has gone.
  void send(int peer, std::span<const std::byte> head,
            std::span<const std::byte> body = {});
  /// Connects, writes and reads what it can.
  void pump(const std::function<void(int peer, Bytes message)> &receive);
  /// What to poll before the next pump.
  std::vector<pollfd> getDescriptors() const;
  /// In milliseconds, or -1.
  int getTimeout() const;
  /// Ends a poll of the descriptors.
  void wake() const;
  void close();

  bool isFlushed(int peer) const { return outboxes[peer].empty(); }
  bool hasGone(int peer) const { return states[peer] == Gone; }

private:
  enum State { Absent, Linked, Gone };
  struct Link {
    explicit Link(int number, int peer = -1) : socket(number), peer(peer) {}

    Descriptor socket;
    int peer; // If it called, -1 until its greeting.
    Bytes input;
    size_t written = 0; // Of the first message in the outbox.
  };

  void call(int peer);
  void accept();
  void flush(Link &link);
  void greet(Link &link, const Bytes &greeting);
  bool read(Link &link, const std::function<void(int, Bytes)> &receive);

  const uint64_t id;
  const int rank, ranks;
  Descriptor listener, waker;
  std::list<Link> links;
  std::vector<State> states;
  std::vector<std::deque<Bytes>> outboxes;
};

} // namespace moe::emulator::nccl

#endif
