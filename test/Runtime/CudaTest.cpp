// Calls on CUDA, for the emulator or an sm_80 GPU.

#include "Support.h"

#include <thread>

using namespace moe::test;
using testing::ElementsAre;

namespace {
constexpr DLDevice gpu{kDLCUDA, 0};

/// A call on three rows of two ids, which are four apart.
struct Buffers {
  Buffers() {
    EXPECT_FALSE(moeDeviceAllocate(gpu, 12 * sizeof(int32_t), &ids.data));
    EXPECT_FALSE(moeDeviceAllocate(gpu, 3 * sizeof(int32_t), &result.data));
  }
  ~Buffers() {
    EXPECT_FALSE(moeDeviceFree(gpu, ids.data));
    EXPECT_FALSE(moeDeviceFree(gpu, result.data));
  }

  void upload(int32_t a, int32_t b, int32_t c) {
    int32_t values[12] = {a, 9, 9, 9, b, 9, 9, 9, c};
    EXPECT_FALSE(moeDeviceUpload(gpu, ids.data, values, sizeof(values)));
  }

  MoeStatus run(const MoeFunction *function, int32_t a, int32_t b, int32_t c) {
    upload(a, b, c);
    return moeFunctionRun(function, &call);
  }

  std::vector<int32_t> download() {
    std::vector<int32_t> values(3);
    EXPECT_FALSE(moeDeviceSynchronize(gpu, nullptr));
    EXPECT_FALSE(moeDeviceDownload(gpu, values.data(), result.data, 12));
    return values;
  }

  int64_t shape[2] = {3, 2}, strides[2] = {4, 1};
  DLTensor ids{nullptr, gpu, 2, i32, shape, strides};
  DLTensor result{nullptr, gpu, 1, i32, shape};
  MoeCall call{&ids, 1, &result, 1};
};

struct Cuda : testing::Test, LoadedModule, Buffers {
  void SetUp() override { ASSERT_OK(load(readModule(), "first")); }
  MoeStatus checkFaults() {
    return moeModuleCheckFaults(module.get(), gpu, nullptr);
  }
  MoeStatus prepareEdited(const char *from, const char *to) {
    EXPECT_FALSE(load(editModule(from, to), "first"));
    return moeModulePrepare(module.get(), gpu);
  }
};
} // namespace

TEST_F(Cuda, Runs) {
  EXPECT_STREQ(moeModuleGetInfo(module.get())->target, "cuda:sm_80");
  ASSERT_OK(run(function, 2, 0, 1));
  ASSERT_OK(checkFaults());
  EXPECT_THAT(download(), ElementsAre(2, 0, 1));
}

TEST_F(Cuda, RunsOnSeveralThreadsAtOnce) {
  std::vector<std::jthread> callers;
  for (int id = 0; id < 3; ++id)
    callers.emplace_back([&, id] {
      Buffers own;
      ASSERT_OK(own.run(function, id, 0, id));
      EXPECT_THAT(own.download(), ElementsAre(id, 0, id));
    });
}

TEST_F(Cuda, LaunchesNothingForNoTokens) {
  shape[0] = 0;
  ASSERT_OK(run(function, 7, 7, 7));
  ASSERT_OK(checkFaults());
}

TEST_F(Cuda, ClearsMemoryInOrder) {
  ASSERT_OK(load(readModule(), "all_but_last"));
  ASSERT_OK(moeDeviceFill(gpu, result.data, 0xFF, 12));
  EXPECT_THAT(download(), ElementsAre(-1, -1, -1));
  ASSERT_OK(run(function, 2, 1, 1));
  EXPECT_THAT(download(), ElementsAre(2, 1, 0));
}

TEST_F(Cuda, ProfilesEachKernel) {
  ASSERT_OK(load(readModule(), "all_but_last"));
  upload(1, 2, 1);
  std::vector<std::string> names;
  auto note = [](void *list, const char *name, double milliseconds) {
    static_cast<decltype(names) *>(list)->push_back(name);
    EXPECT_GE(milliseconds, 0);
  };
  ASSERT_OK(moeFunctionProfile(function, &call, note, &names));
  EXPECT_THAT(names, ElementsAre("clear", "copy"));
  EXPECT_THAT(download(), ElementsAre(1, 2, 0));
}

TEST_F(Cuda, ReplaysAGraphOnNewValues) {
  ASSERT_OK(load(readModule(), "all_but_last"));
  ASSERT_OK(moeDeviceFill(gpu, result.data, 0xFF, 12));
  MoeGraph *graph;
  ASSERT_OK(moeGraphCreate(function, &call, &graph));
  EXPECT_THAT(download(), ElementsAre(-1, -1, -1));
  for (int32_t id : {1, 2}) {
    upload(id, 3 - id, id);
    ASSERT_OK(moeGraphLaunch(graph, nullptr));
    EXPECT_THAT(download(), ElementsAre(id, 3 - id, 0));
  }
  moeGraphDestroy(graph);
}

TEST_F(Cuda, EndsACaptureThatFails) {
  shape[0] = int64_t(1) << 31;
  strides[0] = 0;
  result.byte_offset = int64_t(1) << 40;
  MoeGraph *graph;
  EXPECT_FAILS(moeGraphCreate(function, &call, &graph), MoeUnsupported,
               "needs 2147483648 blocks");
  EXPECT_EQ(graph, nullptr);
  Buffers own;
  ASSERT_OK(own.run(function, 2, 0, 1));
  EXPECT_THAT(own.download(), ElementsAre(2, 0, 1));
}

TEST_F(Cuda, KeepsAFaultUntilItIsQueried) {
  ASSERT_OK(run(function, 0, 4, 1));
  ASSERT_OK(run(function, 0, 1, 2));
  EXPECT_FAILS(checkFaults(), MoeDataFault,
               "an expert id of 4 is out of range");
  ASSERT_OK(checkFaults());
}

TEST_F(Cuda, RefusesMisalignedTensors) {
  strides[0] = 3;
  EXPECT_FAILS(run(function, 0, 0, 0), MoeInvalidArgument,
               "its rows must be a multiple of 8 bytes apart");
  strides[0] = 2;
  ids.byte_offset = 8;
  EXPECT_FAILS(run(function, 0, 0, 0), MoeInvalidArgument,
               "must be aligned to 16 bytes");
}

TEST_F(Cuda, RefusesWrongDevices) {
  ids.device = {kDLCPU, 0};
  EXPECT_FAILS(run(function, 0, 0, 0), MoeInvalidArgument,
               "'ids' is on the CPU, but must be on cuda:0");
  ids.device = {kDLCUDA, 99};
  EXPECT_FAILS(run(function, 0, 0, 0), MoeInvalidArgument,
               "result 'first' is on cuda:0, but must be on cuda:99");
  result.device = ids.device;
  EXPECT_FAILS(run(function, 0, 0, 0), MoeUnsupported, "there is no cuda:99");
}

TEST_F(Cuda, RefusesAGridPastTheLimit) {
  shape[0] = int64_t(1) << 31;
  strides[0] = 0;
  result.byte_offset = int64_t(1) << 40; // Clear of the ids, and never touched.
  EXPECT_FAILS(run(function, 0, 0, 0), MoeUnsupported,
               "kernel 'copy' needs 2147483648 blocks");
}

TEST_F(Cuda, RefusesAnOlderGPU) {
  EXPECT_FAILS(prepareEdited(R"("sm": 80)", R"("sm": 990)"), MoeUnsupported,
               "the module needs sm_990 or later");
}

TEST_F(Cuda, RefusesALaterGPUForAnExactTarget) {
  EXPECT_FAILS(prepareEdited(R"("sm": 80)", R"("sm": 75, "exact_sm": true)"),
               MoeUnsupported, "compile the layer again with --target cuda");
  EXPECT_STREQ(moeModuleGetInfo(module.get())->target, "cuda:sm_75a");
}

TEST_F(Cuda, RefusesAnUnknownStart) {
  EXPECT_FAILS(load(editModule("65536", R"(65536, "start": "soon")")),
               MoeInvalidModule, "start is 'soon'");
}

TEST_F(Cuda, ReportsDriverRefusals) {
  EXPECT_FAILS(prepareEdited("mul.wide", "mangle.wide"), MoeDeviceError,
               "mangle");
  EXPECT_FAILS(prepareEdited("65536", "1000000"), MoeDeviceError,
               "giving kernel 'copy' 1000000 bytes of shared memory failed");
  ASSERT_OK(prepareEdited(R"("threads": 1)", R"("threads": 2048)"));
  EXPECT_FAILS(run(function, 0, 0, 0), MoeDeviceError,
               "launching kernel 'copy' on 3 blocks failed");
  void *memory;
  EXPECT_FAILS(moeDeviceAllocate(gpu, size_t(1) << 50, &memory), MoeOutOfMemory,
               "1125899906842624 bytes");

  ASSERT_OK(load(readModule(), "first"));
  ASSERT_OK(run(function, 2, 0, 1));
  EXPECT_THAT(download(), ElementsAre(2, 0, 1));
}
