// Undoes, for results, the cutting, the flattening and the stacking that
// arguments go through.

#include "Results.h"
#include "Assembly.h"

#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace moe;

/// It is left without data but on the root.
static Expected<Tensor> gatherResult(const Layer &layer, const Tensor &own,
                                     const MoePlacement &placement) {
  Team &team = layer.getTeam();
  Grid grid = layer.getGrid();
  bool isNeeded = Assembly::needs(team.getRank(), placement, grid);
  bool hasTokens = placement.kind == MoeHoldsTokens;
  auto rows =
      team.share<int64_t>(hasTokens && isNeeded ? own.getShape()[0] : 0);
  if (!rows)
    return rows.takeError();
  Shape shape = getWholeShape(own.getShape(), placement, grid);
  if (hasTokens)
    shape[0] = sum_of(*rows);

  std::optional<Assembly> assembly;
  if (team.isRoot())
    if (Error error = Assembly::create(own.getDType(), shape, placement, grid)
                          .moveInto(assembly))
      return error;
  auto add = [&](int rank, StringRef piece) {
    return assembly->add(rank, piece);
  };
  if (Error error = team.gather(isNeeded ? own.getBytes() : "", add))
    return error;
  if (!assembly)
    return Tensor(hostDevice, own.getDType(), shape);
  return std::move(*assembly).finish();
}

Expected<Tensors> moe::gatherResults(const Layer &layer,
                                     const Bindings &bindings, Tensors own) {
  if (layer.getTeam().getSize() == 1)
    return own;
  for (auto [info, result] : zip_equal(layer.getStep().results, own)) {
    if (info.isSaved)
      continue;
    if (Error error =
            gatherResult(layer, result, bindings.place(info)).moveInto(result))
      return error;
  }
  return own;
}

static Shape restoreShape(const MoeTensorInfo &result, ArrayRef<int64_t> shape,
                          const Bindings &bindings) {
  if (std::optional<StringRef> primal = getPrimalName(result.name))
    for (const Binding &argument : bindings.arguments)
      if (argument.name == *primal && argument.stored &&
          ArrayRef(argument.shape) == shape)
        return Shape(argument.stored->getShape());
  return bindings.restoreBatch(result, shape);
}

std::vector<NamedTensor> moe::nameResults(const Step &step,
                                          const Bindings &bindings,
                                          ArrayRef<Tensor> results) {
  std::vector<NamedTensor> named;
  for (auto [info, result] : zip_equal(step.results, results))
    if (!info.isSaved)
      named.push_back({info.name, result.getDType(),
                       restoreShape(info, result.getShape(), bindings),
                       result.getData()});
  return named;
}

std::vector<NamedTensor> moe::unstack(ArrayRef<NamedTensor> tensors) {
  std::vector<NamedTensor> pieces;
  for (const NamedTensor &tensor : tensors) {
    auto [prefix, suffix] = StringRef(tensor.name).split("{}");
    if (prefix == tensor.name || tensor.shape.empty()) {
      pieces.push_back(tensor);
      continue;
    }
    Shape shape(drop_begin(tensor.shape));
    uint64_t bytes = Tensor(hostDevice, tensor.dtype, shape).getNumBytes();
    for (int64_t expert = 0; expert < tensor.shape[0]; ++expert)
      pieces.push_back(
          {formatv("{0}{1}{2}", prefix, expert, suffix), tensor.dtype, shape,
           static_cast<const char *>(tensor.data) + expert * bytes});
  }
  return pieces;
}
