// The element types of the safetensors format, and conversions between them.

#ifndef MOE_CHECKPOINT_DTYPE_H
#define MOE_CHECKPOINT_DTYPE_H

#include "llvm/ADT/StringRef.h"

#include <cstdint>
#include <optional>

namespace moe {

enum class DType : uint8_t {
  F64,
  F32,
  BF16,
  F16,
  I64,
  I32,
  I16,
  I8,
  U64,
  U32,
  U16,
  U8,
  Bool,
  C64,
  F8E4M3,
  F8E4M3FNUZ,
  F8E5M2,
  F8E5M2FNUZ,
  F8E8M0,
  F6E2M3,
  F6E3M2,
  F4,
};

/// The type's name in a safetensors header, such as "BF16".
llvm::StringRef getDTypeName(DType dtype);
std::optional<DType> parseDType(llvm::StringRef name);
unsigned getBitWidth(DType dtype);

/// Whether the types are one type of whole bytes, or both are among F64, F32,
/// BF16 and F16.
bool canConvert(DType from, DType to);

/// Converts `count` elements, rounding once to nearest even. Needs
/// `canConvert(from, to)`, and no alignment.
void convertElements(DType from, const void *in, DType to, void *out,
                     int64_t count);

} // namespace moe

#endif // MOE_CHECKPOINT_DTYPE_H
