// Makes communicators, one kind of which calls back into Python.

#include "Communicator.h"
#include "Module.h"

#include <nanobind/stl/optional.h>

using namespace moe::python;
using namespace nb::literals;

static nb::tuple listMessages(const MoeMessage *messages, size_t count) {
  nb::list list;
  for (const MoeMessage &message : std::span(messages, count)) {
    static char nothing;
    char *data = message.bytes ? static_cast<char *>(message.data) : &nothing;
    // Even what is sent is writable, since torch.frombuffer warns otherwise.
    nb::object memory = nb::steal(
        PyMemoryView_FromMemory(data, Py_ssize_t(message.bytes), PyBUF_WRITE));
    list.append(nb::make_tuple(message.peer, memory));
  }
  return nb::tuple(list);
}

/// A view that is kept, as by a traceback, then raises instead of dangling.
static void releaseMessages(const nb::tuple &messages) {
  for (nb::handle message : messages)
    if (!nb::steal(PyObject_CallMethod(message[1].ptr(), "release", nullptr)))
      PyErr_Clear();
}

int Communicator::exchange(const nb::tuple &sends, const nb::tuple &receives,
                           double timeout) {
  int status = 0;
  try {
    transport(nb::list(sends), nb::list(receives), timeout);
  } catch (const nb::python_error &error) {
    transportError = nb::borrow(error.value());
    status = 1;
  }
  releaseMessages(sends);
  releaseMessages(receives);
  return status;
}

void Communicator::openTransport(int rank, int ranks, nb::object callback,
                                 double timeout) {
  transport = std::move(callback);
  MoeTransport callbacks{
      this, rank, ranks,
      [](void *context, const MoeMessage *sends, size_t numSends,
         const MoeMessage *receives, size_t numReceives, double timeout) {
        nb::gil_scoped_acquire gil;
        return static_cast<Communicator *>(context)->exchange(
            listMessages(sends, numSends), listMessages(receives, numReceives),
            timeout);
      }};
  open([&](MoeCommunicator **out) {
    return moeCommunicatorCreateFromTransport(&callbacks, timeout, out);
  });
}

void Communicator::close() {
  withoutGil([&] {
    std::scoped_lock lock(mutex);
    moeCommunicatorDestroy(std::exchange(handle, nullptr));
  });
  transport.reset();
}

void Communicator::checkAndExplain(MoeStatus status) {
  try {
    check(status);
  } catch (const nb::python_error &error) {
    if (transportError)
      PyException_SetCause(error.value().ptr(), transportError.release().ptr());
    throw;
  }
}

static MoeCommunicatorInfo getInfo(Communicator &self) {
  MoeCommunicatorInfo info{};
  self.use([&](MoeCommunicator *handle) {
    info = *moeCommunicatorGetInfo(handle);
    return MoeStatus();
  });
  return info;
}

static nb::dict getTraffic(Communicator &self) {
  MoeCommunicatorInfo info = getInfo(self);
  nb::dict traffic;
  traffic["payload_bytes"] = info.payload.bytes;
  traffic["payload_messages"] = info.payload.messages;
  traffic["control_bytes"] = info.control.bytes;
  traffic["control_messages"] = info.control.messages;
  traffic["host_waits"] = info.hostWaits;
  return traffic;
}

void moe::python::bindCommunicator(nb::module_ &m) {
  nb::class_<Communicator>(m, "Communicator")
      .def(nb::init())
      .def("open_launcher",
           [](Communicator &self, int deviceType, double timeout) {
             self.open([&](MoeCommunicator **out) {
               return moeCommunicatorCreate(DLDeviceType(deviceType), timeout,
                                            out);
             });
           })
      .def("open_nccl",
           [](Communicator &self, uintptr_t address, double timeout) {
             self.open([&](MoeCommunicator **out) {
               return moeCommunicatorCreateFromNccl(
                   reinterpret_cast<void *>(address), timeout, out);
             });
           })
      .def("open_transport", &Communicator::openTransport)
      .def("close", &Communicator::close)
      .def("get_place",
           [](Communicator &self) {
             MoeCommunicatorInfo info = getInfo(self);
             return nb::make_tuple(info.rank, info.ranks,
                                   makeTuple(info.device));
           })
      .def("get_traffic", getTraffic)
      .def("get_needed_rows",
           [](Communicator &self) {
             int64_t rows = 0;
             self.use([&](MoeCommunicator *handle) {
               rows = moeCommunicatorGetNeededRows(handle);
               return MoeStatus();
             });
             return rows;
           })
      .def(
          "agree",
          [](Communicator &self, std::optional<const char *> error) {
            self.use([&](MoeCommunicator *handle) {
              return moeCommunicatorAgree(handle, error.value_or(nullptr));
            });
          },
          "error"_a.none())
      .def("synchronize",
           [](Communicator &self, const Module &module, uintptr_t stream) {
             self.use([&](MoeCommunicator *handle) {
               return moeCommunicatorSynchronize(
                   handle, module.get(), reinterpret_cast<void *>(stream));
             });
           });
}
