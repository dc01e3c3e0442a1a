// The DLPack protocol, as a consumer and as a producer.

#include "Tensor.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

using namespace moe::python;
using namespace nb::literals;

/// DLPack's numbers for no ordering, and for CUDA's default stream.
constexpr intptr_t noStream = -1, legacyStream = 1;

constexpr std::pair<const char *, uint8_t> typePrefixes[] = {
    {"f", kDLFloat}, {"bf", kDLBfloat}, {"i", kDLInt}, {"u", kDLUInt}};

std::string moe::python::getTypeName(DLDataType dtype) {
  for (auto [prefix, code] : typePrefixes)
    if (code == dtype.code)
      return prefix + std::to_string(dtype.bits);
  return "DLPack type " + std::to_string(dtype.code);
}

nb::tuple moe::python::makeTuple(std::span<const int64_t> sizes) {
  nb::list list;
  for (int64_t size : sizes)
    list.append(size);
  return nb::tuple(list);
}

nb::tuple moe::python::makeTuple(DLDevice device) {
  return nb::make_tuple(int(device.device_type), device.device_id);
}

size_t Tensor::countBytes() const {
  size_t bytes = view.dtype.bits / 8;
  for (int64_t size : getShape())
    if (__builtin_mul_overflow(bytes, size, &bytes))
      raise("OutOfMemoryError", "a tensor would have more than 2^64 bytes");
  return bytes;
}

bool Tensor::isDense() const {
  int64_t stride = 1;
  for (int i = view.ndim - 1; view.strides && i >= 0; stride *= view.shape[i--])
    if (view.shape[i] > 1 && view.strides[i] != stride)
      return false;
  return true;
}

std::shared_ptr<void> moe::python::allocateBytes(DLDevice device,
                                                 size_t bytes) {
  void *memory = nullptr;
  check(moeDeviceAllocate(device, bytes, &memory));
  return {memory, [device](void *memory) {
            moeStatusDestroy(moeDeviceFree(device, memory));
          }};
}

//===----------------------------------------------------------------------===//
// Consuming
//===----------------------------------------------------------------------===//

template <typename Managed>
static void release(Managed *managed) {
  if (managed->deleter)
    managed->deleter(managed);
}

static Tensor adopt(VersionedTensor *managed) {
  std::shared_ptr<void> owner(managed, release<VersionedTensor>);
  if (managed->version.major != 1)
    refuse("DLPack " + std::to_string(managed->version.major) +
           " is not supported");
  // What is written to a copy would be lost.
  uint64_t unwritable = VersionedTensor::readOnly | VersionedTensor::copied;
  return {managed->tensor, std::move(owner),
          (managed->flags & unwritable) != 0};
}

static Tensor adopt(nb::handle capsule) {
  PyObject *object = capsule.ptr();
  if (PyCapsule_IsValid(object, "dltensor_versioned")) {
    void *managed = PyCapsule_GetPointer(object, "dltensor_versioned");
    PyCapsule_SetName(object, "used_dltensor_versioned");
    return adopt(static_cast<VersionedTensor *>(managed));
  }
  auto *managed =
      static_cast<DLManagedTensor *>(PyCapsule_GetPointer(object, "dltensor"));
  if (!managed)
    throw nb::python_error();
  PyCapsule_SetName(object, "used_dltensor");
  return {managed->dl_tensor, {managed, release<DLManagedTensor>}};
}

static const ExchangeApi *findExchangeApi(nb::handle object) {
  static nb::handle name =
      PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  nb::object capsule = nb::getattr(object.type(), name, nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api"))
    return nullptr;
  const auto *api = static_cast<const ExchangeApi *>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api && api->version.major != 1)
    api = api->previous;
  return api;
}

/// PyTorch may put a negation off, which DLPack cannot say.
static void refuseNegatedView(nb::handle object) {
  static nb::handle name = PyUnicode_InternFromString("is_neg");
  nb::object isNegated = nb::getattr(object, name, nb::none());
  if (!isNegated.is_none() && isNegated().ptr() == Py_True)
    refuse("it is a negated view; call resolve_neg() on it");
}

static void *normalizeStream(uintptr_t stream) {
  return stream == legacyStream ? nullptr : reinterpret_cast<void *>(stream);
}

Importer::Importer(DLDeviceType deviceType, std::optional<uintptr_t> stream)
    : device{deviceType, 0} {
  if (stream && deviceType == kDLCUDA)
    this->stream = normalizeStream(*stream);
}

/// Gives nothing if the framework's work is on another stream than ours.
std::optional<Tensor> Importer::exchange(const ExchangeApi &api,
                                         nb::handle object) {
  VersionedTensor *managed = nullptr;
  if (api.fromObject(object.ptr(), &managed))
    throw nb::python_error();
  Tensor tensor = adopt(managed);
  if (tensor.view.device.device_type == kDLCUDA) {
    void *current = nullptr;
    if (api.getCurrentStream(kDLCUDA, tensor.view.device.device_id, &current))
      throw nb::python_error();
    if (stream && *stream != current)
      return std::nullopt;
    stream = current;
  }
  if (!framework && tensor.view.device.device_type == device.device_type)
    framework = &api;
  return tensor;
}

Tensor Importer::request(nb::handle object) {
  nb::object number = nb::none();
  if (device.device_type == kDLCUDA &&
      nb::cast<int>(nb::int_(object.attr("__dlpack_device__")()[0])) ==
          kDLCUDA) {
    stream = getStream();
    number = nb::int_(*stream ? intptr_t(*stream) : legacyStream);
  }
  nb::object method = object.attr("__dlpack__");
  try {
    return adopt(
        method("stream"_a = number, "max_version"_a = nb::make_tuple(1, 0)));
  } catch (const nb::python_error &error) {
    if (!error.matches(PyExc_TypeError))
      throw;
  }
  return adopt(method("stream"_a = number));
}

Tensor Importer::borrow(nb::handle object, const char *kind, const char *name) {
  std::optional<Tensor> tensor;
  try {
    refuseNegatedView(object);
    if (const ExchangeApi *api = findExchangeApi(object))
      tensor = exchange(*api, object);
    if (!tensor)
      tensor = request(object);
  } catch (const nb::python_error &error) {
    if (!error.matches(PyExc_Exception))
      throw;
    refuse(
        std::string(kind) + " '" + name +
        "' cannot be passed through DLPack: " + nb::str(error.value()).c_str());
  }
  if (!hasDevice && tensor->view.device.device_type == kDLCUDA &&
      device.device_type == kDLCUDA) {
    device = tensor->view.device;
    hasDevice = true;
  }
  return std::move(*tensor);
}

static nb::object allocateIn(const ExchangeApi &api, DLTensor prototype,
                             DLTensor &view) {
  VersionedTensor *managed = nullptr;
  std::string cause;
  if (api.allocate(&prototype, &managed, &cause,
                   [](void *cause, const char *, const char *message) {
                     *static_cast<std::string *>(cause) = message;
                   }))
    raise("OutOfMemoryError", cause);
  view.data = managed->tensor.data;
  view.byte_offset = managed->tensor.byte_offset;
  void *object = nullptr;
  if (api.toObject(managed, &object))
    throw nb::python_error();
  return nb::steal(static_cast<PyObject *>(object));
}

Tensor Importer::allocate(DLDataType dtype, Shape shape,
                          nb::object &object) const {
  struct Owner {
    Shape shape, strides;
    std::shared_ptr<void> memory;
  };
  auto owner = std::make_shared<Owner>();
  owner->shape = std::move(shape);
  Tensor tensor{.view = {.device = device,
                         .ndim = int(owner->shape.size()),
                         .dtype = dtype,
                         .shape = owner->shape.data()},
                .owner = owner,
                .stream = getStream()};
  if (framework) {
    object = allocateIn(*framework, tensor.view, tensor.view);
    return tensor;
  }
  // Some consumers take a null pointer for a mistake, even with no elements.
  owner->memory =
      allocateBytes(device, std::max<size_t>(tensor.countBytes(), 1));
  owner->strides.assign(tensor.view.ndim, 1);
  for (int i = tensor.view.ndim - 1; i > 0; --i)
    owner->strides[i - 1] = owner->strides[i] * owner->shape[i];
  tensor.view.data = owner->memory.get();
  tensor.view.strides = owner->strides.data();
  object = nb::cast(tensor);
  return tensor;
}

//===----------------------------------------------------------------------===//
// Producing
//===----------------------------------------------------------------------===//

template <typename Managed>
static nb::object makeCapsule(Managed managed, const Tensor &tensor) {
  constexpr const char *name = std::is_same_v<Managed, VersionedTensor>
                                   ? "dltensor_versioned"
                                   : "dltensor";
  struct Loan : Managed {
    std::shared_ptr<void> owner;
  };
  managed.deleter = [](Managed *self) {
    if (!nb::is_alive())
      return;
    nb::gil_scoped_acquire gil;
    delete static_cast<Loan *>(self);
  };
  Managed *loan = new Loan{managed, tensor.owner};
  // A consumer renames the capsule, and is then the one to call the deleter.
  return nb::steal(PyCapsule_New(loan, name, [](PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, name))
      release(static_cast<Managed *>(PyCapsule_GetPointer(capsule, name)));
  }));
}

using Pair = std::pair<int, int>;

static nb::object lend(const Tensor &tensor, std::optional<intptr_t> stream,
                       std::optional<Pair> maxVersion,
                       std::optional<Pair> device, std::optional<bool> copy) {
  DLDevice own = tensor.view.device;
  if (copy.value_or(false) ||
      (device && *device != Pair(own.device_type, own.device_id)))
    throw nb::buffer_error("a moe_mlir.Tensor is shared, and never copied");
  if (own.device_type == kDLCUDA && stream != noStream &&
      normalizeStream(stream.value_or(0)) != tensor.stream)
    check(withoutGil([&] { return moeDeviceSynchronize(own, tensor.stream); }));
  if (maxVersion && maxVersion->first >= 1)
    return makeCapsule(VersionedTensor{.version = {1, 0},
                                       .flags = tensor.isReadOnly
                                                    ? VersionedTensor::readOnly
                                                    : 0,
                                       .tensor = tensor.view},
                       tensor);
  if (tensor.isReadOnly)
    throw nb::buffer_error("a read-only tensor needs DLPack 1");
  return makeCapsule(DLManagedTensor{.dl_tensor = tensor.view}, tensor);
}

static Tensor reinterpret(nb::handle object, const std::string &typeName,
                          std::optional<uintptr_t> stream) {
  Importer importer(kDLCUDA, stream);
  Tensor tensor = importer.borrow(object, "argument", "tensor");
  tensor.stream = importer.getStream();
  std::string own = getTypeName(tensor.view.dtype);
  for (auto [prefix, code] : typePrefixes) {
    tensor.view.dtype.code = code;
    if (getTypeName(tensor.view.dtype) == typeName)
      return tensor;
  }
  refuse("a tensor of " + own + " cannot be viewed as '" + typeName + "'");
}

void moe::python::bindTensor(nb::module_ &m) {
  nb::class_<Tensor>(m, "Tensor")
      .def_prop_ro(
          "shape",
          [](const Tensor &self) { return makeTuple(self.getShape()); })
      .def_prop_ro(
          "dtype",
          [](const Tensor &self) { return getTypeName(self.view.dtype); })
      .def_prop_ro("address",
                   [](const Tensor &self) { return uintptr_t(self.getData()); })
      .def("__dlpack_device__",
           [](const Tensor &self) { return makeTuple(self.view.device); })
      .def("__dlpack__", lend, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(),
           "copy"_a = nb::none());
  m.def("view", reinterpret, "tensor"_a, "dtype"_a, nb::kw_only(),
        "stream"_a = nb::none());
}
