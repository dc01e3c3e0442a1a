// Decodes one instruction. An opcode's decoder claims the modifiers that it
// knows, reads the operands in order and picks an executor; whatever it leaves
// over is an error.

#ifndef MOE_EMULATE_PTX_STATEMENT_H
#define MOE_EMULATE_PTX_STATEMENT_H

#include "Ptx/Symbols.h"

namespace moe::emulator {

class Statement;
using InstructionTable = std::map<std::string_view, void (*)(Statement &)>;

// One for each file under Instructions/.
InstructionTable getCompareInstructions();
InstructionTable getControlInstructions();
InstructionTable getConvertInstructions();
InstructionTable getCopyInstructions();
InstructionTable getFloatInstructions();
InstructionTable getIntegerInstructions();
InstructionTable getMatrixInstructions();
InstructionTable getMemoryInstructions();
InstructionTable getSynchronizeInstructions();
InstructionTable getWarpgroupInstructions();
/// Decodes what follows `cp.async.bulk`.
void decodeBulkCopy(Statement &s);

/// Loads, stores and conversions may use a register wider than their type.
enum class Width { Exact, AtLeast };

class Statement {
public:
  /// Decodes from after the opcode up to and including the semicolon.
  static Instruction decode(std::string_view opcode, Lexer &lexer,
                            Symbols &symbols, const Module &module);

  // Modifiers. `choices` are separated by spaces and have no leading dot.
  bool accept(std::string_view choices) { return choose(choices).has_value(); }
  /// Claims the first modifier that is among `choices`, and returns its index.
  std::optional<unsigned> choose(std::string_view choices);
  unsigned require(std::string_view choices);
  Type takeType(std::string_view choices);
  Space takeSpace();
  /// Reads an ordering and a scope. `implied` holds if there is no ordering.
  Semantics takeSemantics(Semantics implied = {});
  /// Reads the cache hints, and returns whether a policy operand follows.
  bool takeCacheHints();
  void requireTarget(int minimum) const;
  void requireHopper() const;
  Kernel &getKernel() const { return symbols.getKernel(); }

  // Operands.
  /// Counts the scalar operands after the one just read.
  unsigned countOperandsLeft() const { return lexer.countCommasBefore(";"); }
  bool atVector();
  bool atPredicate();
  void output(Type type, Width width = Width::Exact);
  void input(Type type, Width width = Width::Exact);
  /// Read a list in braces. With no `count`, it is any even split of `type`.
  void outputs(std::optional<unsigned> count, Type type,
               Width width = Width::Exact);
  void inputs(std::optional<unsigned> count, Type type,
              Width width = Width::Exact);
  /// Reads the `|p` that may follow an output. Without it, adds a sink.
  bool secondOutput();
  /// Reads `p` or `!p`.
  void condition();
  /// Add operands that the text leaves out: a constant, the carry flag, or an
  /// output that nobody reads.
  void implicit(uint32_t value);
  void carry();
  void discard();
  /// Adds the base to the operands and the offset to the literals.
  void address();
  /// Reads `[map, {coordinates}]`.
  void tensorAddress(unsigned rank);
  void label();
  uint32_t immediate(uint32_t limit);
  /// Reads 1 or -1.
  int sign();

  template <typename... Parts>
  [[noreturn]] void error(Parts... parts) const {
    lexer.error(parts..., " in '", spelling, "'");
  }

  Instruction instruction;
  Modifiers &modifiers = instruction.modifiers;

private:
  Statement(std::string_view opcode, Lexer &lexer, Symbols &symbols,
            const Module &module);
  void reachOperand();
  void beginOperand();
  void openAddress();
  std::optional<Register> findRegister(std::string_view name, Type type,
                                       Width width);
  void readOutput(Type type, Width width);
  void readInput(Type type, Width width);
  void readList(std::optional<unsigned> count, Type type, Width width,
                void (Statement::*read)(Type, Width));

  Lexer &lexer;
  Symbols &symbols;
  const Module &module;
  std::string spelling;
  std::vector<std::string_view> unclaimed;
  std::string_view lastClaimed;
  bool needsComma = false;
};

} // namespace moe::emulator

#endif
