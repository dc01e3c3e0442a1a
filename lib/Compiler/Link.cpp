// Runs lld inside the process.

#include "Link.h"

#include "lld/Common/Driver.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"

#include <mutex>
#include <pthread.h>

LLD_HAS_DRIVER(elf)

using namespace llvm;

namespace {
/// lld resets and parses LLVM's command-line options, which belong to the
/// program that hosts the compiler. While this lives, lld sees none.
class HiddenOptions {
public:
  HiddenOptions() { exchange(); }
  ~HiddenOptions() { exchange(); }

private:
  void exchange() {
    cl::SubCommand &top = cl::SubCommand::getTopLevel();
    std::swap(top.OptionsMap, held.OptionsMap);
    std::swap(top.PositionalOpts, held.PositionalOpts);
    std::swap(top.SinkOpts, held.SinkOpts);
    std::swap(top.ConsumeAfterOpt, held.ConsumeAfterOpt);
  }

  cl::SubCommand held;
};
} // namespace

/// lld frees its input sections only when the thread that read them ends.
static void runOnOwnThread(function_ref<void()> work) {
  auto start = [](void *work) -> void * {
    (*static_cast<function_ref<void()> *>(work))();
    return nullptr;
  };
  pthread_t thread;
  if (pthread_create(&thread, nullptr, start, &work))
    return work();
  pthread_join(thread, nullptr);
}

Expected<std::string> moe::linkSharedObject(StringRef object) {
  SmallString<128> input, output;
  std::error_code error = sys::fs::createTemporaryFile("moe", "o", input);
  FileRemover removeInput(input, !error);
  if (!error)
    error = sys::fs::createTemporaryFile("moe", "so", output);
  FileRemover removeOutput(output, !error);
  if (error)
    return createStringError("cannot create a temporary file: " +
                             error.message());
  if (Error failure = writeToOutput(input, [&](raw_ostream &stream) {
        stream << object;
        return Error::success();
      }))
    return failure;

  // lld keeps its state in globals.
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  HiddenOptions hidden;
  std::string log;
  raw_string_ostream logStream(log);
  int status = 0;
  runOnOwnThread([&] {
    status = lld::lldMain({"ld.lld", "--shared", "-Bsymbolic", "--threads=1",
                           input.c_str(), "-o", output.c_str()},
                          logStream, logStream, {{lld::Gnu, &lld::elf::link}})
                 .retCode;
  });
  if (status != 0)
    return createStringError("linking failed: " + log);
  ErrorOr<std::unique_ptr<MemoryBuffer>> linked = MemoryBuffer::getFile(output);
  if (!linked)
    return createFileError(output, linked.getError());
  return (*linked)->getBuffer().str();
}
