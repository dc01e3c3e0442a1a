// Gives every rank its GPU and the same NCCL id.

#include "NcclJoin.h"
#include "HostTransport.h"
#include "Launcher.h"
#include "NcclTransport.h"

#include <charconv>
#include <cstdlib>

using namespace moe::runtime;

/// With this set to host:port, ncclGetUniqueId gives that address on every
/// rank, and rank 0 listens there when it joins.
constexpr const char *addressVariable = "NCCL_COMM_ID";

/// Empty if it is not set.
static std::string_view findVariable(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

static std::string_view requireVariable(const char *name) {
  if (findVariable(name).empty())
    refuse("the ranks cannot find each other: set ", name, ", or set ",
           addressVariable, " to a host:port that rank 0 can listen on");
  return findVariable(name);
}

static uint32_t requireNumber(const char *name) {
  std::string_view text = requireVariable(name);
  uint32_t number = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end())
    refuse(name, " is '", text, "', but must be a number");
  return number;
}

/// Gives "gpu03-a1" for Slurm's "gpu[03-05,07]-a[1,2],other".
static std::string getFirstHost(std::string_view list) {
  std::string host;
  bool isInRange = false, isPastFirst = false;
  for (char letter : list) {
    if (letter == '[' || letter == ']') {
      isInRange = letter == '[';
      isPastFirst = false;
    } else if (isInRange && (letter == ',' || letter == '-')) {
      isPastFirst = true;
    } else if (letter == ',') {
      break;
    } else if (!isPastFirst) {
      host += letter;
    }
  }
  return host;
}

/// With --mpi=pmi2, srun also sets the variables of an mpirun.
static bool isSlurmStep(const Launcher &launcher) {
  return launcher.kind != Launcher::Torchrun &&
         findVariable("SLURM_STEP_NUM_TASKS") == concat(launcher.ranks);
}

static std::string findHost(const Launcher &launcher) {
  bool isSlurm = isSlurmStep(launcher);
  if (isSlurm ? findVariable("SLURM_STEP_NUM_NODES") == "1"
              : findVariable("LOCAL_WORLD_SIZE") == concat(launcher.ranks))
    return "127.0.0.1";
  if (isSlurm && findVariable("MASTER_ADDR").empty())
    return getFirstHost(requireVariable("SLURM_STEP_NODELIST"));
  std::string_view host = requireVariable("MASTER_ADDR");
  bool isBareIPv6 = host.find(':') != host.npos && host.front() != '[';
  return isBareIPv6 ? concat("[", host, "]") : concat(host);
}

/// One below those that Linux hands out by itself.
static uint32_t findPort(const Launcher &launcher) {
  if (isSlurmStep(launcher) && findVariable("MASTER_PORT").empty())
    return 10000 + (requireNumber("SLURM_JOB_ID") * 97 +
                    requireNumber("SLURM_STEP_ID")) %
                       10000;
  // PyTorch's store has that port, and the next job's often has its neighbour.
  uint32_t taken = requireNumber("MASTER_PORT");
  return (taken / 10000 == 1 ? 20000 : 10000) + taken % 10000;
}

namespace {
/// NCCL would also apply the variable to the caller's later communicators.
struct TemporaryAddress {
  explicit TemporaryAddress(const std::string &address) {
    setenv(addressVariable, address.c_str(), /*replace=*/1);
  }
  TemporaryAddress(const TemporaryAddress &) = delete;
  TemporaryAddress &operator=(const TemporaryAddress &) = delete;
  ~TemporaryAddress() { unsetenv(addressVariable); }
};
} // namespace

static nccl::UniqueId makeId() {
  nccl::UniqueId id;
  nccl::check(nccl::getLibrary().getUniqueId(&id), "making an id");
  return id;
}

static nccl::UniqueId shareIdOverMpi(double timeout) {
  HostTransport mpi(createLaunchedWire(timeout), timeout);
  nccl::UniqueId id{};
  std::vector<MoeMessage> sends, receives;
  if (mpi.rank == 0) {
    id = makeId();
    for (int peer = 1; peer < mpi.ranks; ++peer)
      sends.push_back({&id, sizeof(id), peer});
  } else {
    receives.push_back({&id, sizeof(id), 0});
  }
  try {
    mpi.exchange({"sharing NCCL's id", sends, receives});
  } catch (...) {
    mpi.abort();
    throw;
  }
  return id;
}

static NcclComm join(const Launcher &launcher, const NcclPlace &place,
                     double timeout) {
  if (place.ranks == 1 || !findVariable(addressVariable).empty())
    return {place, makeId(), timeout};
  if (launcher.kind == Launcher::Mpirun &&
      !findVariable("OMPI_COMM_WORLD_RANK").empty())
    return {place, shareIdOverMpi(timeout), timeout};
  std::string address = concat(findHost(launcher), ":", findPort(launcher));
  TemporaryAddress variable(address);
  try {
    return {place, makeId(), timeout};
  } catch (MoeError &error) {
    error.message += concat(" (they meet at ", address, ", unless ",
                            addressVariable, " gives another host:port)");
    throw;
  }
}

std::unique_ptr<Transport> moe::runtime::joinOverNccl(double timeout) {
  Launcher launcher =
      Launcher::find().value_or(Launcher{.rank = 0, .ranks = 1});
  // A launcher may show each rank only its own GPUs. If two ranks do come to
  // share one, NCCL says so.
  int gpu = launcher.localRank.value_or(launcher.rank) % CudaDevice::count();
  nccl::getLibrary(); // Fails before any rank waits for another.
  CudaDevice::Scope scope(CudaDevice::get(gpu));
  return NcclTransport::create(
      join(launcher, {launcher.rank, launcher.ranks, gpu}, timeout));
}

std::unique_ptr<Transport> moe::runtime::joinRanksOfNccl(void *comm,
                                                         double timeout) {
  const nccl::Library &library = nccl::getLibrary();
  constexpr std::string_view work = "reading the caller's communicator";
  NcclPlace place{};
  nccl::check(library.getRank(comm, &place.rank), work);
  nccl::check(library.countRanks(comm, &place.ranks), work);
  nccl::check(library.getDevice(comm, &place.gpu), work);
  CudaDevice::Scope scope(CudaDevice::get(place.gpu));
  return NcclTransport::create({place, comm, timeout});
}
