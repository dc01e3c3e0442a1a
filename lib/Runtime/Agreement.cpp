// Gathers the ranks' headers, and words what they disagree on.

#include "Agreement.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

using namespace moe::runtime;

struct Agreement::Header {
  /// Tells a header from other bytes, and from that of another version.
  static constexpr uint64_t expectedMark = 0x6d6f652d72616e6b + MOE_ABI_VERSION;

  uint64_t mark = expectedMark;
  Proposal::Purpose purpose;
  MoeStatusCode refusal;
  uint64_t fingerprint;
  /// Of the text that others may fetch: a refusal, or the program's fields.
  uint64_t textBytes;
  int64_t receiveRows;
  Faults faults, lateFaults;
};

/// Room for a few sizes and 256 counts, so that few programs repeat a round.
constexpr size_t initialBodyBytes = 64 + 256 * sizeof(int32_t);

static const char *getName(Proposal::Purpose purpose) {
  constexpr const char *names[] = {
      "a call of a function", "moeFunctionGetReceiveRows",
      "moeCommunicatorSynchronize", "moeCommunicatorTime",
      "moeCommunicatorAgree"};
  return names[purpose];
}

static const char *nameRound(const Proposal &proposal) {
  if (proposal.purpose != Proposal::Call)
    return getName(proposal.purpose);
  return proposal.counts.empty() ? "the agreement on a call"
                                 : "the exchange of counts";
}

/// Compares two values of CollectiveSpec::fields.
static std::string describeDifference(int rank, const std::string &theirs,
                                      const std::string &first) {
  std::vector<std::string> order;
  std::map<std::string, std::array<std::optional<std::string>, 2>> values;
  for (int side = 0; side < 2; ++side) {
    std::istringstream lines(side ? first : theirs);
    for (std::string field, value;
         std::getline(lines, field, '\t') && std::getline(lines, value);) {
      if (!values.contains(field))
        order.push_back(field);
      values[field][side] = value;
    }
  }
  constexpr int mostShown = 4;
  std::string message;
  int shown = 0;
  for (const std::string &field : order) {
    auto &[left, right] = values[field];
    if (left != right && shown++ < mostShown)
      message += concat(message.empty() ? "" : "; ", field, " is ",
                        left.value_or("absent"), " on rank ", rank, " but ",
                        right.value_or("absent"), " on rank 0");
  }
  return message.empty() ? "their tensors are in another order" : message;
}

Agreement::Agreement(Connection &connection, MoeCommunicatorInfo &info)
    : connection(connection), info(info),
      messageBytes(sizeof(Header) + initialBodyBytes) {
  table = std::make_unique<std::byte[]>(info.ranks * messageBytes);
}

Agreement::Header &Agreement::getHeader(int64_t rank) const {
  return *reinterpret_cast<Header *>(&table[rank * messageBytes]);
}

int64_t Agreement::getReceiveRows(int64_t rank) const {
  return getHeader(rank).receiveRows;
}

int64_t Agreement::getRows(int64_t rank, size_t index) const {
  return reinterpret_cast<const int64_t *>(&getHeader(rank) + 1)[index];
}

CountTable Agreement::getCounts() const {
  return {reinterpret_cast<const int32_t *>(&table[countsOffset]),
          messageBytes / sizeof(int32_t)};
}

void Agreement::count(const Proposal &proposal, MoeTraffic sent) {
  if (proposal.purpose != Proposal::Call || info.ranks == 1)
    return;
  info.control.bytes += sent.bytes;
  info.control.messages += sent.messages;
  ++info.hostWaits;
}

void Agreement::gather(const Proposal &proposal, std::string_view text) {
  Header &header = getHeader(info.rank);
  header = {.purpose = proposal.purpose,
            .refusal = proposal.refusal ? proposal.refusal->code : MoeOk,
            .fingerprint = proposal.program ? proposal.program->fingerprint : 0,
            .textBytes = text.size(),
            .receiveRows = proposal.receiveRows,
            .lateFaults = std::exchange(lateFaults, {})};
  std::array<Insert, 2> inserts;
  size_t numInserts = 0;
  if (proposal.faults)
    inserts[numInserts++] = {offsetof(Header, faults), proposal.faults,
                             sizeof(Faults)};
  if (countsOffset + proposal.counts.size_bytes() <= messageBytes) {
    std::ranges::copy(proposal.rows, reinterpret_cast<int64_t *>(&header + 1));
    if (!proposal.counts.empty())
      inserts[numInserts++] = {countsOffset, proposal.counts.data(),
                               proposal.counts.size_bytes()};
  }

  connection.use([&](Transport &transport) {
    transport.gather(nameRound(proposal),
                     {table.get(), info.ranks * messageBytes},
                     {inserts.data(), numInserts}, proposal.stream);
    for (int rank = 0; rank < info.ranks; ++rank)
      if (getHeader(rank).mark != Header::expectedMark)
        fail(MoeCommunicationError, nameRound(proposal), " failed: rank ", rank,
             " sent something else, or has another version of the runtime");
  });
  uint64_t peers = info.ranks - 1;
  count(proposal, {peers * messageBytes, peers});
}

std::string Agreement::fetchText(int owner, const Proposal &proposal,
                                 std::string_view own) {
  std::string text(own);
  text.resize(getHeader(owner).textBytes);
  if (text.empty())
    return text;
  std::vector<MoeMessage> sends, receives;
  if (owner != info.rank)
    receives.push_back({text.data(), text.size(), owner});
  else
    for (int peer = 0; peer < info.ranks; ++peer)
      if (peer != owner)
        sends.push_back({text.data(), text.size(), peer});
  connection.use([&](Transport &transport) {
    transport.exchange({"the exchange of errors", sends, receives});
  });
  count(proposal, countTraffic(sends, info.rank));
  return text;
}

void Agreement::checkHeaders(const Proposal &proposal, std::string_view text) {
  for (int rank = 0; rank < info.ranks; ++rank)
    if (MoeStatusCode code = getHeader(rank).refusal)
      fail(code, "rank ", rank, ": ", fetchText(rank, proposal, text));
  const Header &first = getHeader(0);
  for (int rank = 1; rank < info.ranks; ++rank) {
    const Header &header = getHeader(rank);
    if (header.purpose != first.purpose)
      refuse("the ranks are out of step: rank ", rank, " is in ",
             getName(header.purpose), ", but rank 0 is in ",
             getName(first.purpose));
    if (header.fingerprint != first.fingerprint) {
      std::string theirs = fetchText(rank, proposal, text);
      refuse("the ranks run different programs: ",
             describeDifference(rank, theirs, fetchText(0, proposal, text)));
    }
  }
}

void Agreement::checkFaults(const Proposal &proposal) {
  static constexpr Faults none{};
  if (isAnyRaised(getHeader(info.rank).faults))
    connection.use([&](Transport &transport) {
      transport.write(proposal.faults, std::as_bytes(std::span(none)),
                      proposal.stream);
    });
  for (int rank = 0; rank < info.ranks; ++rank) {
    const Header &header = getHeader(rank);
    if (isAnyRaised(header.lateFaults))
      fail(MoeDataFault, "rank ", rank,
           ", in the previous call: ", describe(header.lateFaults));
    if (isAnyRaised(header.faults))
      fail(MoeDataFault, "rank ", rank, ": ", describe(header.faults));
  }
}

void Agreement::reach(const Proposal &proposal) {
  std::string_view text;
  if (proposal.refusal)
    text = proposal.refusal->message;
  else if (proposal.program)
    text = proposal.program->fields;
  countsOffset = sizeof(Header) + proposal.rows.size_bytes();
  size_t needed = countsOffset + proposal.counts.size_bytes();
  for (;;) {
    gather(proposal, text);
    checkHeaders(proposal, text);
    checkFaults(proposal);
    if (needed <= messageBytes)
      return;
    // All ranks run one program, so they all need the same.
    size_t grown = (needed + alignof(Header) - 1) & -alignof(Header);
    connection.use([&](Transport &) {
      table = std::make_unique<std::byte[]>(info.ranks * grown);
    });
    messageBytes = grown;
  }
}
