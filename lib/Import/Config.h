// Typed access to the fields of config.json.

#ifndef MOE_LIB_IMPORT_CONFIG_H
#define MOE_LIB_IMPORT_CONFIG_H

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"

namespace moe::importer {

/// Where a value comes from: a constant, or a field of the config and the
/// default of transformers' class. `keys` holds the field's spellings, joined
/// by '|' and strongest first; a '.' steps into a nested object.
template <typename T>
struct Setting {
  Setting() = default;
  template <std::convertible_to<T> U>
  Setting(U constant) : value(constant) {}
  Setting(llvm::StringRef keys, std::optional<T> value)
      : keys(keys), value(value) {}

  llvm::StringRef keys;
  std::optional<T> value;
};

using Count = Setting<int64_t>;
using Number = Setting<double>;
using Flag = Setting<bool>;
using Word = Setting<llvm::StringRef>;

/// Reads settings for one layer. A field that is null or wrong gives nothing,
/// and the first complaint is kept for `takeError`, so callers check once.
class Config {
public:
  /// The largest count, which keeps any weight's size within 64 bits.
  static constexpr int64_t maxCount = 1 << 20;

  struct Field {
    llvm::StringRef key;
    const llvm::json::Value *value;
  };

  Config(const llvm::json::Object &fields, int64_t layer)
      : fields(fields), layer(layer) {}

  /// The first of `keys` that is not null; failing that, one that is.
  std::optional<Field> find(llvm::StringRef keys) const;

  /// A count or a number may also be a list, with an entry for each layer.
  std::optional<int64_t> get(const Count &setting, int64_t least = 0);
  std::optional<double> get(const Number &setting);
  std::optional<llvm::StringRef> get(const Word &setting);
  bool get(const Flag &setting);

  /// A count that must be given and be positive.
  int64_t getSize(const Count &setting);

  /// The position in `known` of a word that must be given.
  size_t choose(const Word &setting, llvm::ArrayRef<llvm::StringRef> known);

  /// Complains that `field` is not what was `expected`.
  void reject(Field field, const llvm::Twine &expected);
  void complain(const llvm::Twine &message);
  llvm::Error takeError() const;

private:
  template <typename T, typename Parse>
  std::optional<T> read(const Setting<T> &setting, const llvm::Twine &expected,
                        Parse parse);
  const llvm::json::Value &forLayer(const llvm::json::Value &value) const;
  void complainOfAbsence(llvm::StringRef keys);

  const llvm::json::Object &fields;
  int64_t layer;
  std::string complaint;
};

} // namespace moe::importer

#endif // MOE_LIB_IMPORT_CONFIG_H
