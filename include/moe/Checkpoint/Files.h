// Reads JSON as Python writes it, and writes files whole or not at all.

#ifndef MOE_CHECKPOINT_FILES_H
#define MOE_CHECKPOINT_FILES_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

namespace moe {

/// The longest JSON text, which is the safetensors format's limit on a header.
inline constexpr uint64_t maxJsonBytes = 100'000'000;

/// Makes an error from the arguments of `llvm::formatv`.
template <typename... Args>
llvm::Error makeError(const char *format, Args &&...args) {
  return llvm::createStringError(
      llvm::formatv(format, std::forward<Args>(args)...).str());
}

std::string joinPath(llvm::StringRef folder, llvm::StringRef name);

/// Parses a JSON object. It may start with a byte order mark and hold Python's
/// `Infinity` and `NaN`; the latter becomes the string "NaN".
llvm::Expected<llvm::json::Object> parseJsonObject(llvm::StringRef text);
llvm::Expected<llvm::json::Object> readJsonObject(llvm::StringRef path);

/// Replaces the file at `path` with what `write` writes, or on failure leaves
/// it as it was. "-" is standard output; it, a pipe or a device is streamed to.
llvm::Error writeWholeFile(llvm::StringRef path,
                           llvm::function_ref<void(llvm::raw_ostream &)> write);

} // namespace moe

#endif // MOE_CHECKPOINT_FILES_H
