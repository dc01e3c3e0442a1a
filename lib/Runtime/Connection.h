// A transport that stays failed once it has failed.

#ifndef MOE_RUNTIME_CONNECTION_H
#define MOE_RUNTIME_CONNECTION_H

#include "Error.h"
#include "Transport.h"

#include <memory>

namespace moe::runtime {

class Connection {
public:
  explicit Connection(std::unique_ptr<Transport> transport)
      : transport(std::move(transport)) {}

  void requireUsable() const {
    if (hasFailed)
      fail(MoeCommunicationError,
           "the communicator has failed, and can only be destroyed: ", cause);
  }

  /// Calls `step` with the transport. If that throws, the ranks can no longer
  /// know what is under way.
  template <typename Step>
  void use(const Step &step) {
    requireUsable();
    try {
      step(*transport);
    } catch (...) {
      abandon();
      throw;
    }
  }

  /// Ends the connection, because of the exception that is being handled.
  void abandon() {
    if (hasFailed)
      return;
    hasFailed = true;
    transport->abort();
    cause = getCurrentError().message;
  }

  bool isUsable() const { return !hasFailed; }
  Transport &getTransport() const { return *transport; }

private:
  std::unique_ptr<Transport> transport;
  bool hasFailed = false;
  std::string cause;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_CONNECTION_H
