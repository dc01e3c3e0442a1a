// Checkpoints load as users have them, or the error names the cause.

#include "moe/Checkpoint/Checkpoint.h"
#include "moe/Checkpoint/Files.h"

#include "llvm/Support/FileSystem.h"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

using namespace llvm;
using namespace moe;
using testing::ElementsAre;
using testing::HasSubstr;

namespace {

constexpr const char *single = "model.safetensors";
constexpr const char *indexFile = "model.safetensors.index.json";

template <typename T>
std::string errorOf(Expected<T> result) {
  return toString(result.takeError());
}

/// Stops the test, with the message, if `result` is an error.
template <typename T>
T valueOf(Expected<T> result) {
  return ExitOnError()(std::move(result));
}

std::vector<float> readFloats(const StoredTensor &tensor, int64_t first,
                              int64_t count) {
  std::vector<float> values(count);
  EXPECT_EQ(toString(tensor.read(first, count, DType::F32, values.data())), "");
  return values;
}

class CheckpointTest : public testing::Test {
protected:
  void SetUp() override {
    SmallString<128> created;
    ASSERT_FALSE(sys::fs::createUniqueDirectory("mes modèles", created));
    folder = created.str();
  }
  void TearDown() override { std::filesystem::remove_all(folder); }

  std::string path(StringRef name) { return joinPath(folder, name); }
  void put(StringRef name, const std::string &bytes) {
    std::ofstream(path(name), std::ios::binary) << bytes;
  }
  void putRaw(const std::string &header, const std::string &data) {
    uint64_t length = header.size();
    put(single,
        std::string(reinterpret_cast<char *>(&length), 8) + header + data);
  }
  void save(StringRef name, ArrayRef<NamedTensor> tensors) {
    ASSERT_EQ(toString(writeSafetensors(path(name), tensors)), "");
  }
  std::string openingError() { return errorOf(Checkpoint::open(folder)); }
  Expected<StoredTensor> find(StringRef name) {
    return valueOf(Checkpoint::open(folder)).find(name);
  }

  std::string folder;
  const float pair[2] = {1.5, -2};
};

TEST_F(CheckpointTest, ReadsWhatItWrote) {
  int64_t scalar = -7;
  uint8_t odd[] = {1, 2, 3};
  save(single, {{"odd \"é\"", DType::U8, {3}, odd},
                {"pair", DType::F32, {1, 2}, pair},
                {"empty", DType::BF16, {0, 4}, nullptr},
                {"scalar", DType::I64, {}, &scalar}});
  Checkpoint checkpoint = valueOf(Checkpoint::open(path(single)));
  EXPECT_THAT(checkpoint.getNames(),
              ElementsAre("empty", "odd \"é\"", "pair", "scalar"));
  EXPECT_THAT(valueOf(find("pair")).getShape(), ElementsAre(1, 2));
  EXPECT_THAT(readFloats(valueOf(find("pair")), 0, 2), ElementsAre(1.5, -2));
  EXPECT_THAT(readFloats(valueOf(find("empty")), 0, 0), ElementsAre());

  StoredTensor stored = valueOf(find("scalar"));
  int64_t read = 0;
  EXPECT_EQ(toString(stored.read(0, 1, DType::I64, &read)), "");
  EXPECT_EQ(read, scalar);
  EXPECT_THAT(toString(stored.read(0, 1, DType::F32, &read)),
              HasSubstr("'scalar', which is I64, as F32"));
  EXPECT_THAT(toString(stored.read(1, 1, DType::I64, &read)),
              HasSubstr("which has 1"));
}

TEST_F(CheckpointTest, StacksExpertsByNumberAndConvertsOnManyThreads) {
  constexpr int64_t experts = 12, size = 70001; // Past the conversion buffer.
  std::vector<double> values(experts * size);
  std::iota(values.begin(), values.end(), 0);
  std::vector<NamedTensor> tensors;
  for (int64_t e = 0; e < experts; ++e)
    tensors.push_back(
        {formatv("e.{0}.w", e), DType::F64, {size}, &values[e * size]});
  save(single, tensors);

  StoredTensor stacked = valueOf(find("e.{}.w"));
  EXPECT_THAT(stacked.getShape(), ElementsAre(experts, size));
  std::vector<std::jthread> threads;
  for (int64_t first : {int64_t(0), size - 1, 9 * size})
    threads.emplace_back([&, first] {
      auto begin = values.begin() + first;
      EXPECT_EQ(readFloats(stacked, first, 3 * size),
                std::vector<float>(begin, begin + 3 * size));
    });
}

TEST_F(CheckpointTest, RefusesToStackGapsAndUnequalExperts) {
  save(single, {{"a0", DType::F32, {2}, pair},
                {"a2", DType::F32, {2}, pair},
                {"b0", DType::F32, {2}, pair},
                {"b1", DType::I32, {2}, pair}});
  EXPECT_THAT(errorOf(find("a{}")), HasSubstr("has no tensor 'a1'"));
  EXPECT_THAT(errorOf(find("b{}")), HasSubstr("'b1', which is I32 [2], on"));
  EXPECT_THAT(errorOf(find("c")), HasSubstr("has no tensor 'c'"));
}

TEST_F(CheckpointTest, ReadsUnalignedDataPastFourGigabytes) {
  putRaw(R"({"pad":{"dtype":"U8","shape":[4294967297],
                    "data_offsets":[0,4294967297]},
             "t":{"dtype":"BF16","shape":[1],
                  "data_offsets":[4294967297,4294967299]}})",
         "");
  std::filesystem::resize_file(
      path(single), std::filesystem::file_size(path(single)) + 4294967297);
  std::ofstream(path(single), std::ios::app) << "\xC0\x3F";
  EXPECT_THAT(readFloats(valueOf(find("t")), 0, 1), ElementsAre(1.5));
}

TEST_F(CheckpointTest, OpensOnlyTheShardsItNeeds) {
  save("blob", {{"a", DType::F32, {2}, pair}});
  std::filesystem::create_symlink("blob", path("1"));
  std::filesystem::create_symlink("../../blobs/gone", path("3"));
  put(indexFile, "\xEF\xBB\xBF{\"weight_map\":\r\n"
                 R"({"a": "1", "b": "2", "c": "3", "d": "1"}, "x": NaN})");
  EXPECT_THAT(readFloats(valueOf(find("a")), 1, 1), ElementsAre(-2));
  EXPECT_THAT(errorOf(find("b")), HasSubstr("2': No such file"));
  EXPECT_THAT(errorOf(find("c")), HasSubstr("is a broken symbolic link"));
  EXPECT_THAT(errorOf(find("d")), HasSubstr("though the index says so"));
}

TEST_F(CheckpointTest, RefusesBadIndices) {
  const std::pair<std::string, const char *> cases[] = {
      {R"({"weight_map": {"a": "x/../../y"}})", "not a file inside the folder"},
      {R"({"weight_map": {"a": "/y"}})", "not a file inside the folder"},
      {R"({"weight_map": {"a": 1}})", "not a file inside the folder"},
      {R"({"weight_map": null})", "has no 'weight_map'"},
      {R"({"weight_map": {"a": )", "is not valid JSON"},
      {"[]", "is not a JSON object"},
      {"\xFF\xFE{", "is not UTF-8"},
      {std::string(100000, '['), "deeper than the limit of 64"}};
  for (const auto &[text, message] : cases) {
    put(indexFile, text);
    EXPECT_THAT(openingError(), HasSubstr(message));
  }
  std::filesystem::resize_file(path(indexFile), maxJsonBytes + 1);
  EXPECT_THAT(openingError(), HasSubstr("over the limit of 100000000"));
}

TEST_F(CheckpointTest, RefusesBadHeaders) {
  auto entry = [](const char *dtype, const char *shape, const char *offsets) {
    return std::string(R"({"dtype": ")") + dtype + R"(", "shape": )" + shape +
           R"(, "data_offsets": )" + offsets + "}";
  };
  const std::pair<std::string, const char *> cases[] = {
      {entry("F33", "[2]", "[0, 8]"), "unknown dtype 'F33'"},
      {entry("F32", "[-2]", "[0, 8]"), "impossible shape [-2]"},
      {entry("F32", "[4294967296, 4294967296]", "[0, 8]"), "impossible shape"},
      {entry("F32", "[2.5]", "[0, 8]"), "is malformed"},
      {entry("F32", "[3]", "[0, 8]"), "takes 12 bytes"},
      {entry("F4", "[3]", "[0, 2]"), "does not end on a byte"},
      {entry("F32", "[2]", "[8, 0]"), "invalid data_offsets"},
      {entry("F32", "[2]", "[0]"), "invalid data_offsets"},
      {entry("F32", "[1]", "[4, 8]"), "leaves a gap"},
      {entry("F32", "[1]", "[0, 4]"), "is too long"},
      {entry("F32", "[2]", "[0, 8]") +
           ", \"u\": " + entry("F32", "[1]", "[4, 8]"),
       "'u' overlaps"},
      {"3", "is malformed"},
      {"", "its header is not valid JSON"}};
  for (const auto &[value, message] : cases) {
    putRaw("{\"t\": " + value + "}", std::string(8, '\0'));
    EXPECT_THAT(openingError(), HasSubstr(message));
  }
}

TEST_F(CheckpointTest, NoticesEveryTruncation) {
  save(single, {{"a", DType::F32, {2}, pair}});
  StoredTensor opened = valueOf(find("a"));
  for (auto size = std::filesystem::file_size(path(single)); size-- > 0;) {
    std::filesystem::resize_file(path(single), size);
    EXPECT_THAT(openingError(), HasSubstr("is truncated"));
  }
  float out[2];
  EXPECT_THAT(toString(opened.read(0, 2, DType::F32, out)),
              HasSubstr("was cut short"));
}

TEST_F(CheckpointTest, NamesOtherKindsOfFile) {
  EXPECT_FALSE(Checkpoint::hasWeights(folder));
  EXPECT_THAT(openingError(), HasSubstr("has neither model.safetensors nor"));
  put("pytorch_model.bin", "");
  EXPECT_TRUE(Checkpoint::hasWeights(folder));
  EXPECT_THAT(openingError(), HasSubstr("save it with save_pretrained"));
  put("model-00002-of-00009.safetensors", "");
  EXPECT_THAT(openingError(), HasSubstr("download the index too"));

  const std::pair<const char *, const char *> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"PK\x03\x04 archive", "is a zip archive"},
      {"GGUF and more", "is a GGUF file"},
      {"<!DOCTYPE html>", "is not a safetensors file"},
      {"12345678{}", "over the limit of 100000000"}};
  for (auto [bytes, message] : cases) {
    put(single, bytes);
    EXPECT_THAT(openingError(), HasSubstr(message));
  }
  ASSERT_EQ(mkfifo(path("pipe").c_str(), 0600), 0);
  EXPECT_THAT(errorOf(Checkpoint::open(path("pipe"))),
              HasSubstr("is not a regular file"));
}

TEST_F(CheckpointTest, FailedWriteLeavesTheOldFileAlone) {
  NamedTensor small{"a", DType::F32, {2}, pair};
  save(single, small);
  EXPECT_THAT(toString(writeSafetensors(path(single), {small, small})),
              HasSubstr("'a' is given twice"));

  // A limit on file sizes stands in for a full disk.
  std::vector<char> zeros(1 << 20);
  rlimit before;
  getrlimit(RLIMIT_FSIZE, &before);
  rlimit tight = {4096, before.rlim_max};
  auto *handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  std::string error = toString(writeSafetensors(
      path(single), {{"b", DType::U8, {1 << 20}, zeros.data()}}));
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(error, HasSubstr("File too large"));
  EXPECT_THAT(readFloats(valueOf(find("a")), 0, 2), ElementsAre(1.5, -2));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 1);
}

} // namespace
