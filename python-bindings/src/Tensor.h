// Tensors that pass through DLPack, in either direction.

#ifndef MOE_PYTHON_TENSOR_H
#define MOE_PYTHON_TENSOR_H

#include "DLPack.h"
#include "Status.h"

#include <optional>
#include <span>
#include <vector>

namespace moe::python {

using Shape = std::vector<int64_t>;

inline constexpr DLDataType byteType{kDLUInt, 8, 1};

/// Memory of ours or of another library. It must be destroyed under the GIL.
struct Tensor {
  DLTensor view{};
  /// Keeps the data, the shape and the strides.
  std::shared_ptr<void> owner;
  bool isReadOnly = false;
  /// CUDA: where work on it may still be under way.
  void *stream = nullptr;

  char *getData() const {
    return static_cast<char *>(view.data) + view.byte_offset;
  }
  std::span<const int64_t> getShape() const {
    return {view.shape, size_t(view.ndim)};
  }
  /// The size that it has if it is dense.
  size_t countBytes() const;
  bool isDense() const;
};

/// Takes tensors for work on one stream, and allocates more like them.
class Importer {
public:
  /// Without a stream, the first CUDA tensor decides: the current stream of its
  /// framework, or else the default one.
  Importer(DLDeviceType deviceType, std::optional<uintptr_t> stream);

  /// Raises an error that starts with `kind` and `name`.
  Tensor borrow(nb::handle object, const char *kind, const char *name);

  /// On the tensors' device, and from their framework if that offers it.
  Tensor allocate(DLDataType dtype, Shape shape, nb::object &object) const;

  bool hasFramework() const { return framework; }
  DLDevice getDevice() const { return device; }
  void *getStream() const { return stream.value_or(nullptr); }

private:
  std::optional<Tensor> exchange(const ExchangeApi &api, nb::handle object);
  Tensor request(nb::handle object);

  DLDevice device;
  bool hasDevice = false;
  std::optional<void *> stream;
  const ExchangeApi *framework = nullptr;
};

/// Memory from the runtime, which needs no GIL to be freed.
std::shared_ptr<void> allocateBytes(DLDevice device, size_t bytes);

std::string getTypeName(DLDataType dtype);
nb::tuple makeTuple(std::span<const int64_t> sizes);
nb::tuple makeTuple(DLDevice device);

void bindTensor(nb::module_ &m);

} // namespace moe::python

#endif // MOE_PYTHON_TENSOR_H
