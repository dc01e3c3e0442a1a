// Finds tensors across the shards of a checkpoint, stacks and reads them.

#include "moe/Checkpoint/Checkpoint.h"

#include "Safetensors.h"

#include "moe/Checkpoint/Files.h"

#include "llvm/ADT/StringMap.h"
#include "llvm/Support/Path.h"

#include <mutex>

using namespace llvm;
using namespace moe;
namespace fs = llvm::sys::fs;

using SharedFile = std::shared_ptr<const SafetensorsFile>;

static constexpr StringLiteral singleFileName = "model.safetensors";
static constexpr StringLiteral indexFileName = "model.safetensors.index.json";
static constexpr StringLiteral placeholder = "{}";

Error StoredTensor::read(int64_t first, int64_t count, DType as,
                         void *out) const {
  if (first < 0 || count < 0 || count > getNumElements() - first)
    return makeError("cannot read {0} elements from element {1} of tensor "
                     "'{2}', which has {3}",
                     count, first, name, getNumElements());
  if (!canConvert(dtype, as))
    return makeError("cannot read tensor '{0}', which is {1}, as {2}", name,
                     getDTypeName(dtype), getDTypeName(as));

  // Conversion goes through a buffer that stays in the cache.
  constexpr int64_t bufferElements = 1 << 16;
  int64_t storedBytes = getBitWidth(dtype) / 8;
  bool converts = as != dtype;
  int64_t step = converts ? std::min(count, bufferElements) : count;
  std::vector<char> buffer(converts ? step * storedBytes : 0);

  auto *target = static_cast<char *>(out);
  for (int64_t end = first + count; first < end;) {
    const Piece &piece = pieces[first / pieceElements];
    int64_t within = first % pieceElements;
    int64_t length = std::min({step, end - first, pieceElements - within});
    if (Error error = piece.file->contents.read(
            piece.offset + within * storedBytes, length * storedBytes,
            converts ? buffer.data() : target))
      return createFileError(piece.file->path, std::move(error));
    if (converts)
      convertElements(dtype, buffer.data(), as, target, length);
    first += length;
    target += length * (getBitWidth(as) / 8);
  }
  return Error::success();
}

struct Checkpoint::Impl {
  Error addFile(StringRef file);
  Error addIndex();
  Error addFolder();

  /// The names of the stored tensors that make up `pattern`, in order.
  Expected<std::vector<std::string>> expand(StringRef pattern) const;
  Expected<SharedFile> openShardOf(StringRef name);

  std::string path;
  std::vector<std::string> names;
  StringMap<std::string> shardOf;

  std::mutex mutex;
  StringMap<SharedFile> openShards; // Guarded by `mutex`.
};

Error Checkpoint::Impl::addFile(StringRef file) {
  Expected<SharedFile> shard = SafetensorsFile::open(file);
  if (!shard)
    return shard.takeError();
  for (const auto &[name, entry] : (*shard)->entries)
    shardOf[name] = file;
  openShards[file] = *shard;
  return Error::success();
}

/// Judges the spelling alone: a hub cache's files are all links to elsewhere.
static bool staysInFolder(StringRef file) {
  return !file.empty() && !file.contains('\0') &&
         !sys::path::has_root_path(file) &&
         !is_contained(make_range(sys::path::begin(file), sys::path::end(file)),
                       "..");
}

Error Checkpoint::Impl::addIndex() {
  std::string indexPath = joinPath(path, indexFileName);
  Expected<json::Object> index = readJsonObject(indexPath);
  if (!index)
    return index.takeError();
  const json::Object *weightMap = index->getObject("weight_map");
  if (!weightMap)
    return makeError("'{0}': has no 'weight_map' object", indexPath);
  for (const auto &[name, value] : *weightMap) {
    std::optional<StringRef> file = value.getAsString();
    if (!file || !staysInFolder(*file))
      return makeError("'{0}': places tensor '{1}' in {2}, which is not a file "
                       "inside the folder",
                       indexPath, name.str(), value);
    shardOf[name] = joinPath(path, *file);
  }
  return Error::success();
}

/// The first in alphabetical order of the folder's files with such an ending.
static std::optional<std::string> findFile(StringRef folder,
                                           ArrayRef<StringRef> endings) {
  std::optional<std::string> found;
  std::error_code code;
  for (fs::directory_iterator it(folder, code, /*follow_symlinks=*/false), end;
       it != end && !code; it.increment(code)) {
    StringRef name = sys::path::filename(it->path());
    auto matches = [&](StringRef ending) { return name.ends_with(ending); };
    if (any_of(endings, matches) && (!found || name < *found))
      found = name;
  }
  return found;
}

static std::optional<std::string> findForeignWeights(StringRef folder) {
  return findFile(folder, {".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5",
                           ".msgpack", ".bin.index.json"});
}

Error Checkpoint::Impl::addFolder() {
  // A broken link counts as present, so that opening it names the cause.
  auto has = [&](StringRef name) {
    fs::file_status status;
    return !fs::status(joinPath(path, name), status, /*follow=*/false);
  };
  if (has(singleFileName)) // Preferred to an index, as transformers does.
    return addFile(joinPath(path, singleFileName));
  if (has(indexFileName))
    return addIndex();

  std::string message = formatv("'{0}' has neither {1} nor {2}", path,
                                singleFileName, indexFileName);
  if (std::optional<std::string> file = findFile(path, {".safetensors"}))
    return makeError("{0}; if '{1}' is a shard, download the index too",
                     message, *file);
  if (std::optional<std::string> file = findForeignWeights(path))
    return makeError("{0}; '{1}' is in another format, so load the model with "
                     "transformers and save it with save_pretrained",
                     message, *file);
  return createStringError(message);
}

static std::string nameOfExpert(StringRef pattern, uint64_t expert) {
  auto [prefix, suffix] = pattern.split(placeholder);
  return (prefix + Twine(expert) + suffix).str();
}

Expected<std::vector<std::string>>
Checkpoint::Impl::expand(StringRef pattern) const {
  auto missing = [&](StringRef name) {
    return makeError("'{0}' has no tensor '{1}'", path, name);
  };
  if (shardOf.contains(pattern))
    return std::vector{pattern.str()};
  if (!pattern.contains(placeholder))
    return missing(pattern);

  auto [prefix, suffix] = pattern.split(placeholder);
  uint64_t highest = 0;
  for (StringRef name : make_range(lower_bound(names, prefix), names.end())) {
    if (!name.consume_front(prefix))
      break;
    uint64_t expert;
    if (name.consume_back(suffix) && !name.getAsInteger(10, expert))
      highest = std::max(highest, expert);
  }
  std::vector<std::string> parts;
  for (uint64_t expert = 0; expert <= highest; ++expert)
    if (!shardOf.contains(parts.emplace_back(nameOfExpert(pattern, expert))))
      return missing(parts.back());
  return parts;
}

Expected<SharedFile> Checkpoint::Impl::openShardOf(StringRef name) {
  const std::string &file = shardOf.at(name);
  std::scoped_lock lock(mutex);
  SharedFile &shard = openShards[file];
  if (!shard)
    if (Error error = SafetensorsFile::open(file).moveInto(shard))
      return makeError("cannot open the shard of tensor '{0}': {1}", name,
                       toString(std::move(error)));
  if (!shard->entries.contains(name.str()))
    return makeError("'{0}' has no tensor '{1}', though the index says so",
                     file, name);
  return shard;
}

Checkpoint::Checkpoint(std::unique_ptr<Impl> filled) : impl(std::move(filled)) {
  for (StringRef name : impl->shardOf.keys())
    impl->names.push_back(name.str());
  sort(impl->names);
}

Checkpoint::Checkpoint(Checkpoint &&) = default;
Checkpoint &Checkpoint::operator=(Checkpoint &&) = default;
Checkpoint::~Checkpoint() = default;

Expected<Checkpoint> Checkpoint::open(StringRef path) {
  auto impl = std::make_unique<Impl>();
  impl->path = path;
  if (Error error =
          fs::is_directory(path) ? impl->addFolder() : impl->addFile(path))
    return error;
  return Checkpoint(std::move(impl));
}

Checkpoint Checkpoint::describe(StringRef name,
                                ArrayRef<TensorDescription> tensors) {
  auto impl = std::make_unique<Impl>();
  auto shard = std::make_shared<SafetensorsFile>();
  impl->path = shard->path = name;
  for (const TensorDescription &tensor : tensors) {
    shard->entries[tensor.name] = {.dtype = tensor.dtype,
                                   .shape = tensor.shape};
    impl->shardOf[tensor.name] = name;
  }
  impl->openShards[name] = shard;
  return Checkpoint(std::move(impl));
}

bool Checkpoint::hasWeights(StringRef folder) {
  return findFile(folder, {".safetensors", indexFileName}) ||
         findForeignWeights(folder);
}

ArrayRef<std::string> Checkpoint::getNames() const { return impl->names; }

bool Checkpoint::contains(StringRef name) const {
  return impl->shardOf.contains(name) ||
         (name.contains(placeholder) &&
          impl->shardOf.contains(nameOfExpert(name, 0)));
}

Expected<StoredTensor> Checkpoint::find(StringRef name) const {
  Expected<std::vector<std::string>> parts = impl->expand(name);
  if (!parts)
    return parts.takeError();

  StoredTensor tensor;
  tensor.name = name;
  for (const std::string &part : *parts) {
    Expected<SharedFile> shard = impl->openShardOf(part);
    if (!shard)
      return shard.takeError();
    const SafetensorsFile::Entry &entry = (*shard)->entries.at(part);
    if (tensor.pieces.empty()) {
      tensor.dtype = entry.dtype;
      tensor.shape = entry.shape;
      tensor.pieceElements = entry.elements;
    } else if (entry.dtype != tensor.dtype || entry.shape != tensor.shape) {
      return makeError("cannot stack tensor '{0}', which is {1} {2}, on '{3}', "
                       "which is {4} {5}",
                       part, getDTypeName(entry.dtype),
                       formatShape(entry.shape), parts->front(),
                       getDTypeName(tensor.dtype), formatShape(tensor.shape));
    }
    tensor.pieces.push_back({*shard, entry.begin});
  }
  if (parts->front() != name)
    tensor.shape.insert(tensor.shape.begin(), parts->size());
  return tensor;
}
