// A module's shared object: inspected as bytes, then mapped into the process.

#ifndef MOE_RUNTIME_IMAGE_H
#define MOE_RUNTIME_IMAGE_H

#include <memory>
#include <string>
#include <string_view>

namespace moe::runtime {

/// Returns the bytes of a file that starts like a module for this machine.
std::string readModuleFile(const char *path);

/// Returns the text of the manifest, having checked that `bytes` are a whole
/// module for this architecture. The dynamic loader must not see anything else:
/// it dies of SIGBUS on a truncated file, and runs a foreign one's code.
std::string_view findManifest(std::string_view bytes);

class FileDescriptor {
public:
  explicit FileDescriptor(int number) : number(number) {}
  FileDescriptor(const FileDescriptor &) = delete;
  FileDescriptor &operator=(const FileDescriptor &) = delete;
  ~FileDescriptor();

  const int number;
};

/// A private copy of a shared object, loaded.
class Image {
public:
  explicit Image(std::string_view bytes);

  template <typename T>
  T *find(const std::string &symbol) const {
    return reinterpret_cast<T *>(findAddress(symbol));
  }

private:
  void *findAddress(const std::string &symbol) const;

  /// The loader knows a library by its path, /proc/self/fd/N, and would give
  /// this one for the next file with that number. So it stays taken.
  FileDescriptor file;
  std::unique_ptr<void, int (*)(void *)> library;
};

} // namespace moe::runtime

#endif // MOE_RUNTIME_IMAGE_H
