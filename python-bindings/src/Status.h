// Turns statuses into the exceptions of moe_mlir._errors.

#ifndef MOE_PYTHON_STATUS_H
#define MOE_PYTHON_STATUS_H

#include "moe-c/Runtime.h"

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

namespace moe::python {

namespace nb = nanobind;

[[noreturn]] inline void raise(const char *type, const std::string &message) {
  // A diagnostic may quote any bytes.
  nb::object text = nb::steal(PyUnicode_DecodeUTF8(
      message.data(), Py_ssize_t(message.size()), "replace"));
  nb::object error = nb::module_::import_("moe_mlir._errors").attr(type);
  PyErr_SetObject(error.ptr(), text.ptr());
  throw nb::python_error();
}

[[noreturn]] inline void refuse(const std::string &message) {
  raise("ArgumentError", message);
}

inline const char *getErrorType(MoeStatusCode code) {
  switch (code) {
  case MoeInvalidArgument:
    return "ArgumentError";
  case MoeInvalidModule:
    return "InvalidModuleError";
  case MoeUnsupported:
    return "UnavailableError";
  case MoeOutOfMemory:
    return "OutOfMemoryError";
  case MoeDeviceError:
    return "DeviceError";
  case MoeDataFault:
    return "DataFaultError";
  case MoeReceiveBoundExceeded:
    return "ReceiveBoundError";
  case MoeCommunicationError:
    return "CommunicationError";
  default:
    return "Error";
  }
}

/// Raises a failure as `type`, or else as the exception for its code.
inline void check(MoeStatus status, const char *type = nullptr) {
  if (!status)
    return;
  std::unique_ptr<MoeError, void (*)(MoeStatus)> owner(status,
                                                       moeStatusDestroy);
  raise(type ? type : getErrorType(moeStatusGetCode(status)),
        moeStatusGetMessage(status));
}

template <typename Work>
auto withoutGil(const Work &work) {
  nb::gil_scoped_release release;
  return work();
}

} // namespace moe::python

#endif // MOE_PYTHON_STATUS_H
