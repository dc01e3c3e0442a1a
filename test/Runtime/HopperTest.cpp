// Tensor maps and launch attributes, for the emulator's sm_90a or an H100.

#include "Support.h"

#include <cstring>
#include <numeric>

using namespace moe::test;

constexpr DLDevice gpu{kDLCUDA, 0};

/// The first box of the second of two matrices, swizzled and padded with zeros.
template <typename T, int Rows, int Columns>
static void placeBox(const T (&matrices)[2][Rows][Columns], char *box) {
  for (int row = 0; row < Rows; ++row)
    for (int column = 0; column < std::min<int>(Columns, 128 / sizeof(T));
         ++column)
      std::memcpy(box + row * 128 + (column * sizeof(T) ^ row << 4),
                  &matrices[1][row][column], sizeof(T));
}

namespace {
struct Hopper : testing::TestWithParam<const char *>, LoadedModule {
  Hopper() {
    std::iota(&wide[0][0][0], &wide[0][0][0] + 2 * 5 * 12, 0x10001);
    std::iota(&narrow[0][0][0], &narrow[0][0][0] + 2 * 3 * 72, 1);
    for (DLTensor &tensor : tensors)
      EXPECT_FALSE(moeDeviceAllocate(gpu, 2048, &tensor.data));
    EXPECT_FALSE(moeDeviceUpload(gpu, tensors[0].data, wide, sizeof(wide)));
    EXPECT_FALSE(moeDeviceUpload(gpu, tensors[1].data, narrow, sizeof(narrow)));
  }
  ~Hopper() override {
    for (DLTensor &tensor : tensors)
      EXPECT_FALSE(moeDeviceFree(gpu, tensor.data));
  }

  void SetUp() override {
    ASSERT_OK(load(editModule(R"("after")", GetParam()), "boxes"));
  }

  void expectBoxes() {
    std::vector<char> expected(2048), actual(2048);
    placeBox(wide, &expected[0]);
    placeBox(narrow, &expected[1024]);
    ASSERT_OK(moeDeviceDownload(gpu, actual.data(), tensors[2].data, 2048));
    EXPECT_EQ(actual, expected);
  }

  int32_t wide[2][5][12];
  uint16_t narrow[2][3][72];
  int64_t shapes[3][3] = {{2, 5, 12}, {2, 3, 72}, {2, 8, 32}};
  DLTensor tensors[3] = {{nullptr, gpu, 3, i32, shapes[0]},
                         {nullptr, gpu, 3, {kDLFloat, 16, 1}, shapes[1]},
                         {nullptr, gpu, 3, i32, shapes[2]}};
  MoeCall call{tensors, 2, &tensors[2], 1};
};
} // namespace

INSTANTIATE_TEST_SUITE_P(Start, Hopper,
                         testing::Values(R"("after")", R"("early")",
                                         R"("together")"));

TEST_P(Hopper, PassesTensorMaps) {
  EXPECT_STREQ(moeModuleGetInfo(module.get())->target, "cuda:sm_90a");
  ASSERT_OK(moeFunctionRun(function, &call));
  expectBoxes();
}

TEST_P(Hopper, KeepsTensorMapsInAGraph) {
  MoeGraph *graph;
  ASSERT_OK(moeGraphCreate(function, &call, &graph));
  ASSERT_OK(moeGraphLaunch(graph, nullptr));
  expectBoxes();
  moeGraphDestroy(graph);
}
