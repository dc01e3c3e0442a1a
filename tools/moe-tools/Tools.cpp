// Chooses a tool by its name.

#include "Tools.h"
#include "../../lib/CAPI/Signals.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/WithColor.h"

namespace moe {
int compileMain(int argc, char **argv);
int importMain(int argc, char **argv);
int optMain(int argc, char **argv);
int runMain(int argc, char **argv);
} // namespace moe

int moeRunTool(int argc, char **argv) {
  moe::allowsSignalHandlers = true;
  llvm::StringRef name = llvm::sys::path::filename(argv[0]);
  if (auto *tool = llvm::StringSwitch<int (*)(int, char **)>(name)
                       .Case("moe-compile", moe::compileMain)
                       .Case("moe-import", moe::importMain)
                       .Case("moe-opt", moe::optMain)
                       .Case("moe-run", moe::runMain)
                       .Default(nullptr))
    return tool(argc, argv);
  llvm::WithColor::error(llvm::errs(), name)
      << "run this through a link with the name of a tool, such as moe-run\n";
  return 1;
}
