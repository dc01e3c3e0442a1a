// Keeps the ranks in step, and ends them together.

#include "Team.h"

#include "moe/Driver/Diagnostics.h"
#include "moe/Driver/IRFile.h"

#include "moe/Checkpoint/Files.h"

#include <future>
#include <thread>

using namespace llvm;
using namespace moe;

Team &Team::getAlone() {
  static Team alone;
  return alone;
}

Expected<bool> Team::isLaunched() {
  int rank, ranks;
  if (Error error = toError(moeGetLaunchedRanks(&rank, &ranks)))
    return error;
  return ranks > 1;
}

const MoeCommunicatorInfo &Team::getInfo() const {
  static constexpr MoeCommunicatorInfo alone{.ranks = 1, .device = hostDevice};
  return communicator ? *moeCommunicatorGetInfo(getCommunicator()) : alone;
}

Error Team::join(DLDeviceType deviceType, double timeout) {
  MoeCommunicator *created;
  if (Error error =
          toError(moeCommunicatorCreate(deviceType, timeout, &created)))
    return error;
  communicator.reset(created);
  timeoutSeconds = timeout;
  if (!isRoot())
    divertedDiagnostics = &heldDiagnostics;
  return Error::success();
}

Error Team::agreeOn(const char *error) {
  if (!communicator)
    return Error::success();
  MoeStatus status = moeCommunicatorAgree(getCommunicator(), error);
  isBroken |= moeStatusGetCode(status) == MoeCommunicationError;
  return toError(status);
}

int Team::finish(Error error) {
  if (!communicator)
    return reportAndGetStatus("moe-run", std::move(error));
  bool hasFailed = bool(error);
  std::string own = toString(std::move(error));
  std::string told = StringRef(own + "\n" + heldText).rtrim().str();
  Error first = agreeOn(hasFailed ? told.c_str() : nullptr);
  divertedDiagnostics = nullptr;
  if (!first)
    return 0;
  std::string message = toString(std::move(first));
  if (hasFailed)
    message = own;
  if (isBroken && !StringRef(message).starts_with("rank "))
    message = formatv("rank {0}: {1}", getRank(), message);
  if (isRoot() || isBroken)
    reportAndGetStatus("moe-run", makeError("{0}", message));
  outs().flush();
  // A launcher kills the root as soon as another rank has ended, so all wait
  // until it has got here too.
  while (!isBroken && errorToBool(agree())) {
  }
  return 1;
}

Error Team::exchange(ArrayRef<MoeMessage> sends,
                     ArrayRef<MoeMessage> receives) {
  if (!communicator)
    return Error::success();
  if (Error error = agree())
    return error;
  return toError(moeCommunicatorExchange(getCommunicator(), sends.data(),
                                         sends.size(), receives.data(),
                                         receives.size()));
}

Error Team::shareBytes(void *table, size_t rowBytes) {
  auto getRow = [&](int rank) {
    return static_cast<char *>(table) + rank * rowBytes;
  };
  SmallVector<MoeMessage> sends, receives;
  for (int peer = 0; peer < getSize(); ++peer) {
    if (peer == getRank())
      continue;
    sends.push_back({getRow(getRank()), rowBytes, peer});
    receives.push_back({getRow(peer), rowBytes, peer});
  }
  return exchange(sends, receives);
}

Error Team::gather(StringRef own, function_ref<Error(int, StringRef)> take) {
  Expected<std::vector<size_t>> sizes = share(own.size());
  if (!sizes)
    return sizes.takeError();
  if (!isRoot())
    return exchange(MoeMessage{const_cast<char *>(own.data()), own.size(), 0},
                    {});

  Tensor buffer(hostDevice, DType::U8, sum_of(drop_begin(*sizes)));
  if (Error error = allocateAll(&buffer))
    return error;
  SmallVector<MoeMessage> receives;
  char *next = buffer.getData();
  for (int peer = 1; peer < getSize(); next += (*sizes)[peer++])
    receives.push_back({next, (*sizes)[peer], peer});
  if (Error error = exchange({}, receives))
    return error;
  if (Error error = take(0, own))
    return error;
  for (const MoeMessage &message : receives)
    if (Error error = take(message.peer,
                           {static_cast<char *>(message.data), message.bytes}))
      return error;
  return Error::success();
}

Error Team::runOnRoot(function_ref<Error()> work) {
  if (!communicator)
    return work();
  std::future<std::string> failure;
  if (isRoot())
    failure = std::async(std::launch::async, [&] { return toString(work()); });
  // The others sleep between these calls, in which they might spin.
  std::chrono::duration<double> pause(std::min(0.05, timeoutSeconds / 10));
  for (bool isDone = false; !isDone;) {
    if (isRoot())
      isDone = failure.wait_for(pause) == std::future_status::ready;
    else
      std::this_thread::sleep_for(pause);
    Expected<std::vector<char>> answers = share<char>(isDone);
    if (!answers)
      return answers.takeError();
    isDone = answers->front();
  }
  std::string message = isRoot() ? failure.get() : "";
  return message.empty() ? Error::success() : makeError("{0}", message);
}
