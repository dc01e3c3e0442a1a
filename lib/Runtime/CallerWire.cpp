// A wire over the caller's MoeTransport.

#include "Error.h"
#include "Wire.h"

using namespace moe::runtime;

namespace {
class CallerWire final : public Wire {
public:
  explicit CallerWire(const MoeTransport &transport)
      : Wire(transport.rank, transport.ranks, Blocking), transport(transport) {}

  void begin(int, const Messages &next) override { messages = next; }

  Outcome poll(int, double seconds) override {
    if (int result = transport.exchange(
            transport.context, messages.sends.data(), messages.sends.size(),
            messages.receives.data(), messages.receives.size(), seconds))
      fail(MoeCommunicationError, "the transport's 'exchange' returned ",
           result);
    return Ended;
  }

  /// The caller does not say which messages ended.
  std::set<int> listOutstanding(int) const override {
    std::set<int> peers;
    for (std::span list : {messages.sends, messages.receives})
      for (const MoeMessage &message : list)
        peers.insert(message.peer);
    return peers;
  }

private:
  MoeTransport transport;
  Messages messages{};
};
} // namespace

std::unique_ptr<Wire>
moe::runtime::createCallerWire(const MoeTransport &transport) {
  if (transport.rank < 0 || transport.rank >= transport.ranks)
    refuse("the transport is rank ", transport.rank, " of ", transport.ranks);
  if (transport.ranks > 1)
    required(transport.exchange, "exchange");
  return std::make_unique<CallerWire>(transport);
}
