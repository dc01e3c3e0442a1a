// Calls on the CPU, and the checks that come before them.

#include "Allocations.h"
#include "Support.h"

#include <numeric>
#include <sys/mman.h>
#include <thread>

using namespace moe::test;
using testing::ElementsAre;

namespace {
constexpr DLDevice cpu{kDLCPU, 0};
constexpr DLDataType u8{kDLUInt, 8, 1};

enum { X, Ids, Experts, Shared };

/// A valid call of "project" on three tokens, for tests to spoil.
struct Projection {
  Projection() {
    std::iota(experts, std::end(experts), 0);
    std::fill(shared, shared + 4, 100);
  }

  float x[16] = {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 2};
  int32_t ids[6] = {0, 2, 1};
  float experts[24], shared[8] = {}, y[6] = {};
  alignas(64) char workspace[256], packedExperts[3 * 64], packedShared[64];
  int64_t xShape[2] = {3, 4}, idsShape[1] = {3}, expertsShape[3] = {3, 2, 4},
          sharedShape[2] = {2, 4}, yShape[2] = {3, 2},
          packedExpertsShape[2] = {3, 64}, packedSharedShape[2] = {1, 64};
  DLTensor arguments[4] = {{x, cpu, 2, f32, xShape},
                           {ids, cpu, 1, i32, idsShape},
                           {experts, cpu, 3, f32, expertsShape},
                           {shared, cpu, 2, f32, sharedShape}};
  DLTensor packed[2] = {{packedExperts, cpu, 2, u8, packedExpertsShape},
                        {packedShared, cpu, 2, u8, packedSharedShape}};
  DLTensor result = {y, cpu, 2, f32, yShape};
  MoeCall call = {arguments, 4, &result, 1, workspace, 128, /*threads=*/2};
};

const auto isTheProjection = ElementsAre(100, 4, 117, 21, 222, 30);

struct Call : testing::Test, LoadedModule, Projection {
  void SetUp() override { ASSERT_OK(load(readModule(), "project")); }
  MoeStatus run() { return moeFunctionRun(function, &call); }
  MoeStatus pack(int argument, int64_t first = 0) {
    return moeFunctionPack(function, argument, &arguments[argument], first,
                           &packed[argument == Shared], 0);
  }
};
} // namespace

#define EXPECT_REFUSED(call, text) EXPECT_FAILS(call, MoeInvalidArgument, text)

TEST_F(Call, Runs) {
  ASSERT_OK(run());
  EXPECT_THAT(y, isTheProjection);
}

TEST_F(Call, RunsOnSeveralThreadsAtOnce) {
  std::vector<std::jthread> callers;
  for (int i = 0; i < 4; ++i)
    callers.emplace_back([&] {
      for (int repeat = 0; repeat < 20; ++repeat) {
        Projection own;
        ASSERT_OK(moeFunctionRun(function, &own.call));
        ASSERT_THAT(own.y, isTheProjection);
      }
    });
}

TEST_F(Call, AllocatesNothing) {
  int before = allocations;
  MoeStatus status = run();
  EXPECT_EQ(allocations, before);
  ASSERT_OK(status);
}

TEST_F(Call, TakesNoTokensAndNullData) {
  xShape[0] = idsShape[0] = yShape[0] = 0;
  arguments[X].data = arguments[Ids].data = result.data = nullptr;
  ASSERT_OK(run());
}

TEST_F(Call, GivesSizesWithoutData) {
  xShape[0] = idsShape[0] = 77;
  arguments[X].data = nullptr;
  int64_t shape[2];
  ASSERT_OK(moeFunctionGetResultShape(function, &call, 0, shape));
  EXPECT_THAT(shape, ElementsAre(77, 2));
  EXPECT_REFUSED(moeFunctionGetResultShape(function, &call, 1, shape),
                 "no result number 1");
  size_t bytes;
  call.threads = 0;
  ASSERT_OK(moeFunctionGetWorkspaceSize(function, &call, &bytes));
  EXPECT_EQ(bytes, 64u * moeGetDefaultThreads());
}

TEST_F(Call, IsNeitherCapturedNorProfiled) {
  MoeGraph *graph;
  EXPECT_REFUSED(moeGraphCreate(function, &call, &graph),
                 "only a call on CUDA can be captured");
  auto ignore = [](void *, const char *, double) {};
  EXPECT_REFUSED(moeFunctionProfile(function, &call, ignore, nullptr),
                 "only a call on CUDA can be profiled");
}

TEST_F(Call, ReportsAFaultOnce) {
  ids[1] = -2;
  EXPECT_FAILS(run(), MoeDataFault, "an expert id of -2 is out of range");
  ids[1] = 2;
  ASSERT_OK(moeModuleCheckFaults(module.get(), cpu, nullptr));
  ASSERT_OK(run());
}

TEST_F(Call, HonoursRowStridesAndOffsets) {
  int64_t xStrides[] = {0, 1}, idsStrides[] = {2};
  arguments[X].strides = xStrides;
  arguments[X].byte_offset = 4 * sizeof(float);
  arguments[Ids].strides = idsStrides;
  ids[4] = -1;
  ASSERT_OK(run());
  EXPECT_THAT(y, ElementsAre(101, 5, 109, 13, 0, 0));
}

TEST_F(Call, ReachesRowsPast2To31) {
  int64_t strides[] = {(int64_t(1) << 31) + 64, 1};
  size_t bytes = (strides[0] + 4) * sizeof(float);
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  static_cast<float *>(memory)[strides[0] + 1] = 1;
  xShape[0] = idsShape[0] = yShape[0] = 2;
  arguments[X].data = memory;
  arguments[X].strides = strides;
  ASSERT_OK(run());
  EXPECT_THAT(y, ElementsAre(0, 0, 117, 21, 0, 0));
  munmap(memory, bytes);
}

TEST_F(Call, IgnoresTheStrideOfOneRow) {
  int64_t strides[] = {-7, 1};
  xShape[0] = idsShape[0] = yShape[0] = 1;
  arguments[X].strides = result.strides = strides;
  ASSERT_OK(run());
  EXPECT_THAT(y, ElementsAre(100, 4, 0, 0, 0, 0));
}

TEST_F(Call, RefusesOtherStrides) {
  int64_t padded[] = {3, 1}, transposed[] = {1, 2}, everyOther[] = {8, 2},
          backwards[] = {-4, 1}, huge[] = {int64_t(1) << 61, 1};
  result.strides = padded;
  EXPECT_REFUSED(run(), "result 'y' has shape [3, 2] and strides [3, 1], but "
                        "must be contiguous");
  arguments[Shared].strides = transposed;
  EXPECT_REFUSED(run(),
                 "argument 'shared' has shape [2, 4] and strides [1, 2]");
  arguments[X].strides = everyOther;
  EXPECT_REFUSED(run(), "strides [8, 2], but must be contiguous within rows");
  arguments[X].strides = backwards;
  EXPECT_REFUSED(run(), "row stride that is not negative");
  arguments[X].strides = huge;
  EXPECT_REFUSED(run(), "spans more than 2^63 bytes");
}

TEST_F(Call, RefusesWrongTypesAndShapes) {
  yShape[0] = 4;
  EXPECT_REFUSED(run(), "result 'y' has shape [4, 2], but must have [3, 2]");
  idsShape[0] = 2;
  EXPECT_REFUSED(run(), "the 3 rows of argument 'x' must equal the 2 rows of "
                        "argument 'ids'");
  arguments[Experts].ndim = 2;
  EXPECT_REFUSED(run(), "'experts' has rank 2, but must have shape [3, 2, 4]");
  arguments[Ids].dtype.bits = 64;
  EXPECT_REFUSED(run(), "'ids' has element type i64, but must have i32");
  xShape[0] = 1000001;
  EXPECT_REFUSED(run(), "'x' has 1000001 rows, but the limit is 1000000");
  xShape[0] = -1;
  EXPECT_REFUSED(run(), "'x' has shape [-1, 4], but must have [?, 4]");
  call.numArguments = 3;
  EXPECT_REFUSED(run(), "arguments is 3, but function 'project' has 4");
  EXPECT_THAT(y, testing::Each(0));
}

TEST_F(Call, RefusesRowCountsThatOverflow) {
  ASSERT_OK(moeModuleFindFunction(module.get(), "idle", &function));
  int64_t rows = int64_t(1) << 62, shape[2];
  DLTensor tokens{nullptr, cpu, 1, {kDLInt, 8, 1}, &rows};
  call = {&tokens, 1};
  EXPECT_REFUSED(
      moeFunctionGetResultShape(function, &call, 0, shape),
      "2 times the 4611686018427387904 rows of argument 'x' is more");
}

TEST_F(Call, RefusesWrongDevices) {
  arguments[X].device.device_type = kDLCUDAHost;
  ASSERT_OK(run());
  arguments[Experts].device = {kDLCUDA, 1};
  EXPECT_REFUSED(run(), "'experts' is on cuda:1, but must be on the CPU");
  EXPECT_REFUSED(moeModulePrepare(module.get(), {kDLCUDA, 0}),
                 "cannot run on cuda:0");
}

TEST_F(Call, RefusesBadPointers) {
  result.data = nullptr;
  EXPECT_REFUSED(run(), "result 'y' is a null pointer, but must hold 24 bytes");
  arguments[X].byte_offset = 2;
  EXPECT_REFUSED(run(), "must be aligned to 4 bytes");
  arguments[X].byte_offset = -4;
  EXPECT_REFUSED(run(), "'x' passes the end of the address space");
  call.results = nullptr;
  EXPECT_REFUSED(run(), "'results' is null");
  arguments[X].shape = nullptr;
  EXPECT_REFUSED(run(), "'x' has a null shape");
  EXPECT_REFUSED(moeFunctionRun(function, nullptr), "'call' is null");
  EXPECT_REFUSED(moeFunctionRun(nullptr, &call), "'function' is null");
}

TEST_F(Call, RefusesBadWorkspaces) {
  call.workspace = workspace + 32;
  EXPECT_REFUSED(run(), "must be aligned to 64 bytes");
  call.workspace = nullptr;
  EXPECT_REFUSED(run(), "the workspace is a null pointer");
  call.threads = 3;
  EXPECT_REFUSED(run(), "the workspace has 128 bytes, but this call needs 192");
  call.threads = MOE_MAX_THREADS + 1;
  EXPECT_REFUSED(run(), "'threads' is 4097");
}

TEST_F(Call, RefusesOverlaps) {
  result.data = x + 11;
  EXPECT_REFUSED(run(), "result 'y' overlaps argument 'x' by 4 bytes");
  result.data = workspace + 120;
  EXPECT_REFUSED(run(), "the workspace overlaps result 'y' by 8 bytes");
  result.data = workspace + 128;
  ASSERT_OK(run());
}

TEST_F(Call, RunsOnPackedArguments) {
  ASSERT_OK(pack(Experts));
  ASSERT_OK(pack(Shared));
  arguments[Experts] = packed[0];
  EXPECT_REFUSED(run(), "argument 'experts' is packed and argument 'shared' is "
                        "not");
  arguments[Shared] = packed[1];
  ASSERT_OK(run());
  EXPECT_THAT(y, isTheProjection);
  arguments[Shared].byte_offset = 16;
  EXPECT_REFUSED(run(), "must be aligned to 64 bytes");
}

TEST_F(Call, PacksAFewExpertsAtATime) {
  expertsShape[0] = 1;
  ASSERT_OK(pack(Experts, 0));
  expertsShape[0] = 2;
  arguments[Experts].data = experts + 8;
  ASSERT_OK(pack(Experts, 1));
  EXPECT_REFUSED(pack(Experts, 2), "cannot pack 2 matrices from number 2 on");
  EXPECT_REFUSED(pack(Experts, -1), "from number -1 on");
  ASSERT_OK(pack(Shared));
  std::copy_n(packed, 2, arguments + Experts);
  ASSERT_OK(run());
  EXPECT_THAT(y, isTheProjection);
}

TEST_F(Call, RefusesBadPacking) {
  EXPECT_REFUSED(pack(X), "argument 'x' cannot be packed");
  arguments[Experts].data = packedExperts;
  EXPECT_REFUSED(pack(Experts), "packed argument 'experts' overlaps");
  packedExpertsShape[0] = 2;
  EXPECT_REFUSED(pack(Experts), "has shape [2, 64], but must have [3, 64]");
}

TEST(HostDevice, AlignsLargeBlocksToHugePages) {
  void *memory;
  ASSERT_OK(moeDeviceAllocate(cpu, 5 << 20, &memory));
  EXPECT_EQ(uintptr_t(memory) % (2 << 20), 0u);
  ASSERT_OK(moeDeviceFree(cpu, memory));
  EXPECT_REFUSED(moeDeviceAllocate({kDLMetal, 0}, 1, &memory),
                 "cannot use a device of DLPack type 8");
}

TEST(HostDevice, HandsOnTheFailureOfTimedWork) {
  double milliseconds;
  auto work = [](void *) { return moeFunctionRun(nullptr, nullptr); };
  EXPECT_REFUSED(moeDeviceTime(cpu, nullptr, work, nullptr, &milliseconds),
                 "is null");
}
