// Emits the host's side of exchanges and of sums across ranks.

#include "Collectives.h"
#include "Kernel.h"
#include "Team.h"
#include "moe/Transforms/Layouts.h"

using namespace mlir;
using namespace moe;

namespace {
struct Span {
  Val peer, first, rows;
};
} // namespace

static void forEachSpan(Val call, Val layout, Val chunk, Val group, Val side,
                        function_ref<void(const Span &)> body) {
  KernelBuilder &kb = call.getBuilder();
  Ptr member =
      Ptr{call, kb.getPointerType()}.plusBytes(offsetof(MoeAbiCall, listSpans));
  Val spans = kb.call(member.load(), kb.getPointerType(),
                      {call, layout, chunk, group, side})[0];
  auto read = [&](Val number, size_t offset) {
    return Ptr{spans, kb.getI64Type()}
        .plusBytes(number * sizeof(MoeAbiSpan) + offset)
        .load();
  };
  kb.loopWhile(
      {kb.i64(0)},
      [&](const Vals &at) {
        return read(at[0], offsetof(MoeAbiSpan, rows)) > 0;
      },
      [&](const Vals &at) {
        body({read(at[0], offsetof(MoeAbiSpan, peer)),
              read(at[0], offsetof(MoeAbiSpan, first)),
              read(at[0], offsetof(MoeAbiSpan, rows))});
        return Vals{at[0] + 1};
      });
}

/// Runs a kernel on `count` elements. `body` takes `lanes` of them from
/// `first`.
static void
forEachElement(Host &host, Backend &backend, Operation *op, StringRef role,
               Val count,
               function_ref<void(Kernel &, Val first, int lanes)> body) {
  constexpr int64_t itemElements = 4096;
  backend.runTeams(
      host, op, role, ceilDiv(count, itemElements),
      [&](Kernel &kernel, const Team &team, Val item) {
        KernelBuilder &kb = kernel.kb;
        // Nothing is known of the alignment, which a GPU's vectors need.
        int lanes = team.threads == 1 ? team.lanes : 1;
        Val first = kb.i64(item) * itemElements;
        Val end = min(first + itemElements, kernel.pass(count));
        Val tail = end - (end - first) % lanes;
        kb.forEach({first + team.thread * lanes, tail, team.threads * lanes},
                   [&](Val index) { body(kernel, index, lanes); });
        if (lanes > 1)
          kb.forEach({tail, end}, [&](Val index) { body(kernel, index, 1); });
      });
}

static int64_t getRowElements(Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  return getRowBytes(type) / sizeOf(type.getElementType());
}

template <typename Op>
static auto getKey(Op op) {
  return std::tuple(op.getSubject().getDefiningOp(),
                    int64_t(op.getChunk().value_or(MOE_ABI_ALL)),
                    int64_t(op.getGroup().value_or(MOE_ABI_ALL)));
}

Collectives::Collectives(Host &host, Backend &backend, func::FuncOp function,
                         const Target &target)
    : host(host), backend(backend), layouts(listLayouts(function)) {
  names = target.isCuda()
              ? Names{"moe_ncclGroupStart", "moe_ncclSend", "moe_ncclRecv",
                      "moe_ncclGroupEnd", "moe_cuStreamWaitEvent"}
              : Names{"moe_group_start", "moe_MPI_Isend", "moe_MPI_Irecv",
                      "moe_group_end", "moe_MPI_Testall"};
}

int64_t Collectives::getLayout(AllToAllOp exchange) const {
  return llvm::find_if(layouts,
                       [&](AllToAllOp first) {
                         return first.sharesLayoutWith(exchange);
                       }) -
         layouts.begin();
}

void Collectives::forEachRun(AllToAllOp exchange, int64_t chunk, int64_t group,
                             function_ref<void(Val, Val)> body) {
  forEachSpan(host.getCall(), getLayout(exchange), chunk, group,
              int64_t(MoeAbiExpertRuns),
              [&](const Span &run) { body(run.first, run.first + run.rows); });
}

void Collectives::returnIfFailed() {
  KernelBuilder &kb = host.kb;
  Val hasFailed = differ(host.getInteger(offsetof(MoeAbiCall, failed)), 0);
  Block *exit = kb.getFunction().addBlock(),
        *rest = kb.getFunction().addBlock();
  LLVM::CondBrOp::create(kb, hasFailed, exit, rest);
  kb.setInsertionPointToEnd(exit);
  LLVM::ReturnOp::create(kb, ValueRange());
  kb.setInsertionPointToEnd(rest);
}

void Collectives::shareCounts(ShareCountsOp op) {
  auto exchange = op.getSubject().getDefiningOp<AllToAllOp>();
  KernelBuilder &kb = host.kb;
  Value received = exchange.getResultCounts();
  host.callRuntime(
      "moe_share_counts", offsetof(MoeAbiCall, shareCounts),
      {getLayout(exchange), host.getData(exchange.getCounts()).address,
       received.use_empty() ? kb.make<LLVM::ZeroOp>(kb.getPointerType())
                            : host.getData(received).address});
  returnIfFailed();
}

void Collectives::transfer(Val call, bool sends, Val data, Val bytes,
                           Val peer) const {
  callRuntime(call, sends ? names.send : names.receive,
              sends ? offsetof(MoeAbiCall, send)
                    : offsetof(MoeAbiCall, receive),
              {data, bytes, peer});
}

Val Collectives::countLiveRows(AllToAllOp op) {
  Ptr liveRows = host.kb.variable(host.kb.i64(0));
  forEachSpan(
      host.getCall(), getLayout(op), MOE_ABI_ALL, MOE_ABI_ALL,
      int64_t(op.getBack() ? MoeAbiSourceSide : MoeAbiExpertRuns),
      [&](const Span &span) { liveRows.store(liveRows.load() + span.rows); });
  return liveRows.load();
}

void Collectives::zeroDeadRows(AllToAllOp op) {
  Value result = op.getResultRows();
  int64_t width = getRowElements(result);
  Val live = countLiveRows(op);
  Ptr dead = host.getData(result) + live * width;
  forEachElement(
      host, backend, op, "dead_rows", (host.getRows(result) - live) * width,
      [&](Kernel &kernel, Val first, int lanes) {
        Type zeros = KernelBuilder::withLanes(dead.element, lanes);
        (kernel.pass(dead) + first).store(kernel.kb.constant(zeros, 0));
      });
}

void Collectives::start(StartOp op, StringRef name) {
  auto exchange = op.getSubject().getDefiningOp<AllToAllOp>();
  RankedTensorType type = exchange.getRows().getType();
  // Dead tokens are known by their ids, so those must be empty.
  if (exchange.getCounts() &&
      (!exchange.getTokens() || type.getElementType().isInteger()))
    zeroDeadRows(exchange);

  auto key = getKey(op);
  Val call = host.getCall(), text = host.getText(name), stream = op.getStream(),
      layout = getLayout(exchange), chunk = std::get<1>(key),
      group = std::get<2>(key), rowBytes = getRowBytes(type),
      from = host.getData(exchange.getRows()).address,
      to = host.getData(exchange.getResultRows()).address;
  host.kb.outline(
      exchange.getBack() ? "moe_all_to_all_back" : "moe_all_to_all",
      {&call, &text, &stream, &layout, &chunk, &group, &from, &to, &rowBytes},
      [&](KernelBuilder &kb) {
        callRuntime(call, names.groupStart, offsetof(MoeAbiCall, groupStart),
                    {text, stream});
        for (bool sends : {true, false}) {
          MoeAbiSide side =
              sends == exchange.getBack() ? MoeAbiExpertSide : MoeAbiSourceSide;
          Ptr rows{sends ? from : to, kb.getI8Type()};
          forEachSpan(
              call, layout, chunk, group, int64_t(side), [&](const Span &span) {
                transfer(call, sends, (rows + span.first * rowBytes).address,
                         span.rows * rowBytes, span.peer);
              });
        }
        callRuntime(call, names.groupEnd, offsetof(MoeAbiCall, groupEnd), {});
      });
  started[key] = groupsStarted++;
}

void Collectives::waitFor(int64_t group) {
  host.callRuntime(names.wait, offsetof(MoeAbiCall, wait), {group});
  returnIfFailed();
}

void Collectives::wait(WaitOp op) { waitFor(started.at(getKey(op))); }

/// The elements that each rank adds up, but for the last ranks.
static Val getShare(Host &host, AllReduceOp op) {
  return ceilDiv(host.getRows(op) * getRowElements(op), op.getRanks());
}

Val moe::getAllReduceScratchBytes(Host &host, AllReduceOp op) {
  return getShare(host, op) * op.getRanks() *
         sizeOf(op.getType().getElementType());
}

/// Each rank gets every term of one share, adds them in order, and hands the
/// sums round. NCCL's own sum would round each step, in an order of its choice.
void Collectives::allReduce(AllReduceOp op, StringRef name) {
  KernelBuilder &kb = host.kb;
  auto ranks = int64_t(op.getRanks());
  Val call = host.getCall(), rank = host.getInteger(offsetof(MoeAbiCall, rank));
  Val own = rank % ranks, share = getShare(host, op);
  Val total = host.getRows(op) * getRowElements(op);
  auto getSize = [&](Val member) {
    return min(max(total - member * share, 0), share);
  };
  Ptr input = host.getData(op.getInput()), result = host.getData(op);
  Ptr terms = host.getScratch().as(input.element);

  auto move = [&](bool sends, Ptr data, Val elements, Val member) {
    kb.when(elements > 0, [&] {
      transfer(call, sends, data.address, elements * sizeOf(data.element),
               rank - own + member);
    });
  };
  auto runGroup = [&](StringRef phase, function_ref<void(Val member)> body) {
    host.callRuntime(names.groupStart, offsetof(MoeAbiCall, groupStart),
                     {host.getText((name + phase).str()), 0});
    kb.forEach(ranks, body);
    host.callRuntime(names.groupEnd, offsetof(MoeAbiCall, groupEnd), {});
    waitFor(groupsStarted++);
  };

  runGroup(", scatter", [&](Val member) {
    move(/*sends=*/true, input + member * share, getSize(member), member);
    move(/*sends=*/false, terms + member * share, getSize(own), member);
  });
  Ptr sums = result + own * share;
  forEachElement(
      host, backend, op, "sum", getSize(own),
      [&](Kernel &kernel, Val first, int lanes) {
        Ptr column = kernel.pass(terms) + first;
        Val stride = kernel.pass(share);
        auto read = [&](Val member) {
          return kernel.kb.f32((column + stride * member).load(lanes));
        };
        Val sum = kernel.kb.loop({1, ranks}, read(0),
                                 [&](Val member, const Vals &before) {
                                   return Vals{before[0] + read(member)};
                                 })[0];
        (kernel.pass(sums) + first).store(kernel.kb.convert(sum, sums.element));
      });
  runGroup(", gather", [&](Val member) {
    kb.when(differ(member, own), [&] {
      move(/*sends=*/true, sums, getSize(own), member);
      move(/*sends=*/false, result + member * share, getSize(member), member);
    });
  });
}
