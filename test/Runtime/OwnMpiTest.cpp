// Ranks under mpirun, in a program that initialises MPI itself, at the thread
// level that is its last argument.

#include "RankCall.h"
#include "Runtime/MpiLibrary.h"

#include <mpi.h>
#include <thread>

using namespace moe::test;
namespace mpi = moe::runtime::mpi;

// The runtime's own declarations.
static_assert(mpi::Success == MPI_SUCCESS);
static_assert(int(mpi::ThreadSerialized) == MPI_THREAD_SERIALIZED);
static_assert(int(mpi::ThreadMultiple) == MPI_THREAD_MULTIPLE);
static_assert(mpi::maxErrorLength == MPI_MAX_ERROR_STRING);
static_assert(sizeof(mpi::Status) == sizeof(MPI_Status));
static_assert(offsetof(mpi::Status, error) == offsetof(MPI_Status, MPI_ERROR));

template <typename... Ours, typename... Theirs>
constexpr bool agrees(int (*)(Ours...), int (*)(Theirs...)) {
  return ((sizeof(Ours) == sizeof(Theirs) &&
           std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>) &&
          ...);
}
#define CHECK(member, symbol, ...)                                             \
  static_assert(agrees(decltype(mpi::Library::member.unchecked)(), symbol));
MOE_MPI_FUNCTIONS(CHECK)

static int getWorldRank() {
  int rank;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

static MoeCommunicator *create(MPI_Comm comm, double timeout = 60) {
  MoeCommunicator *communicator;
  EXPECT_EQ(take(moeCommunicatorCreateFromMpi(static_cast<void *>(&comm),
                                              timeout, &communicator))
                .second,
            "");
  return communicator;
}

TEST(OwnMpi, LeavesTheProgramsMessagesAlone) {
  int rank = getWorldRank(), own = 0;
  MPI_Comm reversed;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  MoeCommunicator *communicator = create(reversed);
  EXPECT_EQ(moeCommunicatorGetInfo(communicator)->rank, 1 - rank);
  MPI_Request pending;
  MPI_Irecv(&own, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &pending);

  RankCall call(communicator, "visit");
  call.receiveRows = 200000;
  Values expected = call.route({50000, rank, 3, 50000});
  EXPECT_EQ(take(call.run()).second, "");
  EXPECT_TRUE(call.y == expected);
  moeCommunicatorDestroy(communicator);

  MPI_Send(&rank, 1, MPI_INT, rank, 0, reversed);
  MPI_Wait(&pending, MPI_STATUS_IGNORE);
  EXPECT_EQ(own, 1 - rank);
  MPI_Comm_free(&reversed);
}

TEST(OwnMpi, KeepsToTheThreadLevel) {
  int level;
  MPI_Query_thread(&level);
  MoeCommunicator *communicator;
  ASSERT_OK(moeCommunicatorCreate(kDLCPU, 60, &communicator));
  std::jthread([&] {
    if (level >= MPI_THREAD_SERIALIZED)
      ASSERT_OK(moeCommunicatorAgree(communicator, nullptr));
    else
      EXPECT_FAILS(moeCommunicatorAgree(communicator, nullptr),
                   MoeCommunicationError,
                   "only the thread that initialised it");
  }).join();
  moeCommunicatorDestroy(communicator);
}

TEST(OwnMpi, ReturnsMpisErrors) {
  MPI_Comm none = MPI_COMM_NULL;
  MoeCommunicator *communicator;
  EXPECT_FAILS(moeCommunicatorCreateFromMpi(static_cast<void *>(&none), 0,
                                            &communicator),
               MoeInvalidArgument, "MPI_COMM_NULL");

  // Rank 0 expects too much, and rank 1 too little.
  communicator = create(MPI_COMM_WORLD);
  int rank = getWorldRank();
  char out[8] = "", in[12];
  MoeMessage send{out, sizeof(out), 1 - rank};
  MoeMessage receive{in, rank ? 4 : sizeof(in), 1 - rank};
  EXPECT_FAILS(moeCommunicatorExchange(communicator, &send, 1, &receive, 1),
               MoeCommunicationError,
               rank ? "a message from rank 0 gave MPI_ERR_TRUNCATE"
                    : "from rank 1 is 4 bytes shorter than expected");
  moeCommunicatorDestroy(communicator);
}

TEST(OwnMpi, TakesBackItsReceivesAfterATimeout) {
  int rank = getWorldRank();
  MPI_Barrier(MPI_COMM_WORLD);
  MoeCommunicator *communicator = create(MPI_COMM_WORLD, /*timeout=*/1);
  int value = rank;
  MoeMessage message{&value, sizeof(value), 1 - rank};
  if (rank == 0)
    EXPECT_FAILS(moeCommunicatorExchange(communicator, nullptr, 0, &message, 1),
                 MoeCommunicationError,
                 "waiting for rank 1: the timeout of 1 s");
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1)
    ASSERT_OK(moeCommunicatorExchange(communicator, &message, 1, nullptr, 0));
  MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_EQ(value, rank);
  moeCommunicatorDestroy(communicator);
}

int main(int argc, char **argv) {
  testing::InitGoogleTest(&argc, argv);
  int level;
  MPI_Init_thread(nullptr, nullptr, std::stoi(argv[argc - 1]), &level);
  int status = RUN_ALL_TESTS();
  // A communicator may outlive MPI.
  MoeCommunicator *communicator = create(MPI_COMM_WORLD);
  MPI_Finalize();
  moeCommunicatorDestroy(communicator);
  return status;
}
