// Threads as ranks, over a MoeTransport that copies between them.

#ifndef MOE_TEST_RUNTIME_THREADRANKS_H
#define MOE_TEST_RUNTIME_THREADRANKS_H

#include "Support.h"
#include "moe-c/Communicator.h"

#include <condition_variable>
#include <cstring>
#include <functional>
#include <list>
#include <thread>

namespace moe::test {

/// Nothing is buffered, so a send ends only when its receive is there.
class ThreadRanks {
public:
  using Body = std::function<void(MoeCommunicator *communicator, int rank)>;

  void run(int ranks, const Body &body, double timeout = 20) {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      threads.emplace_back([=, this] {
        End end{this, rank};
        MoeTransport transport{&end, rank, ranks, exchange};
        MoeCommunicator *communicator;
        ASSERT_OK(moeCommunicatorCreateFromTransport(&transport, timeout,
                                                     &communicator));
        body(communicator, rank);
        moeCommunicatorDestroy(communicator);
      });
  }

  /// Waits until `bytes` have been copied in all.
  bool awaitCopied(size_t bytes) {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, std::chrono::seconds(20),
                            [&] { return copiedBytes >= bytes; });
  }

  size_t copiedBytes = 0, numExchanges = 0;

private:
  struct End {
    ThreadRanks *world;
    int rank;
  };
  struct Offer {
    int rank;
    bool isSend;
    MoeMessage message;
  };

  void offer(const Offer &own) {
    EXPECT_NE(own.message.peer, own.rank);
    EXPECT_NE(own.message.bytes, 0u);
    auto other = std::ranges::find_if(offers, [&](const Offer &other) {
      return other.isSend != own.isSend && other.rank == own.message.peer &&
             other.message.peer == own.rank;
    });
    if (other == offers.end())
      return offers.push_back(own);
    ASSERT_EQ(own.message.bytes, other->message.bytes);
    std::memcpy((own.isSend ? *other : own).message.data,
                (own.isSend ? own : *other).message.data, own.message.bytes);
    copiedBytes += own.message.bytes;
    offers.erase(other);
  }

  static int exchange(void *context, const MoeMessage *sends, size_t numSends,
                      const MoeMessage *receives, size_t numReceives,
                      double timeout) {
    const End &end = *static_cast<End *>(context);
    ThreadRanks &world = *end.world;
    auto isOwn = [&](const Offer &offer) { return offer.rank == end.rank; };
    std::unique_lock lock(world.mutex);
    EXPECT_TRUE(std::ranges::none_of(world.offers, isOwn));
    ++world.numExchanges;
    for (size_t i = 0; i < numSends; ++i)
      world.offer({end.rank, true, sends[i]});
    for (size_t i = 0; i < numReceives; ++i)
      world.offer({end.rank, false, receives[i]});
    world.changed.notify_all();
    world.changed.wait_for(lock, std::chrono::duration<double>(timeout), [&] {
      return std::ranges::none_of(world.offers, isOwn);
    });
    return std::erase_if(world.offers, isOwn) ? 7 : 0;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::list<Offer> offers;
};

} // namespace moe::test

#endif // MOE_TEST_RUNTIME_THREADRANKS_H
