// Prints imported IR for people to read and edit.

#include "moe/Import/Import.h"

#include "llvm/ADT/StringExtras.h"

using namespace llvm;

/// Cuts a line before each of `marks` that is outside strings, and within at
/// most `maxDepth` parentheses.
static SmallVector<StringRef> cut(StringRef line, ArrayRef<StringRef> marks,
                                  int maxDepth) {
  SmallVector<StringRef> parts;
  bool inString = false;
  int depth = 0;
  size_t begin = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    if (line[i] == '"') // MLIR prints a quote within a string as \22.
      inString = !inString;
    if (inString)
      continue;
    depth += (line[i] == '(') - (line[i] == ')');
    auto isHere = [&](StringRef mark) {
      return line.substr(i).starts_with(mark);
    };
    if (depth <= maxDepth && any_of(marks, isHere))
      parts.push_back(line.slice(std::exchange(begin, i), i));
  }
  parts.push_back(line.substr(begin));
  return parts;
}

/// Gives each of a function's arguments a line, and wraps other long lines
/// between their clauses.
static void printWrapped(StringRef line, raw_ostream &stream) {
  constexpr size_t maxWidth = 100;
  bool isSignature = line.ltrim().starts_with("func.func");
  SmallVector<StringRef> parts =
      isSignature ? cut(line, {" %", " -> "}, 1)
                  : cut(line,
                        {" : ", " ins(", " outs(", " selection_bias(",
                         " groups ", " renormalize ", " iterator_types"},
                        0);
  size_t margin = line.size() - line.ltrim().size() + 4;
  size_t column = 0;
  for (StringRef part : parts) {
    if (column > 0 && (isSignature || column + part.size() > maxWidth)) {
      stream << '\n' << indent(margin);
      column = margin;
      part = part.ltrim();
    }
    stream << part;
    column += part.size();
  }
  stream << '\n';
}

void moe::printLayer(mlir::ModuleOp module, raw_ostream &stream) {
  std::string text;
  raw_string_ostream buffer(text);
  module.print(buffer, mlir::OpPrintingFlags().printNameLocAsPrefix());
  for (StringRef line : split(StringRef(text).rtrim(), '\n'))
    printWrapped(line, stream);
}
