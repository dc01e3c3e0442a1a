// Checks and loads a module's ELF file.

#include "Image.h"
#include "Error.h"

#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <system_error>
#include <unistd.h>

using namespace moe::runtime;

#if defined(__x86_64__)
constexpr unsigned hostMachine = EM_X86_64;
#elif defined(__aarch64__)
constexpr unsigned hostMachine = EM_AARCH64;
#else
#error "The runtime supports x86-64 and AArch64"
#endif

static std::string describeErrno() {
  return std::generic_category().message(errno);
}

static std::string getMachineName(unsigned machine) {
  if (machine == EM_X86_64)
    return "x86-64";
  return machine == EM_AARCH64 ? "AArch64" : concat("ELF machine ", machine);
}

static std::string_view slice(std::string_view bytes, uint64_t offset,
                              uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset)
    fail(MoeInvalidModule, "the module is truncated or damaged: it needs ",
         size, " bytes at offset ", offset, ", but has ", bytes.size());
  return bytes.substr(offset, size);
}

template <typename T>
static T readEntry(std::string_view table, uint64_t index) {
  T entry;
  slice(table, index * sizeof(T), sizeof(T))
      .copy(reinterpret_cast<char *>(&entry), sizeof(T));
  return entry;
}

static std::string_view readString(std::string_view bytes, uint64_t offset) {
  bytes = bytes.substr(std::min<uint64_t>(offset, bytes.size()));
  return bytes.substr(0, bytes.find('\0'));
}

static Elf64_Ehdr readHeader(std::string_view bytes) {
  if (!bytes.starts_with(ELFMAG))
    fail(MoeInvalidModule, "not a compiled module: it is no ELF file");
  auto header = readEntry<Elf64_Ehdr>(bytes, 0);
  if (header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_ident[EI_DATA] != ELFDATA2LSB || header.e_type != ET_DYN)
    fail(MoeInvalidModule,
         "not a compiled module: it is no 64-bit little-endian shared object");
  if (header.e_machine != hostMachine)
    fail(MoeUnsupported, "the module is for ", getMachineName(header.e_machine),
         ", but this machine is ", getMachineName(hostMachine));
  return header;
}

std::string moe::runtime::readModuleFile(const char *path) {
  FileDescriptor file(open(path, O_RDONLY | O_CLOEXEC));
  if (file.number < 0)
    fail(MoeInvalidModule, describeErrno());
  std::string bytes;
  char chunk[16384];
  while (ssize_t size =
             TEMP_FAILURE_RETRY(read(file.number, chunk, sizeof(chunk)))) {
    if (size < 0)
      fail(MoeInvalidModule, describeErrno());
    bytes.append(chunk, size);
    if (bytes.size() >= sizeof(Elf64_Ehdr))
      readHeader(bytes); // So that a wrong file of gigabytes is not read.
  }
  return bytes;
}

std::string_view moe::runtime::findManifest(std::string_view bytes) {
  Elf64_Ehdr header = readHeader(bytes);
  std::string_view segments =
      slice(bytes, header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr));
  for (unsigned i = 0; i < header.e_phnum; ++i) {
    auto segment = readEntry<Elf64_Phdr>(segments, i);
    slice(bytes, segment.p_offset, segment.p_filesz);
  }

  std::string_view sections =
      slice(bytes, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  auto getSection = [&](uint64_t i) {
    return readEntry<Elf64_Shdr>(sections, i);
  };
  auto getContents = [&](const Elf64_Shdr &section) {
    return slice(bytes, section.sh_offset, section.sh_size);
  };
  for (unsigned i = 0; i < header.e_shnum; ++i) {
    Elf64_Shdr table = getSection(i);
    if (table.sh_type != SHT_DYNSYM)
      continue;
    std::string_view symbols = getContents(table);
    std::string_view names = getContents(getSection(table.sh_link));
    for (size_t s = 0; s < symbols.size() / sizeof(Elf64_Sym); ++s) {
      auto symbol = readEntry<Elf64_Sym>(symbols, s);
      if (symbol.st_shndx == SHN_UNDEF ||
          readString(names, symbol.st_name) != "moe_manifest")
        continue;
      Elf64_Shdr home = getSection(symbol.st_shndx);
      return readString(getContents(home), symbol.st_value - home.sh_addr);
    }
  }
  fail(MoeInvalidModule, "not a compiled module: it exports no moe_manifest");
}

FileDescriptor::~FileDescriptor() {
  if (number >= 0)
    close(number);
}

Image::Image(std::string_view bytes)
    : file(memfd_create("moe-module", MFD_CLOEXEC)), library(nullptr, dlclose) {
  if (file.number < 0)
    fail(MoeUnsupported, "cannot create a file in memory: ", describeErrno());
  while (!bytes.empty()) {
    ssize_t written =
        TEMP_FAILURE_RETRY(write(file.number, bytes.data(), bytes.size()));
    if (written < 0)
      fail(MoeOutOfMemory, "cannot copy the module: ", describeErrno());
    bytes.remove_prefix(written);
  }
  // Other code may have loaded a library in this way and closed its file. The
  // doubled slash keeps our names apart from its.
  std::string path = concat("/proc/self/fd//", file.number);
  library.reset(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!library)
    fail(MoeInvalidModule, "cannot load the module: ", dlerror());
}

void *Image::findAddress(const std::string &symbol) const {
  void *address = dlsym(library.get(), symbol.c_str());
  if (!address)
    fail(MoeInvalidModule, "the module exports no ", symbol);
  return address;
}
