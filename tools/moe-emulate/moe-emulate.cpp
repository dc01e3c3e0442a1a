// Runs a command with the emulated CUDA driver and NCCL on its library path,
// and fails if they saw a fault.

#include "Error.h"
#include "Settings.h"

#include <charconv>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

using namespace moe::emulator;
namespace fs = std::filesystem;

static constexpr const char *usage =
    R"(usage: moe-emulate [OPTION...] COMMAND...
Runs COMMAND on emulated NVIDIA GPUs.

  --arch NAME          sm_80 (the default), sm_86, sm_89 or sm_90a
  --gpus N             how many there are; the default is 1
  --multiprocessors N  replaces the architecture's count
  --completion WHEN    of asynchronous work: early, late or mixed (the default)
  --seed N             chooses the order of blocks, warps and asynchronous work
  --step-limit N       instructions after which a warp counts as hung
  --trace FILE         logs each launch, copy and synchronisation
)";

using Options = std::map<std::string, std::string>;

template <typename... Parts>
[[noreturn]] static void refuse(Parts... parts) {
  throw std::runtime_error(concat(parts...));
}

/// Reads the options and leaves `arguments` at the command.
static Options parseOptions(char **&arguments) {
  Options options = {{"--arch", "sm_80"},
                     {"--multiprocessors", ""},
                     {"--completion", "mixed"},
                     {"--seed", "0"},
                     {"--step-limit", "200000000"},
                     {"--trace", ""},
                     {"--gpus", ""}};
  while (*arguments && **arguments == '-') {
    std::string argument = *arguments++;
    if (argument == "--")
      break;
    size_t equals = argument.find('=');
    auto option = options.find(argument.substr(0, equals));
    if (option == options.end())
      refuse("unknown option '", argument, "'");
    if (equals != std::string::npos)
      option->second = argument.substr(equals + 1);
    else if (*arguments)
      option->second = *arguments++;
    else
      refuse(argument, " needs a value");
  }
  if (!*arguments)
    refuse("no command given; see --help");
  return options;
}

static void exportNumber(const char *variable, const Options &options,
                         const char *name, uint64_t least = 0,
                         uint64_t most = UINT64_MAX) {
  const std::string &text = options.at(name);
  uint64_t value = 0;
  auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end)
    refuse(name, " needs a non-negative integer, not '", text, "'");
  if (value < least || value > most)
    refuse(name, " must be from ", least, " to ", most, ", not ", value);
  setenv(variable, text.c_str(), 1);
}

static void exportOptions(Options options) {
  const std::string &arch = options.at("--arch"), trace = options.at("--trace");
  const Architecture *architecture = findArchitecture(arch);
  if (!architecture)
    refuse("unknown architecture '", arch, "'; see --help");
  setenv(archVariable, arch.c_str(), 1);
  const std::string &completion = options.at("--completion");
  if (!findCompletion(completion))
    refuse("--completion is early, late or mixed, not '", completion, "'");
  setenv(completionVariable, completion.c_str(), 1);
  if (std::string &count = options.at("--multiprocessors"); count.empty())
    count = std::to_string(architecture->multiprocessors);
  exportNumber(multiprocessorsVariable, options, "--multiprocessors", 1, 1024);
  if (std::string &gpus = options.at("--gpus"); gpus.empty()) {
    gpus = "1";
    unsetenv(visibleGpusVariable); // It was meant for the machine's own GPUs.
  }
  exportNumber(gpusVariable, options, "--gpus", 1, maxGpus);
  exportNumber(seedVariable, options, "--seed");
  exportNumber(stepLimitVariable, options, "--step-limit");
  if (!trace.empty() && !std::ofstream(trace))
    refuse("cannot write '", trace, "': ", std::strerror(errno));
  setenv(traceVariable, trace.empty() ? "" : fs::absolute(trace).c_str(), 1);
}

static void exportLibraryPath() {
  fs::path prefix = fs::canonical("/proc/self/exe").parent_path().parent_path();
  fs::path driver = prefix / "lib" / "moe-emulate" / "libcuda.so.1";
  if (!fs::exists(driver))
    refuse("the emulated driver ", driver, " is missing");
  std::string path = driver.parent_path();
  if (const char *rest = getenv("LD_LIBRARY_PATH"); rest && *rest)
    path += concat(":", rest);
  setenv("LD_LIBRARY_PATH", path.c_str(), 1);
}

static pid_t child;

/// Returns the command's exit status as a shell would.
static int runCommand(char **command) {
  if (int error =
          posix_spawnp(&child, *command, nullptr, nullptr, command, environ))
    refuse("cannot run '", *command, "': ", std::strerror(error));
  for (int number : {SIGHUP, SIGINT, SIGTERM})
    std::signal(number, [](int received) { kill(child, received); });
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

int main(int argc, char **argv) try {
  char **command = argv + 1;
  if (*command && std::string_view(*command) == "--help") {
    std::cout << usage;
    return 0;
  }
  exportOptions(parseOptions(command));
  exportLibraryPath();
  // Reached by name, since descendants may close inherited descriptors.
  int faults = memfd_create("faults", MFD_CLOEXEC);
  setenv(faultsVariable, concat("/proc/", getpid(), "/fd/", faults).c_str(), 1);

  int status = runCommand(command);
  if (status == 0 && lseek(faults, 0, SEEK_END) != 0)
    refuse("the command succeeded, but the emulated GPU reported a fault");
  return status;
} catch (const std::exception &error) {
  std::cerr << "moe-emulate: error: " << error.what() << "\n";
  return 1;
}
