// Parses, checks and writes safetensors headers.

#include "Safetensors.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/EndianStream.h"

using namespace llvm;
using namespace moe;

using Entry = SafetensorsFile::Entry;
using Entries = SafetensorsFile::Entries;

static constexpr uint64_t lengthBytes = sizeof(uint64_t);
static constexpr StringLiteral metadataKey = "__metadata__";

std::string moe::formatShape(ArrayRef<int64_t> shape) {
  return formatv("[{0}]", make_range(shape.begin(), shape.end()));
}

/// Gives the entry of a tensor whose bytes start at `begin`.
static Expected<Entry> place(DType dtype, ArrayRef<int64_t> shape,
                             uint64_t begin) {
  int64_t bits = getBitWidth(dtype);
  for (int64_t size : shape)
    if (size < 0 || MulOverflow(bits, size, bits))
      return makeError("has the impossible shape {0}", formatShape(shape));
  if (bits % 8 != 0)
    return makeError("does not end on a byte");
  return Entry{dtype, to_vector<4>(shape), bits / getBitWidth(dtype), begin,
               begin + bits / 8};
}

static Expected<Entry> parseEntry(const json::Value &value,
                                  uint64_t dataStart) {
  std::string dtypeName;
  std::vector<int64_t> shape, offsets;
  json::Path::Root root("entry");
  json::ObjectMapper fields(value, root);
  if (!fields || !fields.map("dtype", dtypeName) ||
      !fields.map("shape", shape) || !fields.map("data_offsets", offsets))
    return makeError("is malformed: {0}", toString(root.getError()));
  std::optional<DType> dtype = parseDType(dtypeName);
  if (!dtype)
    return makeError("has the unknown dtype '{0}'", dtypeName);
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0])
    return makeError("has the invalid data_offsets {0}", formatShape(offsets));

  Expected<Entry> entry = place(*dtype, shape, dataStart + offsets[0]);
  if (entry && entry->end != dataStart + offsets[1])
    return makeError("is {0} {1}, which takes {2} bytes, but its data_offsets "
                     "span {3}",
                     dtypeName, formatShape(shape), entry->end - entry->begin,
                     offsets[1] - offsets[0]);
  return entry;
}

/// The format demands that the tensors cover the data exactly.
static Error checkCoverage(const Entries &entries, uint64_t dataStart,
                           uint64_t fileSize) {
  std::vector<std::tuple<uint64_t, uint64_t, StringRef>> spans;
  for (const auto &[name, entry] : entries)
    spans.emplace_back(entry.begin, entry.end, name);
  sort(spans);
  uint64_t covered = dataStart;
  for (auto [begin, end, name] : spans) {
    if (begin != covered)
      return makeError("tensor '{0}' {1} the data before it", name,
                       begin < covered ? "overlaps" : "leaves a gap after");
    covered = end;
  }
  if (covered != fileSize)
    return makeError("{0}: it has {1} bytes, but its header describes {2}",
                     covered > fileSize ? "is truncated" : "is too long",
                     fileSize, covered);
  return Error::success();
}

static Expected<std::string> readHeaderText(const InputFile &file) {
  if (file.getSize() <= lengthBytes)
    return makeError("is truncated: it has only {0} bytes", file.getSize());
  Expected<std::string> start = file.readText(0, lengthBytes + 1);
  if (!start)
    return start.takeError();
  if (start->starts_with("PK\x03\x04"))
    return makeError("is a zip archive, such as torch.save or numpy.savez "
                     "writes, not a safetensors file");
  if (start->starts_with("GGUF"))
    return makeError("is a GGUF file, not a safetensors file");
  if (start->back() != '{' && !isSpace(start->back()))
    return makeError("is not a safetensors file");
  uint64_t length = support::endian::read64le(start->data());
  if (length > maxJsonBytes)
    return makeError("is not a safetensors file: its header would have {0} "
                     "bytes, over the limit of {1}",
                     length, maxJsonBytes);
  if (lengthBytes + length > file.getSize())
    return makeError("is truncated: it has {0} bytes, but its header alone "
                     "takes {1}",
                     file.getSize(), lengthBytes + length);
  return file.readText(lengthBytes, length);
}

static Expected<Entries> readHeader(const InputFile &file) {
  Expected<std::string> text = readHeaderText(file);
  if (!text)
    return text.takeError();
  Expected<json::Object> header = parseJsonObject(*text);
  if (!header)
    return makeError("its header {0}", toString(header.takeError()));
  header->erase(metadataKey);

  uint64_t dataStart = lengthBytes + text->size();
  Entries entries;
  for (const auto &[name, value] : *header) {
    Expected<Entry> entry = parseEntry(value, dataStart);
    if (!entry)
      return makeError("tensor '{0}' {1}", name.str(),
                       toString(entry.takeError()));
    entries.emplace(name.str(), std::move(*entry));
  }
  if (Error error = checkCoverage(entries, dataStart, file.getSize()))
    return error;
  return entries;
}

Expected<std::shared_ptr<const SafetensorsFile>>
SafetensorsFile::open(StringRef path) {
  Expected<InputFile> contents = InputFile::open(path);
  if (!contents)
    return createFileError(path, contents.takeError());
  Expected<Entries> entries = readHeader(*contents);
  if (!entries)
    return createFileError(path, entries.takeError());
  return std::make_shared<const SafetensorsFile>(
      SafetensorsFile{path.str(), std::move(*contents), std::move(*entries)});
}

Error moe::writeSafetensors(StringRef path, ArrayRef<NamedTensor> tensors) {
  // Widest elements first, so that every tensor is aligned without gaps.
  auto ordered = to_vector(make_pointer_range(tensors));
  sort(ordered, [](const NamedTensor *a, const NamedTensor *b) {
    return std::pair(getBitWidth(b->dtype), a) <
           std::pair(getBitWidth(a->dtype), b);
  });

  json::Object header;
  SmallVector<StringRef> contents;
  uint64_t offset = 0;
  for (const NamedTensor *tensor : ordered) {
    auto refuse = [&](const Twine &reason) {
      return makeError("cannot write '{0}': tensor '{1}' {2}", path,
                       tensor->name, reason.str());
    };
    if (!json::isUTF8(tensor->name) || tensor->name == metadataKey)
      return refuse("has a name that safetensors forbids");
    if (header.get(tensor->name))
      return refuse("is given twice");
    Expected<Entry> entry = place(tensor->dtype, tensor->shape, offset);
    if (!entry)
      return refuse(toString(entry.takeError()));
    header[tensor->name] =
        json::Object{{"dtype", getDTypeName(tensor->dtype)},
                     {"shape", json::Array(tensor->shape)},
                     {"data_offsets", json::Array{entry->begin, entry->end}}};
    contents.emplace_back(static_cast<const char *>(tensor->data),
                          entry->end - entry->begin);
    offset = entry->end;
  }

  std::string text = formatv("{0}", json::Value(std::move(header)));
  text.resize(alignTo(text.size(), lengthBytes), ' ');
  return writeWholeFile(path, [&](raw_ostream &stream) {
    support::endian::write<uint64_t>(stream, text.size(), endianness::little);
    stream << text;
    for (StringRef bytes : contents)
      stream << bytes;
  });
}
