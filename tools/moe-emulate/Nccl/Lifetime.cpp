// NCCL's calls that make, query and end communicators.

#include "Nccl/Groups.h"

#include <climits>
#include <cstring>
#include <set>

namespace moe::emulator::nccl {

namespace {
/// ncclUniqueId.
struct UniqueId {
  enum : uint64_t { Random = 0x72616e646f6d, FromAddress = 0x61646472657373 };
  uint64_t origin, value;
  char rest[112];
};

/// The start of ncclConfig_t.
struct Config {
  static constexpr int unset = INT_MIN;
  size_t size = sizeof(Config);
  unsigned magic = 0, version = 0;
  int blocking = unset, clusterSize = unset, minBlocks = unset,
      maxBlocks = unset;
};
} // namespace

static uint64_t hash(const std::string &text) {
  return std::hash<std::string>()(text);
}

MOE_NCCL_CALL ncclGetUniqueId(UniqueId *id) {
  return serve([&](Driver &) {
    // The address only names the meeting. Nothing connects to it.
    if (const char *address = std::getenv("NCCL_COMM_ID")) {
      if (!std::strchr(address, ':'))
        throw Failure{Result::InvalidArgument,
                      concat("NCCL_COMM_ID is not HOST:PORT, but ", address)};
      required(id) = {UniqueId::FromAddress, hash(address)};
    } else {
      std::random_device random;
      required(id) = {UniqueId::Random, uint64_t(random()) << 32 | random()};
    }
    return Result::Success;
  });
}

/// Checks a configuration, and returns whether it is blocking.
static bool readConfig(const Config *given) {
  Config config;
  if (given) {
    std::memcpy(&config, given, std::min(given->size, sizeof(config)));
    if (config.magic != 0xcafebeef)
      fail(invalidArgument, "the configuration lacks NCCL_CONFIG_INITIALIZER");
  }
  auto check = [](const char *name, int value, int least, int most) {
    if (value != Config::unset && (value < least || value > most))
      fail(invalidArgument, "the configuration's ", name, " cannot be ", value);
  };
  check("blocking", config.blocking, 0, 1);
  check("cgaClusterSize", config.clusterSize, 0, INT_MAX);
  check("maxCTAs", config.maxBlocks, 1, INT_MAX);
  check("minCTAs", config.minBlocks, 1, config.maxBlocks);
  const char *forced = std::getenv("NCCL_COMM_BLOCKING");
  if (forced && (!std::strcmp(forced, "0") || !std::strcmp(forced, "1")))
    return *forced == '1';
  return config.blocking != 0;
}

static void checkId(const UniqueId &id, int rank) {
  static auto &used = *new std::set<std::pair<uint64_t, int>>;
  if (id.origin == UniqueId::Random) {
    if (!used.emplace(id.value, rank).second)
      fail(invalidUsage, "this id has already made a communicator");
  } else if (id.origin != UniqueId::FromAddress) {
    fail(invalidArgument, "the id does not come from ncclGetUniqueId");
  } else if (rank == 0 && !std::getenv("NCCL_COMM_ID")) {
    fail(invalidUsage, "the id is an address, on which rank 0 listens only if "
                       "NCCL_COMM_ID is still set");
  }
}

MOE_NCCL_CALL ncclCommInitRankConfig(void **handle, int ranks, UniqueId id,
                                     int rank, const Config *config) {
  return serve([&](Driver &driver) {
    required(handle) = nullptr;
    if (rank < 0 || rank >= ranks)
      fail(invalidArgument, "there is no rank ", rank, " of ", ranks);
    bool isBlocking = readConfig(config);
    checkId(id, rank);
    driver.initialize();
    Device &device = getContextStack().empty() ? driver.getDevice(0)
                                               : *getContextStack().back();
    device.checkHealth();
    auto communicator =
        Communicator::create(device, id.value, rank, ranks, isBlocking);
    *handle = communicator->handle;
    return settleWithGroup(communicator);
  });
}

MOE_NCCL_CALL ncclCommInitRank(void **handle, int ranks, UniqueId id,
                               int rank) {
  return ncclCommInitRankConfig(handle, ranks, id, rank, nullptr);
}

/// Returns null for NCCL_SPLIT_NOCOLOR. Every peer's choice has arrived.
static Communicator::Pointer makeChild(Communicator &parent, bool isBlocking) {
  constexpr int noColor = -1;
  SplitChoice own = parent.peers[parent.rank].choices.front();
  int rank = 0, ranks = 0;
  for (int peer = 0; peer < parent.ranks; ++peer) {
    auto [color, key] = parent.peers[peer].choices.front();
    parent.peers[peer].choices.pop_front();
    ranks += color == own.color;
    rank += color == own.color &&
            std::pair(key, peer) < std::pair(own.key, parent.rank);
  }
  uint64_t id = hash(concat(parent.id, " ", parent.splits++, " ", own.color));
  return own.color == noColor
             ? nullptr
             : Communicator::create(parent.device, id, rank, ranks, isBlocking);
}

MOE_NCCL_CALL ncclCommSplit(void *handle, int color, int key, void **result,
                            const Config *config) {
  return serve([&](Driver &) {
    Communicator::Pointer owner = Communicator::find(handle);
    Communicator &parent = *owner;
    parent.checkReady();
    required(result) = nullptr;
    bool isBlocking = config ? readConfig(config) : parent.isBlocking;
    parent.broadcast({.kind = Header::Split, .choice = {color, key}});
    parent.start([&parent, result, isBlocking,
                  child = Communicator::Pointer()]() mutable {
      if (!child) {
        for (int peer = 0; peer < parent.ranks; ++peer)
          if (parent.peers[peer].choices.empty())
            return parent.waitFor(peer), false;
        child = makeChild(parent, isBlocking);
      }
      if (child && child->hasJob())
        return false;
      *result = child ? child->handle : nullptr;
      if (child)
        child->checkReady();
      return true;
    });
    // NCCL says success even while a non-blocking parent is in progress.
    Result outcome = settleWithGroup(owner);
    return outcome == Result::InProgress ? Result::Success : outcome;
  });
}

MOE_NCCL_CALL ncclCommGetAsyncError(void *handle, Result *state) {
  return serve([&](Driver &) {
    required(state) = Communicator::find(handle)->poll();
    return Result::Success;
  });
}

static Result query(void *handle, int *result, int (*get)(Communicator &),
                    const char *caller = __builtin_FUNCTION()) {
  auto body = [&](Driver &) {
    Communicator::Pointer communicator = Communicator::find(handle);
    communicator->checkReady();
    required(result) = get(*communicator);
    return Result::Success;
  };
  return serve(body, caller);
}

MOE_NCCL_CALL ncclCommCount(void *handle, int *ranks) {
  return query(handle, ranks, [](Communicator &self) { return self.ranks; });
}

MOE_NCCL_CALL ncclCommUserRank(void *handle, int *rank) {
  return query(handle, rank, [](Communicator &self) { return self.rank; });
}

MOE_NCCL_CALL ncclCommCuDevice(void *handle, int *ordinal) {
  return query(handle, ordinal,
               [](Communicator &self) { return self.device.ordinal; });
}

/// Waits for its own work and graphs, and then for the other processes.
static void startFinalizing(Communicator &self) {
  self.isFinalized = true;
  self.start([&self] {
    if (!self.isIdle())
      return false;
    if (!self.peers[self.rank].hasFinalized)
      self.broadcast({Header::Finalized});
    for (int rank = 0; rank < self.ranks; ++rank)
      if (const Peer &peer = self.peers[rank];
          !peer.hasFinalized && !self.hasGone(rank) && peer.identity &&
          peer.identity->process != getpid())
        return false;
    return true;
  });
}

MOE_NCCL_CALL ncclCommFinalize(void *handle) {
  return serve([&](Driver &) {
    if (!handle)
      return Result::Success;
    Communicator::Pointer communicator = Communicator::find(handle);
    communicator->checkReady();
    if (communicator->isFinalized)
      fail(invalidArgument, "the communicator has already been finalized");
    startFinalizing(*communicator);
    return settleWithGroup(communicator);
  });
}

MOE_NCCL_CALL ncclCommDestroy(void *handle) {
  return serve([&](Driver &) {
    if (!handle)
      return Result::Success;
    Communicator::Pointer communicator = Communicator::find(handle);
    communicator->checkReady();
    if (!communicator->isFinalized) {
      startFinalizing(*communicator);
      communicator->waitForJob();
      communicator->checkReady();
    }
    communicator->close();
    return Result::Success;
  });
}

MOE_NCCL_CALL ncclCommAbort(void *handle) {
  return serve([&](Driver &driver) {
    if (!handle)
      return Result::Success;
    Communicator::Pointer communicator = Communicator::find(handle);
    if (communicator->waitingThreads)
      driver.report("ncclCommAbort: another thread is in a call on this "
                    "communicator");
    communicator->close();
    return Result::Success;
  });
}

} // namespace moe::emulator::nccl
