// Scopes, register allocation and the special registers.

#include "Ptx/Symbols.h"

#include "Machine/Block.h"

namespace moe::emulator {

/// Unused bytes before each shared variable, so that an overrun is noticed.
static constexpr uint32_t sharedGap = 1024;
static constexpr uint32_t maxStaticShared = 48 << 10, maxLocal = 512 << 10;

static const std::map<std::string, Slot> &getSpecialRegisters() {
  static const auto table = [] {
    std::map<std::string, Slot> all;
    auto add = [&](const std::string &name, auto read, uint32_t axis = 0) {
      all[name] = {axis, [](const Warp &warp, unsigned lane, uint32_t axis) {
                     return uint32_t(decltype(read)()(warp, lane, axis));
                   }};
    };
    auto addAxes = [&](const char *name, auto read) {
      for (uint32_t axis : {0, 1, 2})
        add(concat(name, '.', "xyz"[axis]), read, axis);
    };
    addAxes("%tid", [](auto &warp, auto lane, auto axis) {
      return warp.block.threadIds[warp.index * warpSize + lane][axis];
    });
    addAxes("%ntid", [](auto &warp, auto, auto axis) {
      return warp.block.launch.block[axis];
    });
    addAxes("%ctaid",
            [](auto &warp, auto, auto axis) { return warp.block.id[axis]; });
    addAxes("%nctaid", [](auto &warp, auto, auto axis) {
      return warp.block.launch.grid[axis];
    });
    add("%dynamic_smem_size", [](auto &warp, auto, auto) {
      return warp.block.launch.dynamicSharedBytes;
    });
    add("%warpid", [](auto &warp, auto, auto) { return warp.index; });
    add("%laneid", [](auto &, auto lane, auto) { return lane; });
    add("%lanemask_eq", [](auto &, auto lane, auto) { return 1u << lane; });
    add("%lanemask_lt", [](auto &, auto lane, auto) { return ~(~0u << lane); });
    add("%lanemask_le", [](auto &, auto lane, auto) { return ~(~1u << lane); });
    add("%lanemask_ge", [](auto &, auto lane, auto) { return ~0u << lane; });
    add("%lanemask_gt", [](auto &, auto lane, auto) { return ~1u << lane; });
    all["WARP_SZ"] = {warpSize};
    return all;
  }();
  return table;
}

Symbols::Symbols(Lexer &lexer, Kernel &kernel, Variables moduleVariables)
    : lexer(lexer), kernel(kernel) {
  openScope();
  current->variables = std::move(moduleVariables);
  openScope();
  sink = allocate({}, Slot{});
  carry = allocate({});
  dynamicShared = allocate({0}, Slot{0});
}

void Symbols::openScope() { current = &scopes.emplace_back(Scope{current}); }

bool Symbols::closeScope() {
  current = current->parent;
  return current->parent != nullptr;
}

Register Symbols::allocate(Slot low, std::optional<Slot> high) {
  Register result{uint32_t(kernel.slots.size()), high.has_value()};
  kernel.slots.push_back(low);
  if (high)
    kernel.slots.push_back(*high);
  return result;
}

void Symbols::declareRegister(const std::string &name, Type type) {
  if (!current->registers.emplace(name, Declared{type}).second)
    lexer.error("'", name, "' is declared twice");
}

void Symbols::declareVariable(std::string_view name, Variable variable) {
  if (variable.space == Space::Param) {
    variable.address = alignUp(kernel.parameterBytes(), variable.alignment);
    kernel.parameters.push_back({uint32_t(*variable.address), variable.size});
    if (kernel.parameterBytes() > 32764)
      lexer.error("the parameters exceed 32764 bytes");
  } else if (variable.space == Space::Local) {
    variable.address = alignUp(kernel.localBytes, variable.alignment);
    kernel.localBytes = *variable.address + variable.size;
    if (kernel.localBytes > maxLocal)
      lexer.error("local memory exceeds ", maxLocal, " bytes");
  }
  if (!current->variables.emplace(name, variable).second)
    lexer.error("'", name, "' is declared twice");
}

void Symbols::declareLabel(std::string_view name) {
  if (!current->labels.emplace(name, kernel.code.size()).second)
    lexer.error("label '", name, "' is defined twice");
}

void Symbols::declareLabelList(std::string_view name,
                               std::vector<std::string_view> labels) {
  current->labelLists[name] = std::move(labels);
}

std::optional<std::pair<Register, Type>>
Symbols::findRegister(std::string_view name) {
  for (Scope *scope = current; scope; scope = scope->parent) {
    auto found = scope->registers.find(std::string(name));
    if (found == scope->registers.end())
      continue;
    auto &[type, storage] = found->second;
    if (!storage)
      storage = type.bits == 64 ? allocate({}, Slot{}) : allocate({});
    return std::pair(*storage, type);
  }
  return std::nullopt;
}

uint32_t Symbols::placeShared(uint32_t alignment) const {
  const std::vector<Extent> &placed = kernel.sharedVariables;
  return alignUp((placed.empty() ? 0 : placed.back().end()) + sharedGap,
                 alignment);
}

std::optional<Register> Symbols::findVariable(std::string_view name) {
  for (Scope *scope = current; scope; scope = scope->parent) {
    auto found = scope->variables.find(name);
    if (found == scope->variables.end())
      continue;
    Variable &variable = found->second;
    if (variable.isDynamic) {
      dynamicAlignment = std::max(dynamicAlignment, variable.alignment);
      return dynamicShared;
    }
    if (!variable.address) {
      uint32_t offset = placeShared(variable.alignment);
      variable.address = offset;
      kernel.sharedVariables.push_back({offset, variable.size});
      kernel.staticSharedBytes =
          alignUp(kernel.staticSharedBytes, variable.alignment) + variable.size;
      if (kernel.staticSharedBytes > maxStaticShared)
        lexer.error("static shared memory exceeds ", maxStaticShared, " bytes");
    }
    return getConstant(*variable.address, true);
  }
  return std::nullopt;
}

std::optional<Register> Symbols::findSpecial(const std::string &name) {
  auto found = getSpecialRegisters().find(name);
  if (found == getSpecialRegisters().end())
    return std::nullopt;
  if (!specials.contains(name))
    specials[name] = allocate(found->second);
  return specials[name];
}

Register Symbols::getConstant(uint64_t value, bool isWide) {
  auto [entry, isNew] = constants.try_emplace({value, isWide});
  Slot low{uint32_t(value)}, high{uint32_t(value >> 32)};
  if (isNew)
    entry->second = isWide ? allocate(low, high) : allocate(low);
  return entry->second;
}

Register Symbols::getSink(bool isWide) { return {sink.slot, isWide}; }

void Symbols::referToLabel(std::string_view name) {
  references.push_back({name, current, kernel.code.size()});
}

void Symbols::resolve(const Reference &reference, bool allowList) {
  Instruction &instruction = kernel.code[reference.instruction];
  for (const Scope *scope = reference.scope; scope; scope = scope->parent) {
    if (scope->labels.contains(reference.name))
      return instruction.literals.push_back(scope->labels.at(reference.name));
    if (allowList && scope->labelLists.contains(reference.name)) {
      for (std::string_view label : scope->labelLists.at(reference.name))
        resolve({label, scope, reference.instruction}, false);
      return;
    }
  }
  fail(Status::InvalidPtx, "PTX line ", instruction.line, ": unknown label '",
       reference.name, "'");
}

void Symbols::finish() {
  for (const Reference &reference : references)
    resolve(reference, true);
  kernel.dynamicSharedOffset = placeShared(dynamicAlignment);
  kernel.slots[dynamicShared.slot].value = kernel.dynamicSharedOffset;
}

} // namespace moe::emulator
