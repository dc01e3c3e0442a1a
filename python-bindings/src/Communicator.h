// A communicator that Python's threads can share.

#ifndef MOE_PYTHON_COMMUNICATOR_H
#define MOE_PYTHON_COMMUNICATOR_H

#include "Status.h"
#include "moe-c/Communicator.h"

#include <mutex>

namespace moe::python {

class Communicator {
public:
  Communicator() = default;
  Communicator(const Communicator &) = delete;
  ~Communicator() { close(); }

  /// Calls `work(handle)` without the GIL, one thread at a time, and raises its
  /// failure.
  template <typename Work>
  void use(const Work &work) {
    bool isOpen = true;
    MoeStatus status = withoutGil([&] {
      std::scoped_lock lock(mutex);
      isOpen = handle;
      return isOpen ? work(handle) : nullptr;
    });
    if (!isOpen)
      refuse("the communicator is closed");
    checkAndExplain(status);
  }

  /// Calls `create(&handle)` without the GIL.
  template <typename Create>
  void open(const Create &create) {
    checkAndExplain(withoutGil([&] { return create(&handle); }));
  }

  void openTransport(int rank, int ranks, nb::object callback, double timeout);
  void close();

private:
  int exchange(const nb::tuple &sends, const nb::tuple &receives,
               double timeout);
  /// As `check`, with what the transport has raised as the cause.
  void checkAndExplain(MoeStatus status);

  std::mutex mutex;
  MoeCommunicator *handle = nullptr;
  nb::object transport, transportError;
};

void bindCommunicator(nb::module_ &m);

} // namespace moe::python

#endif // MOE_PYTHON_COMMUNICATOR_H
