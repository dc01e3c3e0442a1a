// Finds and checks the fields of config.json.

#include "Config.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

using namespace llvm;
using namespace moe;
using namespace moe::importer;

static const json::Value *follow(const json::Object &object, StringRef key) {
  auto [head, rest] = key.split('.');
  if (rest.empty())
    return object.get(head);
  const json::Object *nested = object.getObject(head);
  return nested ? follow(*nested, rest) : nullptr;
}

std::optional<Config::Field> Config::find(StringRef keys) const {
  std::optional<Field> found;
  if (keys.empty())
    return found;
  for (StringRef key : split(keys, '|'))
    if (const json::Value *value = follow(fields, key))
      if (!found || found->value->getAsNull())
        found = Field{key, value};
  return found;
}

const json::Value &Config::forLayer(const json::Value &value) const {
  const json::Array *list = value.getAsArray();
  return list && size_t(layer) < list->size() ? (*list)[layer] : value;
}

template <typename T, typename Parse>
std::optional<T> Config::read(const Setting<T> &setting, const Twine &expected,
                              Parse parse) {
  std::optional<Field> field = find(setting.keys);
  if (!field)
    return setting.value;
  if (forLayer(*field->value).getAsNull())
    return std::nullopt;
  std::optional<T> value = parse(*field->value);
  if (!value)
    reject(*field, expected);
  return value;
}

std::optional<int64_t> Config::get(const Count &setting, int64_t least) {
  return read(
      setting, formatv("a whole number from {0} to {1}", least, maxCount),
      [&](const json::Value &value) {
        std::optional<int64_t> count = forLayer(value).getAsInteger();
        return count >= least && count <= maxCount ? count : std::nullopt;
      });
}

std::optional<double> Config::get(const Number &setting) {
  return read(setting, "a number, 0 or more",
              [&](const json::Value &field) -> std::optional<double> {
                const json::Value &value = forLayer(field);
                // How transformers 5 keeps its JSON standard.
                if (value == json::Object{{"__float__", "Infinity"}})
                  return INFINITY;
                std::optional<double> number = value.getAsNumber();
                return number >= 0 ? number : std::nullopt;
              });
}

std::optional<StringRef> Config::get(const Word &setting) {
  return read(setting, "a string",
              [](const json::Value &value) { return value.getAsString(); });
}

bool Config::get(const Flag &setting) {
  return read(setting, "true or false",
              [](const json::Value &value) { return value.getAsBoolean(); })
      .value_or(false);
}

int64_t Config::getSize(const Count &setting) {
  std::optional<int64_t> size = get(setting, /*least=*/1);
  if (!size)
    complainOfAbsence(setting.keys);
  return size.value_or(1);
}

size_t Config::choose(const Word &setting, ArrayRef<StringRef> known) {
  std::optional<StringRef> word = get(setting);
  if (!word) {
    complainOfAbsence(setting.keys);
    return 0;
  }
  const StringRef *match = llvm::find(known, *word);
  if (match != known.end())
    return match - known.begin();
  reject(*find(setting.keys), "one of " + join(known, ", "));
  return 0;
}

void Config::complainOfAbsence(StringRef keys) {
  if (std::optional<Field> field = find(keys))
    complain("'" + field->key + "' is null, but the layer needs a value");
  else // The last spelling is the usual one.
    complain("'" + keys.substr(keys.rfind('|') + 1) + "' is missing");
}

void Config::reject(Field field, const Twine &expected) {
  constexpr size_t maxShown = 80;
  std::string shown = formatv("{0}", *field.value);
  if (shown.size() > maxShown)
    shown = shown.substr(0, maxShown) + "...";
  complain("'" + field.key + "' is " + shown + ", but must be " + expected);
}

void Config::complain(const Twine &message) {
  if (complaint.empty())
    complaint = message.str();
}

Error Config::takeError() const {
  return complaint.empty() ? Error::success() : createStringError(complaint);
}
