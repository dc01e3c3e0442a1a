// The names visible while a kernel is decoded, and the storage given to them.

#ifndef MOE_EMULATE_PTX_SYMBOLS_H
#define MOE_EMULATE_PTX_SYMBOLS_H

#include "Ptx/Lexer.h"

#include <deque>
#include <unordered_map>

namespace moe::emulator {

struct Variable {
  Space space = Space::Global;
  uint32_t size = 0, alignment = 1;
  bool isDynamic = false;          // .extern .shared
  std::optional<uint64_t> address; // Shared variables get one when first used.
};
using Variables = std::map<std::string_view, Variable>;

inline uint32_t alignUp(uint32_t offset, uint32_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

/// Registers get their slots in order of first use, so those of one stretch of
/// code lie together.
class Symbols {
public:
  Symbols(Lexer &lexer, Kernel &kernel, Variables moduleVariables);

  Kernel &getKernel() const { return kernel; }

  void openScope();
  /// Returns false once the kernel's outermost scope is closed.
  bool closeScope();

  void declareRegister(const std::string &name, Type type);
  void declareVariable(std::string_view name, Variable variable);
  void declareLabel(std::string_view name);
  void declareLabelList(std::string_view name,
                        std::vector<std::string_view> labels);

  std::optional<std::pair<Register, Type>> findRegister(std::string_view name);
  /// A register that holds the variable's address within its state space.
  std::optional<Register> findVariable(std::string_view name);
  std::optional<Register> findSpecial(const std::string &name);
  Register getConstant(uint64_t value, bool isWide);
  /// A register that takes the results that nobody wants.
  Register getSink(bool isWide);
  Register getCarry() const { return carry; }

  /// Once all labels are known, appends the targets that `name` stands for to
  /// the literals of the instruction being decoded.
  void referToLabel(std::string_view name);
  /// Resolves labels and places dynamic shared memory.
  void finish();

private:
  struct Declared {
    Type type;
    std::optional<Register> storage;
  };
  struct Scope {
    Scope *parent;
    std::unordered_map<std::string, Declared> registers;
    Variables variables;
    std::map<std::string_view, uint32_t> labels;
    std::map<std::string_view, std::vector<std::string_view>> labelLists;
  };
  struct Reference {
    std::string_view name;
    const Scope *scope;
    size_t instruction;
  };

  Register allocate(Slot low, std::optional<Slot> high = std::nullopt);
  uint32_t placeShared(uint32_t alignment) const;
  void resolve(const Reference &reference, bool allowList);

  Lexer &lexer;
  Kernel &kernel;
  std::deque<Scope> scopes;
  Scope *current = nullptr;
  std::vector<Reference> references;
  std::map<std::pair<uint64_t, bool>, Register> constants;
  std::map<std::string, Register> specials;
  Register sink, carry, dynamicShared;
  uint32_t dynamicAlignment = 16;
};

} // namespace moe::emulator

#endif
