// Calls on several ranks, which are threads here.

#include "RankCall.h"
#include "ThreadRanks.h"

#include <cmath>
#include <latch>

using namespace moe::test;
using testing::ElementsAre;

namespace {
class Ranks : public testing::Test, public ThreadRanks {
protected:
  /// Has two ranks visit each other after `spoil`, and expects both to fail
  /// before any payload moves, and then to succeed at a call that is sound.
  void expectRefusal(MoeStatusCode code, const std::string &text,
                     const std::function<void(RankCall &)> &spoil,
                     const std::string &module = readModule()) {
    run(2, [&](MoeCommunicator *communicator, int rank) {
      RankCall spoilt(communicator, "visit", rank ? module : readModule());
      spoilt.route({1, 2, 3, 4});
      if (rank == 1)
        spoil(spoilt);
      EXPECT_FAILS(spoilt.run(), code, text);
      EXPECT_EQ(moeCommunicatorGetInfo(communicator)->payload.messages, 0u);
      expectUsable(communicator);
    });
  }

  void expectDifference(std::string_view from, std::string_view to,
                        const std::string &text) {
    expectRefusal(
        MoeInvalidArgument, "the ranks run different programs: " + text,
        [](RankCall &) {}, editModule(from, to));
  }

  static void expectUsable(MoeCommunicator *communicator) {
    RankCall call(communicator, "visit");
    Values expected = call.route({2, 0, 1, 3});
    ASSERT_OK(call.run());
    EXPECT_EQ(call.y, expected);
  }
};
} // namespace

TEST(RanksModule, DescribesItsGridAndPlacements) {
  LoadedModule loaded;
  ASSERT_OK(loaded.load(readModule(), "visit"));
  EXPECT_THAT(moeModuleGetInfo(loaded.module.get())->grid,
              testing::FieldsAre(2, 1, 0));
  const MoeTensorInfo *arguments =
      moeFunctionGetInfo(loaded.function)->arguments;
  EXPECT_THAT(arguments[0].placement,
              testing::FieldsAre(MoeHoldsWhole, -1, -1, 1));
  EXPECT_THAT(arguments[1].placement,
              testing::FieldsAre(MoeHoldsTokens, -1, -1, 1));
  EXPECT_THAT(arguments[2].placement,
              testing::FieldsAre(MoeHoldsWhole, 0, -1, 1));
  EXPECT_FAILS(loaded.load(editModule("\"tokens\"}", "\"some\"}")),
               MoeInvalidModule, "a placement's kind is 'some'");
  EXPECT_FAILS(loaded.load(editModule("\"chunks\": 2", "\"chunks\": 0")),
               MoeInvalidModule, "'chunks' is 0");
}

TEST(RanksModule, NeedsACommunicator) {
  EXPECT_FAILS(RankCall(nullptr, "visit").run(), MoeInvalidArgument,
               "the call needs a 'communicator'");
}

TEST_F(Ranks, ExchangeAnyNumbersOfTokens) {
  const Values cases[][2] = {{{1, 2, 3, 4}, {5, 0, 0, 2}},
                             {{0, 0, 0, 0}, {1, 2, 3, 1}},
                             {{3, 1, 0, 0}, {2, 2, 0, 0}},
                             {{0, 0, 0, 0}, {0, 0, 0, 0}}};
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    for (const auto &counts : cases) {
      Values expected = call.route(counts[rank]);
      ASSERT_OK(moeFunctionGetReceiveRows(call.loaded.function, call.prepare(),
                                          &call.receiveRows));
      EXPECT_EQ(call.receiveRows,
                std::reduce(counts[0].begin(), counts[0].end()) +
                    std::reduce(counts[1].begin(), counts[1].end()));
      ASSERT_OK(call.run());
      EXPECT_EQ(call.y, expected);
    }
    EXPECT_EQ(moeCommunicatorGetInfo(communicator)->hostWaits,
              std::size(cases));
  });
}

TEST_F(Ranks, CountTheirTraffic) {
  std::atomic<uint64_t> total = 0;
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    call.route(rank ? Values{5, 0, 0, 2} : Values{1, 2, 3, 4});
    ASSERT_OK(call.run());
    const MoeCommunicatorInfo &info = *moeCommunicatorGetInfo(communicator);
    EXPECT_EQ(info.payload.bytes, (7 + 5) * sizeof(int32_t));
    EXPECT_EQ(info.control.messages, 1u);
    total += info.payload.bytes + info.control.bytes;
  });
  EXPECT_EQ(total, copiedBytes);
}

TEST_F(Ranks, FormPairsWithinALargerCommunicator) {
  run(4, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit",
                  editModule("\"expert\": 2", "\"expert\": 4"));
    Values expected = call.route({rank, 2, 1, 3 - rank});
    ASSERT_OK(call.run());
    EXPECT_EQ(call.y, expected);
    EXPECT_FAILS(RankCall(communicator, "visit").run(), MoeInvalidArgument,
                 "the module is for 2 ranks, but the communicator has 4");
  });
}

TEST_F(Ranks, RepeatOneRoundForManyExperts) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit",
                  editModule("\"experts\": 2", "\"experts\": 301"));
    call.receiveRows = 2000;
    Values expected = call.route(Values(602, 1 + rank));
    for (uint64_t waits : {2, 3}) {
      ASSERT_OK(call.run());
      EXPECT_EQ(call.y, expected);
      EXPECT_EQ(moeCommunicatorGetInfo(communicator)->hostWaits, waits);
    }
    expectUsable(communicator);
  });
}

TEST_F(Ranks, ExchangeAFixedSizeAndSum) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall swap(communicator, "swap"), sum(communicator, "sum");
    swap.x = sum.x = countFrom(10 * rank, 4);
    ASSERT_OK(swap.run());
    EXPECT_EQ(swap.y, (rank ? Values{2, 3, 12, 13} : Values{0, 1, 10, 11}));
    ASSERT_OK(sum.run());
    EXPECT_THAT(sum.y, ElementsAre(10, 12, 14, 16));

    sum.x.resize(4 + rank);
    EXPECT_FAILS(sum.run(), MoeInvalidArgument,
                 "5 rows on rank 1 and 4 on rank 0, as argument 'x' differs");
    swap.x.resize(4 + rank);
    EXPECT_FAILS(swap.run(), MoeInvalidArgument, "rank 1: argument 'x'");
    expectUsable(communicator);
  });
}

TEST_F(Ranks, MoveMessagesWhileKernelsRun) {
  run(2, [&](MoeCommunicator *communicator, int) {
    RankCall call(communicator, "visit");
    Values expected = call.route({4, 4, 4, 4});
    call.at(AfterDispatchStarts, [&](MoeAbiCall &) {
      const MoeCommunicatorInfo &info = *moeCommunicatorGetInfo(communicator);
      EXPECT_TRUE(awaitCopied(2 * (info.control.bytes + 8 * sizeof(int32_t))));
    });
    ASSERT_OK(call.run());
    EXPECT_EQ(call.y, expected);
  });
}

TEST_F(Ranks, TraceStagesAndGroups) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    Values expected = call.route({1, 2, 3, 4});
    struct Seen {
      std::map<std::string, std::vector<MoeEvent>> events;
      Values counts;
      uint64_t bytes = 0;
    } seen;
    ASSERT_OK(moeFunctionTrace(
        call.loaded.function, call.prepare(),
        [](void *context, const MoeEvent *event) {
          auto &seen = *static_cast<Seen *>(context);
          EXPECT_TRUE(0 <= event->start && event->start <= event->end);
          seen.events[event->name + std::to_string(event->track)].push_back(
              *event);
          seen.bytes += event->bytes;
          if (event->counts)
            seen.counts.assign(event->counts, event->counts + event->numCounts);
        },
        &seen));
    EXPECT_EQ(call.y, expected);
    EXPECT_EQ(seen.counts, (rank ? Values{6, 8} : Values{2, 4}));
    EXPECT_EQ(seen.bytes, moeCommunicatorGetInfo(communicator)->payload.bytes);
    for (int chunk = 0; chunk < 2; ++chunk) {
      const MoeEvent &stage = seen.events["experts0"].at(chunk);
      EXPECT_LE(seen.events["dispatch1"].at(chunk).end, stage.start);
      EXPECT_LE(stage.end, seen.events["combine2"].at(chunk).start);
    }
  });
}

TEST_F(Ranks, NameTheFieldThatDiffers) {
  expectDifference("\"top_k\": \"2\"", "\"top_k\": \"4\"",
                   "'top_k' is 4 on rank 1 but 2 on rank 0");
  expectDifference("\"expert\": 2, \"tensor\": 1",
                   "\"expert\": 1, \"tensor\": 2",
                   "the grid is 1 x 2 on rank 1 but 2 x 1 on rank 0");
  expectDifference("\"expert_axis\"", "\"tensor_axis\"",
                   "the placement of argument 'counts' is <whole, tensor_axis "
                   "= 0> on rank 1 but <whole, expert_axis = 0> on rank 0");
  expectDifference("\"shape\": [-1], \"max_rows\": 10000,", "\"shape\": [4],",
                   "the shape of argument 'counts' is [4] on rank 1 but [?]");
  expectDifference("\"aa\"", "\"ab\"", "the program's hash is ab on rank 1");
  expectRefusal(
      MoeInvalidArgument, "the type of argument 'x' is f32 on rank 1 but i32",
      [](RankCall &call) { call.xType = f32; },
      editModule("\"x\", \"dtype\": \"i32\"", "\"x\", \"dtype\": \"f32\""));
  // More counts than the first round has room for.
  expectRefusal(
      MoeInvalidArgument, "the list of exchanges is",
      [](RankCall &call) { call.counts.resize(1000); },
      editModule("\"experts\": 2", "\"experts\": 500"));
}

TEST_F(Ranks, NoticeAnotherFunctionOrCollective) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, rank ? "sum" : "visit");
    call.route({1, 1, 1, 1});
    EXPECT_FAILS(call.run(), MoeInvalidArgument,
                 "the function is 'sum' on rank 1 but 'visit' on rank 0");
    EXPECT_FAILS(rank ? moeCommunicatorAgree(communicator, nullptr)
                      : call.run(),
                 MoeInvalidArgument, "rank 1 is in moeCommunicatorAgree");
    EXPECT_FAILS(rank ? moeCommunicatorAgree(communicator, "no disk")
                      : call.run(),
                 MoeInvalidArgument, "rank 1: no disk");
    expectUsable(communicator);
  });
}

TEST_F(Ranks, ForwardARefusal) {
  expectRefusal(MoeInvalidArgument, "rank 1: the workspace has 3 bytes",
                [](RankCall &call) { call.workspaceBytes = 3; });
  expectRefusal(MoeInvalidArgument, "rank 1: 'receiveRows' is -1",
                [](RankCall &call) { call.receiveRows = -1; });
}

TEST_F(Ranks, ShareFaults) {
  expectRefusal(MoeDataFault, "rank 1: an expert id of 9 is out of range",
                [](RankCall &call) {
                  call.at(AtStart, [](MoeAbiCall &abi) {
                    abi.faults[MoeAbiFaultExpertId] = {1, 9};
                  });
                });
  expectRefusal(MoeDataFault, "rank 1: a group's count of -2 is out of range",
                [](RankCall &call) { call.counts[3] = -2; });
  expectRefusal(
      MoeDataFault,
      "rank 1: the counts add up to 4294967297, but there are only 10",
      [](RankCall &call) { call.counts = {1, 2, INT32_MAX, INT32_MAX}; });
}

TEST_F(Ranks, ShareALateFaultAtTheNextAgreement) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    call.route({1, 1, 1, 1});
    call.at(AtEnd,
            [&](MoeAbiCall &abi) { abi.faults[MoeAbiFaultSlot] = {rank, 77}; });
    EXPECT_EQ(take(call.run()).first, rank ? MoeDataFault : MoeOk);
    EXPECT_FAILS(moeCommunicatorSynchronize(communicator,
                                            call.loaded.module.get(), nullptr),
                 MoeDataFault, "rank 1, in the previous call: a slot of 77");
    expectUsable(communicator);
  });
}

TEST_F(Ranks, AllFailIfOneBoundIsExceeded) {
  run(2, [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    Values expected = call.route({1, 2, 3, 4});
    call.receiveRows = 13;
    EXPECT_FAILS(call.run(), MoeReceiveBoundExceeded,
                 "14 rows would reach rank 1, but its 'receiveRows' is 13");
    EXPECT_THAT(call.guests, testing::Each(-1));
    call.receiveRows = moeCommunicatorGetNeededRows(communicator);
    EXPECT_EQ(call.receiveRows, rank ? 14 : 6);
    ASSERT_OK(call.run());
    EXPECT_EQ(call.y, expected);
  });
}

TEST_F(Ranks, GiveUpOnAStalledRank) {
  std::latch hasGivenUp(1);
  auto body = [&](MoeCommunicator *communicator, int rank) {
    RankCall call(communicator, "visit");
    call.route({4, 4, 4, 4});
    if (rank == 1)
      call.at(BeforeCombine, [&](MoeAbiCall &) { hasGivenUp.wait(); });
    EXPECT_FAILS(call.run(), MoeCommunicationError,
                 "combine failed while waiting for rank " +
                     std::to_string(1 - rank) +
                     ": the transport's 'exchange' returned 7");
    if (rank == 1)
      return;
    size_t before = numExchanges;
    EXPECT_FAILS(call.run(), MoeCommunicationError, "can only be destroyed");
    EXPECT_FAILS(moeCommunicatorAgree(communicator, nullptr),
                 MoeCommunicationError, "combine failed");
    EXPECT_EQ(numExchanges, before);
    hasGivenUp.count_down();
  };
  run(2, body, /*timeout=*/1);
}

TEST_F(Ranks, AgreeOnTheFirstError) {
  run(3, [&](MoeCommunicator *communicator, int rank) {
    std::string error(5000, char('a' + rank));
    EXPECT_FAILS(
        moeCommunicatorAgree(communicator, rank ? error.c_str() : nullptr),
        MoeInvalidArgument, "rank 1: " + std::string(5000, 'b'));
    EXPECT_FAILS(moeCommunicatorAgree(communicator, rank == 2 ? "" : nullptr),
                 MoeInvalidArgument, "rank 2: ");
    double milliseconds = -1;
    ASSERT_OK(moeCommunicatorTime(
        communicator, nullptr,
        [](void *self) {
          return moeCommunicatorAgree(static_cast<MoeCommunicator *>(self),
                                      nullptr);
        },
        communicator, &milliseconds));
    EXPECT_GE(milliseconds, 0);
  });
}

TEST_F(Ranks, ExchangeHostMemory) {
  run(3, [&](MoeCommunicator *communicator, int rank) {
    Values own{rank}, all(3, -1);
    std::vector<MoeMessage> sends, receives;
    for (int peer = 0; peer < 3; ++peer) {
      sends.push_back({own.data(), sizeof(int32_t), peer});
      receives.push_back({&all[peer], sizeof(int32_t), peer});
    }
    sends.push_back({nullptr, 0, 0});
    auto exchange = [&] {
      return moeCommunicatorExchange(communicator, sends.data(), sends.size(),
                                     receives.data(), receives.size());
    };
    ASSERT_OK(exchange());
    EXPECT_THAT(all, ElementsAre(0, 1, 2));
    receives[rank].bytes = 2;
    EXPECT_FAILS(exchange(), MoeInvalidArgument, "sends to itself differs");
    sends[3].bytes = 1;
    EXPECT_FAILS(exchange(), MoeInvalidArgument,
                 "sends[3] has 1 bytes, but no data");
    sends[3].peer = 3;
    EXPECT_FAILS(exchange(), MoeInvalidArgument, "sends[3] has peer 3");
  });
}

TEST_F(Ranks, OneMakesNoCommunicationCall) {
  run(1, [&](MoeCommunicator *communicator, int) {
    std::string module =
        editModule("\"ranks\": 2, \"stride\"", "\"ranks\": 1, \"stride\"");
    module[module.find("\"expert\": 2") + 10] = '1';
    RankCall call(communicator, "visit", module);
    call.x = {1, 2, 3};
    call.counts = {1, 2};
    ASSERT_OK(call.run());
    EXPECT_THAT(call.y, ElementsAre(1001, 1002, 1003));
    ASSERT_OK(moeCommunicatorAgree(communicator, nullptr));
  });
  EXPECT_EQ(numExchanges, 0u);
}

TEST(Communicator, RefusesBadArguments) {
  MoeCommunicator *communicator;
  MoeTransport transport{.rank = 2, .ranks = 2};
  auto create = [&](double timeout) {
    return moeCommunicatorCreateFromTransport(&transport, timeout,
                                              &communicator);
  };
  EXPECT_FAILS(create(0), MoeInvalidArgument, "rank 2 of 2");
  transport.rank = 0;
  EXPECT_FAILS(create(0), MoeInvalidArgument, "'exchange' is null");
  for (double timeout : {-1.0, HUGE_VAL, std::nan("")})
    EXPECT_FAILS(create(timeout), MoeInvalidArgument, "must be finite");
  EXPECT_EQ(communicator, nullptr);
  EXPECT_FAILS(moeCommunicatorCreateFromMpi(&transport, 0, &communicator),
               MoeUnsupported, "has not initialised Open MPI");
}
