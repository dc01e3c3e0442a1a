// What the program that started this process says of it in the environment.

#ifndef MOE_RUNTIME_LAUNCHER_H
#define MOE_RUNTIME_LAUNCHER_H

#include <optional>

namespace moe::runtime {

struct Launcher {
  enum Kind { Torchrun, Mpirun, Srun };

  /// The innermost launcher, if there is any. Fails on numbers that are wrong.
  static std::optional<Launcher> find();

  Kind kind;
  int rank, ranks;
  /// This process's number on its host, if the launcher tells it.
  std::optional<int> localRank;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_LAUNCHER_H
