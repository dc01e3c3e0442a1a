// Calls over NCCL, for the emulator or real GPUs. Each of any number of ranks
// runs this program. A test of NcclDeath kills the last one, and runs alone.

#include "Runtime/CudaDriver.h"
#include "Runtime/NcclLibrary.h"
#include "Support.h"
#include "moe-c/Communicator.h"

#include <csignal>
#include <map>
#include <numeric>
#include <unistd.h>
#include <utility>

using namespace moe::test;
using namespace moe::runtime;
using testing::ElementsAre;

namespace {
using Numbers = std::vector<int32_t>;
using Graph = std::unique_ptr<MoeGraph, void (*)(MoeGraph *)>;

/// Over a network, a send ends before a thread of NCCL has passed its bytes on.
void letMessagesArrive() { usleep(200000); }

struct Nccl : testing::Test, LoadedModule {
  void SetUp() override { join(/*timeout=*/40); }

  void join(double timeout) {
    ASSERT_OK(moeCommunicatorCreate(kDLCUDA, timeout, &call.communicator));
    info = moeCommunicatorGetInfo(call.communicator);
    rank = info->rank;
    ranks = info->ranks;
    gpu = info->device;
    std::string bytes = readModule(), number = std::to_string(ranks);
    number.resize(5, ' ');
    for (size_t at; (at = bytes.find("RANKS")) != bytes.npos;)
      bytes.replace(at, 5, number);
    ASSERT_OK(load(bytes));

    ASSERT_OK(moeDeviceAllocate(gpu, 4096, &memory));
    sizes[1] = ranks;
    for (int i = 0; i < 4; ++i)
      tensors[i] = {static_cast<int32_t *>(memory) + 64 * i, gpu, 1, i32,
                    &sizes[i == 2 ? 0 : i]};
    call.workspace = static_cast<char *>(memory) + 2048;
    call.workspaceBytes = 2048;

    cuda::Handle context;
    int device;
    driver.getDevice(&device, gpu.device_id);
    driver.retainPrimaryContext(&context, device);
    driver.pushContext(context);
    driver.createStream(&call.stream, cuda::StreamNonBlocking);
  }

  void TearDown() override {
    moeCommunicatorDestroy(call.communicator);
    if (!call.stream)
      return;
    driver.destroyStream(call.stream);
    cuda::Handle context;
    driver.popContext(&context);
    ASSERT_OK(moeDeviceFree(gpu, memory));
  }

  /// Readies a call with `counts` rows for each rank. `seed` varies the values.
  void prepare(const char *name, const Numbers &counts, int seed) {
    ASSERT_OK(moeModuleFindFunction(module.get(), name, &function));
    x.clear();
    expected.clear();
    for (int peer = 0; peer < ranks; ++peer) {
      for (int row = 0; row < counts[peer]; ++row) {
        x.push_back(10000 * seed + 1000 * rank + int(x.size()));
        expected.push_back(x.back() + 100 * peer + 100);
      }
    }
    sizes[0] = std::ssize(x);
    upload(0, x);
    upload(1, counts);
  }
  void prepareFixed(int seed) { prepare("fixed", Numbers(ranks, 2), seed); }
  /// Some pairs of ranks have no rows.
  void prepareRagged(int seed) {
    Numbers counts;
    for (int peer = 0; peer < ranks; ++peer)
      counts.push_back(countRows(rank, peer, seed));
    prepare("ragged", counts, seed);
  }
  static int countRows(int source, int peer, int seed) {
    return (2 * source + peer + seed) % 4;
  }
  int countArrivals(int seed) const {
    int arrivals = 0;
    for (int source = 0; source < ranks; ++source)
      arrivals += countRows(source, rank, seed);
    return arrivals;
  }

  void upload(int tensor, const Numbers &values) {
    ASSERT_OK(moeDeviceUpload(gpu, tensors[tensor].data, values.data(),
                              4 * values.size()));
  }
  Numbers download(int tensor) {
    Numbers values(tensors[tensor].shape[0]);
    EXPECT_FALSE(moeDeviceDownload(gpu, values.data(), tensors[tensor].data,
                                   4 * values.size()));
    return values;
  }

  MoeStatus run() { return moeFunctionRun(function, &call); }
  MoeStatus synchronize() {
    return moeCommunicatorSynchronize(call.communicator, module.get(),
                                      call.stream);
  }
  void expectResult() {
    ASSERT_OK(synchronize());
    EXPECT_EQ(download(2), expected);
  }
  Graph capture() {
    MoeGraph *graph;
    EXPECT_EQ(take(moeGraphCreate(function, &call, &graph)).second, "");
    return {graph, moeGraphDestroy};
  }

  const cuda::Driver &driver = cuda::getDriver();
  const MoeCommunicatorInfo *info;
  int rank, ranks;
  DLDevice gpu;
  void *memory = nullptr;
  int64_t sizes[4] = {0, 0, 0, 3};
  /// x, counts, y and notes.
  DLTensor tensors[4];
  MoeCall call{.arguments = tensors,
               .numArguments = 2,
               .results = tensors + 2,
               .numResults = 2,
               .receiveRows = 64};
  Numbers x, expected;
};

struct NcclDeath : Nccl {
  void SetUp() override {
    const char *timeout = std::getenv("MOE_TEST_TIMEOUT");
    join(timeout ? std::stod(timeout) : 20);
  }

  /// After a call, so that later ones of a fixed size wait for nobody.
  void loseLastRank() {
    prepareFixed(1);
    ASSERT_OK(run());
    expectResult();
    letMessagesArrive();
    if (rank == ranks - 1)
      std::raise(SIGKILL);
  }

  void expectEnded(const char *cause) {
    EXPECT_FAILS(run(), MoeCommunicationError, cause);
    // This returns only if NCCL's kernels have given up.
    ASSERT_OK(moeDeviceSynchronize(gpu, call.stream));
  }
};
} // namespace

TEST_F(Nccl, TakesItsPlaceFromTheLauncher) {
  std::printf("place %d of %d on GPU %d\n", rank, ranks, gpu.device_id);
  EXPECT_EQ(gpu.device_type, kDLCUDA);
  EXPECT_EQ(std::getenv("NCCL_COMM_ID"), nullptr);
  prepareRagged(1);
  ASSERT_OK(run());
  expectResult();
}

TEST_F(Nccl, WaitsOnceInARaggedCall) {
  for (int seed = 0; seed < 4; ++seed) {
    prepareRagged(seed);
    ASSERT_OK(run());
    EXPECT_EQ(info->hostWaits, ranks > 1 ? seed + 1 : 0);
    expectResult();
    EXPECT_EQ(download(3)[0], countArrivals(seed));
  }
}

TEST_F(Nccl, WaitsOnlyInTheFirstCallOfAFixedSize) {
  prepareFixed(1);
  ASSERT_OK(run());
  expectResult();
  uint64_t waits = info->hostWaits;
  prepareFixed(2);
  ASSERT_OK(run());
  EXPECT_EQ(info->hostWaits, waits);
  expectResult();
}

TEST_F(Nccl, RunsFarAheadAndOnTheDefaultStream) {
  prepareFixed(1);
  MoeCall onDefault = call;
  onDefault.stream = nullptr;
  for (int i = 0; i < 40; ++i)
    ASSERT_OK(moeFunctionRun(function, &onDefault));
  ASSERT_OK(
      moeCommunicatorSynchronize(call.communicator, module.get(), nullptr));
  EXPECT_EQ(download(2), expected);
}

TEST_F(Nccl, LeavesMultiprocessorsOnlyWhileMessagesMove) {
  prepareFixed(1);
  ASSERT_OK(run());
  expectResult();
  int all;
  driver.getDeviceAttribute(&all, cuda::DeviceMultiprocessors, gpu.device_id);
  EXPECT_THAT(
      download(3),
      ElementsAre(0, testing::AllOf(testing::Lt(all), testing::Ge(all / 2)),
                  all));
}

TEST_F(Nccl, ReportsAFaultOnAllRanksAndGoesOn) {
  prepare("ragged", Numbers(ranks, 1), 1);
  if (rank == ranks - 1)
    upload(0, {-7});
  EXPECT_FAILS(run(), MoeDataFault,
               concat("rank ", ranks - 1, ": an expert id of -7"));
  EXPECT_EQ(info->payload.bytes, 0);
  prepareRagged(2);
  ASSERT_OK(run());
  expectResult();
}

TEST_F(Nccl, ReplaysAGraphOnNewValues) {
  prepareFixed(1);
  Graph graph = capture();
  uint64_t waits = info->hostWaits;
  for (int seed : {2, 3, 4}) {
    prepareFixed(seed);
    ASSERT_OK(moeGraphLaunch(graph.get(), call.stream));
    expectResult();
  }
  EXPECT_EQ(info->hostWaits, waits);
  EXPECT_EQ(info->payload.bytes, 3 * 16 * (ranks - 1));
  prepareRagged(5);
  ASSERT_OK(run());
  expectResult();
}

TEST_F(Nccl, JoinsACallersCaptureAndRefusesARaggedCallThere) {
  prepareFixed(1);
  ASSERT_OK(run());
  uint64_t hostWaits = info->hostWaits;
  const MoeFunction *ragged;
  ASSERT_OK(moeModuleFindFunction(module.get(), "ragged", &ragged));
  driver.beginCapture(call.stream, /*global mode=*/0);
  EXPECT_FAILS(moeFunctionRun(ragged, &call), MoeInvalidArgument,
               "cannot be captured");
  ASSERT_OK(run());
  ASSERT_OK(run());
  cuda::Handle graph, instance;
  driver.endCapture(call.stream, &graph);
  driver.instantiateGraph(&instance, graph, 0);
  for (int seed : {2, 3}) {
    prepareFixed(seed);
    driver.launchInstance(instance, call.stream);
    expectResult();
  }
  EXPECT_EQ(info->hostWaits, hostWaits);
  driver.destroyInstance(instance);
  driver.destroyGraph(graph);
}

TEST_F(Nccl, RefusesToCaptureWhatTheRanksHaveNotAgreedOn) {
  auto expectRefusal = [&](const char *text) {
    cuda::Handle graph;
    driver.beginCapture(call.stream, /*global mode=*/0);
    EXPECT_FAILS(run(), MoeInvalidArgument, text);
    driver.endCapture(call.stream, &graph); // Throws if the capture is spoilt.
    driver.destroyGraph(graph);
  };
  ASSERT_OK(moeModulePrepare(module.get(), gpu));
  prepareFixed(1);
  expectRefusal("call function 'fixed' once before capturing it");
  ASSERT_OK(run());
  expectResult();

  prepare("summed", Numbers(ranks, 2), 2);
  ASSERT_OK(run());
  expectResult();
  EXPECT_NE(capture(), nullptr);
  ++sizes[0];
  expectRefusal("call function 'summed' once with these sizes");
}

TEST_F(Nccl, RefusesAGraphOfARaggedCall) {
  prepareRagged(1);
  MoeGraph *graph;
  EXPECT_FAILS(moeGraphCreate(function, &call, &graph), MoeInvalidArgument,
               "cannot be captured");
  ASSERT_OK(run());
  expectResult();
}

TEST_F(Nccl, TracesStagesAndMessages) {
  prepareRagged(1);
  struct Seen {
    std::map<std::string, MoeEvent> events;
    Numbers counts;
  } seen;
  auto note = [](void *context, const MoeEvent *event) {
    auto &seen = *static_cast<Seen *>(context);
    seen.events[event->name] = *event;
    seen.counts.insert(seen.counts.end(), event->counts,
                       event->counts + event->numCounts);
  };
  ASSERT_OK(moeFunctionTrace(function, &call, note, &seen));
  EXPECT_EQ(download(2), expected);
  EXPECT_THAT(seen.counts, ElementsAre(countArrivals(1)));
  ASSERT_EQ(seen.events.size(), 5);
  double time = 0;
  for (auto [name, track] : {std::pair("pack", 0),
                             {"dispatch", 1},
                             {"experts", 0},
                             {"combine", 2},
                             {"unpack", 0}}) {
    const MoeEvent &event = seen.events.at(name);
    EXPECT_EQ(event.track, track) << name;
    EXPECT_LE(time, event.start) << name;
    EXPECT_LE(event.start, time = event.end) << name;
  }
  EXPECT_EQ(seen.events["dispatch"].bytes + seen.events["combine"].bytes,
            info->payload.bytes);
}

TEST_F(Nccl, ExchangesMoreHostMemoryThanItsBufferHolds) {
  auto makeValues = [](int source, int peer, int part) {
    Numbers values(part == 1 ? 3 + peer : source == 0 ? 1100000 : 0);
    std::iota(values.begin(), values.end(), 7 * source + 3 * peer + part);
    return values;
  };
  std::vector<Numbers> sent, wanted, received;
  std::vector<MoeMessage> sends, receives;
  for (int part : {0, 1}) {
    for (int peer = 0; peer < ranks; ++peer) {
      Numbers &out = sent.emplace_back(makeValues(rank, peer, part));
      Numbers &in = received.emplace_back(
          wanted.emplace_back(makeValues(peer, rank, part)).size());
      sends.push_back({out.data(), 4 * out.size(), peer});
      receives.push_back({in.data(), 4 * in.size(), peer});
    }
  }
  ASSERT_OK(moeCommunicatorExchange(call.communicator, sends.data(),
                                    sends.size(), receives.data(),
                                    receives.size()));
  EXPECT_TRUE(received == wanted);
  EXPECT_FAILS(moeCommunicatorAgree(call.communicator,
                                    rank == ranks - 1 ? "no weights" : nullptr),
               MoeInvalidArgument, concat("rank ", ranks - 1, ": no weights"));
}

TEST_F(Nccl, RunsOnACallersCommunicator) {
  const nccl::Library &library = nccl::getLibrary();
  MoeCommunicator *launched = call.communicator;
  for (int blocking : {1, 0}) {
    nccl::UniqueId made{}, id;
    std::vector<MoeMessage> sends;
    if (rank == 0) {
      ASSERT_EQ(library.getUniqueId(&made), nccl::Success);
      for (int peer = 0; peer < ranks; ++peer)
        sends.push_back({&made, sizeof(made), peer});
    }
    MoeMessage receive{&id, sizeof(id), 0};
    ASSERT_OK(moeCommunicatorExchange(launched, sends.data(), sends.size(),
                                      &receive, 1));
    // In reverse, to show whose numbers count.
    rank = ranks - 1 - rank;
    nccl::Handle own;
    nccl::Config config{.blocking = blocking, .minBlocks = 1, .maxBlocks = 2};
    nccl::Result state = library.join(&own, ranks, id, rank, &config);
    for (; state == nccl::InProgress; usleep(1000))
      library.getState(own, &state);
    ASSERT_EQ(state, nccl::Success);

    ASSERT_OK(moeCommunicatorCreateFromNccl(own, 40, &call.communicator));
    EXPECT_EQ(moeCommunicatorGetInfo(call.communicator)->rank, rank);
    prepareRagged(blocking);
    ASSERT_OK(run());
    expectResult();
    moeCommunicatorDestroy(std::exchange(call.communicator, launched));
    EXPECT_THAT(library.destroy(own),
                testing::AnyOf(nccl::Success, nccl::InProgress));
    rank = info->rank;
  }
  MoeCommunicator *none;
  EXPECT_FAILS(moeCommunicatorCreateFromNccl(nullptr, 0, &none),
               MoeInvalidArgument, "'comm' is null");
}

TEST_F(Nccl, EndsWhenItRefusesACallThatOthersNoLongerWaitFor) {
  prepareFixed(1);
  call.workspaceBytes = 0;
  EXPECT_FAILS(run(), MoeInvalidArgument, "the workspace has 0 bytes");
  call.workspaceBytes = 2048;
  ASSERT_OK(run());
  expectResult();
  letMessagesArrive();
  call.workspaceBytes = 0;
  EXPECT_FAILS(run(), MoeInvalidArgument, "the workspace has 0 bytes");
  EXPECT_FAILS(synchronize(), MoeCommunicationError, "can only be destroyed");
}

TEST_F(NcclDeath, EndsARaggedCall) {
  loseLastRank();
  prepareRagged(2);
  EXPECT_FAILS(run(), MoeCommunicationError, "the exchange of counts");
  expectEnded("the exchange of counts");
}

TEST_F(NcclDeath, NamesTheGroupThatIsStuck) {
  loseLastRank();
  MoeStatus status = run();
  // Over a network NCCL may notice the death by itself, and sooner. Otherwise
  // this shows that the call waits for nobody.
  if (!std::getenv("NCCL_HOSTID"))
    ASSERT_OK(status);
  EXPECT_FAILS(status ? status : synchronize(), MoeCommunicationError,
               "dispatch");
  expectEnded("dispatch");
}

TEST_F(NcclDeath, StopsAHostThatRunsAhead) {
  loseLastRank();
  MoeStatus status = nullptr;
  for (int i = 0; i < 100 && !status; ++i)
    status = run();
  EXPECT_FAILS(status, MoeCommunicationError, "dispatch");
  expectEnded("dispatch");
}

TEST_F(NcclDeath, EndsAGraph) {
  prepareFixed(1);
  Graph graph = capture();
  loseLastRank();
  MoeStatus status = moeGraphLaunch(graph.get(), call.stream);
  const char *cause = "graph of function 'fixed'";
  EXPECT_FAILS(status ? status : synchronize(), MoeCommunicationError, cause);
  EXPECT_FAILS(moeGraphLaunch(graph.get(), call.stream), MoeCommunicationError,
               cause);
  expectEnded(cause);
}
