// Reads the values of arguments, and cuts them for a rank.

#include "Bindings.h"

#include "moe/Checkpoint/Files.h"

#include <cstring>

using namespace llvm;
using namespace moe;

/// Reads integers of one width as another, unless a value does not fit.
static Error readIntegers(const Binding &binding, int64_t first, int64_t count,
                          char *out) {
  DType from = binding.stored->getDType();
  unsigned fromBytes = getBitWidth(from) / 8;
  unsigned toBytes = getBitWidth(binding.dtype) / 8;
  std::vector<char> stored(count * fromBytes);
  if (Error error = binding.stored->read(first, count, from, stored.data()))
    return error;
  for (int64_t i = 0; i < count; ++i) {
    int64_t value = 0; // Low bytes come first.
    std::memcpy(&value, &stored[i * fromBytes], fromBytes);
    value = SignExtend64(value, 8 * fromBytes);
    if (!isIntN(8 * toBytes, value))
      return makeError("element {0} of tensor '{1}' is {2}, which is out of "
                       "range for {3}",
                       first + i, binding.name, value,
                       getDTypeName(binding.dtype));
    std::memcpy(out + i * toBytes, &value, toBytes);
  }
  return Error::success();
}

Error Binding::readWhole(int64_t first, int64_t count, void *out) const {
  if (random) {
    random->generate(first, count, out);
    return Error::success();
  }
  if (saved) {
    int64_t bytes = getBitWidth(dtype) / 8;
    std::memcpy(out, saved->getData() + first * bytes, count * bytes);
    return Error::success();
  }
  if (canConvert(stored->getDType(), dtype))
    return stored->read(first, count, dtype, out);
  return readIntegers(*this, first, count, static_cast<char *>(out));
}

Error Binding::read(int64_t first, int64_t count, void *out) const {
  int64_t bytes = getBitWidth(dtype) / 8;
  auto *target = static_cast<char *>(out);
  if (isZero) {
    std::fill_n(target, count * bytes, 0);
    return Error::success();
  }
  if (!slice)
    return readWhole(first, count, out);
  if (Error error =
          slice->forEachRun({first, count}, [&](int64_t done, Range run) {
            return readWhole(run.first, run.count, target + done * bytes);
          }))
    return error;
  constexpr int64_t offsetElement = 1;
  if (placement.kind == MoeHoldsSeed && dtype == DType::I64 &&
      first <= offsetElement && offsetElement < first + count)
    static_cast<uint64_t *>(out)[offsetElement - first] += firstToken;
  return Error::success();
}

int64_t moe::findShardStart(int64_t rows, int shard, int shards) {
  return rows / shards * shard + rows % shards * shard / shards;
}

Range Bindings::findRows(int64_t rows, int shard) const {
  int64_t total = shardStarts.back();
  // A tensor with several rows for each token is cut between tokens.
  auto findStart = [&](int number) {
    return total > 0 && rows % total == 0
               ? rows / total * shardStarts[number]
               : findShardStart(rows, number, shardStarts.size() - 1);
  };
  return {findStart(shard), findStart(shard + 1) - findStart(shard)};
}

Bindings Bindings::cut(const Grid &grid, int rank) const {
  Bindings own = *this;
  if (!grid.hasSeveralRanks())
    return own;
  int shard = grid.getShard(rank);
  for (Binding &binding : own.arguments) {
    MoeHolding kind = binding.placement.kind;
    binding.slice.emplace(
        binding.shape, binding.placement, grid, rank,
        kind == MoeHoldsTokens ? findRows(binding.shape[0], shard) : Range{});
    binding.shape = binding.slice->getShape();
    if (kind == MoeHoldsLocal)
      binding.shape.erase(binding.shape.begin());
    binding.isZero = kind == MoeHoldsPartial && grid.getExpertRun(rank) > 0;
    binding.firstToken = shardStarts[shard];
  }
  return own;
}

MoePlacement Bindings::place(const MoeTensorInfo &tensor) const {
  if (std::optional<StringRef> name = getPrimalName(tensor.name))
    if (std::optional<size_t> primal = findByName(arguments, *name);
        primal && arguments[*primal].placement.expertAxis >= 0)
      return arguments[*primal].placement;
  MoePlacement placement = tensor.placement;
  // Shards with different numbers of rows could not be stacked.
  if (placement.kind == MoeHoldsLocal && isDynamic(tensor))
    placement.kind = MoeHoldsTokens;
  return placement;
}

int64_t moe::countRows(ArrayRef<int64_t> batch) {
  uint64_t rows = 1;
  for (uint64_t size : batch)
    rows = SaturatingMultiply(rows, size);
  return std::min<uint64_t>(rows, INT64_MAX);
}

Tensors Bindings::plan() const {
  Tensors tensors;
  for (const Binding &binding : arguments)
    tensors.emplace_back(hostDevice, binding.dtype, binding.shape);
  return tensors;
}

Shape Bindings::restoreBatch(const MoeTensorInfo &result,
                             ArrayRef<int64_t> shape) const {
  if (!isDynamic(result) || batch.empty() || shape[0] != countRows(batch))
    return Shape(shape);
  Shape restored = batch;
  append_range(restored, shape.drop_front());
  return restored;
}
