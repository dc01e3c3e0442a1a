// Parses the structure of a PTX module: its header, variables and kernels.

#include "Machine/Block.h"
#include "Ptx/Statement.h"

#include <algorithm>
#include <cstring>

namespace moe::emulator {
namespace {

class Parser {
public:
  Parser(std::string_view text, GlobalMemory &memory, Module &module)
      : lexer(text), memory(memory), module(module) {}

  void parseModule() {
    parseHeader();
    while (!lexer.peek().empty()) {
      if (skipAnnotation() || lexer.accept(".visible") || lexer.accept(".weak"))
        continue;
      if (lexer.accept(".entry")) {
        parseKernel();
        continue;
      }
      auto [name, variable] = parseVariable();
      if (variable.space == Space::Local)
        lexer.error("'", name, "' is local, but outside any kernel");
      if (!variables.emplace(name, variable).second)
        lexer.error("'", name, "' is declared twice");
    }
  }

private:
  struct Declaration {
    std::string_view name;
    Variable variable;
    Type type;
  };

  void parseHeader() {
    lexer.expect(".version");
    lexer.takeLiteral(f64);
    lexer.expect(".target");
    std::string_view name = lexer.takeName();
    module.isArchSpecific = name.ends_with('a');
    if (std::sscanf(std::string(name).c_str(), "sm_%3d", &module.target) != 1)
      lexer.error("unknown target '", name, "'");
    if (lexer.accept(","))
      lexer.expect("debug");
    lexer.expect(".address_size");
    lexer.expect("64");
  }

  /// Skips debug information and pragmas.
  bool skipAnnotation() {
    if (lexer.accept(".loc") || lexer.accept(".file"))
      lexer.skipLine();
    else if (lexer.accept(".pragma"))
      skipPast(";");
    else if (lexer.accept(".section"))
      skipPast("}");
    else
      return false;
    return true;
  }

  void skipPast(std::string_view token) {
    while (lexer.take() != token)
      ;
  }

  Type parseType() {
    std::string_view name = lexer.take();
    std::optional<Type> type = Type::parse(name.substr(1));
    if (name[0] != '.' || !type)
      lexer.error("unknown type '", name, "'");
    return *type;
  }

  uint32_t parseAlignment() {
    uint32_t alignment = lexer.accept(".align") ? lexer.takeCount(1 << 16) : 1;
    if (!std::has_single_bit(alignment))
      lexer.error("alignment ", alignment, " is not a power of two");
    return alignment;
  }

  /// Parses `[.align N] .type name[N]...`.
  Declaration parseDeclaration(Space space) {
    uint32_t alignment = parseAlignment();
    Type type = parseType();
    if (type == predicate)
      lexer.error("only registers can be predicates");
    if (lexer.accept(".ptr")) {
      for (const char *pointee : {".global", ".shared", ".const", ".local"})
        lexer.accept(pointee);
      parseAlignment();
    }
    std::string_view name = lexer.takeName();
    uint32_t size = type.bytes();
    while (lexer.accept("[")) {
      size *= lexer.peek() == "]"
                  ? 0
                  : lexer.takeCount((1u << 30) / std::max(size, 1u));
      lexer.expect("]");
    }
    return {name, {space, size, std::max(alignment, type.bytes())}, type};
  }

  std::pair<std::string_view, Variable> parseVariable() {
    static const std::map<std::string_view, Space> spaces = {
        {".global", Space::Global},
        {".const", Space::Const},
        {".shared", Space::Shared},
        {".local", Space::Local}};
    bool isExtern = lexer.accept(".extern");
    std::string_view directive = lexer.take();
    if (directive == ".func")
      lexer.error("device functions are not emulated; inline them");
    if (!spaces.contains(directive))
      lexer.error("unknown directive '", directive, "'");
    auto [name, variable, type] = parseDeclaration(spaces.at(directive));
    if (isExtern && variable.space != Space::Shared)
      lexer.error("unresolved external variable '", name, "'");
    variable.isDynamic = isExtern;
    if (variable.space == Space::Global || variable.space == Space::Const)
      variable.address = parseInitializer(variable.size, type);
    lexer.expect(";");
    return {name, variable};
  }

  /// Allocates and fills a variable, and returns its address.
  uint64_t parseInitializer(size_t size, Type type) {
    std::vector<std::byte> bytes;
    if (lexer.accept("=")) {
      bool isList = lexer.accept("{");
      do {
        uint64_t value = lexer.takeLiteral(type);
        const auto *first = reinterpret_cast<const std::byte *>(&value);
        bytes.insert(bytes.end(), first, first + type.bytes());
      } while (isList && lexer.accept(","));
      if (isList)
        lexer.expect("}");
    }
    if (size && bytes.size() > size)
      lexer.error("the initializer is longer than its variable");
    bytes.resize(std::max({size, bytes.size(), size_t(1)}));
    uint64_t address = memory.allocate(bytes.size());
    module.allocations.push_back(address);
    std::memcpy(memory.access(address, bytes.size()), bytes.data(),
                bytes.size());
    return address;
  }

  Dim3 parseThreadCounts() {
    Dim3 counts;
    counts.x = lexer.takeCount(1024);
    counts.y = lexer.accept(",") ? lexer.takeCount(1024) : 1;
    counts.z = lexer.accept(",") ? lexer.takeCount(1024) : 1;
    return counts;
  }

  void parseKernel() {
    std::string name(lexer.takeName());
    auto [entry, isNew] = module.kernels.try_emplace(name, Kernel{name});
    if (!isNew)
      lexer.error("kernel '", name, "' is defined twice");
    Kernel &kernel = entry->second;
    Symbols symbols(lexer, kernel, variables);
    if (lexer.accept("(") && !lexer.accept(")")) {
      do {
        lexer.expect(".param");
        Declaration parameter = parseDeclaration(Space::Param);
        symbols.declareVariable(parameter.name, parameter.variable);
      } while (lexer.accept(","));
      lexer.expect(")");
    }
    while (!lexer.accept("{")) {
      if (lexer.accept(".maxntid"))
        kernel.maxThreads = parseThreadCounts();
      else if (lexer.accept(".reqntid"))
        kernel.requiredThreads = parseThreadCounts();
      else if (lexer.accept(".minnctapersm"))
        kernel.minBlocks = std::max(lexer.takeCount(1024), 1u);
      else if (lexer.accept(".maxnreg"))
        kernel.maxRegisters = lexer.takeCount(1024);
      else if (!skipAnnotation())
        lexer.error("unknown directive '", lexer.take(), "'");
    }
    parseBody(kernel, symbols);
    symbols.finish();
  }

  void parseBody(Kernel &kernel, Symbols &symbols) {
    for (bool isOpen = true; isOpen;) {
      if (lexer.accept("{")) {
        symbols.openScope();
      } else if (lexer.accept("}")) {
        isOpen = symbols.closeScope();
      } else if (lexer.accept(".reg")) {
        parseRegisters(symbols);
      } else if (!lexer.atDirective()) {
        parseStatement(kernel, symbols);
      } else if (!skipAnnotation()) {
        auto [name, variable] = parseVariable();
        symbols.declareVariable(name, variable);
      }
    }
    Instruction &last = kernel.code.emplace_back();
    last.execute = [](Warp &warp, const Instruction &, LaneMask lanes) {
      warp.exit(lanes);
    };
    last.line = lexer.getLine();
  }

  void parseRegisters(Symbols &symbols) {
    Type type = parseType();
    do {
      std::string name(lexer.takeName());
      if (lexer.accept("<")) {
        for (uint32_t i = 0, count = lexer.takeCount(1 << 20); i < count; ++i)
          symbols.declareRegister(name + std::to_string(i), type);
        lexer.expect(">");
      } else {
        symbols.declareRegister(name, type);
      }
    } while (lexer.accept(","));
    lexer.expect(";");
  }

  void parseLabel(std::string_view name, Symbols &symbols) {
    if (!lexer.accept(".branchtargets"))
      return symbols.declareLabel(name);
    std::vector<std::string_view> labels;
    do
      labels.push_back(lexer.takeName());
    while (lexer.accept(","));
    lexer.expect(";");
    symbols.declareLabelList(name, std::move(labels));
  }

  void parseStatement(Kernel &kernel, Symbols &symbols) {
    std::optional<Register> guard;
    bool negateGuard = false;
    if (lexer.accept("@")) {
      negateGuard = lexer.accept("!");
      std::string_view name = lexer.takeName();
      auto found = symbols.findRegister(name);
      if (!found || found->second != predicate)
        lexer.error("'", name, "' is not a predicate register");
      guard = found->first;
    }
    std::string_view name = lexer.takeName();
    if (!guard && lexer.accept(":"))
      return parseLabel(name, symbols);
    Instruction instruction = Statement::decode(name, lexer, symbols, module);
    instruction.guard = guard;
    instruction.negateGuard = negateGuard;
    kernel.code.push_back(std::move(instruction));
  }

  Lexer lexer;
  GlobalMemory &memory;
  Module &module;
  Variables variables;
};

} // namespace

Module parseModule(std::string_view text, GlobalMemory &memory) {
  Module module;
  try {
    Parser(text, memory, module).parseModule();
  } catch (...) {
    for (uint64_t address : module.allocations)
      memory.free(address);
    throw;
  }
  return module;
}

} // namespace moe::emulator
