// Reads the variables that torchrun, mpirun and srun set.

#include "Launcher.h"
#include "Error.h"

#include <charconv>
#include <climits>
#include <cstdlib>
#include <cstring>

using namespace moe::runtime;

namespace {
struct Variables {
  Launcher::Kind kind;
  const char *rank, *ranks, *localRank;
};
} // namespace

static int readNumber(const char *name, int least, int most) {
  const char *text = std::getenv(name), *end = text + std::strlen(text);
  int number = 0;
  auto [stop, error] = std::from_chars(text, end, number);
  if (error != std::errc() || stop != end || number < least || number > most)
    refuse(name, " is '", text, "', but must be a number from ", least, " to ",
           most);
  return number;
}

static std::optional<Launcher> read(const Variables &names) {
  if (!std::getenv(names.rank) || !std::getenv(names.ranks))
    return std::nullopt;
  Launcher launcher{.kind = names.kind,
                    .ranks = readNumber(names.ranks, 1, INT_MAX)};
  launcher.rank = readNumber(names.rank, 0, launcher.ranks - 1);
  if (std::getenv(names.localRank))
    launcher.localRank = readNumber(names.localRank, 0, INT_MAX);
  return launcher;
}

std::optional<Launcher> Launcher::find() {
  // Inner ones first. A batch script has SLURM_NTASKS too, but is no step.
  constexpr Variables launchers[] = {
      {Torchrun, "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {Mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_RANK"},
      {Mpirun, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"}};
  std::optional<Launcher> found;
  for (const Variables &names : launchers) {
    std::optional<Launcher> outer = read(names);
    if (!found) {
      found = outer;
      if (found && std::getenv("TORCHELASTIC_RUN_ID"))
        break;
    } else if (outer && found->kind == Torchrun &&
               outer->ranks > found->ranks) {
      found = outer; // A container's variables, which all ranks have inherited.
    } else if (outer && outer->rank == found->rank &&
               outer->ranks == found->ranks) {
      // Scripts often copy the real launcher's numbers to torchrun's names.
      if (found->kind == Torchrun)
        found->kind = outer->kind;
      if (!found->localRank)
        found->localRank = outer->localRank;
    }
  }
  return found;
}
