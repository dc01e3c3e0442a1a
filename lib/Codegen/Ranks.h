// Float keys as integers that sort as the keys do.

#ifndef MOE_LIB_CODEGEN_RANKS_H
#define MOE_LIB_CODEGEN_RANKS_H

#include "Team.h"

#include <cmath>

namespace moe {

inline Val getLeastKey(KernelBuilder &kb) {
  return kb.constant(kb.getF32FloatAttr(-INFINITY));
}

inline Val withoutNaN(Val key) {
  Val least = getLeastKey(key.getBuilder());
  return select(key > least, key, least);
}

/// Adding 0 makes -0 equal to 0.
inline Val makeSortable(Val key) {
  KernelBuilder &kb = key.getBuilder();
  return flipNegative(kb.bitcast(key + 0, kb.getI32Type()));
}

/// The *ranks* of neighbouring keys, whose first has the place `first`. A rank
/// is an i64 with a key's sortable bits above its place's complement, so ranks
/// never tie, and the earlier of equal keys has the greater.
inline Val getRanks(Val keys, Val first) {
  KernelBuilder &kb = keys.getBuilder();
  Val sortable = makeSortable(withoutNaN(keys));
  Val places = kb.sequence(kb.i32(first), keys.getLanes());
  return (kb.i64(sortable) << 32) | kb.i64(INT32_MAX - places);
}

} // namespace moe

#endif // MOE_LIB_CODEGEN_RANKS_H
