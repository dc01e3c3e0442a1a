// moe-ceilings: prints a device's arithmetic and memory ceilings.

#include "Ceilings.h"

#include <getopt.h>
#include <sched.h>

#include <charconv>
#include <iomanip>
#include <iostream>
#include <stdexcept>

using namespace moe::bench;

namespace {

constexpr const char *usage = R"(Usage: moe-ceilings [OPTION]...
Measures the best multiply-add rates and read bandwidth of this machine.

  --target cpu|cuda  the device to measure (default: cpu)
  --threads N        CPU threads (default: one for each available CPU)
  --json             print one JSON object
  --print-ptx ARCH   print the kernels for sm_80 or sm_90a, and measure nothing
  --smoke-test       do almost no work; the rates printed mean nothing
)";

struct Options {
  std::string target = "cpu", printedArch;
  int threads = 0;
  Effort effort;
  bool json = false, help = false;
};

int parseThreads(const std::string &text) {
  int threads = 0;
  const char *end = text.data() + text.size();
  if (std::from_chars(text.data(), end, threads).ptr != end || threads < 1 ||
      threads > CPU_SETSIZE)
    throw std::runtime_error("--threads must be from 1 to " +
                             std::to_string(CPU_SETSIZE) + ", not '" + text +
                             "'");
  return threads;
}

Options parseOptions(int argc, char **argv) {
  enum Name { Target, Threads, Json, PrintPtx, SmokeTest, Help };
  const option known[] = {{"target", required_argument, nullptr, Target},
                          {"threads", required_argument, nullptr, Threads},
                          {"json", no_argument, nullptr, Json},
                          {"print-ptx", required_argument, nullptr, PrintPtx},
                          {"smoke-test", no_argument, nullptr, SmokeTest},
                          {"help", no_argument, nullptr, Help},
                          {}};
  Options options;
  for (int name; (name = getopt_long(argc, argv, "", known, nullptr)) != -1;) {
    switch (name) {
    case Target:
      options.target = optarg;
      break;
    case Threads:
      options.threads = parseThreads(optarg);
      break;
    case Json:
      options.json = true;
      break;
    case PrintPtx:
      options.printedArch = optarg;
      if (options.printedArch != "sm_80" && options.printedArch != "sm_90a")
        throw std::runtime_error("--print-ptx must be sm_80 or sm_90a, not '" +
                                 options.printedArch + "'");
      break;
    case SmokeTest:
      options.effort = {.readBytes = 1 << 16,
                        .loopSteps = 1,
                        .trials = 1,
                        .sustainedSeconds = 0};
      break;
    case Help:
      options.help = true;
      break;
    default: // getopt_long has named the option.
      throw std::runtime_error("see --help for the options");
    }
  }
  if (optind < argc)
    throw std::runtime_error("unexpected argument '" +
                             std::string(argv[optind]) + "'");
  return options;
}

Ceilings measure(const Options &options) {
  if (options.target == "cpu")
    return measureCPU(options.effort, options.threads);
  if (options.target == "cuda")
    return measureCUDA(options.effort);
  throw std::runtime_error("--target must be cpu or cuda, not '" +
                           options.target + "'");
}

double giga(const Rate &rate) { return rate.perSecond / 1e9; }

void printJson(const Ceilings &ceilings) {
  auto printRate = [](const char *name, const char *unit, const Rate &rate) {
    std::cout << ", \"" << name << '_' << unit << "\": " << giga(rate) << ", \""
              << name << "_method\": " << std::quoted(rate.method);
  };
  std::cout << R"({"version": 1, "device": )" << std::quoted(ceilings.device)
            << R"(, "threads": )" << ceilings.threads
            << R"(, "bf16_instructions": )" << std::boolalpha
            << ceilings.hasBf16Instructions;
  printRate("f32", "gflops", ceilings.f32);
  printRate("bf16", "gflops", ceilings.bf16);
  printRate("read", "gbps", ceilings.read);
  std::cout << "}\n";
}

void printText(const Ceilings &ceilings) {
  auto printRate = [](const char *name, const char *unit, const Rate &rate) {
    std::cout << name << std::setw(10) << giga(rate) << ' ' << unit << "  "
              << rate.method << '\n';
  };
  std::cout << std::fixed << std::setprecision(1) << ceilings.device;
  if (ceilings.threads)
    std::cout << ", " << ceilings.threads
              << (ceilings.threads == 1 ? " thread" : " threads");
  std::cout << '\n';
  printRate("f32 ", "GFLOP/s", ceilings.f32);
  printRate("bf16", "GFLOP/s", ceilings.bf16);
  printRate("read", "GB/s   ", ceilings.read);
}

} // namespace

int main(int argc, char **argv) try {
  Options options = parseOptions(argc, argv);
  if (options.help)
    std::cout << usage;
  else if (!options.printedArch.empty())
    std::cout << ceilingKernels(options.printedArch == "sm_90a");
  else
    (options.json ? printJson : printText)(measure(options));
  return 0;
} catch (const std::exception &error) {
  std::cerr << "moe-ceilings: error: " << error.what() << '\n';
  return 1;
}
