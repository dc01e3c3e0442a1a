// Inside the runtime failures are exceptions. The C API turns them to statuses.

#ifndef MOE_RUNTIME_ERROR_H
#define MOE_RUNTIME_ERROR_H

#include "moe-c/Runtime.h"

#include <locale>
#include <sstream>
#include <string>

struct MoeError {
  MoeStatusCode code;
  std::string message;
};

namespace moe::runtime {

template <typename... Parts>
std::string concat(const Parts &...parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(MoeStatusCode code, const Parts &...parts) {
  throw MoeError{code, concat(parts...)};
}

/// Fails because of something that the caller passed.
template <typename... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts &...parts) {
  fail(MoeInvalidArgument, parts...);
}

/// The exception that is being handled.
inline MoeError getCurrentError() {
  try {
    throw;
  } catch (const MoeError &error) {
    return error;
  } catch (const std::bad_alloc &) {
    return {MoeOutOfMemory, "out of memory"};
  } catch (const std::exception &error) {
    return {MoeInternalError, error.what()};
  }
}

template <typename T>
T *required(T *pointer, const char *name) {
  if (!pointer)
    refuse("'", name, "' is null");
  return pointer;
}

} // namespace moe::runtime

#endif // MOE_RUNTIME_ERROR_H
