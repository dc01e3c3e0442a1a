// Reads an instruction's modifiers and operands for its decoder.

#include "Ptx/Statement.h"

#include <algorithm>

namespace moe::emulator {

static const InstructionTable &getInstructions() {
  static const InstructionTable table = [] {
    InstructionTable all;
    for (auto get :
         {getCompareInstructions, getControlInstructions,
          getConvertInstructions, getCopyInstructions, getIntegerInstructions,
          getFloatInstructions, getMatrixInstructions, getMemoryInstructions,
          getSynchronizeInstructions, getWarpgroupInstructions})
      all.merge(get());
    return all;
  }();
  return table;
}

Statement::Statement(std::string_view opcode, Lexer &lexer, Symbols &symbols,
                     const Module &module)
    : lexer(lexer), symbols(symbols), module(module), spelling(opcode) {
  instruction.line = lexer.getLine();
  while (lexer.atDirective()) {
    spelling += lexer.peek();
    unclaimed.push_back(lexer.take().substr(1));
  }
}

Instruction Statement::decode(std::string_view opcode, Lexer &lexer,
                              Symbols &symbols, const Module &module) {
  // Opcodes such as `add` are in two tables, and the type tells them apart.
  static const InstructionTable floatInstructions = getFloatInstructions();
  Statement statement(opcode, lexer, symbols, module);
  bool isFloat = floatInstructions.contains(opcode) &&
                 std::ranges::any_of(statement.unclaimed, [](auto modifier) {
                   return Type::parse(modifier).value_or(b32).isFloat();
                 });
  const InstructionTable &table =
      isFloat ? floatInstructions : getInstructions();
  auto found = table.find(opcode);
  if (found == table.end())
    lexer.error("unknown instruction '", statement.spelling, "'");
  found->second(statement);
  if (!statement.unclaimed.empty())
    statement.error("unknown modifier '.", statement.unclaimed.front(), "'");
  lexer.expect(";");
  return std::move(statement.instruction);
}

static std::optional<unsigned> findWord(std::string_view words,
                                        std::string_view word) {
  for (unsigned index = 0; !words.empty(); ++index) {
    size_t length = std::min(words.find(' '), words.size());
    if (words.substr(0, length) == word)
      return index;
    words.remove_prefix(std::min(length + 1, words.size()));
  }
  return std::nullopt;
}

std::optional<unsigned> Statement::choose(std::string_view choices) {
  for (auto it = unclaimed.begin(); it != unclaimed.end(); ++it) {
    if (std::optional<unsigned> index = findWord(choices, *it)) {
      lastClaimed = *it;
      unclaimed.erase(it);
      return index;
    }
  }
  return std::nullopt;
}

unsigned Statement::require(std::string_view choices) {
  if (std::optional<unsigned> index = choose(choices))
    return *index;
  error("expected one of the modifiers {", choices, "}");
}

Type Statement::takeType(std::string_view choices) {
  require(choices);
  return *Type::parse(lastClaimed);
}

Space Statement::takeSpace() {
  using enum Space;
  constexpr Space spaces[] = {Global, Const, Shared, Shared,
                              Local,  Param, Param};
  // Without clusters, a block's cluster is the block itself.
  if (accept("shared::cluster")) {
    requireTarget(90);
    return modifiers.space = Shared;
  }
  auto index =
      choose("global const shared shared::cta local param param::entry");
  return modifiers.space = index ? spaces[*index] : Generic;
}

Semantics Statement::takeSemantics(Semantics implied) {
  enum { Relaxed, Acquire, Release };
  Semantics &semantics = modifiers.semantics = implied;
  if (auto ordering = choose("relaxed acquire release acq_rel sc"))
    semantics = {true, ordering != Relaxed && ordering != Release,
                 ordering != Relaxed && ordering != Acquire};
  if (semantics.isStrong)
    semantics.isBlockScoped = choose("cta cluster gpu gl sys").value_or(2) < 2;
  return semantics;
}

bool Statement::takeCacheHints() {
  accept("L1::evict_normal L1::evict_unchanged L1::evict_first "
         "L1::evict_last L1::no_allocate");
  accept("L2::64B L2::128B L2::256B");
  return accept("L2::cache_hint");
}

void Statement::requireTarget(int minimum) const {
  if (module.target < minimum)
    error("the target is sm_", module.target, ", but sm_", minimum,
          " is needed");
}

void Statement::requireHopper() const {
  if (module.target != 90 || !module.isArchSpecific)
    error("the target is sm_", module.target, ", but sm_90a is needed");
}

void Statement::reachOperand() {
  if (needsComma)
    lexer.expect(",");
  needsComma = false;
}

void Statement::beginOperand() {
  reachOperand();
  needsComma = true;
}

bool Statement::atVector() {
  reachOperand();
  return lexer.peek() == "{";
}

bool Statement::atPredicate() {
  reachOperand();
  auto found = symbols.findRegister(lexer.peek());
  return lexer.peek() == "!" || (found && found->second == predicate);
}

std::optional<Register> Statement::findRegister(std::string_view name,
                                                Type type, Width width) {
  auto found = symbols.findRegister(name);
  if (!found)
    return std::nullopt;
  int bits = found->second.bits;
  if (width == Width::Exact ? bits != type.bits : bits < type.bits)
    error("'", name, "' has ", bits, " bits where ", int(type.bits),
          " are needed");
  return found->first;
}

void Statement::readOutput(Type type, Width width) {
  std::string_view name = lexer.takeName();
  std::optional<Register> found = name == "_" ? symbols.getSink(type.bits == 64)
                                              : findRegister(name, type, width);
  if (!found)
    error("unknown register '", name, "'");
  instruction.operands.push_back(*found);
  ++instruction.outputs;
}

void Statement::readInput(Type type, Width width) {
  if (lexer.atNumber()) {
    uint64_t value = lexer.takeLiteral(type);
    return instruction.operands.push_back(symbols.getConstant(
        type == predicate ? value != 0 : value, type.bits == 64));
  }
  std::string name(lexer.takeName());
  if (lexer.atDirective())
    name += lexer.take();
  std::optional<Register> found = findRegister(name, type, width);
  if (!found)
    found = symbols.findVariable(name);
  if (!found && (type.bits <= 32))
    found = symbols.findSpecial(name);
  if (!found)
    error("unknown register '", name, "'");
  instruction.operands.push_back(*found);
}

void Statement::readList(std::optional<unsigned> count, Type type, Width width,
                         void (Statement::*read)(Type, Width)) {
  beginOperand();
  if (count == 1 && lexer.peek() != "{")
    return (this->*read)(type, width);
  lexer.expect("{");
  if (!count) {
    count = 1 + lexer.countCommasBefore("}");
    if (*count == 3 || *count > std::min(4u, type.bytes()))
      error("cannot split ", int(type.bits), " bits into ", *count, " parts");
    modifiers.count = *count;
    type = {Type::Bits, uint8_t(type.bits / *count)};
  }
  for (unsigned i = 0; i < *count; ++i) {
    if (i)
      lexer.expect(",");
    (this->*read)(type, width);
  }
  lexer.expect("}");
}

void Statement::output(Type type, Width width) { outputs(1, type, width); }

void Statement::input(Type type, Width width) { inputs(1, type, width); }

void Statement::outputs(std::optional<unsigned> count, Type type, Width width) {
  readList(count, type, width, &Statement::readOutput);
}

void Statement::inputs(std::optional<unsigned> count, Type type, Width width) {
  readList(count, type, width, &Statement::readInput);
}

bool Statement::secondOutput() {
  bool isPresent = lexer.accept("|");
  if (isPresent)
    readOutput(predicate, Width::Exact);
  else
    discard();
  return isPresent;
}

void Statement::condition() {
  beginOperand();
  modifiers.negate = lexer.accept("!");
  readInput(predicate, Width::Exact);
}

void Statement::implicit(uint32_t value) {
  instruction.operands.push_back(symbols.getConstant(value, false));
}

void Statement::carry() { instruction.operands.push_back(symbols.getCarry()); }

void Statement::discard() {
  instruction.operands.push_back(symbols.getSink(false));
}

void Statement::openAddress() {
  beginOperand();
  lexer.expect("[");
  readInput(b32, Width::AtLeast);
  bool hasOffset = lexer.accept("+") || lexer.peek() == "-";
  instruction.literals.push_back(hasOffset ? lexer.takeInteger() : 0);
}

void Statement::address() {
  openAddress();
  lexer.expect("]");
}

void Statement::tensorAddress(unsigned rank) {
  openAddress();
  inputs(rank, b32);
  lexer.expect("]");
}

void Statement::label() {
  beginOperand();
  symbols.referToLabel(lexer.takeName());
}

uint32_t Statement::immediate(uint32_t limit) {
  beginOperand();
  return lexer.takeCount(limit);
}

int Statement::sign() {
  beginOperand();
  int64_t value = lexer.takeInteger();
  if (value != 1 && value != -1)
    error("expected 1 or -1 but found ", value);
  return value;
}

} // namespace moe::emulator
