// One safetensors file: an 8-byte length, a JSON header of that length, and
// the tensors' bytes.

#ifndef MOE_LIB_CHECKPOINT_SAFETENSORS_H
#define MOE_LIB_CHECKPOINT_SAFETENSORS_H

#include "InputFile.h"

#include "moe/Checkpoint/Checkpoint.h"

#include <map>

namespace moe {

class SafetensorsFile {
public:
  struct Entry {
    DType dtype;
    llvm::SmallVector<int64_t, 4> shape;
    int64_t elements;
    uint64_t begin, end; // From the start of the file.
  };
  using Entries = std::map<std::string, Entry>;

  /// Checks the whole header, so that every entry can be read.
  static llvm::Expected<std::shared_ptr<const SafetensorsFile>>
  open(llvm::StringRef path);

  std::string path;
  InputFile contents;
  Entries entries;
};

} // namespace moe

#endif // MOE_LIB_CHECKPOINT_SAFETENSORS_H
