// Loading modules, and refusing what is not one.

#include "Support.h"

#include <elf.h>
#include <filesystem>
#include <unistd.h>

using namespace moe::test;

static MoeStatus tryLoading(const std::string &bytes) {
  return LoadedModule().load(bytes);
}

static size_t countEntries(const char *folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST(Load, DescribesFunctions) {
  LoadedModule loaded;
  ASSERT_OK(loaded.load(readModule(), "project"));
  const MoeModuleInfo &module = *moeModuleGetInfo(loaded.module.get());
  EXPECT_EQ(module.deviceType, kDLCPU);
  EXPECT_STREQ(module.source, "// The source.");
  ASSERT_EQ(module.numFunctions, 2u);
  EXPECT_EQ(module.functions[0], loaded.function);

  const MoeFunctionInfo &info = *moeFunctionGetInfo(loaded.function);
  ASSERT_EQ(info.numArguments, 4u);
  ASSERT_EQ(info.numResults, 1u);
  EXPECT_STREQ(info.results[0].name, "y");
  EXPECT_EQ(info.results[0].shape[0], MOE_DYNAMIC);
  EXPECT_THAT(info.arguments[0].packedShape, testing::ElementsAre(0, 0));
  EXPECT_THAT(info.arguments[2].packedShape, testing::ElementsAre(3, 64));
  EXPECT_THAT(info.arguments[3].packedShape, testing::ElementsAre(1, 64));
}

TEST(Load, NamesTheFunctionsThatThereAre) {
  LoadedModule loaded;
  EXPECT_FAILS(loaded.load(readModule(), "layer"), MoeInvalidArgument,
               "no function 'layer', only 'project', 'idle'");
  EXPECT_FAILS(
      moeModuleFindFunction(loaded.module.get(), nullptr, &loaded.function),
      MoeInvalidArgument, "name one of 'project', 'idle'");
}

TEST(Load, RefusesTruncatedFiles) {
  std::string bytes = readModule();
  for (size_t cut = 1; cut < bytes.size() - SELFMAG; cut += cut / 16 + 1)
    EXPECT_FAILS(tryLoading(bytes.substr(0, bytes.size() - cut)),
                 MoeInvalidModule, "truncated");
}

TEST(Load, RefusesForeignFiles) {
  MoeModule *module;
  EXPECT_FAILS(tryLoading(""), MoeInvalidModule, "no ELF file");
  EXPECT_FAILS(moeModuleLoad("/dev/zero", &module), MoeInvalidModule,
               "no ELF file");
  EXPECT_FAILS(moeModuleLoad("/proc/self/exe", &module), MoeInvalidModule,
               "not a compiled module");
  EXPECT_FAILS(moeModuleLoad("/", &module), MoeInvalidModule, "directory");
  EXPECT_FAILS(moeModuleLoad("absent.so", &module), MoeInvalidModule,
               "absent.so: No such file");
  EXPECT_EQ(module, nullptr);
  EXPECT_FAILS(moeModuleLoad(nullptr, &module), MoeInvalidArgument,
               "'path' is null");
}

TEST(Load, RefusesOtherMachines) {
  std::string bytes = readModule();
  bytes[offsetof(Elf64_Ehdr, e_machine)] ^= char(EM_X86_64 ^ EM_AARCH64);
  EXPECT_FAILS(tryLoading(bytes), MoeUnsupported, "but this machine is");
  // No CPU has both.
  EXPECT_FAILS(tryLoading(editModule(R"("features": [])",
                                     R"("features": ["avx2", "neon"])")),
               MoeUnsupported, "which this CPU or its kernel lacks");
  EXPECT_FAILS(
      tryLoading(editModule(R"("features": [])", R"("features": ["avx9"])")),
      MoeUnsupported, "needs avx9");
}

TEST(Load, RefusesOtherVersions) {
  EXPECT_FAILS(tryLoading(editModule(R"("abi": 1)", R"("abi": 999)")),
               MoeInvalidModule, "ABI version 999");
}

TEST(Load, RefusesMalformedManifests) {
  const char *edits[][3] = {
      {R"("functions": [)", R"("functions": )", "parse error"},
      {R"("dtype": "f32")", R"("dtype": "f7")", R"('x' has type "f7")"},
      {"[-1, 4]", "[4, -1]", "'x' has a size of -1"},
      {R"("argument": 1)", R"("argument": 4)", "'argument' is 4"},
      {R"("max_rows")", R"("rows")", "max_rows"},
      {"[3, 2, 4]", "[24]", "'experts' cannot be packed"},
      {R"("idle",)", R"("idle", "follows": 1,)", "'follows' is 1"},
      {R"("y",)", R"("y", "overwrites": [4],)", "overwrites argument number 4"},
      {R"("cpu")", R"("tpu")", "the target is 'tpu'"},
      {R"("shape": [-1], "max_rows": 9)",
       R"("shape": [2, 2], "packed_bytes": 9)", "exports no moe_pack_1_0"}};
  for (auto [from, to, message] : edits)
    EXPECT_FAILS(tryLoading(editModule(from, to)), MoeInvalidModule, message);
}

TEST(Load, SeesAFileThatWasRewritten) {
  std::string path = testing::TempDir() + std::to_string(getpid()) + ".so";
  MoeModule *before, *after;
  std::ofstream(path) << readModule();
  ASSERT_OK(moeModuleLoad(path.c_str(), &before));
  std::ofstream(path) << editModule("The source", "New source");
  ASSERT_OK(moeModuleLoad(path.c_str(), &after));
  std::filesystem::remove(path);
  EXPECT_STREQ(moeModuleGetInfo(before)->source, "// The source.");
  EXPECT_STREQ(moeModuleGetInfo(after)->source, "// New source.");
  moeModuleDestroy(before);
  moeModuleDestroy(after);
}

TEST(Load, LeavesNothingBehind) {
  size_t descriptors = countEntries("/proc/self/fd");
  for (int i = 100; i < 200; ++i) {
    LoadedModule loaded;
    std::string source = "The sou" + std::to_string(i);
    ASSERT_OK(loaded.load(editModule("The source", source)));
    ASSERT_THAT(moeModuleGetInfo(loaded.module.get())->source,
                testing::HasSubstr(source));
  }
  EXPECT_EQ(countEntries("/proc/self/fd"), descriptors);
}
