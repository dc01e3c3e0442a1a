// Reads and writes tuning files.

#include "moe/Codegen/Tuning.h"

#include "moe/Checkpoint/Files.h"

using namespace llvm;
using namespace moe;

static constexpr int64_t formatVersion = 1;

/// A misspelt "rows" would otherwise make a choice hold for every count.
static Error checkKeys(const json::Object &object, ArrayRef<StringRef> known) {
  for (const auto &entry : object)
    if (StringRef key = entry.first; !is_contained(known, key))
      return makeError("has the key '{0}', which is none of {1}", key,
                       iterator_range(known));
  return Error::success();
}

/// A null, as Python writes None, is as good as no value.
static const json::Value *findValue(const json::Object &object, StringRef key) {
  const json::Value *value = object.get(key);
  return value && !value->getAsNull() ? value : nullptr;
}

static Error readName(const json::Object &object, StringRef key,
                      std::string &name) {
  const json::Value *value = findValue(object, key);
  if (!value)
    return makeError("has no '{0}'", key);
  name = value->getAsString().value_or("");
  if (name.empty())
    return makeError("has {0} for '{1}', which must be a name", *value, key);
  return Error::success();
}

static Error readChoice(const json::Value &value, PlanChoice &choice) {
  const json::Object *object = value.getAsObject();
  if (!object)
    return makeError("is not a JSON object");
  if (Error error = checkKeys(*object, {"stage", "rows", "plan", "device"}))
    return error;
  if (Error error = readName(*object, "stage", choice.stage))
    return error;
  if (Error error = readName(*object, "plan", choice.plan))
    return error;
  if (const json::Value *rows = findValue(*object, "rows")) {
    choice.rows = rows->getAsInteger();
    if (choice.rows.value_or(0) < 1)
      return makeError("has {0} for 'rows', which must be a positive integer",
                       *rows);
  }
  return findValue(*object, "device")
             ? readName(*object, "device", choice.device)
             : Error::success();
}

static Expected<Tuning> readTuning(const json::Object &object) {
  std::optional<int64_t> version = object.getInteger("version");
  if (!version)
    return makeError("has no integer 'version', so it is not a tuning file");
  if (version != formatVersion)
    return makeError("has version {0}, but this compiler reads version {1}",
                     *version, formatVersion);
  const json::Array *choices = object.getArray("choices");
  if (!choices)
    return makeError("has no list of 'choices'");
  if (Error error = checkKeys(object, {"version", "choices"}))
    return error;
  Tuning tuning;
  for (const json::Value &value : *choices)
    if (Error error = readChoice(value, tuning.choices.emplace_back()))
      return makeError("choice {0} {1}", tuning.choices.size(),
                       toString(std::move(error)));
  return tuning;
}

Expected<Tuning> Tuning::parse(StringRef text) {
  Expected<json::Object> object = parseJsonObject(text);
  if (!object)
    return object.takeError();
  return readTuning(*object);
}

Expected<Tuning> Tuning::read(StringRef path) {
  Expected<json::Object> object = readJsonObject(path);
  if (!object)
    return object.takeError();
  Expected<Tuning> tuning = readTuning(*object);
  if (!tuning)
    return createFileError(path, tuning.takeError());
  return tuning;
}

static void writeChoice(json::OStream &out, const PlanChoice &choice) {
  out.object([&] {
    out.attribute("stage", choice.stage);
    if (choice.rows)
      out.attribute("rows", *choice.rows);
    out.attribute("plan", choice.plan);
    if (!choice.device.empty())
      out.attribute("device", choice.device);
  });
}

std::string Tuning::print() const {
  std::string text;
  raw_string_ostream stream(text);
  json::OStream out(stream, /*IndentSize=*/2);
  out.object([&] {
    out.attribute("version", formatVersion);
    out.attributeArray("choices", [&] {
      for (const PlanChoice &choice : choices)
        writeChoice(out, choice);
    });
  });
  return text + '\n';
}
