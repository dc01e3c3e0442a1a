// The work-stealing loop.

#include "Runtime/ParallelLoop.h"

#include <functional>
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <thread>

using Body = std::function<void(int64_t thread, int64_t item)>;

/// Returns the items that each thread took, in its order.
static std::vector<std::vector<int64_t>> runLoop(int threads, int64_t items,
                                                 const Body &work = {}) {
  std::vector<std::vector<int64_t>> taken(threads);
  Body body = [&](int64_t thread, int64_t item) {
    taken.at(thread).push_back(item);
    if (work)
      work(thread, item);
  };
  auto task = [](const int64_t *arguments, int64_t thread, MoeAbiWorker *worker,
                 int64_t (*next)(MoeAbiWorker *)) {
    for (int64_t item = next(worker); item >= 0; item = next(worker))
      (*reinterpret_cast<Body *>(arguments[0]))(thread, item);
    EXPECT_EQ(next(worker), -1);
  };
  auto address = reinterpret_cast<int64_t>(&body);
  moe::runtime::ParallelLoop(threads, std::pmr::get_default_resource())
      .run(items, task, &address);
  return taken;
}

TEST(ParallelLoop, HandsOutEachItemOnce) {
  for (int threads : {1, 2, 3, 8, 33}) {
    for (int items : {0, 1, 2, 7, 8, 9, 100, 50000}) {
      std::vector<int> visits(items);
      for (const auto &taken : runLoop(threads, items))
        for (int64_t item : taken)
          ++visits.at(item);
      EXPECT_EQ(std::ranges::count(visits, 1), items) << threads << " threads";
    }
  }
}

TEST(ParallelLoop, StealsTheBackHalfFromAStalledThread) {
  // Thread 0 stays in its first item until thread 1 has done all the others.
  std::atomic<bool> started = false;
  std::atomic<int> done = 0;
  auto taken = runLoop(2, 16, [&](int64_t thread, int64_t) {
    if (thread == 0)
      started = true;
    while (thread == 0 ? done < 15 : !started)
      std::this_thread::yield();
    ++done;
  });
  EXPECT_THAT(taken[0], testing::ElementsAre(0));
  EXPECT_THAT(taken[1], testing::ElementsAre(8, 9, 10, 11, 12, 13, 14, 15, 4, 5,
                                             6, 7, 2, 3, 1));
}

TEST(ParallelLoop, SplitsTheLongestLoop) {
  auto task = [](const int64_t *firsts, int64_t thread, MoeAbiWorker *worker,
                 int64_t (*next)(MoeAbiWorker *)) {
    const_cast<int64_t *>(firsts)[thread] = next(worker);
  };
  int64_t firsts[2] = {-1, -1};
  moe::runtime::ParallelLoop(2, std::pmr::get_default_resource())
      .run(INT32_MAX, task, firsts);
  EXPECT_THAT(firsts, testing::ElementsAre(0, INT32_MAX / 2));
}

TEST(ParallelLoop, KeepsItsThreadsThroughShortLoops) {
  auto findLastThread = [] {
    std::atomic<int> arrived = 0;
    pid_t last = 0;
    runLoop(4, 4, [&](int64_t thread, int64_t) {
      for (++arrived; arrived < 4;)
        std::this_thread::yield();
      if (thread == 3)
        last = gettid();
    });
    return last;
  };
  pid_t before = findLastThread();
  runLoop(4, 2);
  EXPECT_EQ(findLastThread(), before);
}

TEST(ParallelLoop, RunsSeriallyAfterAFork) {
  runLoop(4, 100);
  pid_t child = fork();
  if (child == 0)
    _exit(runLoop(4, 100)[0].size());
  int status;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(WEXITSTATUS(status), 100);
}
