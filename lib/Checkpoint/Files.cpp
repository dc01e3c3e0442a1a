// Opens, reads and writes files, with errors that name the cause.

#include "moe/Checkpoint/Files.h"

#include "InputFile.h"

#include "llvm/ADT/SmallString.h"
#include "llvm/Support/Path.h"

using namespace llvm;
using namespace moe;
namespace fs = llvm::sys::fs;

std::string moe::joinPath(StringRef folder, StringRef name) {
  SmallString<256> path(folder);
  sys::path::append(path, name);
  return std::string(path);
}

Expected<InputFile> InputFile::open(StringRef path) {
  fs::file_status status;
  if (std::error_code code = fs::status(path, status)) {
    if (fs::is_symlink_file(path))
      return makeError("is a broken symbolic link; copy a folder out of the "
                       "hub cache with `cp -rL`");
    return errorCodeToError(code);
  }
  // Checked before opening, which would block on a pipe.
  if (!fs::is_regular_file(status))
    return makeError("is not a regular file");
  Expected<fs::file_t> handle = fs::openNativeFileForRead(path);
  if (!handle)
    return handle.takeError();
  InputFile file(*handle, status.getSize());

  constexpr StringLiteral lfsPointer = "version https://git-lfs";
  Expected<std::string> start =
      file.readText(0, std::min<uint64_t>(lfsPointer.size(), file.size));
  if (!start)
    return start.takeError();
  if (*start == lfsPointer)
    return makeError(
        "is a Git LFS pointer; fetch the file with `git lfs pull`");
  return file;
}

InputFile::~InputFile() {
  if (handle != fs::kInvalidFile)
    (void)fs::closeFile(handle); // Nothing was written, so nothing is lost.
}

Error InputFile::read(uint64_t offset, uint64_t bytes, void *out) const {
  MutableArrayRef<char> rest(static_cast<char *>(out), bytes);
  while (!rest.empty()) {
    Expected<size_t> got = fs::readNativeFileSlice(handle, rest, offset);
    if (!got)
      return got.takeError();
    if (*got == 0)
      return makeError("was cut short while it was being read");
    rest = rest.drop_front(*got);
    offset += *got;
  }
  return Error::success();
}

Expected<std::string> InputFile::readText(uint64_t offset,
                                          uint64_t bytes) const {
  std::string text(bytes, '\0');
  if (Error error = read(offset, bytes, text.data()))
    return error;
  return text;
}

/// Respells Python's special numbers in standard JSON. It also bounds the
/// nesting, since LLVM's parser recurses without a limit.
static Expected<std::string> toStandardJson(StringRef text) {
  constexpr int maxDepth = 64;
  std::string result;
  result.reserve(text.size());
  int depth = 0;
  bool inString = false;
  while (!text.empty()) {
    char next = text.front();
    size_t length = 1;
    if (next == '"') {
      inString = !inString;
    } else if (inString) {
      length += next == '\\';
    } else if (text.consume_front("Infinity")) {
      result += "1e999";
      continue;
    } else if (text.consume_front("NaN")) {
      result += "\"NaN\"";
      continue;
    } else if (next == '}' || next == ']') {
      --depth;
    } else if ((next == '{' || next == '[') && ++depth > maxDepth) {
      return makeError("nests JSON deeper than the limit of {0}", maxDepth);
    }
    result += text.take_front(length);
    text = text.substr(length);
  }
  return result;
}

Expected<json::Object> moe::parseJsonObject(StringRef text) {
  text.consume_front("\xEF\xBB\xBF");
  if (text.contains('\0') || !json::isUTF8(text))
    return makeError("is not UTF-8 text");
  Expected<std::string> standard = toStandardJson(text);
  if (!standard)
    return standard.takeError();
  Expected<json::Value> value = json::parse(*standard);
  if (!value)
    return makeError("is not valid JSON: {0}", toString(value.takeError()));
  if (json::Object *object = value->getAsObject())
    return std::move(*object);
  return makeError("is not a JSON object");
}

static Expected<json::Object> readJson(StringRef path) {
  Expected<InputFile> file = InputFile::open(path);
  if (!file)
    return file.takeError();
  if (file->getSize() > maxJsonBytes)
    return makeError("has {0} bytes, over the limit of {1} for JSON",
                     file->getSize(), maxJsonBytes);
  Expected<std::string> text = file->readText(0, file->getSize());
  if (!text)
    return text.takeError();
  return parseJsonObject(*text);
}

Expected<json::Object> moe::readJsonObject(StringRef path) {
  Expected<json::Object> object = readJson(path);
  if (!object)
    return createFileError(path, object.takeError());
  return object;
}

static Error writeAndCheck(raw_fd_ostream &stream,
                           function_ref<void(raw_ostream &)> write) {
  write(stream);
  stream.flush();
  std::error_code code = stream.error();
  stream.clear_error(); // Or the stream's destructor aborts.
  return errorCodeToError(code);
}

// llvm::writeToOutput would rename over a pipe, and aborts on a full disk.
static Error writeFile(StringRef path,
                       function_ref<void(raw_ostream &)> write) {
  if (path == "-" || (fs::exists(path) && !fs::is_regular_file(path))) {
    std::error_code code;
    raw_fd_ostream stream(path, code);
    return code ? errorCodeToError(code) : writeAndCheck(stream, write);
  }
  SmallString<256> target;
  if (fs::real_path(path, target)) // A link is written through, not replaced.
    target = path;
  Expected<fs::TempFile> temporary =
      fs::TempFile::create(target + ".%%%%%%.tmp");
  if (!temporary)
    return temporary.takeError();
  raw_fd_ostream stream(temporary->FD, /*shouldClose=*/false);
  if (Error error = writeAndCheck(stream, write))
    return joinErrors(std::move(error), temporary->discard());
  return temporary->keep(target);
}

Error moe::writeWholeFile(StringRef path,
                          function_ref<void(raw_ostream &)> write) {
  if (Error error = writeFile(path, write))
    return makeError("cannot write '{0}': {1}", path,
                     toString(std::move(error)));
  return Error::success();
}
