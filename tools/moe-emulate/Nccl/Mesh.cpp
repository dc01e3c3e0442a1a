// Each rank calls the lower ones, and greets them with its number. A message is
// a length and then its bytes.

#include "Nccl/Mesh.h"

#include "Nccl/Serve.h"

#include <cstring>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>

namespace moe::emulator::nccl {

namespace {
struct Greeting {
  int rank, ranks;
};
} // namespace

static int checked(int result) {
  if (result < 0)
    throw Failure{Result::SystemError, std::strerror(errno)};
  return result;
}

static int openSocket() {
  return checked(
      socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

/// Calls bind or connect with a rank's name.
static bool attach(int (*call)(int, const sockaddr *, socklen_t),
                   const Descriptor &socket, uint64_t id, int rank) {
  std::string name = concat("moe-emulate/", geteuid(), "/", Hex{id}, "/", rank);
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return !call(socket.get(), reinterpret_cast<sockaddr *>(&address),
               offsetof(sockaddr_un, sun_path) + 1 + name.size());
}

static bool isSameUser(const Descriptor &socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return !getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
         peer.uid == geteuid();
}

static Bytes frame(std::span<const std::byte> head,
                   std::span<const std::byte> body) {
  uint64_t size = head.size() + body.size();
  Bytes bytes(sizeof(size) + size);
  std::memcpy(bytes.data(), &size, sizeof(size));
  std::ranges::copy(body, std::ranges::copy(head, &bytes[sizeof(size)]).out);
  return bytes;
}

Mesh::Mesh(uint64_t id, int rank, int ranks)
    : id(id), rank(rank), ranks(ranks), listener(openSocket()),
      waker(checked(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC))), states(ranks),
      outboxes(ranks) {
  states[rank] = Linked;
  if (!attach(bind, listener, id, rank))
    fail(invalidUsage, "rank ", rank, " has already joined with this id");
  checked(listen(listener.get(), ranks));
}

void Mesh::send(int peer, std::span<const std::byte> head,
                std::span<const std::byte> body) {
  if (hasGone(peer))
    return;
  outboxes[peer].push_back(frame(head, body));
  if (auto link = std::ranges::find(links, peer, &Link::peer);
      link != links.end())
    flush(*link);
  if (!isFlushed(peer))
    wake();
}

void Mesh::flush(Link &link) {
  for (std::deque<Bytes> &outbox = outboxes[link.peer]; !outbox.empty();) {
    auto rest = std::span(outbox.front()).subspan(link.written);
    ssize_t count =
        ::send(link.socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0)
      return; // If the peer has gone, the next read says so.
    link.written += count;
    if (size_t(count) == rest.size()) {
      outbox.pop_front();
      link.written = 0;
    }
  }
}

void Mesh::call(int peer) {
  Link &link = links.emplace_back(openSocket(), peer);
  if (!attach(connect, link.socket, id, peer) || !isSameUser(link.socket))
    return links.pop_back();
  states[peer] = Linked;
  Greeting greeting{rank, ranks};
  outboxes[peer].push_front(frame(std::as_bytes(std::span(&greeting, 1)), {}));
}

void Mesh::accept() {
  for (int socket; (socket = accept4(listener.get(), nullptr, nullptr,
                                     SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
    if (!isSameUser(links.emplace_back(socket).socket))
      links.pop_back();
}

void Mesh::greet(Link &link, const Bytes &greeting) {
  Greeting caller{};
  if (greeting.size() == sizeof(caller))
    std::memcpy(&caller, greeting.data(), sizeof(caller));
  if (caller.ranks != ranks || caller.rank <= rank || caller.rank >= ranks)
    fail(invalidUsage, "rank ", rank, " is one of ", ranks, ", but rank ",
         caller.rank, " is one of ", caller.ranks);
  if (states[caller.rank] != Absent)
    fail(invalidUsage, "rank ", caller.rank, " has joined twice");
  link.peer = caller.rank;
  states[link.peer] = Linked;
}

/// Returns false at the end of the stream.
bool Mesh::read(Link &link, const std::function<void(int, Bytes)> &receive) {
  Bytes &input = link.input;
  std::byte block[1 << 16];
  ssize_t count = 0;
  while ((count = recv(link.socket.get(), block, sizeof(block), 0)) > 0)
    input.insert(input.end(), block, block + count);
  bool isOpen = count < 0 && errno == EAGAIN;
  for (uint64_t size = 0; input.size() >= sizeof(size);) {
    std::memcpy(&size, input.data(), sizeof(size));
    if (input.size() - sizeof(size) < size)
      break;
    auto first = input.begin() + sizeof(size), last = first + ptrdiff_t(size);
    Bytes message(first, last);
    input.erase(input.begin(), last);
    if (link.peer < 0)
      greet(link, message);
    else
      receive(link.peer, std::move(message));
  }
  return isOpen;
}

void Mesh::pump(const std::function<void(int, Bytes)> &receive) {
  eventfd_t ignored = 0;
  eventfd_read(waker.get(), &ignored);
  for (int peer = 0; peer < rank; ++peer)
    if (states[peer] == Absent)
      call(peer);
  if (listener.get() >= 0)
    accept();
  links.remove_if([&](Link &link) {
    bool isOpen = read(link, receive);
    if (link.peer >= 0 && isOpen) {
      flush(link);
    } else if (link.peer >= 0) {
      states[link.peer] = Gone;
      outboxes[link.peer].clear();
    }
    return !isOpen;
  });
  // The name is then free for another communicator with this id.
  if (!std::ranges::count(states, Absent))
    listener.reset();
}

std::vector<pollfd> Mesh::getDescriptors() const {
  std::vector<pollfd> all = {{waker.get(), POLLIN}, {listener.get(), POLLIN}};
  for (const Link &link : links) {
    bool writes = link.peer >= 0 && !isFlushed(link.peer);
    all.push_back({link.socket.get(), short(POLLIN | (writes ? POLLOUT : 0))});
  }
  return all;
}

int Mesh::getTimeout() const {
  constexpr int betweenCalls = 10;
  return std::count(states.begin(), states.begin() + rank, Absent)
             ? betweenCalls
             : -1;
}

void Mesh::wake() const { eventfd_write(waker.get(), 1); }

void Mesh::close() {
  listener.reset();
  links.clear();
  states.assign(ranks, Gone);
  outboxes.assign(ranks, {});
}

} // namespace moe::emulator::nccl
