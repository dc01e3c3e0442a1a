// Makes statuses as the runtime lays them out.

#include "Status.h"
#include "../Runtime/Error.h"

MoeStatus moe::makeRefusal(std::string message) {
  return new MoeError{MoeInvalidArgument, std::move(message)};
}
