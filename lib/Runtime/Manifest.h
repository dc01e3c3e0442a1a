// What a module says about itself. moe/ModuleABI.h describes the format.

#ifndef MOE_RUNTIME_MANIFEST_H
#define MOE_RUNTIME_MANIFEST_H

#include "Layout.h"
#include "moe-c/Runtime.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moe::runtime {

/// A number of rows: `times` times those of `argument`, or times the call's
/// `receiveRows`, or just `times`.
struct RowCount {
  bool isStatic() const { return !argument && !isReceived; }

  std::optional<size_t> argument;
  int64_t times = 0;
  bool isReceived = false;
};

struct TensorSpec {
  bool isDynamic() const { return !shape.empty() && shape[0] == MOE_DYNAMIC; }
  /// The matrices that are packed one by one.
  int64_t getNumMatrices() const { return shape.size() == 3 ? shape[0] : 1; }

  std::string name;
  /// How errors name it, such as "argument 'x'".
  std::string label;
  DLDataType dtype;
  std::vector<int64_t> shape;
  int64_t maxRows = 0;     ///< Of a dynamic argument.
  int64_t packedBytes = 0; ///< Of each matrix of an argument.
  RowCount rows;           ///< Of a dynamic result.
  /// Of a result: the arguments whose memory it may be.
  std::vector<size_t> overwrites;
  MoePlacement placement{MoeHoldsWhole, -1, -1, 1};
};

struct LayoutSpec {
  LayoutShape shape;
  /// Of a ragged layout.
  RowCount sentRows;
  int64_t choices = 1;
};

struct SumSpec {
  int64_t ranks;
  RowCount rows;
};

struct CollectiveSpec {
  bool isRagged() const;
  /// Whether every message has the same size in every call.
  bool isStatic() const;

  std::vector<LayoutSpec> layouts;
  std::vector<SumSpec> sums;
  /// All that ranks must share, as lines of a name, a tab and a value.
  std::string fields;
  /// A hash of `fields`.
  uint64_t fingerprint;
};

struct FunctionSpec {
  std::string name;
  /// The number of an earlier function.
  std::optional<size_t> follows;
  std::vector<TensorSpec> arguments, results;
  std::vector<std::pair<RowCount, RowCount>> equalRows;
  int64_t maxReceiveRows = INT32_MAX;
  std::optional<CollectiveSpec> collectives;
};

struct KernelSpec {
  enum class Start { After, Early, Together };

  std::string name;
  int threads, sharedBytes;
  Start start;
};

struct Manifest {
  /// Parses and validates, so that users can rely on every index and size.
  static Manifest parse(std::string_view text);

  DLDeviceType deviceType;
  /// The value of --target that gives this code.
  std::string target;
  std::vector<std::string> features;
  int computeCapability = 0;
  /// Whether no later compute capability will do.
  bool isExact = false;
  std::vector<KernelSpec> kernels;
  MoeGrid grid{1, 1, 0};
  std::vector<FunctionSpec> functions;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_MANIFEST_H
