// What the runtime's tests share. MODULE_PATH is the module under test.

#ifndef MOE_TEST_RUNTIME_SUPPORT_H
#define MOE_TEST_RUNTIME_SUPPORT_H

#include "moe-c/Runtime.h"

#include <fstream>
#include <gmock/gmock.h>
#include <memory>
#include <sstream>

#define ASSERT_OK(call) ASSERT_EQ(moe::test::take(call).second, "")
#define EXPECT_FAILS(call, code, text)                                         \
  EXPECT_THAT(moe::test::take(call),                                           \
              testing::Pair(code, testing::HasSubstr(text)))

namespace moe::test {

constexpr DLDataType f32{kDLFloat, 32, 1}, i32{kDLInt, 32, 1};

inline std::pair<MoeStatusCode, std::string> take(MoeStatus status) {
  std::pair<MoeStatusCode, std::string> result(moeStatusGetCode(status),
                                               moeStatusGetMessage(status));
  moeStatusDestroy(status);
  return result;
}

inline std::string readModule() {
  std::ostringstream bytes;
  bytes << std::ifstream(MODULE_PATH, std::ios::binary).rdbuf();
  return bytes.str();
}

/// The module, with a change to one of its texts, which have room to grow.
inline std::string editModule(std::string_view from, std::string_view to) {
  std::string bytes = readModule();
  size_t size = bytes.size(), start = bytes.find(from);
  bytes.replace(start, from.size(), to);
  size_t end = bytes.find('\0', start);
  if (bytes.size() > size)
    return bytes.erase(end, bytes.size() - size);
  return bytes.insert(end, size - bytes.size(), '\0');
}

struct LoadedModule {
  MoeStatus load(const std::string &bytes, const char *name = nullptr) {
    MoeModule *loaded;
    MoeStatus status =
        moeModuleLoadFromMemory(bytes.data(), bytes.size(), &loaded);
    module.reset(loaded);
    return status || !name ? status
                           : moeModuleFindFunction(loaded, name, &function);
  }

  std::unique_ptr<MoeModule, void (*)(MoeModule *)> module{nullptr,
                                                           moeModuleDestroy};
  const MoeFunction *function = nullptr;
};

} // namespace moe::test

#endif // MOE_TEST_RUNTIME_SUPPORT_H
