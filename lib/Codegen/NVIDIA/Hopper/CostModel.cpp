// Blocks take tiles in rounds. A round is bound by memory, or by one tile's
// wgmma, loads and epilogue.

#include "CostModel.h"
#include "../../KernelBuilder.h"

#include <cmath>

using namespace moe;
using namespace moe::nvidia::hopper;

// An H100 SXM, in bytes, FLOP and microseconds. These come from its data sheet
// and from the published speeds of other kernels, not from timing ours.
static constexpr double multiprocessors = 132, tensorRate = 700e6;
static constexpr double memoryRate = 3.0e6, memoryLatency = 0.9;
static constexpr double cacheRate = 7.5e6, cacheRateOfOne = 65e3;
static constexpr double usableCacheBytes = 36e6;
/// A block sums this many rows of a band at once, in this time.
static constexpr double summedRows = 64, summingTime = 0.9;
static constexpr double launchTime = 2, unchainedLaunchTime = 8;
/// For each element of a result or of a fetched input, when both consumers
/// share the work.
static constexpr double storeTime = 50e-6, instructionTime = 8e-6;
static constexpr double stagingTime = 100e-6, lookupTime = 600e-6;

namespace {
/// Rows dealt to groups at random, and cut into tiles.
struct Groups {
  Groups(const Stage &stage, double rows)
      : isDense(stage.experts == 1), rows(rows),
        active(isDense ? 1
                       : -stage.experts * std::expm1(-rows / stage.experts)) {}

  double countTiles(int height) const {
    if (isDense)
      return std::ceil(rows / height);
    // A long group's last tile is half full on average. Real routers are uneven
    // enough for some short groups to need a second tile.
    double mean = rows / active;
    return active * std::max(mean / height + 0.5, 1 + (mean - 1) / height / 2);
  }

  bool isDense;
  double rows, active;
};

/// The work of one tile, on average.
struct TileWork {
  double tensorTime = 0, epilogueTime = 0, loadedBytes = 0, memoryBytes = 0;
  double steps = 0, summingTime = 0;
};
} // namespace

/// Adds `columnTiles` of a stage's tiles that have the same rows.
static void addWork(TileWork &work, const Stage &stage, const Plan &plan,
                    const Groups &groups, double columnTiles, bool loadsRows) {
  double rowTiles = groups.countTiles(plan.rows);
  double liveRows = groups.rows / rowTiles;
  // A narrow wgmma is bound by reading its 64 rows from shared memory.
  double paddedRows = plan.style == Plan::Decode
                          ? side
                          : groups.countTiles(side) * side / rowTiles;
  double depth = double(plan.getSteps(stage)) * plan.getSlabs() * side;
  work.steps += columnTiles * double(plan.getSteps(stage));
  work.tensorTime += columnTiles * 2 * paddedRows * plan.columns * depth /
                     (tensorRate / multiprocessors);
  work.loadedBytes +=
      columnTiles * 2 * depth * (plan.columns + (loadsRows ? liveRows : 0));
  size_t matrices = stage.op.getBody()->getTerminator()->getNumOperands() +
                    stage.boxedInputs.size();
  double elementTime = storeTime * double(matrices) +
                       instructionTime * stage.epilogueWork +
                       (stage.looksUp ? lookupTime : 0);
  if (plan.style == Plan::Decode || !stage.finishesInRegisters)
    elementTime += stagingTime;
  work.epilogueTime +=
      columnTiles * liveRows * plan.getResultColumns(stage) * elementTime;
}

static double getWeightBytes(const Stage &stage, const Groups &groups) {
  return 2 * groups.active * double(stage.op.getWeights().size()) *
         double(stage.depth * stage.width);
}

static double getLhsBytes(const Stage &stage, double rows) {
  return 2 * rows * double(stage.allLhs.size()) * double(stage.depth);
}

static double getBytes(const Stage &stage, llvm::ArrayRef<BoxedMatrix> matrices,
                       double rows) {
  return 2 * rows * double(stage.width * countBoxes(matrices));
}

static double getResultBytes(const Stage &stage, double rows) {
  return getBytes(stage, stage.boxedResults, rows);
}

/// What passes between two kernels stays in L2 if it fits.
static double getSpilled(double bytes) {
  return std::max(bytes - usableCacheBytes / 2, 0.0);
}

/// The traffic to memory of a summed plan.
static double getSummedBytes(const Stage &stage, const Plan &plan,
                             const Groups &groups) {
  double waves = std::min(std::ceil(groups.rows / double(plan.waveRows)),
                          double(plan.getMostWaves(stage)));
  double lhsBytes = getLhsBytes(stage, groups.rows);
  double resultBytes = getResultBytes(stage, groups.rows);
  double bands = double(plan.getColumnTiles(stage));
  // One band is being stored while the last is summed. Some rows are made a
  // wave early, and go through memory after all.
  bool fits = (lhsBytes + 2 * resultBytes / bands) / waves <= usableCacheBytes;
  constexpr double early = 0.3;
  return waves * getWeightBytes(stage, groups) +
         (fits ? lhsBytes + 2 * early * resultBytes
               : bands * lhsBytes + 2 * resultBytes);
}

static double timeRound(const TileWork &work, const Plan &plan,
                        double bytesInFlight, double blocks) {
  double rate = std::min(cacheRateOfOne, cacheRate / blocks);
  double multiply =
      std::max({work.tensorTime, work.loadedBytes / rate,
                work.memoryBytes / bytesInFlight * memoryLatency});
  double tile = plan.style == Plan::PingPong
                    ? std::max(multiply, multiply / 2 + work.epilogueTime)
                    : multiply + work.epilogueTime;
  return std::max(
      {tile, work.summingTime, blocks * work.memoryBytes / memoryRate});
}

double nvidia::hopper::estimateTime(const Stage &stage, const Plan &plan,
                                    double rows) {
  if (plan.style == Plan::General)
    return INFINITY;
  Groups groups(stage, rows);
  TileWork work;
  double columnTiles = double(plan.getColumnTiles(stage));
  double tiles = groups.countTiles(plan.rows), time = launchTime;
  double bytes = getWeightBytes(stage, groups) +
                 getSpilled(getLhsBytes(stage, rows)) +
                 getBytes(stage, stage.boxedInputs, rows);
  if (plan.chained) {
    Stage next = *stage.getChainable();
    addWork(work, stage, plan, groups, columnTiles, /*loadsRows=*/true);
    addWork(work, next, plan, groups, double(plan.getColumnTiles(next)),
            /*loadsRows=*/false);
    bytes += getWeightBytes(next, groups) +
             getSpilled(getResultBytes(stage, rows) - getLhsBytes(next, rows) +
                        getResultBytes(next, rows));
  } else {
    addWork(work, stage, plan, groups, 1, /*loadsRows=*/true);
    tiles *= columnTiles;
    bytes += getSpilled(getResultBytes(stage, rows));
  }
  if (plan.waveRows) {
    bytes = getSummedBytes(stage, plan, groups);
    work.summingTime = rows * columnTiles / tiles / summedRows * summingTime;
    time += unchainedLaunchTime - launchTime -
            getSpilled(getResultBytes(stage, rows)) / memoryRate;
  }
  // Only a decoding kernel starts while the one before it still runs.
  if (plan.style != Plan::Decode)
    time += launchTime + 2 * memoryLatency + work.epilogueTime;

  work.memoryBytes = bytes / tiles;
  double inFlight =
      work.loadedBytes / work.steps * (SharedLayout(stage, plan).stages - 1);
  double blocks = std::min(tiles, multiprocessors);
  // Blocks do not end together, and the longer a tile the further apart.
  return time + tiles / blocks * timeRound(work, plan, inFlight, blocks) +
         timeRound(work, plan, inFlight, 1) / 2;
}
