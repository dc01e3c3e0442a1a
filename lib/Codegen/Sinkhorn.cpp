// Sinkhorn's iteration, as two kernels for each pass. The first sums the
// softmax of each *part* of the tokens, and the second updates each expert.
//
// The host cannot know when the iteration stops, so it launches every pass, and
// the kernels of those that are not needed return at once.

#include "Balancing.h"
#include "Kernel.h"
#include "Team.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cfloat>
#include <cmath>

using namespace mlir;
using namespace moe;

static Val countParts(Host &host, SinkhornOp op) {
  constexpr int64_t fewestTokens = 16, mostParts = 1024;
  Val parts = ceilDiv(host.getRows(op.getLogits()), fewestTokens);
  return min(max(parts, 1), mostParts);
}

namespace {
/// The scratch is a table with a column for each expert, and then each part's
/// count of tokens. The table has the last changes of v, and then for each part
/// its sums and one token's exponentials.
class SinkhornEmitter {
public:
  SinkhornEmitter(Kernel &kernel, const Team &team, SinkhornOp op,
                  Val hostParts, Val hostPass)
      : kernel(kernel), kb(kernel.kb), team(team), op(op),
        logits(kernel.getTensor(op.getLogits())),
        shifts(kernel.getTensor(op.getShifts())),
        passes(kernel.getTensor(op.getPasses())), experts(logits.shape[1]),
        columns(team, experts, /*vectorize=*/true),
        parts(kernel.pass(hostParts)), pass(kernel.pass(hostPass)),
        table{.data = kernel.pass(kernel.host.getScratch().as(kb.getF32Type())),
              .shape = logits.shape,
              .strides = {experts, 1},
              .rowStride = experts,
              .alignment = shifts.alignment},
        tokenCounts(table.at(getSumsRow(parts)).as(kb.getI32Type())) {}

  static Val getSumsRow(Val part) { return part * 2 + 1; }

  void sumPart(Val part) {
    Val isNeeded = kb.choose(
        equal(pass, 0), [&] { return Vals{kb.constant(kb.getI1Type(), 1)}; },
        [&] { return Vals{isUnsettled()}; })[0];
    kb.when(isNeeded, [&] {
      Val row = getSumsRow(part), tokens = kernel.getRows(op.getLogits());
      columns.forEach(kb, [&](Val first, int lanes, const Vals &) {
        table.store({row, first}, kb.splat(number(0), lanes));
        return Vals();
      });
      Val length = ceilDiv(tokens, parts), start = part * length;
      Val count = kb.loop({start, min(start + length, tokens)}, kb.i32(0),
                          [&](Val token, const Vals &counted) {
                            return Vals{counted[0] + addToken(token, row)};
                          })[0];
      kb.when(equal(team.thread, 0), [&] {
        (tokenCounts + part).store(count);
        kb.when(equal(part, 0), [&] { passes.store({}, kb.i32(pass + 1)); });
      });
    });
  }

  void updateExpert(Val expert) {
    kb.when(passes.load({}) > pass, [&] {
      Vals own = kb.loop(
          {team.thread, parts, team.threads}, {number(0), kb.i32(0)},
          [&](Val part, const Vals &sums) {
            return Vals{sums[0] + table.load({getSumsRow(part), expert}),
                        sums[1] + (tokenCounts + part).load()};
          });
      Val sum = team.sum(own[0]), tokens = max(team.sum(own[1]), 1);
      kb.when(equal(team.thread, 0), [&] {
        Val share = sum / kb.make<arith::SIToFPOp>(kb.getF32Type(), tokens);
        Val shift = loadShifts(expert, 1), v = exp(shift);
        Val load =
            max(share + v * number(SinkhornOp::epsilon), number(FLT_MIN));
        Val next = shift - kb.make<math::LogOp>(Value(load * experts));
        shifts.store(expert, next);
        table.store({0, expert}, kb.make<math::AbsFOp>(Value(exp(next) - v)));
      });
    });
  }

private:
  Val number(float value) { return kb.constant(kb.getF32FloatAttr(value)); }
  Val exp(Val x) { return kb.make<math::ExpOp>(Value(x)); }
  Val loadTable(Val row, Val first, int lanes) {
    return table.load({row, first}, 0b10, lanes);
  }
  /// Before the first update, their memory holds anything.
  Val loadShifts(Val first, int lanes) {
    return select(equal(pass, 0), number(0), shifts.load(first, 0b1, lanes));
  }

  Val sumColumns(function_ref<Val(Val, int)> term) {
    return team.sum(
        columns.reduce(kb, number(0), std::plus<Val>(),
                       [&](Val first, int lanes, const Vals &partial) {
                         return Vals{partial[0] + term(first, lanes)};
                       }));
  }

  /// Every team decides this for itself, from the same numbers.
  Val isUnsettled() {
    Val change = sumColumns(
        [&](Val first, int lanes) { return loadTable(0, first, lanes); });
    return change / experts > kb.constant(op.getToleranceAttr());
  }

  /// Adds a token's softmax to a `row` of sums and gives 1, if it has one.
  Val addToken(Val token, Val row) {
    auto loadKeys = [&](Val first, int lanes) {
      Val logit = kb.f32(logits.load({token, first}, 0b10, lanes));
      return logit + loadShifts(first, lanes);
    };
    Val peak = team.maximum(columns.reduce(
        kb, number(-INFINITY), [](Val a, Val b) { return max(a, b); },
        [&](Val first, int lanes, const Vals &partial) {
          return Vals{max(partial[0], loadKeys(first, lanes))};
        }));
    Val counts = (peak > number(-INFINITY)) & (peak < number(INFINITY));
    kb.when(counts, [&] {
      Val scale = number(1) / sumColumns([&](Val first, int lanes) {
                    Val term = exp(loadKeys(first, lanes) - peak);
                    table.store({row + 1, first}, term);
                    return term;
                  });
      columns.forEach(kb, [&](Val first, int lanes, const Vals &) {
        Val term = loadTable(row + 1, first, lanes) * scale;
        table.store({row, first}, loadTable(row, first, lanes) + term);
        return Vals();
      });
    });
    return kb.i32(counts);
  }

  Kernel &kernel;
  KernelBuilder &kb;
  const Team &team;
  SinkhornOp op;
  TensorRef logits, shifts, passes;
  int64_t experts;
  Chunks columns;
  Val parts, pass;
  TensorRef table;
  Ptr tokenCounts;
};
} // namespace

Val moe::getSinkhornScratchBytes(Host &host, SinkhornOp op) {
  Val parts = countParts(host, op);
  int64_t experts = op.getShifts().getType().getDimSize(0);
  return (SinkhornEmitter::getSumsRow(parts) * experts + parts) * sizeof(float);
}

void moe::runSinkhorn(Host &host, Backend &backend, SinkhornOp op) {
  Val parts = countParts(host, op);
  int64_t experts = op.getShifts().getType().getDimSize(0);
  host.kb.forEach(op.getMaxPasses(), [&](Val pass) {
    backend.runTeams(
        host, op, "sum", parts,
        [&](Kernel &kernel, const Team &team, Val part) {
          SinkhornEmitter(kernel, team, op, parts, pass).sumPart(part);
        });
    backend.runTeams(
        host, op, "update", experts,
        [&](Kernel &kernel, const Team &team, Val expert) {
          SinkhornEmitter(kernel, team, op, parts, pass).updateExpert(expert);
        });
  });
}
