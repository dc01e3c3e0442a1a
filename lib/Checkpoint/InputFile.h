// A regular file that threads can read at any offset.

#ifndef MOE_LIB_CHECKPOINT_INPUTFILE_H
#define MOE_LIB_CHECKPOINT_INPUTFILE_H

#include "llvm/Support/Error.h"
#include "llvm/Support/FileSystem.h"

#include <utility>

namespace moe {

/// Its errors leave out the path, which callers add once.
class InputFile {
public:
  /// Also refuses the pointer that Git LFS leaves in place of a file.
  static llvm::Expected<InputFile> open(llvm::StringRef path);

  /// No file: every read fails.
  InputFile() : InputFile(llvm::sys::fs::kInvalidFile, 0) {}
  InputFile(InputFile &&other)
      : handle(std::exchange(other.handle, llvm::sys::fs::kInvalidFile)),
        size(other.size) {}
  ~InputFile();

  uint64_t getSize() const { return size; }
  llvm::Error read(uint64_t offset, uint64_t bytes, void *out) const;
  llvm::Expected<std::string> readText(uint64_t offset, uint64_t bytes) const;

private:
  InputFile(llvm::sys::fs::file_t handle, uint64_t size)
      : handle(handle), size(size) {}

  llvm::sys::fs::file_t handle;
  uint64_t size;
};

} // namespace moe

#endif // MOE_LIB_CHECKPOINT_INPUTFILE_H
