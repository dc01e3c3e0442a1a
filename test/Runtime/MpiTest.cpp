// Two ranks under mpirun, in a program that knows nothing of MPI.

#include "Allocations.h"
#include "RankCall.h"

#include <chrono>
#include <dlfcn.h>
#include <sys/mman.h>
#include <thread>
#include <unistd.h>

using namespace moe::test;
using namespace std::chrono_literals;

namespace {
class Mpi : public testing::Test {
protected:
  void SetUp() override {
    ASSERT_OK(moeCommunicatorCreate(kDLCPU, 60, &communicator));
    rank = moeCommunicatorGetInfo(communicator)->rank;
    ASSERT_EQ(moeCommunicatorGetInfo(communicator)->ranks, 2);
  }
  void TearDown() override { moeCommunicatorDestroy(communicator); }

  MoeCommunicator *communicator = nullptr;
  int rank = 0;
};

/// Addresses that all lead to the same few pages.
struct Mirror {
  static constexpr size_t period = 1 << 20;

  explicit Mirror(size_t bytes) : bytes(bytes) {
    int file = memfd_create("mirror", 0);
    EXPECT_EQ(ftruncate(file, period), 0);
    data = static_cast<char *>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                                    -1, 0));
    // What follows the last whole period is memory of its own.
    for (size_t at = 0; at + period <= bytes; at += period)
      EXPECT_NE(mmap(data + at, period, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0),
                MAP_FAILED);
    close(file);
  }
  ~Mirror() { munmap(data, bytes); }

  size_t bytes;
  char *data;
};
} // namespace

TEST_F(Mpi, RunsCallsAndSharesErrors) {
  RankCall call(communicator, "visit");
  Values expected = call.route({rank, 2, 3, 4});
  call.workspaceBytes = rank ? 0 : 64;
  EXPECT_FAILS(call.run(), MoeInvalidArgument, "rank 1: the workspace");
  call.workspaceBytes = 64;
  ASSERT_OK(call.run());
  EXPECT_EQ(call.y, expected);
}

TEST_F(Mpi, AllocatesNothingInLaterCalls) {
  RankCall call(communicator, "visit");
  call.route({1, 2, 3, 4});
  const MoeCall *prepared = call.prepare();
  ASSERT_OK(moeFunctionRun(call.loaded.function, prepared));
  int before = allocations;
  for (int i = 0; i < 20; ++i)
    ASSERT_EQ(moeFunctionRun(call.loaded.function, prepared), nullptr);
  // The helper thread starts when a group first outlasts its `groupEnd`.
  EXPECT_LE(allocations, before + 1);
}

TEST_F(Mpi, MovesLongMessagesWhileKernelsRun) {
  constexpr int32_t rows = 1 << 20;
  RankCall call(communicator, "visit");
  Values expected = call.route({rows, 0, 0, rows});
  call.receiveRows = int64_t(2) * rows;
  call.at(AfterDispatchStarts, [&](MoeAbiCall &) {
    const volatile int32_t *guests = call.guests.data();
    auto hasArrived = [&] {
      for (int64_t row = 0; row < call.receiveRows; row += 1024)
        if (guests[row] == -1)
          return false;
      return true;
    };
    for (int tries = 0; tries < 2000 && !hasArrived(); ++tries)
      std::this_thread::sleep_for(10ms);
    EXPECT_TRUE(hasArrived());
  });
  ASSERT_OK(call.run());
  EXPECT_TRUE(call.y == expected);
}

TEST_F(Mpi, MovesMoreThanTwoGigabytes) {
  Mirror memory((size_t(1) << 31) + 5);
  char *last = memory.data + memory.bytes - 1;
  if (rank == 0)
    *memory.data = 'a', *last = 'z';
  MoeMessage message{memory.data, memory.bytes, 1 - rank};
  ASSERT_OK(moeCommunicatorExchange(communicator, &message, 1 - rank, &message,
                                    rank));
  EXPECT_EQ(*memory.data, 'a');
  EXPECT_EQ(*last, 'z');
}

/// For any way of starting it: says what became of this process.
TEST(Launch, Joins) {
  MoeCommunicator *communicator;
  int rank = -1, ranks = -1;
  auto [code, message] = take(moeCommunicatorCreate(kDLCPU, 2, &communicator));
  if (code) {
    EXPECT_EQ(communicator, nullptr);
    std::cout << "refused: " + message + "\n";
    return;
  }
  ASSERT_OK(moeGetLaunchedRanks(&rank, &ranks));
  EXPECT_EQ(moeCommunicatorGetInfo(communicator)->rank, rank);
  EXPECT_EQ(moeCommunicatorGetInfo(communicator)->ranks, ranks);
  ASSERT_OK(moeCommunicatorAgree(communicator, nullptr));
  moeCommunicatorDestroy(communicator);
  bool hasMpi = dlopen("libmpi.so.40", RTLD_NOW | RTLD_NOLOAD);
  std::cout << "rank " + std::to_string(rank) + " of " + std::to_string(ranks) +
                   (hasMpi ? " with MPI\n" : " without MPI\n");
}
